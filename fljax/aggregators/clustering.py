"""Rules that cluster the updates, and average the main cluster after clipping it to the median length."""

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import cosine_distances, divide
from fljax.aggregators.weighting import (
    StaticShare,
    clipped_average,
    needed,
    normalise,
    share_of,
    valid_median,
    with_noise,
)
from fljax.options import Count, NonNegative, Positive
from fljax.recording import record

MEAN_SHIFT_STEPS = 300


@aggregator(flat=True, requires="n > 2f")
def signguard(
    updates: jax.Array,
    *,
    valid: jax.Array,
    key: jax.Array | None = None,
    lower: NonNegative = 0.1,
    upper: Positive = 3.0,
    fraction: StaticShare = 0.1,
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
    window, width = updates, share_of("fraction", fraction, d)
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


NO_NORM = -1.0


def _no_norms(updates: jax.Array, *, memory: int) -> jax.Array:
    return jnp.full(memory, NO_NORM, updates.dtype)


@aggregator(flat=True, init=_no_norms, requires="n > 2f")
def clipped_clustering(updates: jax.Array, *, state: jax.Array, valid: jax.Array, memory: Count = 10_000) -> Aggregate:
    """Clipped mean of the larger of two groups of updates that point alike.

    Groups merge by average linkage on the cosine distance until two are left. With M the median of all norms seen so
    far, this round's included, the aggregate is the mean of clip(xᵢ, M) over the larger group, or of two equal ones
    that with the lowest client index. Some update is thus rejected in every round, and one odd update can be the whole
    smaller group. Records M as `clip_norm`. Needs n > 2f.

    Departures: the history has a fixed length.

    Reference: Li, Ngai and Voigt, TechRxiv 19560325, as in their library Blades.

    Args:
        memory: How many norms of earlier rounds count, the latest first.

    Examples:
        >>> import jax.numpy as jnp
        >>> clipped_clustering(jnp.array([[2.0, 0.0], [8.0, 0.0], [-1.0, 0.0]])).update.tolist()
        [2.0, 0.0]
    """
    lengths = jnp.concatenate([jnp.where(valid, tree.norms(updates), NO_NORM), state])
    typical = valid_median(lengths, lengths != NO_NORM)
    record("clip_norm", typical)
    result = clipped_average(updates, _larger_of_two(cosine_distances(updates), valid), typical)
    return result._replace(state=lengths[:memory])


@jax.jit
def _larger_of_two(distances: jax.Array, valid: jax.Array) -> jax.Array:
    """The larger of the last two groups that average linkage makes of the valid rows."""
    n = len(valid)

    def merge(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        groups, sums = carry  # each group's members, and the summed distances between the members of two groups
        sizes = jnp.sum(groups, axis=1)
        pairs = jnp.triu(sizes[:, None] * sizes, 1)
        first, second = jnp.divmod(jnp.argmin(jnp.where(pairs > 0, sums / pairs, jnp.inf)), n)
        merged = groups.at[first].set(groups[first] | groups[second]).at[second].set(False)
        sums = sums.at[first].add(sums[second])
        return jnp.where(jnp.sum(sizes > 0) > 2, merged, groups), sums.at[:, first].add(sums[:, second])

    groups, _ = jax.lax.fori_loop(0, n - 2, merge, (jnp.diag(valid), distances))
    return groups[jnp.argmax(jnp.sum(groups, axis=1))]
