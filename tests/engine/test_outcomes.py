"""How cells end, and what they share."""

import jax
import numpy as np
import pytest

import fljax
from fljax.engine.checkpoint import from_arrays, to_arrays
from fljax.runner.lockstep import Lockstep, Trajectory
from tests import tiny


def variances(simulation):
    return simulation.net.whole.unflatten_on_host(np.asarray(simulation.state.model))["buffers"]["norm"]["var"]


def test_a_tiny_alpha_trains():
    done = tiny.simulate(partition={"alpha": 0.003}, aggregator="fedpareto")
    assert done.divergence is None
    assert min(map(len, done.population.train)) == 1


@pytest.mark.parametrize("rule", ["fedavg", "krum", "fedpareto_verified"])
def test_a_client_that_sends_nan_is_counted_and_ignored(rule):
    done = tiny.simulate(aggregator=rule, attack="nan")
    assert done.divergence is None
    assert {(r["invalid_rows"], r["attackers"], r["attacker_weight"]) for r in done.history} == {(1, 1, 0)}
    assert done.history[-1]["accuracy"] > 0.4


def test_a_diverging_model_stops_without_metrics():
    done = tiny.simulate(clients={"lr": 1e6}, rounds=50)
    assert "round" in done.divergence
    assert len(done.history) < 10
    assert "accuracy" not in done.history[-1]


def test_a_round_of_attackers_only_is_no_divergence():
    done = tiny.simulate(attack="nan", attackers={"fraction": 0.75, "sampling": "random"}, clients={"per_round": 1})
    assert done.divergence is None
    assert any(record["invalid_rows"] for record in done.history)


@pytest.mark.parametrize("rule", ["fedavg", "trimmed_mean"])
def test_separate_statistics_are_out_of_an_attackers_reach(rule):
    attack = {"attack": {"name": "gaussian", "std": 3}, "attackers": {"start": 6}, "rounds": 12}
    simulation = tiny.Run(model=tiny.Normed, aggregator=rule, **attack)
    while simulation.lockstep.running:
        simulation.round()
        assert variances(simulation).min() > 0
    assert simulation.divergence is None


def test_a_negative_variance_under_joint_statistics_is_a_divergence_whenever_evaluation_falls():
    attack = {"attack": {"name": "gaussian", "std": 3}, "attackers": {"start": 6}, "rounds": 12}
    done = tiny.simulate(model=tiny.Normed, server={"buffers": "joint"}, eval={"every": 100}, **attack)
    assert "variance is negative" in done.divergence
    assert variances(done).min() < 0
    assert 6 <= len(done.history) < 12


def test_cells_of_one_seed_are_paired_until_the_attack_starts():
    window = {"attackers": {"start": 3, "stop": 3}, "rounds": 4, "eval": {"every": 1}}
    clean, attacked = (tiny.simulate(attack=attack, **window).history for attack in ("none", "badnets"))
    assert [record["clients"] for record in clean] == [record["clients"] for record in attacked]
    assert clean[:2] == attacked[:2]
    assert clean[2]["loss"] != attacked[2]["loss"]
    assert [record["attackers"] for record in attacked] == [0, 0, 1, 0]


@pytest.mark.slow
def test_draws_depend_on_neither_lanes_nor_devices_nor_evaluation():
    noisy = {"model": tiny.Normed, "attack": {"name": "badnets", "then": "gaussian"}, "rounds": 2}
    noisy["dataset"] = {"name": tiny.dataset(), "augment": "crop_flip"}
    first = tiny.simulate(**noisy)
    second = tiny.simulate(lanes=4, devices=2, eval={"every": 1}, **noisy)
    np.testing.assert_allclose(first.state.model, second.state.model, atol=1e-4)


def test_the_oracle_averages_the_honest_clients():
    done = tiny.simulate(aggregator="oracle", attack={"name": "sign_flip", "scale": 100})
    assert {(record["attacker_weight"], record["invalid_rows"]) for record in done.history} == {(0, 0)}
    assert sum(done.history[0]["weights"]) == pytest.approx(1)


def test_no_attack_reaches_the_oracle_through_scaffolds_variates():
    cell = {"aggregator": "oracle", "clients": {"algorithm": "scaffold"}}
    mild, wild = (tiny.simulate(attack={"name": "sign_flip", "scale": scale}, **cell) for scale in (1, 100))
    np.testing.assert_array_equal(mild.state.model, wild.state.model)


def test_the_whole_state_survives_a_checkpoint():
    @fljax.attack(init=lambda key: {"key": key, "count": 0})
    def wandering(updates, *, state, previous_update):
        key, drawn = jax.random.split(state["key"])
        sent = jax.tree.map(lambda leaf: leaf * jax.random.normal(drawn) * state["count"], previous_update)
        return fljax.Attacked(sent, {"key": key, "count": state["count"] + 1})

    cell = {"model": tiny.Normed, "aggregator": "foolsgold", "attack": wandering, "rounds": 4}
    cell |= {"clients": {"algorithm": "scaffold"}, "server": {"optimizer": "fedyogi"}}
    first = tiny.Run(**cell)
    for _ in range(2):
        first.round()
    stored = jax.tree.map(np.copy, to_arrays(first.state))
    second = Trajectory(first.federation, 4, list(first.history), from_arrays(stored, first.federation.first_state()))
    resumed = Lockstep(first.lanes, [second])
    assert len(list(first.lockstep.rounds())) == len(list(resumed.rounds())) == 2
    np.testing.assert_equal(to_arrays(first.state), to_arrays(resumed.state_of(second)))


def test_bfloat16_learns_with_float32_weights():
    done = tiny.simulate(precision="bfloat16")
    assert done.state.model.dtype == np.float32
    assert done.history[-1]["accuracy"] == pytest.approx(tiny.simulate().history[-1]["accuracy"], abs=0.05)


@pytest.mark.slow
def test_a_directed_flip_succeeds_as_far_as_its_source_is_read_as_its_target():
    flip = {"name": "label_flip", "mode": "directed", "source_label": 1, "target_label": 2}
    done = tiny.simulate(attack=flip, attackers={"fraction": 0.8}, partition="iid")
    data = tiny.dataset()
    predicted = done.federation.task.inference(done.state.model)(data.x_test / 255).argmax(axis=1)
    assert done.history[-1]["asr"] == pytest.approx(np.mean(predicted[data.y_test == 1] == 2))
    assert done.history[-1]["asr"] > 0.5
    assert "ttlr" not in done.history[-1]
    assert "asr" not in tiny.simulate(attack="label_flip").history[-1]
