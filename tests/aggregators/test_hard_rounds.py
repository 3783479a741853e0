"""Rounds at the edge: any number of invalid rows, equal rows, huge rows, and many clients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.aggregators.support import RULES, STEPS, inspecting, name, rows, supplied

N, D, F = 11, 40, 2
QUICK = {"bulyan", "caf", "fltrust", "nnm"}
UNBOUNDED = {"fedavg", "fedpareto", "fedpareto_verified", "foolsgold", "rlr", "bucketing", "nnm", "centered_clipping"}
UNBOUNDED |= {"flare", "fldetector"}
"""Those that one huge row may drag away, or leaves in a row of its own, at their defaults."""


def with_invalid(count):
    x = 1 + 0.1 * rows(N, D)
    x[:count] = np.resize([np.nan, np.inf, -1e30], count)[:, None]
    return x


@pytest.fixture(
    scope="module",
    params=[pytest.param(r, id=r.name, marks=() if r.name in QUICK else pytest.mark.slow) for r in (*RULES, *STEPS)],
)
def rule(request):
    return request.param


@pytest.fixture(scope="module")
def run(rule):
    """A function from rows to the rule's result and the gradient of its first part."""

    def total(x, given):
        result = rule(x, f=F, **given, **inspecting(rule, D))
        return jnp.sum(result[0]), result

    compiled = jax.jit(jax.grad(total, has_aux=True))
    return lambda x: jax.device_get(compiled(x.astype(np.float32), supplied(rule, N, D)))


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("count", [0, F, F + 3, N - 1, N])
def test_invalid_rows_get_no_weight_and_no_gradient(rule, run, count):
    gradient, result = run(with_invalid(count))
    assert is_finite((gradient, result))
    assert not gradient[:count].any()
    if count == 0:
        assert gradient.any()
    if count == N:
        assert not result[0].any()
    if rule in RULES and result.weights is not None:
        assert not result.weights[:count].any()
        assert result.weights.sum() == pytest.approx(float(count < N), abs=1e-5)
    if rule in STEPS and result.mixing is not None:
        np.testing.assert_allclose(result.mixing.sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("value", [0.0, 1e-12, 1.0, 1e14])
def test_equal_rows(run, value):
    assert is_finite(run(np.full((N, D), value)))


@pytest.mark.parametrize("size", [1e4, 1e14])
def test_huge_valid_rows(rule, run, size):
    x = with_invalid(0)
    x[-F:] = -size * x[-F:]
    gradient, result = run(x)
    assert is_finite((gradient, result))
    if rule.name not in UNBOUNDED:
        assert np.abs(result[0]).max() < 2


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*RULES, *STEPS], ids=name)
def test_a_hundred_clients(rule):
    f = 1 if rule.name in ("mda", "smea") else 20
    dense = {"share": 1.0} if rule.name == "sparsefed" else {}
    call = jax.jit(lambda x, given: rule(x, f=f, **dense, **given, **inspecting(rule, 300)))
    result = call(1 + 0.1 * rows(100, 300), supplied(rule, 100, 300))
    assert is_finite(result)
    assert np.ptp(result[0]) < 1
    assert np.min(result[0]) > 0
