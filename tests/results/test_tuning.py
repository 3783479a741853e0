"""Choosing among candidates, and keeping the others' test figures out of sight."""

import io
import logging

import jax
import numpy as np
import pandas as pd
import pytest

import fljax
from fljax.results import store
from fljax.results.tuning import Trial, choose
from fljax.study.study import load_study
from tests import tiny
from tests.engine.test_federation import compilations

MATRIX = {"aggregator": ["fedavg", "median", "trimmed_mean"], "attack": ["none", "sign_flip"], "seed": [1, 2]}
TUNE = {"clients.lr": [0.0001, 0.05]}


def trials(scores, **axes):
    """From `{rate: {attack: an accuracy or a status for each seed}}`."""
    for rate, attacks in scores.items():
        for attack, seeds in attacks.items():
            labels = {"dataset": "d", "model": "m", "aggregator": "a", "attack": attack}
            for seed, score in enumerate(seeds):
                entry = {"cell": f"{rate} {attack} {seed}", "labels": labels, "axes": axes, "tuned": {"lr": rate}}
                yield Trial(
                    entry, {"status": score} if isinstance(score, str) else {"status": "done", "val_accuracy": score}
                )


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({1: {"a": [0.9], "b": [0.4]}, 2: {"a": [0.5], "b": [0.5]}, 3: {"a": [0.1], "b": [1]}}, (2, 0.5, False, True)),
        ({1: {"a": [0.5, 0.5]}, 2: {"a": [0.25, 1]}}, (2, 0.625, True, True)),
        ({1: {"a": [0.5], "b": [0.5]}, 2: {"a": [0.5], "b": [0.6]}}, (2, 0.5, True, True)),
        ({"x": {"a": [0.5]}, "y": {"a": [0.5]}}, ("x", 0.5, False, True)),
        ({1: {"a": [1, 1, "diverged"]}, 2: {"a": [0.25, 0.25, 0.25]}}, (2, 0.25, True, True)),
        ({1: {"a": [1], "b": ["failed"]}, 2: {"a": [0.5], "b": [0.5]}}, (2, 0.5, True, False)),
        ({1: {"a": [1]}, 2: {"a": [0.5], "b": [0.5]}}, (2, 0.5, True, False)),
    ],
)
def test_the_best_worst_case_wins_among_those_that_finished(scores, expected):
    lost, table = choose(list(trials(scores)), [])
    assert tuple(table.loc[0, ["value", "val_accuracy", "at_edge", "complete"]]) == expected
    assert {cell.split()[0] for cell in lost} == {str(rate) for rate in scores if rate != expected[0]}


@pytest.mark.parametrize(("axis", "values"), [("partition.alpha", [1, 2]), ("attackers.fraction", [2])])
def test_a_choice_is_made_for_each_setting_that_a_server_knows(axis, values):
    easy, hard = {1: {"a": [0.9]}, 2: {"a": [0.8]}}, {1: {"a": [0.1]}, 2: {"a": [0.2]}}
    assert list(choose([*trials(easy, **{axis: 0.1}), *trials(hard, **{axis: 0.4})], [axis])[1]["value"]) == values


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    return fljax.run(tiny.study_file(folder, matrix=MATRIX, tune=TUNE), folder / "out")


def test_each_rule_keeps_its_best_candidate_in_one_table(tuned, tmp_path):
    cells = tuned.cells
    means = cells.groupby(["aggregator", "clients.lr", "attack"])["val_accuracy"].mean()
    worst = means.groupby(["aggregator", "clients.lr"]).min().unstack()
    assert list(tuned.tuning["value"]) == list(worst.idxmax(axis=1)) == [0.05] * 3
    assert list(tuned.tuning["val_accuracy"]) == pytest.approx(list(worst.max(axis=1)))
    assert list(cells["chosen"]) == list(cells["clients.lr"] == 0.05)
    [(_, table)] = fljax.report.headline(tuned.data())
    [(_, untuned)] = fljax.report.headline(fljax.run(tiny.study(matrix=MATRIX), tmp_path).data())
    assert len(table) == 3
    pd.testing.assert_frame_equal(table, untuned)


@pytest.mark.parametrize("flags", [[], ["--all"]])
def test_no_way_of_reading_shows_the_test_figures_of_the_others(tuned, tmp_path, fljax_cli, flags):
    data = fljax.load(tuned.path, all=bool(flags)).data()
    assert data.axes == []
    assert set(data.cells["cell"]) == set(data.rounds["cell"]) == set(tuned.cells.query("chosen")["cell"])
    for more in (["--rounds"], []):
        text = fljax_cli("export", tuned.path, *flags, *more).stdout
        others = pd.read_csv(io.StringIO(text)).query("not chosen")
        assert others[["accuracy", "loss", "asr"]].isna().all(axis=None)
        assert others.groupby("cell")["val_accuracy"].count().min() > 0
    (tmp_path / "cells.csv").write_text(text)
    assert "Imported 12 cells" in fljax_cli("import", tmp_path / "cells.csv", "--out", tmp_path / "copy").stdout
    assert fljax.load(tmp_path / "copy").axes == []


