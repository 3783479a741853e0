"""The rules without reference vectors, against plain NumPy, SciPy and small cases."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from fljax import aggregators as rules
from fljax.aggregators import Inspector, fingerprints, prediction, screening, sorting, weighting
from fljax.errors import InputError
from tests.aggregators.support import column, recorded, rows, two_layers

KEY = jax.random.key(0)
MODEL, INPUTS, LABELS = rows(1, 31, seed=2)[0], rows(12, 4, seed=3), np.array([0, 1, 1, 2] * 3)
INSPECTOR = Inspector.of(two_layers, MODEL, INPUTS, LABELS)


@given(st.integers(0, 1000), st.integers(1, 30))
def test_the_kth_magnitude_is_that_of_a_sort(seed, k):
    x = np.round(rows(3, 30, seed), 1) * np.float32([[1], [1e-20], [1e20]])
    assert sorting.kth_magnitude(x, k)[:, 0].tolist() == np.sort(np.abs(x))[:, -k].tolist()


def test_equal_values_do_not_deviate():
    assert weighting.deviations(np.float32([0.1, 0.1, 0.1, 7]), np.arange(4) < 3).tolist() == [0, 0, 0, 0]


def test_tied_magnitudes_share_the_last_places():
    x = np.float32([[9, 1, 1, -1, -1], [1, 1, 1, 1, 1], [1, 1, 1, 1, 1]])
    assert_allclose(screening.sign_agreement(x, 3), [(1 + 2 * 0.5) / 3, 1, 1], rtol=1e-6)


def test_alignins_steps_nowhere_if_none_is_kept():
    result, _ = recorded(rules.alignins, np.float32([[1, 0], [0, 1]]), global_params=np.float32([1, 0]), lambda_c=0.5)
    assert result.update.tolist() == result.weights.tolist() == [0, 0]


def test_multi_metrics_keeps_its_precision_beside_a_long_model():
    x, model = 1e-3 * rows(8, 500), rows(1, 500, seed=1)[0]
    models = model.astype(float) + x
    lengths = np.linalg.norm(models, axis=1)
    gaps = cdist(models, models, "cosine") ** 2, cdist(x, x, "cityblock"), np.abs(lengths[:, None] - lengths)
    assert_allclose(screening.dissimilarities(x, model, np.ones(8, bool)), np.sum(gaps, axis=2).T, rtol=2e-4)


def test_sparsefed_without_sparsity_is_norm_clipping():
    x = rows(5, 20)
    assert_allclose(rules.sparsefed(x, k=20, clip_norm=4.0).update, rules.norm_clipping(x, max_norm=4.0).update)


def test_bulyan_rejects_those_that_it_does_not_pick():
    _, records = recorded(rules.bulyan, column(1, 2, 100, 3, 4, 5, 50), f=1)
    assert np.flatnonzero(records["rejected"]).tolist() == [2, 6]


cluster = jax.jit(lambda x: rules.clipped_clustering(x, memory=1).weights)


@given(st.integers(0, 1000), st.sampled_from([0, 2, 4]))
def test_clipped_clustering_links_as_scipy_does(seed, invalid):
    x = rows(9, 5, seed)
    groups = cut_tree(linkage(x[invalid:], "average", "cosine"), 2)[:, 0]
    x[:invalid] = np.nan
    assert (np.asarray(cluster(x)) > 0).tolist() == [False] * invalid + list(groups == np.bincount(groups).argmax())


def test_clipped_clustering_clips_to_the_median_of_its_history():
    state, limits = None, []
    for lengths in [(1, 2, np.nan), (10, 20, 30), (100, 200, 300)]:
        (_, _, state), records = rules.clipped_clustering.run(column(*lengths), dict(state=state, memory=4))
        limits.append(float(records["clip_norm"]))
    assert limits == [1.5, 10, 30]


@pytest.mark.parametrize(("penalty", "reduce"), [("mean", np.mean), ("sum", np.sum)])
def test_zeno_keeps_the_best_descents(penalty, reduce):
    def loss(update):
        return -log_softmax(np.asarray(two_layers(MODEL + update, INPUTS)), axis=1)[np.arange(12), LABELS].mean()

    x = 0.3 * rows(7, 31)
    want = np.array([loss(0) - loss(row) - 0.005 * 0.1 * reduce((row / 0.1) ** 2) for row in x])
    options = dict(f=4, client_lr=0.1, batch_size=12, penalty=penalty)
    result, records = recorded(rules.zeno, x, key=KEY, inspector=INSPECTOR, **options)
    assert_allclose(records["score"], want, atol=1e-5)
    assert_allclose(result.update, x[np.argsort(want)[-3:]].mean(axis=0), atol=1e-6)


def test_flare_weighs_by_the_votes_of_nearest_neighbours():
    x = 0.5 * rows(8, 31)
    features = [np.tanh(INPUTS[LABELS == 1] @ (MODEL + row)[:16].reshape(4, 4)) for row in x]

    def kernel(a, b):
        return np.exp(-cdist(a, b, "sqeuclidean") / 4)

    within = np.array([(kernel(own, own).sum() - 6) / 30 for own in features])
    distances = within + within[:, None] - 2 * np.array([[kernel(a, b).mean() for a in features] for b in features])
    votes = np.bincount(np.argsort(distances + np.diag(np.full(8, np.inf)))[:, :3].ravel(), minlength=8)
    result, records = recorded(rules.flare, x, inspector=INSPECTOR)
    assert records["score"].tolist() == votes.tolist()
    assert_allclose(result.weights, softmax(votes / votes.mean()), rtol=1e-5)


def test_flare_refuses_a_model_whose_features_are_not_trained():
    linear = Inspector.of(lambda kernel, x: x @ kernel, rows(4, 3), INPUTS, LABELS)
    with pytest.raises(InputError, match="only that layer is trained"):
        recorded(rules.flare, rows(5, 12), inspector=linear)


def test_deepsight_ratios_are_means_over_random_inputs():
    x = np.concatenate([np.zeros((1, 31), np.float32), rows(2, 31)])
    inputs = np.concatenate([INSPECTOR.noise(key, 128) for key in jax.random.split(KEY, 2)])
    before, *after = (softmax(np.asarray(two_layers(MODEL + row, inputs)), axis=1) for row in x)
    assert_allclose(np.exp(fingerprints.log_ratios(INSPECTOR, x, 256, KEY)), np.mean(after / before, axis=1), rtol=1e-4)


def two_camps():
    """Three clients and six. All of the three favour the first class, and two of them enough to be suspects."""
    x = 0.1 + 0.001 * rows(9, 31)
    x[:3, 16:31:3] *= np.array([[2.0], [2.0], [1.6]])
    return x


@pytest.mark.parametrize(("size", "rejected"), [(2, [0, 1, 2]), (5, [0, 1])])
def test_deepsight_rejects_a_cluster_with_its_suspects(size, rejected):
    result, records = recorded(rules.deepsight, two_camps(), key=KEY, inspector=INSPECTOR, min_cluster_size=size)
    assert records["score"].tolist() == [1, 1] + [3] * 7
    assert np.flatnonzero(records["suspect"]).tolist() == [0, 1]
    assert np.flatnonzero(result.weights == 0).tolist() == rejected


def test_deepsight_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.cluster", None)
    with pytest.raises(InputError, match=r"fljax\[sklearn\]"):
        rules.deepsight.check(10, 2, rules.deepsight.parse_options({}))


@pytest.mark.parametrize(
    ("scores", "upper"),
    [
        ([1, 9.1, 1.1, 1.2, 9, 0.9, 1.05, 9.2], [1, 4, 7]),
        (np.linspace(0, 1, 8), []),
        (np.ones(8), []),
        ([1, 2, *[np.nan] * 6], []),
        ([1, 1.01, 1.02, np.nan, 1.03, 5, np.nan, 1.04], [5]),
    ],
)
def test_the_gap_statistic_tells_two_clusters_from_one(scores, upper):
    scores = np.float32(scores)
    assert np.flatnonzero(prediction.upper_cluster(scores, np.isfinite(scores), KEY)).tolist() == upper


@pytest.mark.parametrize("present", [pytest.param(12, marks=pytest.mark.slow), 8], ids=["all clients", "some clients"])
def test_fldetector_bans_the_erratic_clients_of_a_quadratic_problem_once(present):
    rng, optima = np.random.default_rng(0), rows(12, 30)
    options = dict(key=KEY, num_clients=12, start=12, window=4)
    step = jax.jit(lambda x, given: rules.fldetector(x, **given, **options))
    model, state, history = np.full(30, 3, np.float32), None, []
    for round in range(1, 19):
        ids = rng.permutation(12)[:present]
        erratic = ids < (3 if round < 15 else 5)
        x = np.float32(0.1 * (optima[ids] - model) + erratic[:, None] * rng.normal(0, 0.2, (present, 30)))
        given = dict(global_params=model, client_ids=ids)
        state = state or rules.fldetector.initial_state(x, **given, **options)
        update, weights, state = step(x, given | {"state": state})
        model = model + update
        history.append(np.flatnonzero(state.banned).tolist())
        assert (weights == 0).tolist() == np.isin(ids, history[-1]).tolist()
    assert history == [[]] * 12 + [[0, 1, 2]] * 6


@pytest.mark.slow
def test_fldetector_carries_an_absent_clients_prediction_forward():
    """Updates are −θ/2 for everyone, so that B is −½ along the model's path, and every prediction is exact."""
    model, state = jnp.array([8.0, 4.0]), None
    for ids in ([0, 1], [0, 1], [0, 1], [0, 2], [0, 2]):
        given = dict(global_params=model, client_ids=ids, num_clients=3, key=KEY, window=2)
        update, _, state = rules.fldetector(jnp.stack([-model / 2] * 2), state=state, **given)
        model += update
    assert_allclose(state.expected[1], update, rtol=1e-5)
