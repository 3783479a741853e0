"""Interruptions, damage and crowding: no finished cell is lost, and no result changes."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fljax
from fljax.results import lease, store
from tests import tiny

STATEFUL = {
    "aggregator": "fedpareto",
    "attack": {"name": "badnets", "then": "gaussian"},
    "server": {"optimizer": "fedavgm"},
    "execution": {"checkpoint_seconds": 0, "devices": 1},
    "matrix": {"seed": [1, 2]},
}


class Killed(BaseException):
    """Ends a run at once, as a kill does."""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    path = tiny.study_file(folder, **STATEFUL)
    fljax.run(path, folder / "out")
    return path, folder / "out"


def interrupt_in_round(monkeypatch, round):
    tiny.before_aggregating(monkeypatch, lambda rounds: rounds[0] == round and os.kill(os.getpid(), signal.SIGINT))


@pytest.mark.optimised
def test_a_death_before_any_write_changes_no_bit(unbroken, tmp_path, monkeypatch):
    path, reference = unbroken
    replace, left = Path.replace, 0

    def mortal(self, target):
        nonlocal left
        left -= 1
        if left < 0:
            raise Killed
        return replace(self, target)

    for writes in range(100):
        out, left = tmp_path / str(writes), writes
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", mortal)
            try:
                fljax.run(path, out, seed=1)
                break
            except Killed:
                pass
        cells = fljax.run(path, out, seed=1).cells
        assert tiny.result_bits(out).items() <= tiny.result_bits(reference).items()
        assert (cells["status"][0], cells["provenance"][0]) == ("done", "original")
    assert 10 < writes < 99


def test_ctrl_c_keeps_the_last_round(unbroken, tmp_path, fljax_cli, monkeypatch):
    path, reference = unbroken
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 3)
        stopped = fljax_cli("run", path, "execution.checkpoint_seconds=999", "--out", tmp_path)
    assert stopped.returncode == 130
    assert "The same command goes on" in stopped.stderr
    assert list(fljax.load(tmp_path).cells["rounds"]) == [2, 0]
    assert "1 interrupted" in fljax_cli("status", tmp_path).stdout
    cells = fljax.run(path, tmp_path).cells
    attempts = json.loads((tmp_path / "cells" / cells["cell"][0] / "provenance.json").read_text())["attempts"]
    assert [(attempt["from_round"], attempt["outcome"]) for attempt in attempts] == [(0, "interrupted"), (2, "done")]
    assert tiny.result_bits(tmp_path) == tiny.result_bits(reference)


def test_a_truncated_checkpoint_is_set_aside(unbroken, tmp_path, fljax_cli, monkeypatch):
    path, reference = unbroken
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 3)
        fljax_cli("run", path, "--out", tmp_path)
    [checkpoint] = tmp_path.glob("cells/*/checkpoint.safetensors")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    assert "checkpoint.safetensors is truncated" in fljax_cli("run", path, "--out", tmp_path).stderr
    assert list(fljax.load(tmp_path).cells["provenance"]) == ["rerun", "original"]
    assert tiny.result_bits(tmp_path) == tiny.result_bits(reference)


HARM = {
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2", 5)),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("name", [store.SUMMARY, store.ROUNDS, store.MODEL, store.PROVENANCE, store.LOG])
def test_verify_finds_damage_and_run_mends_it(unbroken, tmp_path, fljax_cli, name, harm):
    path, reference = unbroken
    out = shutil.copytree(reference, tmp_path / "out")
    cell = fljax.load(out).cells["cell"][0]
    HARM[harm](out / "cells" / cell / name)
    verdict = fljax_cli("verify", out)
    assert verdict.returncode == 1
    assert f"cell {cell}: {name}" in verdict.stdout
    assert fljax_cli("run", path, "--out", out).returncode == 0
    assert list(fljax.load(out).cells["provenance"]) == ["rerun", "original"]
    assert (out / "cells" / cell / "attempts/1" / store.CONFIG).exists()
    assert tiny.result_bits(out) == tiny.result_bits(reference)
    assert fljax_cli("verify", out).returncode == 0


def test_an_edited_number_is_never_exported(unbroken, tmp_path):
    out = shutil.copytree(unbroken[1], tmp_path / "out")
    path = out / "cells" / fljax.load(out).cells["cell"][0] / store.SUMMARY
    summary = json.loads(path.read_text())
    summary["metrics"]["accuracy"] = 0.999
    path.write_text(json.dumps(summary))
    with pytest.warns(UserWarning, match="summary.json was edited"):
        assert list(fljax.load(out).cells["status"]) == ["incomplete", "done"]


def test_a_lost_cell_folder_is_found(unbroken, tmp_path, fljax_cli):
    out = shutil.copytree(unbroken[1], tmp_path / "out")
    shutil.rmtree(next(out.glob("cells/*")))
    assert "summary.json is missing" in fljax_cli("verify", out).stdout


def test_replay_names_the_first_round_that_differs(unbroken, tmp_path, fljax_cli):
    out = shutil.copytree(unbroken[1], tmp_path / "out")
    assert "2 replayed to the bit" in fljax_cli("verify", out, "--replay").stdout
    folder = store.Store(out).cell(fljax.load(out).cells["cell"][0])
    summary, lines = folder.summary(), (folder.path / store.ROUNDS).read_text().splitlines()
    lines[2] = ",".join(["2", "0.123", *lines[2].split(",")[2:]])
    (folder.path / store.ROUNDS).write_text("\n".join([*lines, ""]))
    folder.seal(summary)  # a forger who also mends the hashes
    assert fljax_cli("verify", out).returncode == 0
    verdict = fljax_cli("verify", out, "--replay")
    assert verdict.returncode == 1
    assert "round 2 is the first that differs: accuracy was 0.123" in verdict.stdout


def test_a_full_disk_stops_the_run_and_loses_nothing(unbroken, tmp_path, fljax_cli, monkeypatch):
    path, reference = unbroken
    fljax.run(path, tmp_path, seed=1)

    def cramped(arrays, target, metadata):
        target.write_bytes(bytes(10_000))
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("safetensors.numpy.save_file", cramped)
        stopped = fljax_cli("run", path, "--out", tmp_path)
    assert stopped.returncode == 1
    assert "No space left on device" in stopped.stderr
    assert list(fljax.load(tmp_path).cells["status"]) == ["done", "incomplete"]
    assert set(fljax.run(path, tmp_path).cells["provenance"]) == {"original"}
    assert tiny.result_bits(tmp_path) == tiny.result_bits(reference)


def test_a_folder_that_cannot_be_written_is_refused(unbroken, tmp_path, fljax_cli):
    (tmp_path / "file").touch()
    refusal = fljax_cli("run", unbroken[0], "--out", tmp_path / "file" / "out")
    assert refusal.returncode == 2
    assert "cannot write results" in refusal.stderr


def test_a_newer_format_is_refused(unbroken, tmp_path):
    out = shutil.copytree(unbroken[1], tmp_path / "out")
    store.write_record(out / store.STUDY, {"format": store.FORMAT + 1})
    with pytest.raises(fljax.InputError, match="Upgrade fljax"):
        fljax.load(out)


def test_a_lease_excludes_others_until_it_lapses(tmp_path, monkeypatch):
    path = tmp_path / store.LEASE
    first, second = lease.Lease(path), lease.Lease(path)
    assert first.acquire()
    assert not second.acquire()
    monkeypatch.setattr(lease, "_machine", lambda: "another machine")
    assert not second.acquire()
    os.utime(path, (0, time.time() - lease.LAPSE_SECONDS - 1))
    assert second.acquire()
    with pytest.raises(lease.LeaseLost):
        first.confirm()
    first.release()
    second.confirm()
    second.release()
    assert not path.exists()


def start(path, out):
    return subprocess.Popen([sys.executable, "-m", "fljax", "run", path, "--out", out], stderr=subprocess.PIPE)


@pytest.mark.slow
def test_kill_9_and_a_second_run_on_the_folder_change_no_bit(tmp_path):
    path = tiny.study_file(tmp_path, **STATEFUL | {"rounds": 60, "matrix": {"seed": [1, 2, 3, 4]}})
    fljax.run(path, tmp_path / "reference")
    out = tmp_path / "out"
    for delay in (0.0, 0.13, 0.31):
        began, process = time.time(), start(path, out)
        while not any(
            folder.stat().st_mtime > began and (folder / store.CHECKPOINT).exists() for folder in out.glob("cells/*")
        ):
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(delay)
        process.kill()
        process.communicate()
    for process in [start(path, out), start(path, out)]:
        errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors
    assert tiny.result_bits(out) == tiny.result_bits(tmp_path / "reference")
    for record in out.glob("cells/*/provenance.json"):
        provenance = json.loads(record.read_text())
        assert provenance["class"] == "original"
        assert [attempt["outcome"] in ("done", "diverged") for attempt in provenance["attempts"]].count(True) == 1
