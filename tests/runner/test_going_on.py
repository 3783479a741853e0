"""More rounds, or fewer evaluations, from a stored cell."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import fljax
from fljax.results import store
from fljax.study.study import load_study
from tests import tiny
from tests.runner.test_cluster import StandIn, on_stand_in
from tests.runner.test_recovery import interrupt_in_round


@fljax.attack(flat=True, init=lambda updates: jnp.zeros(updates.shape[1]), version=1)
def drift(updates, *, state):
    fljax.record("drift", jnp.linalg.norm(state))
    return fljax.Attacked(updates - state, state + updates.mean(axis=0))


STATEFUL = {
    "aggregator": "foolsgold",
    "attack": {"name": "badnets", "then": drift},
    "attackers": {"stop": 7},
    "clients": {"algorithm": "scaffold", "schedule": "exponential"},
    "server": {"optimizer": "fedavgm"},
    "execution": {"floors": False},
}


def files(results):
    """The content of all that the last study's one cell says of its training."""
    folder, left = results.path / "cells" / results.cells["cell"].item(), (store.PROVENANCE, store.LOG, store.SUMMARY)
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in left}


def test_ten_rounds_after_five_train_five_and_give_the_same_bits(tmp_path, rounds_trained, capsys):
    short = fljax.run(tiny.study(**STATEFUL), tmp_path / "out", rounds=5)
    before = files(short)
    longer = fljax.run(tiny.study(**STATEFUL), tmp_path / "out", rounds=10)
    assert rounds_trained == list(range(1, 11))
    assert "Going on after round 5 of a stored cell, with 5 to train" in capsys.readouterr().err
    fresh = fljax.run(tiny.study(**STATEFUL), tmp_path / "fresh", rounds=10)
    assert files(longer) == files(fresh)
    for table in ("cells", "rounds", "clients"):
        pd.testing.assert_frame_equal(getattr(longer, table), getattr(fresh, table), check_exact=True)
    assert longer.clients["drift"].nunique() == 10
    assert files(short) == before
    assert list(fljax.load(tmp_path / "out", all=True).cells["rounds_planned"]) == [5, 10]
    attempts = store.read_record(longer.path / "cells" / longer.cells["cell"][0] / store.PROVENANCE)["attempts"]
    assert [(own.get("cell"), own["from_round"]) for own in attempts] == [(short.cells["cell"][0], 0), (None, 5)]


@pytest.mark.parametrize(("rounds", "every"), [(5, 4), (7, 2), (7, 6)])
def test_evaluations_that_are_stored_are_not_trained_for(tmp_path, rounds_trained, rounds, every):
    study = tiny.study(rounds=rounds, eval={"every": every}, attack="badnets", execution={"floors": False})
    fljax.run(study, tmp_path / "out", rounds=5, eval={"every": 2})
    changed = fljax.run(study, tmp_path / "out")
    assert rounds_trained == list(range(1, rounds + 1))
    assert files(changed) == files(fljax.run(study, tmp_path / "fresh"))


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (["clients.schedule=cosine"], ["clients.schedule=cosine", "rounds=4"], "a rate that depends on `rounds`"),
        ([], ["eval.every=1"], "evaluated every 2 rounds, and the models in between were not kept"),
        (["execution.keep_state=false"], ["rounds=4"], "pruned or not kept"),
        (["clients.lr=1e20"], ["clients.lr=1e20", "rounds=4"], "it diverged"),
    ],
)
def test_a_cell_that_cannot_go_on_says_why(tmp_path, fljax_cli, rounds_trained, first, second, reason):
    command = "run", tiny.study_file(tmp_path), "--out", tmp_path / "out"
    fljax_cli(*command, *first)
    assert reason in fljax_cli(*command, *second).stderr
    assert rounds_trained.count(1) == 2


def test_the_kept_state_is_planned_and_pruned(tmp_path, fljax_cli, monkeypatch):
    path = tiny.study_file(tmp_path, matrix={"aggregator": ["fedavg", "foolsgold"]})
    results = fljax.run(path, tmp_path / "out")
    size = sum(file.stat().st_size for file in results.path.glob(f"cells/*/{store.STATE}")) / 1e6
    assert size > 0.5
    assert f"{size:.1f} MB, and a copy of the history, for 2 of 2 cells" in fljax_cli("plan", path).stdout
    assert f"2 cells, {size:.2f} MB" in fljax_cli("prune", results.path).stdout
    assert fljax_cli("verify", results.path).returncode == 0
    monkeypatch.setattr("fljax.study.execution.KEPT_MB", 0.1)
    assert "for 1 of 2 cells" in fljax_cli("plan", path).stdout
    assert "for 2 of 2 cells" in fljax_cli("plan", path, "execution.keep_state=true").stdout
    fljax.run(path, results.path, rounds=4)
    assert len(list(results.path.glob(f"cells/*/{store.STATE}"))) == 1


def test_a_damaged_state_is_not_used(tmp_path):
    fljax.run(tiny.study(), tmp_path / "out")
    [state] = tmp_path.glob(f"out/cells/*/{store.STATE}")
    state.write_bytes(state.read_bytes().replace(b"round", b"rounb", 3))
    with pytest.warns(UserWarning, match="trains from round 1, not from .*state.safetensors is truncated, edited"):
        longer = fljax.run(tiny.study(rounds=4), tmp_path / "out")
    assert files(longer) == files(fljax.run(tiny.study(rounds=4), tmp_path / "fresh"))


def test_going_on_survives_ctrl_c_and_works_on_workers(tmp_path, fljax_cli, monkeypatch, rounds_trained):
    path, out = tiny.study_file(tmp_path, aggregator="foolsgold"), tmp_path / "out"
    fljax.run(path, out)
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 6)
        assert fljax_cli("run", path, "rounds=7", "--out", out).returncode == 130
    fljax.run(path, out, rounds=7)
    assert on_stand_in(StandIn(CPU=1), load_study(path, {"rounds": 9}), out, monkeypatch) == []
    assert rounds_trained == list(range(1, 10))
    assert "3 replayed to the bit" in fljax_cli("verify", out, "--replay").stdout


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "attack"), [({"drop": ["review"]}, "feature"), ({"text": "review"}, "word")])
def test_tables_and_text_start_warm_and_go_on_among_workers(tmp_path, monkeypatch, rounds_trained, keys, attack):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 400)
    reviews = [" ".join([("dull", "fine")[label], *rng.choice(list("abcdefgh"), 5)]) for label in labels]
    table = pd.DataFrame({f"x{n}": labels + rng.normal(size=400) for n in range(6)} | {"review": reviews, "y": labels})
    table.to_csv(tmp_path / "rows.csv", index=False)
    dataset = {"name": tmp_path / "rows.csv", "label": "y", **keys}
    study = tiny.study(dataset=dataset, attack=f"{attack}_trigger", start_from={"rounds": 2})
    for rounds in (1, 2):
        assert on_stand_in(StandIn(CPU=1), load_study(study, {"rounds": rounds}), tmp_path / "out", monkeypatch) == []
    assert rounds_trained == [1, 2, 1, 2]
    results = fljax.load(tmp_path / "out")
    clean, stamped = results.trigger(results.cells["cell"].item())
    assert isinstance(clean[0], str)
    assert clean != stamped
    assert files(results) == files(fljax.run(study, tmp_path / "fresh", rounds=2))