def test_scrambled_test_labels_change_no_choice(tuned, tmp_path, fljax_cli):
    path, arrays = tiny.study_file(tmp_path, matrix=MATRIX, tune=TUNE), tiny.arrays()
    np.savez(tmp_path / "tiny.npz", **arrays | {"y_test": np.random.default_rng(0).permutation(arrays["y_test"])})
    assert ": accuracy" not in fljax_cli("run", path, "--out", tmp_path / "out").stderr
    scrambled = fljax.load(tmp_path / "out")
    assert scrambled.cells["accuracy"].max() < 0.5 < tuned.cells["accuracy"].max()
    pd.testing.assert_frame_equal(scrambled.tuning, tuned.tuning)


@pytest.mark.slow
def test_the_report_has_one_accuracy_table_with_pairs_and_ranks(tuned):
    tables = tuned.report().parent / "tables"
    assert [len(pd.read_csv(path)["aggregator"].unique()) for path in tables.glob("accuracy*.csv")] == [3]
    assert all(len(list(tables.glob(f"{name}*.csv"))) for name in ("pairwise", "ranks", "tuning"))


@pytest.mark.slow
def test_candidates_share_lanes_and_one_compilation_and_a_diverged_one_loses(tmp_path, caplog):
    jax.clear_caches()
    study = tiny.study(tune={"clients.lr": [1e20, 0.001, 0.002]}, execution={"cells": 3, "lanes": 15, "devices": 1})
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        cells = fljax.run(study, tmp_path).cells
    assert [compilations(caplog, name) for name in ("device_loop", "aggregation")] == [1, 1]
    assert (cells["status"][0], cells["chosen"][0], cells["chosen"].sum()) == ("diverged", False, 1)


@pytest.mark.slow
def test_a_cell_measured_on_other_validation_data_or_on_none_is_no_candidate(tmp_path):
    def study(count, **more):
        arrays = tiny.arrays()
        validation = {"x_val": arrays["x_test"][:count] ^ 1, "y_val": arrays["y_test"][:count]}
        np.savez(tmp_path / "own.npz", **arrays, **validation)
        return tiny.study(dataset=tmp_path / "own.npz", **more)

    tune = {"clients.lr": [0.05]}
    folder = store.Store(tmp_path / "out").cell(fljax.run(study(20, tune=tune), tmp_path / "out").cells["cell"][0])
    with pytest.raises(fljax.InputError, match="not measured on this validation data"):
        fljax.run(study(30, tune=tune), tmp_path / "out")
    with pytest.warns(UserWarning, match="not measured on this validation data"):
        fljax.run(study(30), tmp_path / "out")
    folder.seal({key: value for key, value in folder.summary().items() if key != "validation"})
    with pytest.raises(fljax.InputError, match="cannot be candidates"):
        fljax.run(tiny.study(tune=tune), tmp_path / "out")


def under(trials, **changes):
    matrix = {"aggregator": ["fedavg", {"name": "median", "clients.lr": 0.01}], "attack": ["none", "sign_flip"]}
    return tiny.study(tune=TUNE | {"under": trials}, matrix=matrix | {"seed": [1, 2]}, **changes)


@pytest.mark.parametrize(("seed", "trained"), [(0, 2 + 8), (1, 1 + 8)])
def test_under_tries_the_candidates_on_a_few_cells_and_trains_only_the_winner_on_the_rest(tmp_path, seed, trained):
    study = under({"attack": "none", "seed": seed})
    results = fljax.run(study, tmp_path)
    assert len(list(tmp_path.glob("cells/*"))) == len(results.cells) == trained
    assert results.tuning[["aggregator", "value", "complete"]].to_numpy().tolist() == [["fedavg", 0.05, True]]
    shown = results.data().cells
    assert (len(shown), set(shown["seed"]), set(shown["status"])) == (8, {1, 2}, {"done"})
    plain = load_study({**study, "tune": None}, {"aggregator": "fedavg"}).cells
    assert set(shown.query("aggregator == 'fedavg'")["cell"]) == {cell.id for cell in plain}
    bits = tiny.result_bits(tmp_path)
    for again in (fljax.run(study, tmp_path), fljax.run(study, tmp_path, seed=2), fljax.load(tmp_path)):
        pd.testing.assert_frame_equal(again.cells, results.cells)
    assert tiny.result_bits(tmp_path) == bits


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (under({"rounds": 1}), "under: takes `attack` and `seed`"),
        (under(["none"]), "under: takes `attack` and `seed`"),
        (under({"seed": []}), "tune: under: seed has no values"),
        (under({"attack": "sign_flop"}), "Did you mean 'sign_flip'"),
        (under({"seed": 0}) | {"tune": {"under": {"seed": 0}}}, "nothing to tune"),
        (under({"seed": 0}, exclude=[{"clients.lr": 0.05}]), "cannot name the tuned key clients.lr"),
        (under({"attack": "none"}, exclude=[{"aggregator": "fedavg", "attack": "none"}]), "leaves no trial"),
    ],
)
def test_a_bad_under_is_refused_before_training(tmp_path, study, message):
    with pytest.raises(fljax.InputError, match=message):
        fljax.run(study, tmp_path)
    assert not list(tmp_path.glob("cells/*"))


def test_an_exclusion_may_match_trials_alone():
    study = under({"attack": ["gaussian"], "seed": [0, 9]}, exclude=[{"attack": "gaussian", "seed": 9}])
    assert {cell.labels["seed"] for cell in load_study(study).cells if cell.labels["attack"] == "gaussian"} == {0}
