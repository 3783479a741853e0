"""Clients that are absent, slow, late or unlike each other, and attackers in groups."""

import jax
import numpy as np
import pytest

import fljax
from fljax.engine.planning.draws import Draws
from fljax.engine.planning.population import Population
from fljax.study.study import load_study
from tests import kinds, tiny
from tests.clients.test_own_components import first_updates, refused
from tests.engine.test_round import batches_of, one_round, plain_client
from tests.runner.test_recovery import interrupt_in_round


def answering(round, **changes):
    [cell] = load_study(tiny.study(**changes)).cells
    draws = Draws(cell.settings, tiny.dataset())
    return draws.answering(round), draws


@pytest.mark.parametrize("round", [1, 2, 3])
def test_dropout_takes_a_share_of_the_honest_clients_and_changes_no_other_draw(round):
    everyone, _ = answering(round, attack="ipm")
    left, draws = answering(round, attack="ipm", clients={"dropout": 0.6})
    assert len(left.clients) == 5 - 2 and (draws.attacker[left.clients] >= 0).sum() == 1
    assert left.clients.tolist() == [client for client in everyone.clients if client in left.clients]


def test_an_absent_client_is_neither_invalid_nor_rejected_nor_a_row_of_the_rule():
    run = tiny.Run(clients={"dropout": 0.5}, aggregator="median")
    _, _, change, record = one_round(run)
    assert (record["invalid_rows"], len(record["clients"])) == (0, 3)
    np.testing.assert_allclose(change, np.median(run.sent[0], axis=0), atol=1e-7)
    refused("less those who drop out", clients={"dropout": 0.5}, aggregator="krum")


def test_stragglers_do_a_part_of_their_steps():
    shares = []
    for round in range(1, 30):
        whole, (part, draws) = (
            answering(round, clients={"steps": 9})[0],
            answering(round, clients={"steps": 9, "stragglers": 0.5}),
        )
        slow = part.steps < whole.steps
        assert slow.sum() == 2 and (draws.attacker[part.clients[slow]] < 0).all()
        assert list(map(len, draws.orders(round, False, False))) == part.steps.tolist()
        shares += part.steps[slow].tolist()
    assert set(shares) == set(range(1, 9))


def test_no_delay_is_the_same_cell():
    [plain], [none] = (load_study(tiny.study(**changes)).cells for changes in ({}, {"clients": {"delay": {"max": 0}}}))
    assert plain.id == none.id


