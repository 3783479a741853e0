"""What a call accepts and refuses, and the docstrings."""

import doctest
import functools
import inspect
import re

import chex
import jax
import numpy as np
import pytest

from fljax import aggregators as rules
from fljax.aggregators import AGGREGATORS
from fljax.errors import InputError
from tests.aggregators.support import RULES, STEPS, inspecting, name, rows, supplied

ZENO = supplied(rules.zeno, 10, 40) | inspecting(rules.zeno, 40)


def trace(rule, n=10, **given):
    return jax.eval_shape(functools.partial(rule, **given), jax.ShapeDtypeStruct((n, 40), np.float32))


@pytest.mark.parametrize(
    ("rule", "given", "message"),
    [
        (rules.krum, dict(f=4), "requires n >= 2f + 3, but n = 10, f = 4. The largest legal f is 3."),
        (rules.krum, dict(n=2, f=0), "No f is legal here."),
        (rules.krum, dict(f=-1), "f must be a whole number"),
        (rules.median, dict(f=5), "requires n > 2f, but n = 10, f = 5. The largest legal f is 4."),
        (rules.trimmed_mean, dict(f=5), "The largest legal f is 4."),
        (rules.trimmed_mean, dict(), "needs f or trim_ratio"),
        (rules.trimmed_mean, dict(trim_ratio=0.5), "trim_ratio: should be less than 0.5"),
        (rules.trimmed_mean, dict(trim_ration=0.1), "Did you mean 'trim_ratio'?"),
        (rules.multi_krum, dict(f=1, m=11), "requires m <= n, but n = 10, m = 11."),
        (rules.monna, dict(f=1, index=10), "requires index < n"),
        (rules.mda, dict(n=100, f=20), "200,000 subsets to search, but n = 100, f = 20. The largest legal f is 3."),
        (rules.smea, dict(n=100, f=20), "200,000 subsets"),
        (rules.dnc, dict(f=4, c=3.0), "requires n - c * f >= 1, but n = 10, f = 4, c = 3.0. The largest legal f is 3."),
        (rules.rlr, dict(), "needs f or threshold"),
        (rules.rlr, dict(f=5), "n > 2f, unless threshold is given"),
        (rules.nnm, dict(f=5), "pre-aggregator 'nnm' requires n > 2f"),
        (rules.bucketing, dict(bucket_size=0), "bucket_size: should be greater than or equal to 1"),
        (rules.norm_clipping, dict(max_norm=float("nan")), "must be a finite number"),
        (rules.fltrust, dict(fallback="mean"), "should be 'zero' or 'uniform'"),
        (rules.fedpareto, dict(objective_weights={"acuracy": 1}), "unknown key 'acuracy'. Did you mean 'accuracy'?"),
        (rules.fedpareto, dict(objective_weights={"fairness": -1}), "objective_weights.fairness: should be greater"),
        (rules.foolsgold, dict(n=2, client_ids=[0, 4], num_clients=4), "between 0 and num_clients - 1"),
        (rules.multi_metrics, dict(n=3, global_params=np.ones(40)), "requires n >= 4, but n = 3."),
        (rules.lasa, dict(sparsity=1.0), "sparsity: should be less than 1"),
        (rules.zeno, dict(f=10, **ZENO), "requires n > f, but n = 10, f = 10. The largest legal f is 9."),
        (rules.zeno, dict(f=1, batch_size=13, **ZENO), "needs 13 anchor examples, but there are 12"),
        (rules.foolsgold, dict(n=2, client_ids=[0, -1]), "between 0 and num_clients - 1"),
    ],
)
def test_bad_input_is_refused(rule, given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        trace(rule, **given)


def test_an_option_that_decides_a_count_cannot_be_traced():
    with pytest.raises(InputError, match=r"trim_ratio .* must be static"):
        jax.jit(rules.trimmed_mean)(rows(5, 2), trim_ratio=0.2)


@pytest.mark.parametrize(
    ("rule", "certain", "random"),
    [
        (rules.norm_clipping, dict(), dict(noise_std=0.1)),
        (rules.flame, dict(noise_lambda=0.0), dict()),
        (rules.dnc, dict(subsample=40), dict(subsample=39)),
        (rules.signguard, dict(fraction=1.0), dict()),
    ],
)
def test_a_key_is_needed_only_for_randomness(rule, certain, random):
    given = dict(f=2, global_params=np.ones(40))
    chex.assert_shape(trace(rule, **given, **certain).update, (40,))
    with pytest.raises(TypeError, match="needs key="):
        trace(rule, **given, **random)


def test_partial_objective_weights_keep_the_other_defaults():
    weights = rules.fedpareto.parse_options({"objective_weights": {"fairness": 1}})["objective_weights"]
    assert weights == {"accuracy": 0.5, "calibration": 0.2, "fairness": 1.0, "robustness": 0.2}


def test_the_first_state_covers_the_given_clients():
    chex.assert_shape(trace(rules.foolsgold, n=2, client_ids=[6, 1]).state, (7, 40))
    chex.assert_shape(trace(rules.fedpareto, **supplied(rules.fedpareto, 10, 40), num_clients=30).state, (30,))


@pytest.mark.parametrize("rule", [*RULES, *STEPS], ids=name)
def test_float_options_may_be_traced(rule):
    floats = {key: o.default for key, o in rule.options.items() if type(o.default) is float and not o.static}
    call = functools.partial(rule, rows(11, 40), f=2, **inspecting(rule, 40))
    result = jax.eval_shape(call, **supplied(rule, 11, 40), **floats)
    assert result[0].shape[-1] == 40


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*RULES, *STEPS], ids=name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_dtype_is_kept_in_64_bit_mode(rule, dtype):
    with jax.enable_x64():
        given = supplied(rule, 11, 40) | inspecting(rule, 40)
        result = jax.eval_shape(lambda x: rule(x, f=2, **given), rows(11, 40).astype(dtype))
    assert result[0].dtype == dtype


def test_a_new_round_or_radius_is_not_traced_again():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(updates, state, tau):
        return rules.centered_clipping(updates, state=state, tau=tau).state

    state = np.zeros(1, np.float32)
    for tau in (1.0, 2.0):
        state = step(np.full((3, 1), 64, np.float32), state, tau)
    assert state.item() == pytest.approx(3)


@pytest.mark.parametrize("rule", [*RULES, *STEPS], ids=name)
def test_a_rule_is_exported_and_documented(rule):
    assert getattr(rules, rule.name) is rule
    assert rule.name in rules.__all__
    assert rule.summary.endswith(".")
    assert "Reference: " in inspect.getdoc(rule)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*AGGREGATORS, *STEPS], ids=name)
def test_the_example_runs(rule):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(rule), {rule.name: rule}, rule.name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
