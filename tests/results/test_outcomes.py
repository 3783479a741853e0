"""Verdicts, recorded values, lifespans and triggers."""

import io
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import fljax
from fljax.columns import FIGURES
from fljax.results import outcomes, store
from fljax.results.attempt import Attempt
from tests import tiny
from tests.results.test_results import STORED
from tests.runner.test_recovery import interrupt_in_round

ODD = '=score, "é" <b>'
WINDOW = {"attack": "badnets", "attackers": {"stop": 3}, "rounds": 8, "eval": {"every": 1}}


def test_rates_of_detection_equal_a_count_and_are_empty_without_a_verdict(tmp_path, fljax_cli):
    matrix = {"aggregator": ["multi_krum", "median"], "attack": [{"name": "sign_flip", "scale": 0.3}, "none"]}
    results = fljax.run(tiny.study(matrix=matrix, rounds=8, attackers={"start": 3}), tmp_path)
    clients, (krum, clean, *medians) = results.clients, results.cells.itertuples()
    assert ",".join(clients) == "cell,round,client,malicious,weight,rejected,update_norm"
    assert len(clients) == 4 * 8 * 5
    assert (clients["update_norm"] > 0).all()
    rows = list(clients[clients["cell"] == krum.cell].itertuples())
    caught = sum(row.rejected for row in rows if row.malicious)
    wronged = sum(row.rejected for row in rows if row.round >= 3 and not row.malicious)
    assert (krum.tpr, krum.fpr, krum.clean_fpr) == (caught / 6, wronged / 24, 1 / 5)
    assert caught + wronged == 6
    assert np.isnan([clean.tpr, clean.fpr]).all()
    assert clean.clean_fpr == 1 / 5
    for median in medians:
        assert np.isnan([median.tpr, median.fpr, median.clean_fpr]).all()
        assert clients.loc[clients["cell"] == median.cell, "rejected"].isna().all()
    exported = pd.read_csv(io.StringIO(fljax_cli("export", tmp_path, "--clients").stdout), dtype={"cell": str})
    pd.testing.assert_frame_equal(exported.astype(clients.dtypes), clients)


def test_rounds_without_an_attacker_are_counted_apart():
    rows = [[1, 1, 0.0, np.nan], [1, 0, 1.0, np.nan], [2, 1, 0.0, 0], [2, 0, 0.5, 1], [3, 0, 0.0, np.nan]]
    table = pd.DataFrame(rows, columns=["round", "malicious", "weight", "rejected"])
    assert outcomes.detection(table) == {"tpr": 0.5, "fpr": 0.5, "clean_fpr": 1.0}


@fljax.aggregator(flat=True, version=1)
def judge(updates):
    norms = jnp.linalg.norm(updates, axis=1)
    fljax.record(ODD, norms)
    fljax.record("largest", norms.max())
    fljax.record("rejected", norms == norms.max())
    return jnp.median(updates, axis=0)


def test_records_survive_a_resume(tmp_path, monkeypatch, fljax_cli):
    study = tiny.study(aggregator=judge, attack={"name": "sign_flip", "scale": 9})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in_round(patch, 3)
        fljax.run(study, tmp_path / "out")
    assert list(fljax.load(tmp_path / "out").clients["round"].unique()) == [1, 2]
    resumed = fljax.run(study, tmp_path / "out")
    clients = resumed.clients
    pd.testing.assert_frame_equal(clients, fljax.run(study, tmp_path / "unbroken").clients, check_exact=True)
    np.testing.assert_allclose(clients[ODD], clients["update_norm"], rtol=1e-5)
    assert list(clients["largest"]) == list(clients.groupby("round")[ODD].transform("max"))
    assert list(clients["rejected"]) == list(clients[ODD] == clients["largest"])
    assert resumed.cells["tpr"].item() == clients.query("malicious")["rejected"].mean()
    assert f"'{ODD}" in pd.read_csv(io.StringIO(fljax_cli("export", resumed.path, "--clients").stdout))


def test_an_older_result_tells_what_its_weights_and_rounds_do(tmp_path):
    folder = store.Store(shutil.copytree(STORED / "results", tmp_path / "out")).cell("4082031557059147")
    weights = pd.read_csv(folder.path / store.WEIGHTS)
    weights.loc[weights.index[weights["malicious"] == 1][0], "weight"] = 0
    weights.to_csv(folder.path / store.WEIGHTS, index=False)
    folder.seal(folder.summary())
    results = fljax.load(tmp_path / "out")
    cell = results.cells.set_index("cell").loc[folder.id]
    assert (cell["tpr"], cell["fpr"], cell["peak_asr"]) == (1 / 3, 0, 0.033333)
    assert results.clients["update_norm"].isna().all()
    assert results.trigger(folder.id) is None
    assert list(results.data().facts.loc[folder.id, ["attack_start", "attack_every", "eval_every"]]) == [1, 1, 2]