@pytest.mark.parametrize("steps", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_a_late_client_trains_from_an_old_model_and_counts_for_less(steps):
    @fljax.aggregator(flat=True)
    def mean(updates, *, staleness):
        fljax.record("staleness", staleness)
        return updates.mean(axis=0)

    run, models = (
        tiny.Run(clients={"delay": {"name": "uniform", "max": 2}, "steps": steps}, aggregator=mean, rounds=4, lanes=2),
        [],
    )
    for _ in range(4):
        before, jobs, change, record = one_round(run)
        models.insert(0, before)
    late = np.array(record["recorded/staleness"], int)
    assert len(set(late)) > 1 and run.history[0]["recorded/staleness"] == [0] * 5
    updates = [plain_client(run.net, models[age], batches_of(job)) for age, job in zip(late, jobs, strict=True)]
    np.testing.assert_allclose(change, np.mean(updates / np.sqrt(1 + late)[:, None], axis=0), atol=1e-6)


def test_each_group_of_attackers_runs_its_own_attack():
    everyone = {"clients": {"per_round": 8}, "attackers": {"count": 3}}
    run = tiny.Run(attack={"name": "groups", "of": ["badnets", {"name": "sign_flip", "scale": 2}]}, **everyone)
    run.round()
    number = run.planner.plan([1]).cohort.attacker[0, :, None]
    honest, poisoned = first_updates(**everyone), first_updates(attack="badnets", **everyone)
    np.testing.assert_allclose(
        run.sent[0], np.where(number < 0, honest, np.where(number % 2, -2 * honest, poisoned)), atol=1e-6
    )
    assert "attack.of.1.scale" in run.federation.options


@pytest.mark.slow
def test_each_trigger_has_its_own_asr_and_floor(tmp_path):
    of = [{"name": "badnets", "target_label": 1}, "mimic", {"name": "iba", "passes": 1, "target_label": 2}]
    results = fljax.run(tiny.study(attack={"name": "groups", "of": of}, attackers={"count": 4}), tmp_path)
    [cell] = results.cells.itertuples()
    assert results.metrics == ["asr_1", "asr_3", "asr_unattacked_1", "asr_unattacked_3"]
    assert cell.attack == "groups(of=badnets+mimic+iba)" and cell.asr_1 != cell.asr_3
    assert cell.asr == pytest.approx(max(cell.asr_1, cell.asr_3), abs=1e-6)
    assert all(name.startswith("state_3/") for name in results.learned(cell.cell))
    assert (results.report().parent / "tables/metric_asr_3.tex").exists()


@pytest.mark.parametrize(
    ("of", "message"),
    [
        (["ipm"], "two attacks or more"),
        (["ipm", "none"], "none of them can be"),
        (["ipm", "alie", "mimic"], "3 groups, but too few attackers"),
        (["ipm", "word_trigger"], "is for text"),
    ],
)
def test_groups_that_cannot_work_are_refused(of, message):
    refused(message, attack={"name": "groups", "of": of})


def test_an_axis_reaches_the_groups_that_have_its_option():
    cells = load_study(
        tiny.study(attack={"name": "groups", "of": ["ipm", "sign_flip"]}), {"attack.scale": [1, 2]}
    ).cells
    assert [cell.settings.attacks[1].update.value("scale") for cell in cells] == [1, 2]


def test_a_feature_shift_moves_each_clients_examples_in_a_way_of_its_own(tmp_path):
    [cell] = load_study(kinds.study(tmp_path, "table", partition={"name": "iid", "feature_shift": 0.5})).cells
    data = cell.source.dataset
    population = Population.draw(cell.settings, data)
    shifted, lines = population.shifted(cell.settings, data), []
    for rows in map(np.concatenate, zip(population.train, population.held_out, strict=True)):
        lines.append(np.polyfit(data.x_train[rows, 0], shifted[rows, 0], 1))
        np.testing.assert_allclose(np.polyval(lines[-1], data.x_train[rows, 0]), shifted[rows, 0], atol=1e-5)
    assert np.std(lines, axis=0).min() > 0.2
    flags = np.isin(data.x_train, (0, 1)).all(axis=0)  # the categories, and the marks of missing numbers
    assert flags.any()
    np.testing.assert_array_equal(shifted[:, flags], data.x_train[:, flags])
    np.testing.assert_array_equal(shifted[population.anchor], data.x_train[population.anchor])
    with pytest.raises(fljax.InputError, match="for images and tables"):
        fljax.federation(kinds.study(tmp_path, "text", partition={"name": "iid", "feature_shift": 0.5}))


@pytest.mark.slow
def test_cells_of_two_seeds_each_train_on_their_own_shift(tmp_path):
    study = tiny.study(matrix={"partition.feature_shift": [0, 0.5], "seed": [1, 2]}, execution={"cells": 4})
    losses = fljax.run(study, tmp_path / "together").cells["loss"]
    [alone] = fljax.run(tiny.study(partition={"feature_shift": 0.5}, seed=2), tmp_path / "alone").cells["loss"]
    assert losses.nunique() == 4 and losses[3] == pytest.approx(alone, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["client", "local", "example"])
def test_all_of_it_together_resumes_replays_and_scans(tmp_path, monkeypatch, fljax_cli, level):
    clients = {"dropout": 0.25, "stragglers": 0.5, "delay": 2, "send": [{"name": "random_k", "error_feedback": True}]}
    attack = {"name": "groups", "of": ["neurotoxin", "adaptive"]}
    path = tiny.study_file(tmp_path, clients=clients, attack=attack, privacy={"level": level, "noise": 0.01}, rounds=4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in_round(patch, 3)
        fljax.run(path, tmp_path / "out")
    [loss] = fljax.run(path, tmp_path / "out").cells["loss"]
    assert fljax_cli("verify", tmp_path / "out", "--replay").returncode == 0
    federation = fljax.federation(path)
    state, _ = jax.lax.scan(federation.round, federation.init(), federation.plans(1, 4))
    assert federation.evaluate(state)["loss"] == pytest.approx(loss, rel=1e-2)
