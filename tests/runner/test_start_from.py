"""Cells that begin from a trained model: a clean prefix that they share, or a stored one."""

import json
import shutil
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import fljax
from fljax.errors import InputError
from fljax.runner.reuse.prefix import prefixes
from fljax.study.study import load_study
from tests import kinds, tiny
from tests.runner.test_cluster import StandIn, on_stand_in
from tests.runner.test_recovery import interrupt_in_round

TWELVE = {"aggregator": ["fedavg", "trimmed_mean"], "attack": ["none", "sign_flip", "badnets"], "server.f": [1, 2]}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A folder with the tiny study's clean FedAvg cell of 4 rounds, and that cell's own folder."""
    results = fljax.run(tiny.study(rounds=4, eval={}), tmp_path_factory.mktemp("clean"))
    return results, results.path / "cells" / results.cells["cell"][0]


def test_twelve_cells_train_their_prefix_once(tmp_path, fljax_cli, rounds_trained):
    path, out = tiny.study_file(tmp_path, start_from={"rounds": 20}, rounds=2, matrix=TWELVE), tmp_path / "out"
    assert fljax_cli("run", path, "--out", out).returncode == 0
    assert rounds_trained == [*range(1, 21), *[1, 2] * 12]
    assert list(fljax.load(out).cells["status"]) == ["done"] * 12
    fljax.run(path, out, attack="gaussian", aggregator="fedavg", **{"server.f": 1})
    assert len(rounds_trained) == 44 + 2
    planned = fljax_cli("plan", path).stdout
    assert "12 cells, 44 rounds in all" in planned
    assert "Clean prefixes: 1, of 20 rounds" in planned


def test_a_prefix_its_cell_and_its_file_are_the_same_start(clean, tmp_path, fljax_cli):
    results, folder = clean
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(tensors, tmp_path / "plain.safetensors")
    starts = [{"rounds": 4}, str(folder), "plain.safetensors", {"rounds": 0}]
    path = tiny.study_file(tmp_path, attack="sign_flip", matrix={"start_from": starts})
    *warm, cold = fljax.run(path, tmp_path / "out").cells["loss"]
    assert len(set(warm)) == 1
    assert cold == fljax.run(tiny.study(attack="sign_flip"), tmp_path / "cold").cells["loss"][0] != warm[0]
    assert "5 replayed to the bit" in fljax_cli("verify", tmp_path / "out", "--replay").stdout
    shutil.rmtree(tmp_path / "out" / "cells" / folder.name)
    assert "4 replayed to the bit" in fljax_cli("verify", tmp_path / "out", "--replay").stdout
    assert fljax.load(tmp_path / "out", all=True).cells["start_from"].nunique() == 4
    for start in starts[:2]:
        federation = fljax.federation(tiny.study(start_from=start))
        chex.assert_trees_all_equal(federation.params(federation.init()), results.model(folder.name).params)
        assert federation.structure.warm


def count_prefixes(**changes):
    return len(prefixes(load_study(tiny.study(**{"start_from": {"rounds": 2}} | changes)).cells))


def test_what_a_prefix_depends_on():
    matrix = {"attackers.fraction": [0.2, 0.4], "server.optimizer": ["sgd", "fedavgm"], "eval.every": [1, 2]}
    assert count_prefixes(matrix=matrix | {"clients.algorithm": ["sgd", "fedprox"], "rounds": [1, 2]}) == 1
    assert count_prefixes(matrix={"seed": [1, 2], "partition.alpha": [1, 2], "clients.lr": [0.1, 0.2]}) == 8
    rules = ["median", {"name": "fedavg", "clients.epochs": 2}]
    assert count_prefixes(matrix={"aggregator": rules}, tune={"clients.lr": [0.1, 0.2]}) == 1
    assert count_prefixes(matrix={"clients.lr": [0.1, 0.2]}, start_from={"rounds": 2, "clients": {"lr": 0.1}}) == 1


def test_a_files_content_names_the_cell_and_its_path_does_not(clean, tmp_path):
    def name(file):
        return load_study(tiny.study(start_from=file)).cells[0].id

    copy = shutil.copy(clean[1] / "model.safetensors", tmp_path / "copy")
    assert name(copy) == name(clean[1])
    safetensors.numpy.save_file(jax.tree.map(lambda x: x + 1, safetensors.numpy.load_file(copy)), copy)
    assert name(copy) != name(clean[1])


def test_a_start_that_does_not_fit_is_refused_before_training(clean, tmp_path):
    stored = clean[1] / "model.safetensors"
    tensors = safetensors.numpy.load_file(stored)
    safetensors.numpy.save_file(jax.tree.map(lambda x: x * np.nan, tensors), tmp_path / "nan")
    safetensors.numpy.save_file(tensors | {"more": np.ones(2)}, tmp_path / "more")
    (tmp_path / "cut").write_bytes(stored.read_bytes()[:-4])
    (tmp_path / "edited").write_bytes(stored.read_bytes()[:-4] + bytes(4))
    for changes, message in [
        ({"start_from": stored, "model": tiny.Normed}, "holds another model"),
        ({"start_from": tmp_path / "more"}, r"name more it has one of shape \(2,\), and this has none"),
        ({"start_from": tmp_path / "nan"}, "not finite"),
        ({"start_from": tmp_path / "cut"}, "cannot be read"),
        ({"start_from": tmp_path / "edited"}, "edited"),
        ({"start_from": tmp_path / "absent"}, "does not exist"),
        ({"start_from": clean[0].path}, "Give a done cell's folder"),
        ({"start_from": 20}, "must be {rounds: N}"),
        ({"start_from": {"round": 2}}, "Did you mean 'rounds'"),
        ({"start_from": {"rounds": -1}}, "greater than or equal to 0"),
        ({"start_from": {"rounds": 2, "clients.total": 9}}, "who holds which examples"),
    ]:
        with pytest.raises(fljax.InputError, match=f"start_from: .*{message}"):
            fljax.run(tiny.study(**changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_prefix_that_diverges_fails_its_cells_and_says_so(tmp_path):
    study = tiny.study(start_from={"rounds": 2, "clients.lr": 1e20})
    [error] = fljax.run(study, tmp_path).errors().values()
    assert "the clean prefix of 2 rounds" in error
    assert "diverged" in error
    with pytest.raises(fljax.InputError, match="the clean prefix of 2 rounds diverged"):
        fljax.federation(study)


def test_a_prefix_resumes_and_is_shared_among_workers(tmp_path, fljax_cli, monkeypatch, rounds_trained):
    path = tiny.study_file(tmp_path, start_from={"rounds": 5}, rounds=1, matrix={"attack": ["none", "sign_flip"]})
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 4)
        assert fljax_cli("run", path, "--out", tmp_path / "out").returncode == 130
    assert on_stand_in(StandIn(CPU=1), load_study(path), tmp_path / "out", monkeypatch) == []
    assert rounds_trained == [1, 2, 3, 4, 5, 1, 1]
    fljax.run(path, tmp_path / "unbroken")
    assert tiny.result_bits(tmp_path / "out") == tiny.result_bits(tmp_path / "unbroken")


@pytest.mark.slow
def test_two_shards_at_once_train_the_prefix_once(tmp_path):
    path = tiny.study_file(tmp_path, start_from={"rounds": 200}, matrix={"attack": ["none", "sign_flip"]})
    command = [sys.executable, "-m", "fljax", "run", path, "--out", tmp_path / "out", "--shard"]
    assert [process.wait(240) for process in [subprocess.Popen([*command, f"{n}/2"]) for n in (0, 1)]] == [0, 0]
    records = [json.loads(file.read_text()) for file in tmp_path.glob("out/cells/*/provenance.json")]
    assert [[attempt["outcome"] for attempt in record["attempts"]] for record in records] == [["done"]] * 3


def trained_on_a_file(folder, kind):
    study = kinds.study(folder, kind, rounds=3)
    results = fljax.run(study, folder / "first")
    return study | {"start_from": str(results.path / "cells" / results.cells["cell"][0])}


@pytest.mark.parametrize("kind", ["table", "text"])
def test_other_data_is_encoded_as_the_start_was(tmp_path, kind):
    study = trained_on_a_file(tmp_path, kind)
    others = kinds.table().assign(dose=lambda rows: rows["dose"] + 30, ward="west")
    others = others if kind == "table" else kinds.reviews().assign(review=lambda rows: "so so " + rows["review"])
    others.to_csv(path := tmp_path / "others.csv", index=False)
    first, warm, cold = (
        load_study(study, changes).cells[0].source.dataset.form.notes()
        for changes in (
            {"start_from": None},
            {"dataset.name": str(path)},
            {"dataset.name": str(path), "start_from": None},
        )
    )
    assert first == warm != cold


def test_a_start_that_has_trained_on_the_test_rows_is_refused(tmp_path):
    study = trained_on_a_file(tmp_path, "table")
    assert list(fljax.run(study, tmp_path / "same", rounds=1).cells["status"]) == ["done"]
    kinds.table().sort_values("age").to_csv(study["dataset"]["name"], index=False)
    with pytest.raises(InputError, match="among this cell's test examples"):
        fljax.run(study, tmp_path / "sorted")
