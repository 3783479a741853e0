"""What rules and attacks record, and those that run on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fljax
from fljax import Aggregate
from fljax.aggregators import bucketing
from fljax.aggregators.defence import Defence
from fljax.registry import Configured
from fljax.study.checks import check_study
from fljax.study.study import load_study
from tests import tiny

ROWS = np.array([[1, 0], [1.2, 0], [0.8, 0], [-9, 4]], np.float32)


@fljax.aggregator(flat=True, host=True, version=1)
def larger_cluster(updates):
    from sklearn.cluster import KMeans

    fit = KMeans(2, n_init=1, random_state=0).fit(updates)
    kept = fit.labels_ == np.bincount(fit.labels_).argmax()
    fljax.record("length", np.linalg.norm(updates, axis=1))
    fljax.record("rejected", ~kept)
    return updates[kept].mean(axis=0)


def test_only_the_real_aggregation_of_a_host_rule_is_recorded(tmp_path):
    results = fljax.run(tiny.study(aggregator=larger_cluster, attack="opt_ipm"), tmp_path)
    clients = results.clients
    assert len(clients) == 3 * 5 and not clients.duplicated(["round", "client"]).any()
    np.testing.assert_allclose(clients["length"], clients["update_norm"], rtol=1e-4)
    assert results.cells["fpr"][0] == pytest.approx(clients["rejected"][~clients["malicious"]].mean())


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, lambda fn: lambda x: jax.vmap(fn)(x[None])[0]])
def test_a_host_rule_can_be_called_like_any_other(wrap):
    np.testing.assert_allclose(wrap(lambda rows: larger_cluster(rows).update)(ROWS), [1, 0], atol=1e-6)


def test_a_host_rule_gives_an_adaptive_attack_the_gradient_of_its_weights():
    @fljax.aggregator(host=True)
    def shortest(updates):
        weights = np.eye(len(updates))[np.linalg.norm(updates, axis=1).argmin()]
        return Aggregate(weights @ updates, weights)

    assert jax.grad(lambda rows: shortest(rows).update[0])(ROWS)[:, 0].tolist() == [0, 0, 1, 0]


def test_host_functions_get_numpy_a_seed_the_round_and_their_state():
    @fljax.aggregator(flat=True, host=True, init=lambda num_clients: np.zeros(num_clients))
    def counting(updates, *, state, client_ids, round, key, step: float = 2.0):
        assert all(type(x) is np.ndarray for x in (updates, state, client_ids)) and type(step) is float
        state[client_ids] += step
        fljax.record("when", round)
        fljax.record("draw", np.random.default_rng(key).random())
        return Aggregate(np.median(updates, axis=0), state=state)

    @fljax.attack(flat=True, host=True)
    def shuffled(updates, *, malicious):
        fljax.record("present", malicious.sum())
        return np.sort(updates[~malicious][0])

    run = tiny.simulate(aggregator=counting, attack=shuffled, attackers={"start": 2})
    assert run.state.stages["rule"].sum() == 3 * 5 * 2
    assert [record["recorded/when"] for record in run.history] == [1, 2, 3]
    assert len({record["recorded/draw"] for record in run.history}) == 3
    np.testing.assert_array_equal([record["recorded/present"] for record in run.history], [np.nan, 1, 1])
    assert (np.diff(run.sent[-1][run.history[-1]["malicious"]]) >= 0).all()


def test_records_follow_mixed_rows_back_to_the_clients():
    @fljax.aggregator(flat=True)
    def drop_the_longest(updates):
        fljax.record("first", updates[:, 0])
        fljax.record("rejected", updates[:, 0] < 0)
        return updates[0]

    defence = Defence(Configured(drop_the_longest), (Configured(bucketing),))
    records = defence.run(jnp.asarray(ROWS), {"key": jax.random.key(0), "f": 1})[1]
    assert records["rejected"].sum() == 2 and records["rejected"][3]
    np.testing.assert_allclose(records["first"][records["rejected"]], ROWS[records["rejected"], 0].mean(), rtol=1e-6)


def test_a_direct_call_records_nothing_even_inside_a_rule():
    @fljax.aggregator(flat=True)
    def wrapping(updates):
        return jax.jit(lambda rows: larger_cluster(rows).update)(updates)

    assert wrapping.run(jnp.asarray(ROWS), {})[1] == {}
    assert fljax.record("anything", object()) is None


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (lambda rows: fljax.record("rows", rows), r"numbers of shape \(4,\), not float32 of shape \(4, 2\)"),
        (lambda rows: fljax.record("rejected", True), "takes a mask"),
        (lambda rows: fljax.record("weight", 1), "other than cell, round"),
        (lambda rows: fljax.record("note", "text"), "takes a number"),
        (lambda rows: [fljax.record("x", 1), fljax.record("x", 2)], "twice"),
        (lambda rows: jax.vmap(lambda row: fljax.record("x", row[0]))(rows), "inside jit, vmap"),
    ],
)
def test_a_record_that_cannot_be_kept_is_refused(recording, message):
    @fljax.aggregator(flat=True)
    def rule(updates):
        recording(updates)
        return updates[0]

    with pytest.raises(fljax.InputError, match=message):
        rule.run(jnp.asarray(ROWS), {})


def test_code_that_cannot_be_traced_is_pointed_to_host():
    with pytest.raises(fljax.InputError, match=r"in larger_cluster \(.*test_records.py, line \d+\).*host=True"):
        check_study(load_study(tiny.study(aggregator=larger_cluster.fn)), load=False, rehearse_users=True)


def test_a_decorator_lists_its_keywords():
    with pytest.raises(fljax.InputError, match=r"no keyword 'numpy'\. It takes: aliases, exempt, flat, host, init"):
        fljax.aggregator(numpy=True)
    with pytest.raises(fljax.InputError, match="gets arrays only, and 'defence' is not one"):
        fljax.attack(lambda updates, defence: updates, host=True)


def test_a_host_rule_that_raises_fails_its_own_cell_with_its_own_words(tmp_path):
    @fljax.aggregator(flat=True, host=True, version=1)
    def brittle(updates, *, round):
        if round == 2:
            raise KeyError("no such cluster")
        return updates.mean(axis=0)

    results = fljax.run(tiny.study(matrix={"aggregator": [brittle, "fedavg"]}), tmp_path)
    assert results.cells["status"].tolist() == ["failed", "done"]
    assert "no such cluster" in results.data().facts["error"].iloc[0]
