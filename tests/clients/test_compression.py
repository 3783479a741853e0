"""Compression, alone and in a round."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fljax
from fljax.clients.compression import qsgd, random_k, sign, top_k
from tests import tiny
from tests.clients.test_own_components import first_updates

KEY = jax.random.key(0)
ROWS = np.random.default_rng(0).normal(size=(40, 100)).astype(np.float32)


def test_top_k_keeps_exactly_k_and_of_equals_the_first():
    sent, _ = top_k(jnp.array([1.0, -5, 2, -2, 2, 0, 0, 0, 0, 0]), share=0.3)
    assert sent.tolist() == [0, -5, 2, -2, 0, 0, 0, 0, 0, 0]
    assert (
        np.count_nonzero(top_k(ROWS[0], share=0.29)[0])
        == np.count_nonzero(random_k(ROWS[0], share=0.29, key=KEY)[0])
        == 29
    )


@pytest.mark.parametrize("transform", [top_k, random_k])
def test_a_share_of_one_is_no_compression(transform):
    np.testing.assert_array_equal(transform(ROWS[0], share=1.0, key=KEY)[0], ROWS[0])


@pytest.mark.parametrize(("transform", "options"), [(random_k, {"share": 0.25}), (qsgd, {"levels": 2, "bucket": 32})])
def test_random_compressions_are_unbiased(transform, options):
    sent = jax.vmap(lambda key: transform(ROWS[0], key=key, **options)[0])(jax.random.split(KEY, 4000))
    errors = (sent.mean(axis=0) - ROWS[0]) / (sent.std(axis=0) / 4000**0.5 + 1e-5)
    assert abs(errors).max() < 4.5 and sent.std(axis=0).mean() > 0.1


def test_sign_sends_one_magnitude():
    assert sign(jnp.array([1.0, -5.0, 0.0, 3.0]))[0].tolist() == [3, -3, 0, 3]


FED_BACK = [(top_k, {"share": 0.1}), (random_k, {"share": 0.2}), (qsgd, {"levels": 1}), (sign, {})]


@pytest.mark.parametrize(("transform", "options"), FED_BACK)
def test_all_that_was_sent_plus_the_error_is_the_sum_of_the_updates(transform, options):
    def step(error, update_and_key):
        update, key = update_and_key
        return transform(update, state=error, key=key, error_feedback=True, **options)[::-1]

    error, sent = jax.lax.scan(step, jnp.zeros(100), (ROWS, jax.random.split(KEY, len(ROWS))))
    np.testing.assert_allclose(sent.sum(axis=0) + error, ROWS.sum(axis=0), atol=1e-4)
    assert jnp.linalg.norm(error) < 3 * np.linalg.norm(ROWS[0])


@pytest.mark.parametrize(("transform", "options"), FED_BACK)
@given(seed=st.integers(0, len(ROWS) - 1))
def test_a_valid_message_passes_unchanged_when_an_attacker_copies_it(transform, options, seed):
    given = {"key": jax.random.key(seed), **options}
    message = transform.run(ROWS[seed], given)[0]
    chex.assert_trees_all_close(transform.run(message, given | {"key": KEY}, conform=True)[0], message, rtol=1e-5)


def test_each_client_keeps_its_own_error_and_attackers_send_the_same_form():
    run = tiny.Run(clients={"send": [{"name": "top_k", "share": 0.05, "error_feedback": True}]}, attack="gaussian")
    run.round()
    [record], [errors] = run.history, run.state.clients["send"]
    assert set(np.count_nonzero(run.sent[0], axis=1)) == {run.net.params.size // 20}
    honest = ~np.array(record["malicious"])
    np.testing.assert_array_equal((run.sent[0] + errors[record["clients"]])[honest], first_updates()[honest])
    assert not np.delete(errors, record["clients"], axis=0).any()


@pytest.mark.slow
def test_an_attack_that_probes_the_rule_sees_its_rows_compressed():
    @fljax.attack(flat=True)
    def spy(updates, *, malicious, defence):
        fljax.record("kept", jnp.count_nonzero(defence(jnp.where(malicious[:, None], 1.0, 0 * updates)).update))
        return updates

    run = tiny.Run(clients={"send": [{"name": "top_k", "share": 0.05}]}, attack=spy)
    run.round()
    assert run.history[0]["recorded/kept"] == run.net.params.size // 20


def test_bytes_sent_counts_values_and_positions_and_the_uncompressed_cell_too(tmp_path):
    sends = [[], [{"name": "top_k", "share": 0.1}], "sign"]
    study = tiny.study(model={"name": "mlp", "hidden": []}, clients={"dropout": 0.25}, matrix={"clients.send": sends})
    results, size, answers = fljax.run(study, tmp_path), 260, 3 * 4
    assert results.cells["clients.send"].tolist() == ["none", "top_k", "sign"]
    assert (results.cells["bytes_sent"] / answers).tolist() == [
        4 * size,
        np.ceil(26 * (32 + 9) / 8),
        np.ceil(size / 8) + 4,
    ]
    assert results.rounds["bytes_sent"].dropna().tolist()[-2:] == [37 * 8, 37 * 12]


def test_majority_vote_is_the_sign_of_the_sum_of_signs():
    got = fljax.aggregators.majority_vote(ROWS[:6], step=1.0).update
    np.testing.assert_array_equal(got, np.sign(np.sign(ROWS[:6]).sum(axis=0)))
