"""Small cases worked out from the definitions."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fljax import aggregators as rules
from fljax.aggregators import Evidence, geometry, neighbours, spectral
from tests.aggregators.support import column, rows, supplied

NAN = np.nan


def run(rule, updates, **given):
    """A jitted call, with arrays traced and all else static."""
    traced = {key: value for key, value in given.items() if isinstance(value, np.ndarray | jax.Array | Evidence)}
    static = {key: value for key, value in given.items() if key not in traced}
    return jax.jit(functools.partial(rule, **static))(np.asarray(updates, np.float32), **traced)


def test_krum_counts_neighbours_without_itself():
    x = column(0, 5, 6, 10, 14, 15)
    assert run(rules.krum, x, f=1).update == 5
    scores = neighbours.krum_scores(geometry.squared_distances(x), np.ones(6, bool), 3)
    assert scores.tolist() == [161, 51, 53, 57, 81, 107]


def test_close_pairs_keep_their_distance_in_float32():
    assert geometry.squared_distances(column(10000, 10001)).tolist() == [[0, 1], [1, 0]]


def test_median_of_an_even_count():
    assert run(rules.median, column(1, 2, 3, 4)).update == 2.5
    assert run(rules.median, column(1, 2, 3, 4), lower=True).update == 2


def test_fltrust():
    root = np.array([1, 0], np.float32)
    assert_allclose(run(rules.fltrust, [[2, 0], [3, 4], [-5, 0]], root_update=root).update, [0.85, 0.3], rtol=1e-6)


def test_fltrust_without_trust():
    x, root = [[-1, 0], [-2, 0]], np.array([1, 0], np.float32)
    update, weights, _ = run(rules.fltrust, x, root_update=root)
    assert update.tolist() == weights.tolist() == [0, 0]
    assert run(rules.fltrust, x, root_update=root, fallback="uniform").update.tolist() == [-1, 0]
    update, weights, _ = run(rules.fltrust, x, root_update=root * NAN, fallback="uniform")
    assert update.tolist() == weights.tolist() == [0, 0]


@pytest.mark.parametrize(("counts", "want"), [([0, 0], [0, 0]), ([0, 5], [3, 4])])
def test_zero_weight(counts, want):
    assert run(rules.fedavg, [[1, 2], [3, 4]], num_samples=np.array(counts)).update.tolist() == want


def test_bulyans_bound():
    with pytest.raises(ValueError, match=r"n >= 4f \+ 3, but n = 6, f = 1. The largest legal f is 0"):
        rules.bulyan(np.ones((6, 1)), f=1)
    assert_allclose(run(rules.bulyan, np.ones((7, 1)), f=1).update, 1, rtol=1e-6)


def test_a_given_ratio_wins_and_is_read_as_a_decimal():
    x = column(*np.arange(100) ** 2)
    assert_allclose(run(rules.trimmed_mean, x, f=60, trim_ratio=0.29).update, x[29:71].mean(), rtol=1e-6)


def test_ties_go_to_the_lowest_index():
    assert run(rules.meamed, column(3, 2, 1), f=1).update == 2.5
    assert run(rules.mda, column(3, 2, 1), f=1).weights.tolist() == [0.5, 0.5, 0]
    assert run(rules.krum, column(3, 2, 1), f=0).weights.tolist() == [1, 0, 0]


def test_rlr_leaves_other_coordinates_to_fedavg():
    x = [[3, 3, 3], [3, 3, 3], [-3, -3, 3]]
    assert_allclose(run(rules.rlr, x, f=1, trainable=np.array([True, False, True])).update, [-1, 1, 3], rtol=1e-6)


def test_centered_clipping_keeps_its_centre_through_a_round_without_valid_rows():
    result = run(rules.centered_clipping, column(NAN, NAN), state=np.array([2], np.float32))
    assert (result.update, result.state) == (0, 2)


def test_foolsgold_follows_identities_and_stops_on_parallel_histories():
    result = run(rules.foolsgold, [[1, 2], [2, 4]], client_ids=np.array([2, 0]), num_clients=3)
    assert result.state.tolist() == [[2, 4], [0, 0], [1, 2]]
    assert result.update.tolist() == result.weights.tolist() == [0, 0]


def test_dnc_draws_distinct_coordinates_afresh():
    draws = np.asarray(spectral.draw_coordinates(jax.random.key(0), 50, 20, 30))
    assert {len(set(draw)) for draw in draws} == {20}
    assert set(draws.flat) == set(range(50))


@pytest.mark.parametrize(
    ("rule", "option", "deviation"), [(rules.norm_clipping, "noise_std", 0.5), (rules.flame, "noise_lambda", 1.0)]
)
def test_noise_is_added_once_at_a_level_that_may_be_traced(rule, option, deviation):
    x = np.full((3, 10_000), 0.02)  # of length 2
    given = {option: np.asarray(0.5, np.float32), "global_params": np.zeros(10_000), "key": jax.random.key(0)}
    assert np.std(np.asarray(run(rule, x, **given).update)) == pytest.approx(deviation, rel=0.03)


def test_fedpareto_treats_a_client_with_bad_evidence_or_a_bad_row_as_absent():
    x, given = rows(6, 8), supplied(rules.fedpareto_verified, 6, 8)
    probs, labels, accuracy = given["evidence"]
    x[0], probs[1, 0], accuracy[2] = np.inf, NAN, NAN
    common = dict(root_update=given["root_update"], num_clients=6)
    got = run(rules.fedpareto_verified, x, evidence=Evidence(probs, labels, accuracy), **common)
    rest = Evidence(probs[3:], labels, accuracy[3:])
    want = run(rules.fedpareto_verified, x[3:], evidence=rest, client_ids=np.arange(3, 6), **common)
    assert_allclose(got.update, want.update, atol=1e-6)
    assert_allclose(got.weights, [0, 0, 0, *want.weights.tolist()], atol=1e-6)
    assert_allclose(got.state, [0.45, 0.45, 0.45, *want.state.tolist()[3:]], atol=1e-6)


def test_fedpareto_gives_all_to_the_best_client_at_a_high_temperature():
    result = run(rules.fedpareto, rows(6, 8), **supplied(rules.fedpareto, 6, 8), temperature=1000.0, entropy_reg=0.0)
    assert sorted(result.weights.tolist()) == [0, 0, 0, 0, 0, 1]


def test_invalid_rows_count_among_those_that_arc_clips():
    assert run(rules.arc, column(1, 2, 8, NAN), f=1).updates.tolist() == [[1], [2], [8], [0]]
