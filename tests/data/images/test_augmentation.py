import itertools

import chex
import jax
import numpy as np
import pytest

from fljax.data import augment

IMAGE = np.random.default_rng(0).random((7, 6, 2), np.float32)


@pytest.mark.parametrize(("policy", "pad", "flips"), [("crop_flip", 4, (1, -1)), ("crop", 4, (1,)), ("shift", 2, (1,))])
def test_a_policy_draws_all_of_its_windows_and_no_other(policy, pad, flips):
    padded = np.pad(IMAGE, ((pad, pad), (pad, pad), (0, 0)))
    corners = itertools.product(range(2 * pad + 1), range(2 * pad + 1), flips)
    windows = {padded[row : row + 7, column : column + 6][:, ::flip].tobytes() for row, column, flip in corners}
    drawn = jax.jit(augment, static_argnums=2)(np.stack([IMAGE] * 3000), jax.random.key(0), policy)
    assert {image.tobytes() for image in np.asarray(drawn)} == windows


def test_a_lane_under_vmap_equals_a_call_of_its_own():
    chex.clear_trace_counter()
    single = jax.jit(chex.assert_max_traces(lambda x, key: augment(x, key, "crop_flip"), n=1))
    batches, keys = np.random.default_rng(1).random((3, 4, 7, 6, 2), np.float32), jax.random.split(jax.random.key(1), 3)
    np.testing.assert_array_equal(jax.vmap(single)(batches, keys), [single(batches[n], keys[n]) for n in range(3)])
