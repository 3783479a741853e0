"""Pre-aggregators, which turn the updates into new rows for an aggregator."""

import math

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Mixed, pre_aggregator
from fljax.aggregators.geometry import clip_factors, squared_distances
from fljax.aggregators.weighting import lowest, normalise, radius
from fljax.options import Count, Positive


@jax.jit
def _mix(updates: jax.Array, groups: jax.Array, valid: jax.Array) -> Mixed:
    """Each group's mean over its valid rows. A group that has none gives a zero row, which stays invalid."""
    usable = groups & valid
    mixing = normalise(jnp.where(jnp.any(usable, axis=1, keepdims=True), usable, groups))
    return Mixed(tree.weighted_sum(updates, mixing), mixing)


@pre_aggregator(flat=True, exempt={"client order": "The shuffle acts on positions, so another order is another draw."})
def bucketing(updates: jax.Array, *, key: jax.Array, valid: jax.Array, bucket_size: Count = 2) -> Mixed:
    """Shuffle the updates, and average them in groups.

    There are ⌈n / s⌉ groups of s, and the last may be smaller. Up to f groups are tainted, so the aggregator's
    condition must hold for ⌈n / s⌉ rows and the same f.

    Reference: Karimireddy, He and Jaggi, ICLR 2022.

    Args:
        bucket_size: s, the updates in a group.

    Examples:
        >>> import jax
        >>> bucketing(jax.numpy.ones((5, 8)), key=jax.random.key(0)).updates.shape
        (3, 8)
    """
    n = len(updates)
    bucket = jnp.argsort(jax.random.permutation(key, n)) // bucket_size
    return _mix(updates, bucket == jnp.arange(math.ceil(n / bucket_size))[:, None], valid)


@pre_aggregator(flat=True, requires="n > 2f")
def nnm(updates: jax.Array, *, f: int, valid: jax.Array) -> Mixed:
    """Nearest-neighbour mixing: replace each update by the mean of its n − f nearest, itself included.

    An invalid update becomes the mean of the valid ones nearest to zero. Needs n > 2f.

    Reference: Allouah et al., AISTATS 2023.

    Examples:
        >>> import jax.numpy as jnp
        >>> nnm(jnp.array([[1.0], [2.0], [100.0]]), f=1).updates.tolist()
        [[1.5], [1.5], [51.0]]
    """
    return _mix(updates, lowest(squared_distances(updates), len(updates) - f, valid | ~jnp.any(valid)), valid)


@pre_aggregator(flat=True, requires="n > 2f")
def arc(updates: jax.Array, *, f: int, valid: jax.Array) -> Mixed:
    """Adaptive robust clipping: cut the k = ⌊2f (n − f) / n⌋ longest updates to the length of the next.

    Invalid updates count among the k longest. With f = 0 nothing changes. It usually comes before `nnm`. Needs n > 2f.

    Reference: Allouah et al., arXiv 2405.14432.

    Examples:
        >>> import jax.numpy as jnp
        >>> arc(jnp.array([[1.0], [2.0], [-64.0]]), f=1).updates.tolist()
        [[1.0], [2.0], [-2.0]]
    """
    n = len(updates)
    lengths = tree.norms(updates)
    uncut = lowest(lengths, n - 2 * f * (n - f) // n, valid)
    return Mixed(tree.scale(updates, clip_factors(lengths, jnp.max(jnp.where(uncut, lengths, 0)))))


@pre_aggregator(flat=True, revision=2)
def static_clipping(updates: jax.Array, *, valid: jax.Array, max_norm: Positive | None = None) -> Mixed:
    """Cut each update to one length, whatever f is.

    Each xᵢ becomes xᵢ · min(1, c / ‖xᵢ‖).

    Departures: ByzFL's c is 2, which clips everything on one task and nothing on another. Give `max_norm` for a bound
    that is the same in every round.

    Reference: ByzFL (github.com/LPD-EPFL/byzfl).

    Args:
        max_norm: c, the longest that an update may be; by default the round's median length.

    Examples:
        >>> import jax.numpy as jnp
        >>> static_clipping(jnp.array([[1.0], [-64.0]]), max_norm=2.0).updates.tolist()
        [[1.0], [-2.0]]
    """
    return Mixed(tree.scale(updates, clip_factors(tree.norms(updates), radius(updates, valid, max_norm))))
