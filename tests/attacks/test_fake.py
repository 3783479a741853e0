"""The attacks that know only the global model."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fljax import attacks

KEY, D = jax.random.key(0), 400
ROWS, MALICIOUS = np.zeros((2, D), np.float32), np.array([False, True])


def vector(seed):
    return np.random.default_rng(seed).normal(size=D).astype(np.float32)


def test_mpaf_keeps_one_base_of_the_first_models_scale():
    send = jax.jit(lambda **given: attacks.mpaf(ROWS, malicious=MALICIOUS, scale=1.0, **given))
    base = send(global_params=3 * vector(0), key=KEY).state
    assert np.std(base) == pytest.approx(3, rel=0.15)
    assert abs(np.corrcoef(base, vector(0))[0, 1]) < 0.2
    sent = send(global_params=vector(1), key=jax.random.key(1), state=base).updates
    assert_allclose(vector(1) + sent[1], base, atol=1e-5)
    assert (
        attacks.mpaf.initial_state(ROWS, malicious=MALICIOUS, global_params=base, base="first").tolist()
        == base.tolist()
    )


poison = jax.jit(lambda **given: attacks.poisonedfl(ROWS, key=KEY, period=2, **given))
FIRST = attacks.poisonedfl.initial_state(ROWS, malicious=MALICIOUS, global_params=vector(0), key=KEY)


def test_poisonedfl_follows_its_formula():
    state, last, signs = FIRST, np.zeros(D), np.asarray(FIRST.signs)
    assert set(signs) == {-1, 1}
    for step in (0 * vector(1), vector(2), vector(3)):
        sent, state = poison(
            malicious=MALICIOUS, global_params=vector(0) + signs * state.rounds, previous_update=step, state=state
        )
        length = np.linalg.norm(step)
        v = np.abs(step - length * last / (np.linalg.norm(last) or 1))
        last = 8 * length * signs * v / (np.linalg.norm(v) or 1)
        assert_allclose(sent[1], last, atol=1e-4)


def test_poisonedfl_shrinks_while_it_is_filtered_and_waits_while_it_is_absent():
    state, scales = FIRST, []
    for round in range(20):
        given = dict(global_params=vector(0), previous_update=vector(round))
        _, state = poison(malicious=np.zeros(2, bool), state=state, **given)
        sent, state = poison(malicious=MALICIOUS, state=state, **given)
        scales.append(np.linalg.norm(sent[1]) / np.linalg.norm(vector(round)))
    assert_allclose(scales, 8 * 0.7 ** np.minimum(np.arange(20) // 2, 7), rtol=1e-5)
