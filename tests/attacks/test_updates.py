"""Update attacks in odd rounds, and those that have no reference vectors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fljax import aggregators, attacks
from fljax.attacks.base import Attack
from fljax.errors import InputError
from tests.attacks.support import JIT, defence, random_round

FINITE = [a.name for a in attacks.ATTACKS if isinstance(a, Attack) and a.name not in ("nan", "inf")]
KEY = jax.random.key(0)


@functools.cache
def compiled(name, **options):
    """The attack with a traced mask."""
    supplied = dict(key=KEY, f=2, defence=defence("norm_clipping", key=KEY))
    supplied |= dict(global_params=np.linspace(-1, 1, 40), previous_update=np.linspace(1, 2, 40))

    @jax.jit
    def send(updates, malicious):
        return getattr(attacks, name)(updates, malicious=malicious, **supplied, **options).updates

    return lambda updates, malicious: np.asarray(send(updates, malicious))


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in FINITE), ("alie", {"tau": "auto"})])
def test_any_number_of_attackers_is_defined(name, options):
    rows, _ = random_round()
    for updates in (rows, np.zeros_like(rows), np.ones_like(rows), 1e13 * rows):
        for attackers in range(len(updates) + 1):
            malicious = np.arange(len(updates)) < attackers
            sent = compiled(name, **options)(updates, malicious)
            assert np.isfinite(sent).all()
            np.testing.assert_array_equal(sent[~malicious], updates[~malicious])


@pytest.mark.parametrize("name", FINITE)
def test_defaults_change_every_attacker(name):
    updates, malicious = random_round()
    assert (np.abs(compiled(name)(updates, malicious) - updates)[malicious].max(axis=1) > 0.1).all()


@pytest.mark.parametrize("name", FINITE)
@pytest.mark.parametrize("broken", [[0], [0, 2, 3, 4, 5, 7, 8, 9]], ids=["one", "all"])
def test_invalid_honest_rows_do_not_reach_the_attackers(name, broken):
    updates, malicious = random_round()
    sent = []
    for value in (np.nan, np.inf, 1e30):
        updates[broken] = value
        sent.append(compiled(name)(updates, malicious)[malicious])
    assert np.isfinite(sent).all()
    np.testing.assert_array_equal(sent[1:], [sent[0]] * 2)


@pytest.mark.parametrize("name", ["ipm", "alie", "min_max", "min_sum", "mimic"])
def test_an_invalid_honest_row_is_left_out_of_the_statistics(name):
    updates, malicious = random_round()
    want = compiled(name)(updates, malicious | (np.arange(10) == 0))[malicious]
    updates[0, 3] = np.nan
    np.testing.assert_array_equal(compiled(name)(updates, malicious)[malicious], want)


def test_without_honest_rows_the_attackers_use_their_own():
    updates, _ = random_round()
    np.testing.assert_allclose(compiled("ipm")(updates, np.ones(10, bool))[0], -2 * updates.mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("attack", [attacks.gaussian, attacks.fang_trimmed_mean])
def test_draws_follow_the_key_and_the_client_and_not_the_position(attack):
    updates, malicious = random_round()
    updates[6] = updates[1]
    ids = np.arange(10) + 30
    send = jax.jit(lambda x, mask, ids, key: attack(x, malicious=mask, client_ids=ids, key=key).updates)
    sent = np.asarray(send(updates, malicious, ids, KEY))
    np.testing.assert_array_equal(np.asarray(send(updates[::-1], malicious[::-1], ids[::-1], KEY))[::-1], sent)
    assert (sent[1] != sent[6]).all()
    assert (np.asarray(send(updates, malicious, ids, jax.random.key(1))) != sent)[malicious].all()


@pytest.mark.parametrize(("attack", "value"), [(attacks.nan, np.nan), (attacks.inf, np.inf)])
def test_non_finite_attacks(attack, value):
    updates, malicious = random_round()
    np.testing.assert_array_equal(JIT.send(attack, updates, malicious), np.where(malicious[:, None], value, updates))


@pytest.mark.parametrize("attackers", [(4,), (1, 2, 9)])
def test_model_replacement_puts_the_attackers_mean_in_place(attackers):
    updates, malicious = random_round(attackers=attackers)
    updates[~malicious] = 0
    sent = JIT.send(attacks.model_replacement, updates, malicious, server_lr=0.5)
    np.testing.assert_allclose(0.5 * sent.mean(axis=0), updates[malicious].mean(axis=0), atol=1e-5)


def test_mimic_counts_honest_rows_only():
    updates, malicious = random_round()
    np.testing.assert_array_equal(JIT.send(attacks.mimic, updates, malicious, index=1)[6], updates[2])
    np.testing.assert_array_equal(JIT.send(attacks.mimic, updates, malicious, index=9)[6], updates[9])
    backwards = JIT.send(attacks.mimic, updates, malicious, index=1, client_ids=np.arange(10)[::-1])
    np.testing.assert_array_equal(backwards[6], updates[8])
    with pytest.raises(InputError, match="index is 10, but a round has 10 updates"):
        attacks.mimic(updates, malicious=malicious, index=10)


krum_weights = jax.jit(lambda updates: aggregators.krum(updates, f=2).weights)


@given(st.integers(0, 1000), st.sampled_from([(1, 6), (0, 4, 5), (9,)]), st.sampled_from([0.0, 0.5, 1.0, 3.0]))
def test_fang_krum_halves_lambda_until_krum_picks_an_attacker(seed, attackers, shift):
    updates, malicious = random_round(seed, attackers=attackers)
    updates += np.float32(shift - 1) * updates.mean(axis=0)
    honest, (n, d), a = updates[~malicious], updates.shape, len(attackers)
    distances = np.sort(np.linalg.norm(honest[:, None] - honest, axis=2), axis=1)[:, 1 : n - a - 1]
    lam = (distances.sum(axis=1).min() / (n - 2 * a - 1) + np.linalg.norm(honest, axis=1).max()) / np.sqrt(d)

    def rows(lam):
        return np.where(malicious[:, None], np.float32(-lam) * np.sign(honest.mean(axis=0)), updates)

    least = 1e-4 * lam
    while not malicious[np.argmax(krum_weights(rows(lam)))] and lam > least:
        lam /= 2
    np.testing.assert_allclose(compiled("fang_krum")(updates, malicious), rows(lam), rtol=1e-5)


def test_fang_krum_wins_among_scattered_rows():
    updates, malicious = random_round()
    updates -= 0.5 * updates.mean(axis=0)
    assert malicious[np.argmax(krum_weights(compiled("fang_krum")(updates, malicious)))]


def test_a_stateful_attack_starts_from_its_init():
    def fn(updates, *, state, step=1.0):
        return attacks.Attacked(updates + state, state + step)

    drift = Attack(fn, init=lambda updates, step: jnp.full(updates.shape[1], step), flat=True)
    updates, malicious = {"w": jnp.zeros((2, 1, 3))}, np.array([False, True])
    assert drift.initial_state(updates, malicious=malicious, step=2.0).tolist() == [2, 2, 2]
    sent, state = drift(updates, malicious=malicious, step=2.0)
    assert (sent["w"].tolist(), state.tolist()) == ([[[0, 0, 0]], [[2, 2, 2]]], [4, 4, 4])
