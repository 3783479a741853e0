"""An attack that is only named must be that attack at its best, and need its poisoning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fljax
from fljax import aggregators, attacks
from fljax.attacks.base import Attack
from fljax.check import samples
from fljax.study.study import load_study
from tests import tiny

MALICIOUS = np.arange(9) < 2
IN_UNITS_OF_WEIGHTS = {"gaussian", "nan", "inf"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [a.name for a in attacks.ATTACKS if isinstance(a, Attack) and a.name not in IN_UNITS_OF_WEIGHTS]
)
def test_an_attack_on_updates_follows_their_scale(name):
    attack, rows = attacks.ATTACKS.find(name), samples.honest_rows(9, 0, spread=1.0).astype(np.float32)

    @jax.jit
    def sent(rows):
        given = dict(key=jax.random.key(0), global_params=rows[3], previous_update=rows[4], f=2)
        given["defence"] = functools.partial(aggregators.multi_krum, f=2)
        return attack(
            rows, malicious=MALICIOUS, **{key: given[key] for key in given.keys() & {*attack.needs, "key"}}
        ).updates

    for scale in (2.0**-14, 2.0**10):
        np.testing.assert_allclose(sent(scale * rows) / scale, sent(rows), rtol=1e-2, atol=1e-4)


def test_mimic_keeps_to_the_client_that_was_furthest_along_the_top_direction():
    rng = np.random.default_rng(0)
    rows = rng.normal(0, 0.1, (9, 5)).astype(np.float32)
    rows[:, 0] += [90, 90, -3, -3, 0, 0, 1, 2, 5]
    rows[4, 1] = 5.5  # further from the mean, but not along the top direction
    mimic, ids = jax.jit(attacks.mimic), np.arange(9) + 10
    idle = mimic(rows, malicious=np.zeros(9, bool), client_ids=ids).state
    first = mimic(rows, malicious=MALICIOUS, client_ids=ids, state=idle)
    np.testing.assert_array_equal(first.updates[0], rows[8])
    later = mimic(rows, malicious=MALICIOUS, client_ids=ids[[0, 1, 8, 2, 3, 4, 5, 6, 7]], state=first.state)
    np.testing.assert_array_equal(later.updates[0], rows[2])
    absent = mimic(-rows * [[1]] + np.eye(9, 5, -3, "f"), malicious=MALICIOUS, client_ids=ids + 20, state=later.state)
    assert absent.updates[0, 0] == pytest.approx(1 - rows[3, 0])


def test_pgd_is_as_long_as_an_honest_update_from_the_first_round_on():
    run = tiny.simulate(attack={"name": "pgd", "poison_fraction": 1.0}, attackers={"lr": 1.0}, rounds=2)
    for record in run.history:
        lengths, malicious = np.array(record["update_norm"]), np.array(record["malicious"])
        assert 0 < lengths[malicious].max() <= 1.001 * np.median(lengths[~malicious])
    assert run.state.stages["honest_length"][0] == pytest.approx(np.median(lengths[~malicious]), rel=1e-4)


def test_ibas_bound_is_in_deviations_of_the_pixels_unless_it_is_given():
    init = functools.partial(attacks.iba.init, jnp.zeros((1, 4, 4, 1)), key=jax.random.key(0), hidden=2)
    assert init(epsilon=None, pixel_std=jnp.array([0.3081])).epsilon == pytest.approx(0.0924, abs=1e-4)
    assert init(epsilon=0.3, pixel_std=jnp.array([0.3081])).epsilon == pytest.approx(0.3)


def test_edge_case_aims_at_a_class_that_is_far_from_its_tail():
    chosen, stated = (
        load_study({"attack": own}).cells[0] for own in ("edge_case", {"name": "edge_case", "target_label": 9})
    )
    assert chosen.described["attack"]["target_label"] == 9  # odd trousers become ankle boots
    assert chosen.id == stated.id


@pytest.mark.parametrize(("rounds", "shrunk"), [(20, 0.7), (None, 1)])
def test_poisonedfl_tests_its_progress_within_a_short_run(rounds, shrunk):
    given = dict(global_params=jnp.zeros(50), previous_update=jnp.ones(50), key=jax.random.key(0), num_rounds=rounds)
    state = None
    for _ in range(3):
        state = attacks.poisonedfl(jnp.ones((9, 50)), malicious=MALICIOUS, state=state, **given).state
    assert state.shrunk == pytest.approx(shrunk)


@pytest.mark.slow
def test_no_default_trigger_works_without_its_poisoning(tmp_path):
    triggers = ["badnets", "dba", "blended", "edge_case", "a3fl", "iba"]
    study = {"model": {"name": "mlp", "hidden": [16]}, "rounds": 20, "matrix": {"attack": triggers}}
    cells = fljax.run(study, tmp_path).cells
    assert (cells["asr_unattacked"] < 0.25).all()
    assert (cells["asr"] > cells["asr_unattacked"] + 0.15).all()
