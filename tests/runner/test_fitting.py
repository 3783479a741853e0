"""The attention rule from simulation to use in a study."""

import shutil

import numpy as np
import pytest

import fljax
from fljax.aggregators.learned.encoder import Encoder, is_shared
from fljax.engine.planning.population import server_sets
from fljax.runner.fitted import simulation
from fljax.study.study import load_study
from tests import tiny

QUICK = {
    "name": "attention_paper",
    "fit": {"rounds": 2, "steps": 4, "attacks": ["omniscient", {"name": "label_flip", "mode": "directed"}]},
}


@pytest.mark.slow
def test_fit_use_and_refusals(tmp_path, fljax_cli):
    path = tiny.study_file(tmp_path, aggregator={**QUICK, "encoder": "encoder.safetensors"}, attack="omniscient")
    fitted = fljax_cli("fit", path, "--out", tmp_path / "encoder.safetensors")
    assert fitted.returncode == 0
    assert all(word in fitted.stdout for word in ("precision", "recall", "omniscient", "label_flip"))
    assert fljax_cli("run", path, "--out", tmp_path / "out").returncode == 0
    assert not (tmp_path / "out" / "encoders").exists()
    for override, message in (
        ("clients.per_round=6", "5 clients a round, not 6"),
        ("model=cnn2", "another architecture"),
    ):
        refusal = fljax_cli("plan", path, override)
        assert refusal.returncode == 2
        assert message in refusal.stderr
    before = load_study(path).cells[0].id
    shutil.copy(tmp_path / "encoder.safetensors", tmp_path / "copy")
    assert load_study(path, {"aggregator.encoder": "copy"}).cells[0].id == before
    Encoder(Encoder.load(tmp_path / "copy").weights).save(tmp_path / "encoder.safetensors")
    assert load_study(path).cells[0].id != before


@pytest.mark.slow
def test_the_papers_form_fits_once_per_task_on_the_anchor_set_alone(tmp_path, monkeypatch):
    simulations, federate = [], simulation.federate

    def watched(settings, dataset, *rest):
        simulations.append((settings, dataset))
        return federate(settings, dataset, *rest)

    monkeypatch.setattr(simulation, "federate", watched)
    study = tiny.study(aggregator=QUICK, matrix={"attack": ["omniscient", "gaussian"], "seed": [1, 2]})
    results = fljax.run(study, tmp_path)
    assert set(results.cells["status"]) == {"done"}
    assert list(results.data().facts["seen_in_fitting"]) == [True, True, False, False]
    assert len(list(tmp_path.glob("encoders/*.safetensors"))) == 1
    assert sorted(settings.num_malicious for settings, _ in simulations) == [0] * 3 + [1] * 6 + [2] * 6
    assert len({settings.seed for settings, _ in simulations} - {1, 2}) == 15
    anchor = tiny.dataset().x_train[server_sets(tiny.dataset(), load_study(study).cells[0].settings.server)[0]]
    for _, data in simulations:
        np.testing.assert_array_equal(data.x_train, anchor)
        np.testing.assert_array_equal(data.x_test, anchor[:1])
    weights = results.weights(results.cells["cell"][0])
    assert weights.groupby("round")["weight"].sum().to_list() == pytest.approx([1] * 3)


def test_fit_needs_one_task(tmp_path, fljax_cli):
    refusal = fljax_cli("fit", tiny.study_file(tmp_path, matrix={"model": ["mlp", "cnn2"]}), "--out", tmp_path / "e")
    assert refusal.returncode == 2
    assert "needs 2 encoders" in refusal.stderr


@pytest.mark.slow
def test_the_general_form_fits_on_varied_runs_of_the_anchor_set_and_last_against_itself(
    tmp_path, monkeypatch, fljax_cli
):
    simulations, federate = [], simulation.federate
    monkeypatch.setattr(simulation, "federate", lambda *given: simulations.append(given[:2]) or federate(*given))
    attacks = ["sign_flip", "word_trigger", {"name": "opt_ipm", "evals": 2}]
    rule = {"name": "attention", "fit": {"rounds": 3, "steps": 4, "attacks": attacks}}
    path = tiny.study_file(tmp_path, aggregator=rule, attack="sign_flip")
    fitted = fljax_cli("fit", path, "--out", tmp_path / "general")
    assert (fitted.returncode, "opt_ipm" in fitted.stdout) == (0, True), fitted.stderr
    rules = [settings.defence.rule.component.name for settings, _ in simulations]
    assert rules == ["fedavg"] * 12 + ["attention"] * 4
    scales = {settings.attack.update.value("scale") for settings, _ in simulations[8:12]}
    alphas = {settings.partition.value("alpha") for settings, _ in simulations}
    assert (len(scales), len(alphas)) == (4, 16)
    assert all(1 / 3 <= value <= 3 for value in scales | alphas)
    anchor = tiny.dataset().x_train[server_sets(tiny.dataset(), load_study(path).cells[0].settings.server)[0]]
    np.testing.assert_array_equal(simulations[0][1].x_train, np.tile(anchor, (10, 1, 1, 1)))
    others = {"aggregator.encoder": tmp_path / "general", "clients.per_round": 6}
    assert list(fljax.run(path, tmp_path / "out", **others).cells["status"]) == ["done"]


@pytest.mark.slow
def test_two_forms_with_the_same_options_keep_their_encoders_apart(tmp_path):
    fit = {"rounds": 1, "steps": 0, "attacks": []}
    rules = [{"name": name, "fit": fit} for name in ("attention", "attention_paper")]
    assert set(fljax.run(tiny.study(matrix={"aggregator": rules}), tmp_path).cells["status"]) == {"done"}
    assert sorted(is_shared(Encoder.load(path).weights) for path in tmp_path.glob("encoders/*.*")) == [False, True]
