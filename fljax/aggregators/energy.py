"""MARS, which rejects the models whose most sensitive units are more sensitive than the others'."""

import math

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import divide, manhattan_distances
from fljax.aggregators.weighting import StaticShare, decimal, normalise
from fljax.options import NonNegative
from fljax.recording import record
from fljax.tree import Update, Updates

LLOYD_STEPS = 10


@aggregator(exempt={"pytree": "It reads the units of each layer, which a flat vector does not show."})
def mars(
    updates: Updates,
    *,
    global_params: Update,
    valid: jax.Array,
    top_share: StaticShare = 0.05,
    epsilon: NonNegative = 0.03,
) -> Aggregate:
    """Mean of the local models, without a cluster whose most sensitive units stand out.

    A unit's energy is its Lipschitz constant in global + xᵢ: the length of its weights in a dense layer, and their
    spectral norm, as input channels by positions, in a convolution. A client is described by the highest `top_share`
    of each layer's energies, and their mean is its `score`. 2-means splits the rows of the matrix of Wasserstein
    distances between the clients. If the two clusters' centres are more than ε apart, the one of higher energy is
    rejected, whatever its size. So it needs no honest majority, and attackers who lower their energy can be the only
    ones kept. Biases are not read, and no length is bounded.

    Departures: the authors' code reads only convolutions, each times the gain of the batch norm after it. Here every
    array of two or more axes is a layer, with its units on the last, and no gain is applied; a model without one has a
    unit for each array. Their ε is 0.03 in units of energy, and here it is a share of the global model's score. A
    centre is the mean of sorted energies, and 2-means keeps the best of n fixed starts.

    Reference: Wan, Ning, Huang, Hong, Hu, Zhou, Zhang, Zhu, Zhou and Zhang, NeurIPS 2025.

    Args:
        top_share: κ, the share of a layer's units that count, and at least one. Static under `jit`.
        epsilon: ε, as a share of the global model's score.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.zeros((3, 2, 2)).at[2, :, 0].set(1.0)
        >>> mars(updates, global_params=jnp.eye(2)).weights.tolist()
        [0.5, 0.5, 0.0]
    """
    models = jax.tree.map(lambda x, w: w + jnp.concatenate([x, jnp.zeros_like(x[:1])]), updates, global_params)
    every = concentrated_energies(jax.lax.stop_gradient(models), top_share)
    energies, usual = every[:-1], jnp.mean(every[-1])
    record("score", jnp.where(valid, jnp.mean(energies, axis=1), jnp.nan))

    # Between samples of one size, the Wasserstein distance is the mean gap between their sorted values.
    side = two_means(jnp.where(valid, manhattan_distances(energies), 0), valid)
    gap = tree.weighted_sum(energies, normalise(valid & side) - normalise(valid & ~side))
    apart = jnp.any(valid & side) & jnp.any(valid & ~side) & (jnp.mean(jnp.abs(gap)) > epsilon * usual)
    weights = normalise(valid & ~(apart & (side == (jnp.sum(gap) > 0))))
    return Aggregate(tree.weighted_sum(updates, weights), weights)


def concentrated_energies(models: Updates, top_share: float) -> jax.Array:
    """`(n, k)`: the highest energies of each of a model's layers, all sorted together."""
    leaves, share = jax.tree.leaves(models), decimal("top_share", top_share)
    layers = [x for x in leaves if x.ndim > 2] or [x.reshape(len(x), -1, 1) for x in leaves]
    # As many as reach the interpolated quantile 1 − κ.
    tops = [jax.lax.top_k(_lipschitz(x), math.floor(share * (x.shape[-1] - 1)) + 1)[0] for x in layers]
    return jnp.sort(jnp.concatenate(tops, axis=1), axis=1)


def _lipschitz(kernels: jax.Array) -> jax.Array:
    """`(n, units)`, from `(n, ..., inputs, units)`."""
    x = kernels.reshape(len(kernels), -1, *kernels.shape[-2:]).astype(jnp.promote_types(kernels.dtype, jnp.float32))
    if 1 in x.shape[1:3]:
        return jnp.sqrt(jnp.sum(jnp.square(x), axis=(1, 2)))
    x = x if x.shape[1] <= x.shape[2] else x.swapaxes(1, 2)
    return tree.safe_sqrt(jnp.linalg.eigvalsh(jnp.einsum("npiu,nqiu->nupq", x, x, precision="highest"))[..., -1])


@jax.jit
def two_means(points: jax.Array, valid: jax.Array) -> jax.Array:
    """One side of a split of the valid rows. Lloyd's steps start from each of them and the one furthest from it."""
    points = tree.keep(points, valid)
    points = divide(points, jnp.max(jnp.abs(points)))

    def gaps(centre: jax.Array) -> jax.Array:
        return tree.squared_norms(points - centre)

    def split(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(_: int, both: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            side = both[0] < both[1]
            return tuple(gaps(tree.weighted_sum(points, normalise(valid & own))) for own in (side, ~side))

        furthest = points[jnp.argmax(jnp.where(valid, gaps(start), -1))]
        first, second = jax.lax.fori_loop(0, LLOYD_STEPS, step, (gaps(start), gaps(furthest)))
        return first < second, jnp.sum(jnp.minimum(first, second), where=valid)

    sides, inertia = jax.vmap(split)(points)
    return sides[jnp.argmin(jnp.where(valid, inertia, jnp.inf))]
