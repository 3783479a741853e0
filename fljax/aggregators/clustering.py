"""Rules that cluster the updates, and average the main cluster after clipping it to the median length."""

import math
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import cosine_distances, divide
from fljax.aggregators.weighting import clipped_average, decimal, needed, normalise, valid_median, with_noise
from fljax.options import STATIC, NonNegative, Positive

MEAN_SHIFT_STEPS = 300


@aggregator(flat=True, requires="n > 2f")
def signguard(
    updates: jax.Array,
    *,
    valid: jax.Array,
    key: jax.Array | None = None,
    lower: NonNegative = 0.1,
    upper: Positive = 3.0,
    fraction: Annotated[float, Field(gt=0, le=1), STATIC] = 0.1,
) -> Aggregate:
    """Clipped mean of the updates whose length and whose shares of signs are both ordinary.

    With M the median norm, an update must have lower · M < ‖xᵢ‖ < upper · M. Its shares of positive, zero and negative
    entries, in a random window of the coordinates, must fall in the largest cluster that mean shift finds. The
    aggregate is the mean of clip(xᵢ, M) over those that pass, or zero if none does. Needs n > 2f.

    Reference: Xu, Huang, Song and Lan, ICDCS 2022.

    Args:
        lower: The shortest length allowed, as a multiple of M.
        upper: The longest length allowed, as a multiple of M.
        fraction: The window's share of the coordinates. Static under `jit`. Below 1, a call needs `key`.

    Examples:
        >>> import jax.numpy as jnp
        >>> signguard(jnp.array([[3.0, 4.0], [4.0, 3.0], [-3.0, -4.0]]), fraction=1.0).update.tolist()
        [3.5, 3.5]
    """
    d = updates.shape[1]
    window, width = updates, max(math.floor(decimal("fraction", fraction) * d), 1)
    if width < d:
        start = jax.random.randint(needed(key, "signguard draws a window of coordinates"), (), 0, d - width + 1)
        window = jax.lax.dynamic_slice_in_dim(updates, start, width, axis=1)
    lengths = tree.norms(updates)
    typical = valid_median(lengths, valid)
    ordinary = (lower * typical < lengths) & (lengths < upper * typical)
    return clipped_average(updates, ordinary & _largest_cluster(_sign_shares(window, valid), valid), typical)


@jax.jit
def _sign_shares(window: jax.Array, valid: jax.Array) -> jax.Array:
    counts = jnp.stack([jnp.sum(side, axis=1) for side in (window > 0, window == 0, window < 0)], axis=1)
    shares = tree.keep(counts / window.shape[1], valid)
    return shares / (jnp.max(shares, axis=0) + 1e-8)


def _gaps(points: jax.Array, others: jax.Array) -> jax.Array:
    return jnp.linalg.norm(points[..., None, :] - others, axis=-1)


def _climb(start: jax.Array, points: jax.Array, valid: jax.Array, bandwidth: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mode that mean shift reaches from `start`, and the number of points that support it."""

    def step(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        mode, _, _, steps = carry
        near = valid & (_gaps(mode, points) <= bandwidth)
        shift = tree.weighted_sum(points - mode, normalise(near))
        moving = (jnp.linalg.norm(shift) > 1e-3 * bandwidth) & (steps < MEAN_SHIFT_STEPS)
        return mode + shift, jnp.sum(near), moving, steps + 1

    mode, support, _, _ = jax.lax.while_loop(lambda carry: carry[2], step, (start, *map(jnp.asarray, (0, True, 1))))
    return mode, support


@jax.jit
def _largest_cluster(points: jax.Array, valid: jax.Array) -> jax.Array:
    """The mask of the largest mean-shift cluster of the valid points."""
    n, count = len(points), jnp.sum(valid)
    reach = jnp.sort(jnp.where(valid, _gaps(points, points), jnp.inf), axis=1)[:, jnp.maximum(count // 2 - 1, 0)]
    bandwidth = divide(jnp.sum(jnp.sort(jnp.where(valid, reach, 0))), count)  # sorted, to round alike in any order
    cells = jnp.round(divide(points, bandwidth))
    shared = jnp.sum(jnp.all(cells == cells[:, None], axis=-1) & valid & valid[:, None]) > count
    starts = jnp.where(shared & (bandwidth > 0), cells * bandwidth, points)
    modes, support = jax.vmap(lambda start: _climb(start, points, valid, bandwidth))(starts)

    support = jnp.where(valid, support, 0)
    order = jnp.lexsort((*modes.T[::-1], support))[::-1]
    modes = modes[order]
    covers = (_gaps(modes, modes) <= bandwidth) & (jnp.arange(n) > jnp.arange(n)[:, None])
    kept = jax.lax.fori_loop(0, n, lambda i, kept: kept & ~(kept[i] & covers[i]), support[order] > 0)

    gaps = jnp.where(kept, _gaps(points, modes), jnp.inf)
    joined = valid & (jnp.min(gaps, axis=1) <= bandwidth)
    clusters = joined & (jnp.argmin(gaps, axis=1) == jnp.arange(n)[:, None])
    return clusters[jnp.argmax(jnp.sum(clusters, axis=1))]


@aggregator(flat=True, requires="n > 2f")
def flame(
    updates: jax.Array,
    *,
    global_params: jax.Array,
    valid: jax.Array,
    key: jax.Array | None = None,
    noise_lambda: NonNegative = 0.001,
) -> Aggregate:
    """Clipped mean of the majority of local models that point the same way, plus noise.

    The local models, global + xᵢ, are linked in order of cosine distance, and the first group to reach ⌊n/2⌋ + 1
    members is admitted; this is what HDBSCAN finds with the paper's settings. With S the median of all ‖xᵢ‖, the
    aggregate is the mean of clip(xᵢ, S) over the admitted, plus N(0, (λS)²I). Needs n > 2f.

    Reference: Nguyen et al., USENIX Security 2022.

    Args:
        noise_lambda: λ, the noise's deviation as a multiple of S. Above 0, a call needs `key`.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[1.0, 0.0], [1.0, 0.5], [-9.0, 9.0]])
        >>> flame(updates, global_params=jnp.ones(2), noise_lambda=0.0).weights.tolist()
        [0.5, 0.5, 0.0]
    """
    typical = valid_median(tree.norms(updates), valid)
    admitted = _first_majority(cosine_distances(global_params + updates), valid)
    return with_noise(clipped_average(updates, admitted, typical), key, noise_lambda, typical)


@jax.jit
def _first_majority(distances: jax.Array, valid: jax.Array) -> jax.Array:
    """The first single-linkage component to hold a majority of the rows, or else all the valid ones."""
    n = len(valid)

    def through(k: jax.Array, heights: jax.Array) -> jax.Array:
        return jnp.minimum(heights, jnp.maximum(heights[:, k, None], heights[k]))

    # Two rows join at the least, over the paths between them, of the path's longest edge.
    edges = jnp.where(valid & valid[:, None], distances * (1 - jnp.eye(n)), jnp.inf)
    heights = jax.lax.fori_loop(0, n, through, edges)
    levels = jnp.sort(heights, axis=1)[:, n // 2]
    return valid & (heights[jnp.argmin(levels)] <= jnp.min(levels))
