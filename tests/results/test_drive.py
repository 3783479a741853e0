"""Results on a stand-in for Google Drive, which counts the bytes that it trashes and delivers only some files."""

import itertools
import os
import shutil
import signal
import sys
import types
from pathlib import Path

import pytest

import fljax
from fljax import files
from fljax.results import drive, store
from tests import tiny

STUDY = {"rounds": 6, "server": {"optimizer": "fedavgm"}, "execution": {"checkpoint_seconds": 0, "devices": 1}}
watching = []


def audit(event, arguments):
    """Python reports every open, rename and removal here, however it is called."""
    writes = event == "open" and arguments[2] & os.O_CREAT
    if watching and (writes or event == "os.rename" or (event == "os.remove" and os.path.exists(arguments[0]))):
        watching[0].changing(arguments[event == "os.rename"])


sys.addaudithook(audit)


class Drive:
    def __init__(self, folder):
        self.mountpoint = folder / "drive"
        self.out = self.mountpoint / "MyDrive" / "study"
        self.changed, self.trashed, self.flushed = [], 0, []

    def changing(self, path):
        if isinstance(path, str | Path) and (path := Path(path)).is_relative_to(self.out):
            self.changed.append(path.name)
            self.trashed += path.stat().st_size if path.is_file() else 0

    def flush_and_unmount(self):
        self.flushed.append({path.name for path in self.out.rglob("*")})
        self.mountpoint.rename(self.mountpoint.with_name("cloud"))

    def mount(self, mountpoint):
        self.mountpoint.with_name("cloud").rename(mountpoint)


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    watching.append(Drive(tmp_path))
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(drive=watching[0]))
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "local"))
    yield watching[0]
    watching.clear()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return tiny.result_bits(fljax.run(tiny.study(**STUDY), tmp_path_factory.mktemp("reference")).path)


def run(out):
    return fljax.run(tiny.study(**STUDY), out)


def lose_the_runtime():
    shutil.rmtree(files.cache_dir() / "working")


def last_attempt(out):
    [path] = out.glob(f"cells/*/{store.PROVENANCE}")
    return store.read_record(path)["attempts"][-1]


def test_a_finished_cell_is_written_once_and_flushed(mounted, reference):
    assert list(run(mounted.out).cells["status"]) == ["done"]
    assert tiny.result_bits(mounted.out) == reference
    assert mounted.trashed <= 1  # the byte that shows that the folder can be written to
    assert [mounted.changed.count(name) for name in (store.MODEL, store.LOG, store.SUMMARY)] == [1, 1, 1]
    assert not {store.LEASE, store.CHECKPOINT} & set(mounted.changed)
    assert store.SUMMARY in mounted.flushed[0]
    assert not list(files.cache_dir().glob("working/*/cells/*"))
    run(mounted.out)
    assert mounted.trashed <= 2
    assert len(mounted.flushed) == 1


def test_an_interrupted_cell_resumes_on_another_runtime(mounted, reference, monkeypatch):
    with monkeypatch.context() as patch:
        calls = itertools.count()
        patch.setattr(drive._DriveClaim, "checkpointed", lambda _: next(calls) or os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run(mounted.out)
    assert store.CHECKPOINT in mounted.flushed[0]
    lose_the_runtime()
    run(mounted.out)
    assert last_attempt(mounted.out)["from_round"] > 0
    assert tiny.result_bits(mounted.out) == reference
    assert not list(mounted.out.rglob("checkpoint*"))


@pytest.mark.parametrize(("cells", "size", "uploads"), [(1, 1_000, 18), (1, 125e6, 6), (3, 125e6, 6)])
def test_three_hours_of_checkpoints_are_bounded_by_time_and_by_size(mounted, monkeypatch, cells, size, uploads):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(drive, "time", clock)
    monkeypatch.setattr(drive, "CHECKPOINT_BYTES_PER_HOUR", drive.CHECKPOINT_BYTES_PER_HOUR * 1_000 / size)
    folder = drive.open_store(mounted.out)
    claims = [folder.cell(str(number)).claim() for number in range(cells)]
    for minute in range(1, 181):
        clock.monotonic = lambda minute=minute: 60 * minute
        for claim in claims:
            (claim.folder.path / store.CHECKPOINT).write_bytes(bytes([minute]) * 1_000)
            claim.checkpointed()
    assert len(mounted.changed) == uploads
    assert mounted.trashed == 1_000 * (uploads - 2 * cells)
    for claim in claims:
        claim.release()


@pytest.mark.filterwarnings("ignore:Google Drive may still be uploading", "ignore:Cell .* starts again")
@pytest.mark.parametrize(
    ("late", "from_round"),
    [
        ([store.MODEL], 5),
        ([store.SUMMARY], 5),
        ([store.ROUNDS, store.CONFIG], 5),
        ([store.MODEL, store.CHECKPOINT], 4),
        ([store.MODEL, *drive.SLOTS], 0),
    ],
)
def test_a_cell_that_arrived_in_part_goes_on_from_what_is_whole(mounted, reference, monkeypatch, late, from_round):
    monkeypatch.setattr(drive, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(drive, "CHECKPOINT_BYTES_PER_HOUR", float("inf"))
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "google.colab")
        run(mounted.out)
    [cell] = mounted.out.glob("cells/*")
    for name in late:
        (cell / name).unlink()
    lose_the_runtime()
    assert not store.Store(mounted.out).cell(cell.name).settled()
    mounted.changed.clear()
    run(mounted.out)
    assert last_attempt(mounted.out)["from_round"] == from_round
    assert tiny.result_bits(mounted.out) == reference
    assert store.Store(mounted.out).cell(cell.name).settled()
    assert (cell / "attempts/1" / store.ROUNDS).exists() == (from_round == 0)
    assert mounted.changed.count(store.MODEL) == (store.MODEL in late)


def test_a_full_drive_loses_no_training(mounted, reference, monkeypatch):
    def full(source, target):
        raise OSError(28, "No space left on device", str(target))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        with pytest.warns(UserWarning, match="is only in"), pytest.raises(OSError, match="No space"):
            run(mounted.out)
    [summary] = files.cache_dir().rglob(store.SUMMARY)
    trained = summary.read_bytes()
    run(mounted.out)
    assert [path.read_bytes() for path in mounted.out.rglob(store.SUMMARY)] == [trained]
    assert tiny.result_bits(mounted.out) == reference


def test_a_cache_on_drive_holds_no_working_files(mounted, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(mounted.out / "cache"))
    assert files.local_cache_dir() == tmp_path / ".cache" / "fljax"


def test_a_prefix_and_a_shorter_cell_are_built_on_after_the_runtime_is_lost(mounted, tmp_path):
    study = tiny.study(**STUDY, start_from={"rounds": 2}, attack="badnets")
    fljax.run(study, mounted.out, rounds=4)
    lose_the_runtime()
    results = fljax.run(study, mounted.out)
    [cell] = results.cells["cell"]
    assert store.read_record(mounted.out / "cells" / cell / store.PROVENANCE)["attempts"][-1]["from_round"] == 4
    assert results.trigger(cell) is not None
    assert tiny.result_bits(fljax.run(study, tmp_path / "local").path).items() < tiny.result_bits(mounted.out).items()
