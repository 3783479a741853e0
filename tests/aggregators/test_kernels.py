"""The fast routes against plain NumPy."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from fljax.aggregators import geometry, sorting
from tests.aggregators.support import rows


@pytest.mark.parametrize("n", range(1, sorting.NETWORK_LIMIT + 1))
def test_the_network_sorts(n):
    """Up to 14 rows it meets every input of zeros and ones, which proves it."""
    x = np.array(list(itertools.product((0, 1), repeat=n))).T if n <= 14 else rows(n, 5000)
    want = np.sort(x, axis=0)
    for i, j in itertools.chain(*sorting._stages(n)):
        x[i], x[j] = np.minimum(x[i], x[j]), np.maximum(x[i], x[j])
    assert (x == want).all()


@pytest.mark.parametrize("n", [8, sorting.NETWORK_LIMIT + 1])
@given(data=st.data())
def test_order_statistics_with_ties(n, data):
    x = data.draw(arrays(np.float32, (n, 5), elements=st.integers(-3, 3), fill=st.nothing()))
    assert_allclose(sorting.column_median(x), np.median(x, axis=0))
    assert_allclose(sorting.column_trimmed_mean(x, 2), np.sort(x, axis=0)[2:-2].mean(axis=0), atol=1e-6)
    nearest = np.argsort(np.abs(x - np.median(x, axis=0)), axis=0, kind="stable")[:3]
    want = np.take_along_axis(x, nearest, axis=0).mean(axis=0)
    assert_allclose(sorting.mean_around_median(x, np.ones(n, bool), 3), want, atol=1e-6)


@pytest.mark.parametrize(("n", "d"), [(33, 1), (64, 1024), (101, 1500)])
def test_many_rows_are_sorted_over_several_blocks(n, d):
    x = rows(n, d)
    x[0, ::2], x[1, ::3] = np.inf, -np.inf
    assert_allclose(sorting.column_median(x), np.median(x, axis=0), atol=1e-6)
    assert_allclose(sorting.column_trimmed_mean(x, 5), np.sort(x, axis=0)[5:-5].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize(("n", "d"), [(1, 3), (10, 7001), (100, 128)])
def test_distances_over_several_blocks(n, d):
    x = 100 + rows(n, d)
    distances = np.asarray(geometry.squared_distances(x))
    assert (distances == distances.T).all()
    assert_allclose(distances, cdist(x, x, "sqeuclidean"), rtol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator takes larger blocks")
def test_distances_need_less_memory_than_one_row():
    compiled = geometry.squared_distances.lower(jax.ShapeDtypeStruct((10, 4_000_000), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 4_000_000


@pytest.mark.parametrize("trim", [0, 2, 3])
def test_the_trimmed_means_gradient_equals_that_of_a_plain_sort(trim):
    x, direction = rows(7, 9), rows(1, 9, seed=1)[0]
    ours = jax.jit(jax.grad(lambda x: sorting.column_trimmed_mean(x, trim) @ direction))(x)
    kept = np.isin(x.argsort(axis=0).argsort(axis=0), range(trim, 7 - trim))
    np.testing.assert_allclose(ours, kept * direction / (7 - 2 * trim), atol=1e-6)
