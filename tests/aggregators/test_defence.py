"""Chains of pre-aggregators and an aggregator."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fljax import aggregators as rules
from fljax.aggregators.defence import Defence
from fljax.errors import InputError
from fljax.registry import Configured
from tests.aggregators.support import column, rows, supplied

SHAPES = jax.ShapeDtypeStruct((10, 8), np.float32)


def chain(*steps, **options):
    return Defence(Configured(steps[-1], options), tuple(map(Configured, steps[:-1])))


def run(defence, updates, f, **given):
    return jax.jit(lambda updates, given: defence(updates, f=f, **given))(updates, given)


def test_weights_map_back_through_every_mixing():
    x = rows(10, 8)
    result = run(chain(rules.bucketing, rules.nnm, rules.krum), x, 1, key=jax.random.key(0))
    assert sorted(result.weights.tolist()) == [0] * 2 + [1 / 8] * 8
    assert_allclose(np.asarray(result.weights) @ x, result.update, atol=1e-6)


def test_steps_run_in_order():
    assert run(chain(rules.arc, rules.nnm, rules.fedavg), column(1, 2, -64), 1).update == pytest.approx(2.5 / 3)


def test_a_bucket_of_invalid_rows_stays_invalid():
    result = run(chain(rules.bucketing, rules.krum), column(*[np.nan] * 5, 7), 0, key=jax.random.key(0))
    assert result.update == 7
    assert result.weights.tolist() == [0, 0, 0, 0, 0, 1]


def test_a_row_stays_invalid_after_clipping():
    result = run(chain(rules.static_clipping, rules.fedavg), column(np.nan, 1, 8), 0, num_samples=np.array([9, 1, 3]))
    assert result.weights.tolist() == [0, 0.25, 0.75]
    assert result.update == (1 + 3 * 4.5) / 4


def test_a_rules_own_f_wins():
    assert run(chain(rules.trimmed_mean, f=1), column(1, 2, 64), 0).update == 2


def test_the_condition_is_checked_on_the_mixed_rows():
    chain(rules.krum).check(SHAPES, 2, 20)
    with pytest.raises(InputError, match=r"n >= 2f \+ 3, but n = 5, f = 2. The largest legal f is 1"):
        chain(rules.bucketing, rules.krum).check(SHAPES, 2, 20)


@pytest.mark.parametrize("rule", [rules.foolsgold, rules.fedpareto, rules.fedpareto_verified], ids=lambda r: r.name)
def test_mixing_is_refused_before_a_rule_about_single_clients(rule):
    chain(rules.arc, rule).check(SHAPES, 2, 20)
    with pytest.raises(InputError, match="Take 'nnm' out of `pre`"):
        chain(rules.nnm, rule).check(SHAPES, 2, 20)


def test_a_chain_needs_what_its_steps_and_their_first_state_need():
    assert chain(rules.arc, rules.foolsgold).needs == {"f", "valid", "state", "client_ids", "num_clients"}


def test_state_passes_through_a_chain():
    defence, given = (
        chain(rules.static_clipping, rules.fedpareto),
        {**supplied(rules.fedpareto, 4, 8), "client_ids": np.arange(4)},
    )
    result = run(defence, rows(4, 8), 0, **given, state=np.full(5, 0.25, np.float32))
    assert (np.asarray(result.state) != 0.25).tolist() == [True] * 4 + [False]
