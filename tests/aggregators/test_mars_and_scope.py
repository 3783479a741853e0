"""MARS and Scope, against NumPy and SciPy."""

import itertools

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

from fljax.aggregators import mars, scope
from fljax.aggregators.energy import two_means
from tests.aggregators.support import recorded, rows

N = 9
SHAPES = {"bias": (5,), "conv": (3, 3, 4, 24), "dense": (12, 45), "wide": (2, 2, 6, 3)}


def layers(seed, *lead):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((*lead, *shape), "f") for name, shape in SHAPES.items()}


def top_energies(model):
    tops = []
    for kernel in (x for x in model.values() if x.ndim > 1):
        energies = np.array([np.linalg.norm(w.reshape(-1, w.shape[-1]), 2) for w in np.moveaxis(kernel, -1, 0)])
        tops.extend(energies[energies >= np.quantile(energies, 0.95)])
    return np.sort(tops)


def kept_by_mars(energies, threshold):
    """With 2-means by trying every split."""
    points = np.array([[wasserstein_distance(a, b) for a in energies] for b in energies])
    splits = [np.array(side) for side in itertools.product([False, True], repeat=len(points))][1:-1]
    side = min(splits, key=lambda side: sum(own.sum() * points[own].var(axis=0).sum() for own in (side, ~side)))
    first, second = energies[side].mean(axis=0), energies[~side].mean(axis=0)
    return (side == (first.sum() < second.sum())) | (wasserstein_distance(first, second) <= threshold)


@pytest.mark.parametrize(("longer", "kept"), [(0, 8), (2, 6), (6, 2)], ids=["nobody", "a minority", "a majority"])
def test_mars_rejects_the_cluster_of_higher_energy(longer, kept):
    model, sizes = layers(0), np.where(np.arange(N) < longer, 0.8, 0.02).astype("f")
    updates = jax.tree.map(lambda x: (x.T * sizes).T, layers(1, N))
    updates["bias"][-1] = np.nan
    energies = np.array([top_energies({name: model[name] + x[i] for name, x in updates.items()}) for i in range(N - 1)])
    want = kept_by_mars(energies, 0.03 * top_energies(model).mean())
    result, records = recorded(mars, updates, global_params=model)
    assert want.sum() == kept
    np.testing.assert_allclose(result.weights, [*(want / kept), 0], rtol=1e-6)
    np.testing.assert_allclose(records["score"], [*energies.mean(axis=1), np.nan], rtol=1e-5)
    np.testing.assert_allclose(result.update["bias"], updates["bias"][:-1][want].mean(axis=0), atol=1e-6)


def test_without_clear_clusters_2_means_ends_with_each_valid_point_nearest_its_own_centre():
    for seed in range(5):
        points = rows(N, N, seed)
        points[-1] = 1e6
        side, points = np.asarray(two_means(points, np.arange(N) < N - 1))[:-1], points[:-1]
        centres = [points[~side].mean(axis=0), points[side].mean(axis=0)]
        np.testing.assert_array_equal(cdist(points, centres).argmin(axis=1), side)


def kept_by_scope(updates, model):
    changes = np.sign(updates) * (np.abs(updates) / (np.abs(model + updates) + np.abs(model))) ** 2
    distances = cdist(changes, changes, "cosine")
    distances[distances < 1e-6] = 100
    chain = [distances.sum(axis=1).argmin()]
    while (nearest := distances[chain[-1]].argmin()) not in chain:
        chain.append(nearest)
    return np.isin(np.arange(len(updates)), chain), distances.sum(axis=1) - 100


@pytest.mark.parametrize("size", [1.0, 1e-12])
def test_scope_follows_its_chain(size):
    counts, lengths = np.arange(1, N + 1), set()
    rule = jax.jit(lambda x, model: scope.run(x, {"global_params": model, "num_samples": counts}))
    for seed in range(20):
        updates, model = size * rows(N, 12, seed), rows(1, 12, seed + 50)[0]
        updates[0], updates[-1] = updates[1], np.inf
        kept, scores = kept_by_scope(updates[:-1].astype(float), model)
        result, records = rule(updates, model)
        shares = np.append(kept, False) * counts
        np.testing.assert_allclose(result.weights, shares / shares.sum(), rtol=1e-6)
        np.testing.assert_allclose(records["score"], [*scores, np.nan], rtol=1e-4)
        lengths.add(kept.sum())
    assert lengths >= {2, 3}


def test_scope_passes_over_weights_that_stay_zero():
    updates, model = rows(N, 12), rows(1, 12, 1)[0]
    padded = scope(np.pad(updates, [(0, 0), (0, 3)]), global_params=np.pad(model, (0, 3)))
    np.testing.assert_array_equal(padded.weights, scope(updates, global_params=model).weights)
