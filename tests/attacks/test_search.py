"""The attacks that probe the defence."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fljax import aggregators, attacks, tree
from fljax.aggregators import Aggregate
from fljax.errors import InputError
from tests.attacks.support import JIT, Form, defence, random_round

KEY = jax.random.key(0)
FIXED = ["sign_flip", "gaussian", "ipm", "alie", "min_max", "min_sum", "fang_krum", "fang_trimmed_mean", "mimic"]
UPDATES, MALICIOUS = random_round(d=200)
MEAN = UPDATES[~MALICIOUS].mean(axis=0)
OPTIMUM = 3 * MEAN + 2 * np.random.default_rng(1).normal(size=200).astype(np.float32)


def loss(update):
    return jnp.mean(jnp.square(update - OPTIMUM))


def distance(update):
    return jnp.linalg.norm(update - MEAN)


@functools.cache
def fixed_rounds():
    return np.stack([JIT.send(getattr(attacks, name), UPDATES, MALICIOUS, key=KEY, f=2) for name in FIXED])


def outcome(server, **given):
    """The aggregate under the adaptive attack."""
    return jax.jit(server)(JIT.send(attacks.adaptive, UPDATES, MALICIOUS, defence=server, **given)).update


SLOW_RULES = ["fltrust", "median", "multi_krum", "geometric_median", "norm_clipping", "foolsgold", "caf", "flame"]


@pytest.mark.parametrize("rule", ["krum", *(pytest.param(rule, marks=pytest.mark.slow) for rule in SLOW_RULES)])
@pytest.mark.parametrize("measure", [loss, distance])
def test_adaptive_does_as_much_harm_as_any_fixed_attack(rule, measure):
    server = defence(rule, f=2, key=KEY, root_update=MEAN, global_params=OPTIMUM)
    fixed = jax.jit(lambda rounds: jax.lax.map(lambda rows: measure(server(rows).update), rounds))(fixed_rounds())
    assert measure(outcome(server, attacker_loss=loss if measure is loss else None)) >= 0.99 * fixed.max()


def test_adaptive_stalls_a_rule_that_selects_one_update():
    updates = UPDATES - 0.5 * MEAN
    server = defence("krum", f=2)
    sharp = np.float32(np.arange(200) == 0)
    sent = JIT.send(attacks.adaptive, updates, MALICIOUS, defence=server, attacker_loss=lambda u: 1 + (u @ sharp) ** 2)
    assert jax.jit(server)(sent).update @ MEAN < 0


def test_a_loss_that_is_not_finite_is_the_greatest_harm():
    def breaks_when_near(update):
        return jnp.where((distance(update) > 4) & (distance(update) < 100), jnp.nan, loss(update))

    assert np.isnan(breaks_when_near(outcome(defence("fedavg"), attacker_loss=breaks_when_near)))


def squashed_mean(rows):
    return Aggregate(jnp.mean(rows / (1 + jnp.square(rows * np.linspace(0.1, 3, 200, dtype=np.float32))), axis=0))


@pytest.mark.slow
def test_the_gradient_adds_harm():
    frozen = outcome(lambda rows: squashed_mean(jax.lax.stop_gradient(rows)))
    assert distance(outcome(squashed_mean)) > 1.001 * distance(frozen)


def looping_mean(rows):
    return Aggregate(jax.lax.while_loop(lambda u: jnp.abs(u).max() > 100, lambda u: u / 2, rows.mean(axis=0)))


def mean_with_nan_gradient(rows):
    return Aggregate(rows.mean(axis=0) + jnp.sqrt(rows[1] - rows[1]))


@pytest.mark.parametrize("server", [looping_mean, mean_with_nan_gradient])
def test_a_rule_without_a_gradient_is_still_attacked(server):
    assert 100 < distance(outcome(server)) < np.inf


@pytest.mark.parametrize(
    ("attack", "options", "rule"),
    [
        (attacks.adaptive, {"budget": 1}, squashed_mean),
        (attacks.adaptive, {"budget": 47}, squashed_mean),
        (attacks.adaptive, {"budget": 12}, looping_mean),
        (attacks.opt_ipm, {"evals": 7}, squashed_mean),
    ],
)
def test_the_budget_is_the_number_of_evaluations(attack, options, rule):
    calls = []
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=2)
    def counted(rows):
        jax.debug.callback(lambda: calls.append(1))
        return rule(rows)

    JIT.send(attack, UPDATES, MALICIOUS, defence=counted, **options)
    jax.effects_barrier()
    assert [len(calls)] == list(options.values())


@pytest.mark.slow
def test_probing_does_not_advance_the_state():
    seen = []

    def server(rows):
        result = aggregators.centered_clipping(rows, state=MEAN, tau=5.0)
        jax.debug.callback(seen.append, result.update)
        return result

    sent = JIT.send(attacks.adaptive, UPDATES, MALICIOUS, defence=server, budget=9)
    jax.effects_barrier()
    probed = np.array(seen)
    assert np.linalg.norm(probed - MEAN, axis=1).max() <= 5  # every probe is one clipped step from the same state
    final = jax.jit(server)(sent).update
    assert np.abs(probed - np.asarray(final)).max(axis=1).min() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("form", [Form(jit=True, pytree=True), Form(jit=False, pytree=False)], ids=["pytree", "plain"])
def test_adaptive_is_the_same_in_every_form(form):
    given = dict(defence=defence("krum", f=2), attacker_loss=lambda update: loss(tree.ravel(update)))
    want = JIT.send(attacks.adaptive, UPDATES, MALICIOUS, **given)
    np.testing.assert_allclose(form.send(attacks.adaptive, UPDATES, MALICIOUS, **given), want, atol=1e-3)


@pytest.mark.parametrize("rule", ["multi_krum", "krum"])
def test_agr_tailored_stops_at_the_edge_of_selection(rule):
    server = defence(rule, f=2)
    sent = JIT.send(attacks.agr_tailored, UPDATES, MALICIOUS, defence=server)
    std = UPDATES[~MALICIOUS].std(axis=0, ddof=1)
    gamma = (MEAN - sent[1]) / std
    np.testing.assert_allclose(gamma, gamma[0], rtol=1e-4)
    weights = jax.jit(lambda rows: server(rows).weights[MALICIOUS])
    assert weights(sent).sum() == pytest.approx(2 / 8 if rule == "multi_krum" else 1)
    assert weights(np.where(MALICIOUS[:, None], MEAN - 1.001 * gamma[0] * std, sent)).min() == 0


def test_agr_tailored_seeks_the_distance_against_a_rule_without_a_verdict():
    def peaked(rows):
        return Aggregate(rows[0] + jnp.maximum(9 - jnp.abs(rows[1] + 14), 0))

    updates, malicious, given = np.float32([[1], [0]]), np.arange(2) == 1, dict(defence=peaked, perturbation="sign")
    assert JIT.send(attacks.agr_tailored, updates, malicious, **given)[1, 0] == -14
    with pytest.raises(InputError, match="needs a rule with weights or a verdict"):
        JIT.send(attacks.agr_tailored, updates, malicious, goal="selected", **given)