@pytest.mark.parametrize(
    ("asr", "stop", "expected"),
    [
        ({1: 1.0, 2: 0.7, 3: 0.9, 4: 0.5, 5: 0.4, 6: 0.3}, 3, (0.9, 1, False)),
        ({2: 0.9, 3: 0.4, 4: 0.9, 5: 0.8, 6: 0.3}, 3, (0.9, 2, False)),
        ({2: 0.6, 4: 0.7, 6: 0.6}, 3, (0.7, 3, True)),
        ({2: 0.6, 4: 0.1, 6: 0.6}, 3, (0.6, 3, True)),
        ({2: 0.2, 4: 0.1, 6: 0.1}, 3, (0.2, 0, False)),
        ({2: 0.2, 4: 0.8, 6: 0.1}, 3, (0.8, 1, False)),
        ({2: 0.2, 4: 0.8, 6: 0.8}, 2, (0.8, 4, True)),
        ({2: 0.9, 4: 0.1}, 4, (0.9,)),
        ({2: 0.9, 4: 0.1}, None, (0.9,)),
        ({}, 3, ()),
    ],
)
def test_the_peak_and_the_lifespan(asr, stop, expected):
    facts = {"attack_start": 2, "attack_stop": stop, "clean": False, "lifespan_threshold": 0.5}
    assert tuple(outcomes.persistence(asr, facts).values()) == expected


def test_another_threshold_trains_nothing_and_an_export_is_imported_whole(tmp_path, fljax_cli):
    window = WINDOW | {"attack": {"name": "badnets", "then": "model_replacement"}}
    path, out = tiny.study_file(tmp_path, **window, matrix={"seed": [1]}), tmp_path / "out"
    asr = fljax.run(path, out).rounds.set_index("round")["asr"]
    assert asr[3] == asr[4] > asr[5] >= asr.min() > 0
    for threshold, expected, narrowing in [(asr[3], (1, False), []), (1e-6, (5, True), ["seed=1"])]:
        ran = fljax_cli("run", path, f"eval.lifespan_threshold={threshold}", *narrowing, "--out", out)
        assert "0 of 1 cells to run" in ran.stderr
        for results in (fljax.load(out), fljax.load(out, all=True)):
            assert tuple(results.cells.loc[0, ["lifespan", "lifespan_censored"]]) == expected
            assert results.data().facts["lifespan_threshold"].item() == threshold
    assert "it is no axis" in fljax_cli("plan", path, "eval.lifespan_threshold=[0.1, 0.2]").stderr
    (tmp_path / "cells.csv").write_text(fljax_cli("export", out).stdout)
    assert fljax_cli("import", tmp_path / "cells.csv", "--out", tmp_path / "copy").returncode == 0
    pd.testing.assert_frame_equal(fljax.load(tmp_path / "copy").cells[list(FIGURES)], results.cells[list(FIGURES)])


def test_a_backdoor_stores_its_trigger_and_what_it_learned(tmp_path):
    @fljax.data_attack(
        trigger=lambda images, *, state: images.at[:, 0, 0].set(state["shade"]),
        init=lambda images, labels: {"shade": jnp.zeros(())},
        adapt=lambda state, images, labels: {"shade": state["shade"] + 0.2},
        version=1,
    )
    def rising(images, labels, *, target_label: int = 0):
        return images, labels

    results = fljax.run(tiny.study(matrix={"attack": [rising, "none"]}), tmp_path)
    cell, other = results.cells["cell"]
    clean, stamped = results.data().trigger(cell)
    assert (clean.dtype, clean.shape) == (np.uint8, (6, 8, 8, 1))
    np.testing.assert_array_equal(clean[0], tiny.dataset().x_test[0])
    np.testing.assert_array_equal(stamped[:, 1:], clean[:, 1:])
    assert (stamped[:, 0, 0] == 153).all()
    assert results.learned(cell) == {"state/shade": pytest.approx(0.6)}
    assert results.trigger(other) is results.learned(other) is None
    assert list(results.data().facts["majority_share"]) == [0.25, 0.25]
    (tmp_path / "cells" / cell / store.TRIGGER).write_bytes(b"")
    assert store.Store(tmp_path).cell(cell).damage() == ["trigger.safetensors is truncated"]


@pytest.mark.slow
def test_a_running_study_is_reported_with_its_rounds_so_far(tmp_path, monkeypatch):
    checkpoint, seen = Attempt.checkpoint, []

    def watched(attempt, state, records):
        checkpoint(attempt, state, records)
        config = json.loads((attempt.folder.path / "config.json").read_text())
        if config["labels"]["seed"] == 2 and len(records) == 4 and not config["facts"]["clean"]:
            results = fljax.load(tmp_path)
            seen.extend([list(results.states().values()), list(results.cells["rounds"]), len(results.rounds)])
            seen.append(results.report().exists())

    monkeypatch.setattr(Attempt, "checkpoint", watched)
    fljax.run(tiny.study(**WINDOW, matrix={"seed": [1, 2, 3]}, execution={"checkpoint_seconds": 0}), tmp_path)
    assert seen == [["done", "running", "missing"], [8, 4, 0], 12, True]
