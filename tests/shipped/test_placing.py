"""A rule among shipped results: only its own cells train, and other settings are refused."""

import shutil

import jax
import pandas as pd
import pytest

import fljax
from fljax.report import standings
from fljax.results.store import Store
from fljax.shipped import summaries
from fljax.study import study as studies
from tests import tiny

RULES = ["oracle", "fedavg", {"name": "median", "label": "=median"}]
MINE = """
import jax.numpy as jnp
import fljax

@fljax.aggregator(flat=True)
def middle(updates):
    return jnp.median(updates, axis=0)
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    tune = {"clients.lr": [0.0001, 0.05], "under": {"attack": "sign_flip", "seed": 0}}
    matrix = {"aggregator": RULES, "attack": ["none", "sign_flip", "gaussian"], "seed": [1, 2]}
    path = tiny.study_file(runs, tune=tune, matrix=matrix).rename(runs / "board.yaml")
    results = fljax.run(path, tmp_path_factory.mktemp("results"))
    summaries.ship(results, runs / "shipped")
    return runs, results


@pytest.fixture
def runs(made, tmp_path, monkeypatch):
    folder = shutil.copytree(made[0], tmp_path / "runs")
    for module in (summaries, studies):
        monkeypatch.setattr(module, "runs_folder", lambda: folder)
    monkeypatch.chdir(tmp_path)
    return folder


def test_shipped_files_hold_the_results_and_how_they_were_made(made, runs):
    shipped, chosen = fljax.load_shipped("board"), made[1].cells.query("chosen").reset_index(drop=True)
    for column in ("cell", "aggregator", "attack", "seed", "status", "clients.lr"):
        assert shipped.cells[column].tolist() == chosen[column].tolist()
    pd.testing.assert_series_equal(shipped.cells["accuracy"], chosen["accuracy"], atol=1e-4)
    assert (len(shipped.trials), shipped.trials["accuracy"].count(), set(shipped.rounds["round"])) == (6, 0, {2})
    assert len(shipped.provenance["environments"]) == 1
    assert shipped.provenance["rules"]["=median"]["name"] == "median"


def test_one_command_trains_only_the_new_rule_and_ranks_it(runs, tmp_path, fljax_cli):
    (tmp_path / "mine.py").write_text(MINE)
    done = fljax_cli("place", "mine.py", "--on", "board")
    assert done.returncode == 0, done.stderr
    trained = fljax.load("results/placed_on_board", all=True).cells
    assert (set(trained["aggregator"]), len(trained)) == ({"middle"}, 2 + 6)
    table = pd.read_csv("results/placed_on_board/standings.csv", index_col="aggregator")
    assert table["source"].to_dict() == {
        "middle (yours)": "this run",
        **dict.fromkeys(["'=median", "fedavg", "oracle"], "shipped"),
    }
    figures = ["mean", "margin", "clean_cost"]
    assert table.loc["middle (yours)", figures].tolist() == pytest.approx(table.loc["'=median", figures], abs=1e-3)
    assert f"{table.loc['middle (yours)', 'attack']} hurts it most" in done.stdout
    assert "; 6 more follow" in done.stderr


def test_what_is_left_out_is_left_out_for_every_rule(runs):
    table = fljax.place("median", on="board", attack=["none", "gaussian"], seed=1).set_index("aggregator")
    expected = standings(fljax.load_shipped("board").cells.query("attack != 'sign_flip' and seed == 1"))
    assert table.loc[expected["aggregator"], "mean"].tolist() == expected["mean"].tolist()
    assert set(table["attack"]) == {"gaussian"}
    assert table.loc["median (yours)", "mean"] == pytest.approx(table.loc["=median", "mean"], abs=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["median", "rounds=4"], "rounds differs: it is 4 here, and 3 there"),
        (["median", "clients.lr=0.5"], "clients.lr differs"),
        (["median", "clients.lr=0.05"], "it tries 0.05 here, and 0.0001, 0.05 there"),
        (["{name: median, clients.lr: 0.05}"], "sets it, and the other rules had it chosen"),
        (["median", "tune.under.seed=1"], "tuning of under.seed differs"),
        (["median", "tune.under.attack=gaussian"], "tuning of under.attack differs"),
        (["median", "tune=null", "clients.lr=0.05"], "it tries nothing here"),
        (["trimmed_mean", "tune.aggregator.f=[0, 1]"], "tuning of aggregator.f differs"),
        (["median", "exclude=[{attack: sign_flip}]"], "some trials of median on tiny are left out"),
        (["median", "clients.momentum=0"], "it is 0.0 here, and the default there"),
        (["median", "clients.batch_size=64"], "it is the default here, and 16 there"),
        (["{name: median, clients.epochs: 2}"], "clients.epochs differs"),
        (["median", "seed=3"], "seed differs"),
        (["median", "seed=0"], "has no cell like"),
        (["median", "attack.scale=9"], "attack differs"),
        (["median", "dataset.test_size=40"], "The data, or the way it is read"),
        (["trimmed_mean", "aggregator.f=[0, 1]"], "no axis aggregator.f"),
        (["median", "aggregator=krum"], "the first argument"),
        (["median", "attack=none"], "keep at least one attack"),
        (["medain"], "Did you mean 'median'"),
    ],
)
def test_other_settings_are_refused_before_training(runs, tmp_path, fljax_cli, words, message):
    refusal = fljax_cli("place", *words, "--on", "board")
    assert refusal.returncode == 2
    assert message in refusal.stderr
    assert not (tmp_path / "results").exists()


def test_another_engine_other_jax_settings_and_edited_files_are_refused(runs, monkeypatch):
    with jax.default_matmul_precision("highest"), pytest.raises(fljax.InputError, match="JAX's own settings"):
        fljax.place("median", on="board")
    monkeypatch.setattr("fljax.engine.REVISION", -1)
    with pytest.raises(fljax.InputError, match="trains differently"):
        fljax.place("median", on="board")
    with pytest.raises(fljax.InputError, match="Did you mean 'board'"):
        fljax.place("median", on="bord")
    (runs / "shipped" / "board.csv.gz").write_bytes(b"")
    with pytest.raises(fljax.InputError, match=r"board\.csv\.gz is missing or was edited"):
        fljax.load_shipped("board")


def test_an_unfinished_study_is_not_shipped(made, tmp_path):
    folder = shutil.copytree(made[1].path, tmp_path / "results")
    cell = Store(folder).cell(made[1].cells["cell"].iloc[-1])
    cell.unseal()
    shutil.rmtree(cell.path)
    with pytest.raises(fljax.InputError, match=f"cell {cell.id} has no result"):
        summaries.ship(fljax.load(folder), tmp_path / "shipped")


def test_one_rule_is_shipped_again_and_the_others_stay(runs, tmp_path):
    before = fljax.load_shipped("board")
    summaries.ship(fljax.run("board", tmp_path / "again", aggregator=["fedavg", "krum"]), runs / "shipped", True)
    after = fljax.load_shipped("board")
    assert list(after.cells["aggregator"].unique()) == list(after.provenance["rules"])
    assert list(after.provenance["rules"]) == ["oracle", "fedavg", "=median", "krum"]
    for name in ("cells", "trials", "rounds"):
        old, new = (
            getattr(own, name).set_index("cell").drop(columns="seconds", errors="ignore") for own in (before, after)
        )
        pd.testing.assert_frame_equal(new.loc[old.index], old, atol=1e-3, check_dtype=False)
    assert len(after.cells) == 24

    longer = fljax.run("board", tmp_path / "longer", aggregator="fedavg", rounds=7)
    with pytest.raises(fljax.InputError, match="rounds differs"):
        summaries.ship(longer, runs / "shipped", keep_others=True)
    assert fljax.load_shipped("board").provenance == after.provenance
