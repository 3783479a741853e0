"""Rules that trust the updates which lie close to others."""

import functools

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import squared_distances
from fljax.aggregators.sorting import column_median, mean_around_median
from fljax.aggregators.weighting import average, lowest, normalise
from fljax.options import Count, Index
from fljax.recording import record


@jax.jit
def krum_scores(distances: jax.Array, valid: jax.Array, neighbours: int | jax.Array) -> jax.Array:
    """Each valid row's summed squared distances to its nearest valid other rows; infinite for the rest."""
    others = valid & ~jnp.eye(len(valid), dtype=bool)
    ordered = jnp.sort(jnp.where(others, distances, jnp.inf), axis=1)
    counted = (jnp.arange(len(valid)) < neighbours) & jnp.isfinite(ordered)
    return jnp.where(valid, jnp.sum(jnp.where(counted, ordered, 0), axis=1), jnp.inf)


@aggregator(
    flat=True,
    requires="n >= 2f + 3",
    _zeroed=False,
    exempt={"zero updates": "Where honest updates differ much, zero is nearer to them than they are to each other."},
)
def krum(updates: jax.Array, *, f: int, valid: jax.Array) -> Aggregate:
    """The one update that lies closest to its n − f − 2 nearest neighbours.

    An update's score is the sum of its squared distances to those neighbours, itself not among them. The least score
    wins, and ties go to the lowest client index. Needs n ≥ 2f + 3.

    Reference: Blanchard et al., NeurIPS 2017.

    Examples:
        >>> import jax.numpy as jnp
        >>> krum(jnp.array([[0.0], [5.0], [6.0], [10.0], [14.0], [15.0]]), f=1).update.tolist()
        [5.0]
    """
    scores = krum_scores(squared_distances(updates), valid, len(updates) - f - 2)
    return Aggregate(jnp.where(jnp.any(valid), updates[jnp.argmin(scores)], 0), normalise(lowest(scores, 1, valid)))


@aggregator(flat=True, requires=("n >= 2f + 3", "m <= n"))
def multi_krum(updates: jax.Array, *, f: int, valid: jax.Array, m: Count | None = None) -> Aggregate:
    """Mean of the m updates of least Krum score.

    The updates are scored once, and the mean is unweighted. Needs n ≥ 2f + 3.

    Reference: Blanchard et al., NeurIPS 2017.

    Args:
        m: How many updates to average; n − f by default.

    Examples:
        >>> import jax.numpy as jnp
        >>> multi_krum(jnp.array([[1.0], [2.0], [3.0], [4.0], [100.0]]), f=1).update.tolist()
        [2.5]
    """
    n = len(updates)
    scores = krum_scores(squared_distances(updates), valid, n - f - 2)
    return average(updates, lowest(scores, n - f if m is None else m, valid))


@aggregator(flat=True, requires="n >= 4f + 3")
def bulyan(updates: jax.Array, *, f: int, valid: jax.Array) -> jax.Array:
    """Repeated Krum, then a mean around the median of each coordinate.

    Krum picks n − 2f updates, one at a time, each among the r that are left and by max(1, r − f − 2) neighbours. In
    each coordinate the n − 4f picked values nearest their median are averaged. For f ≤ 2 the last picks tie exactly
    and go to the lowest client index, so that the order of the clients matters. Those not picked count as
    rejected. Needs n ≥ 4f + 3.

    Reference: El Mhamdi, Guerraoui and Rouault, ICML 2018.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[1.0], [2.0], [3.0], [4.0], [5.0], [50.0], [100.0]])
        >>> round(bulyan(updates, f=1).update.item(), 3)
        3.0
    """
    picked = _pick_in_turn(squared_distances(updates), valid, f)
    record("rejected", jnp.ones_like(valid).at[picked].set(~valid[picked]))
    return mean_around_median(updates[picked], valid[picked], len(updates) - 4 * f)


@functools.partial(jax.jit, static_argnames="f")
def _pick_in_turn(distances: jax.Array, valid: jax.Array, f: int) -> jax.Array:
    """The indices of the n − 2f rows that repeated Krum picks, in rising order. Invalid rows fill up a short list."""
    n = len(valid)

    def pick(turn: jax.Array, left: jax.Array) -> jax.Array:
        scores = krum_scores(distances, left, jnp.maximum(1, n - turn - f - 2))
        return left.at[jnp.argmin(scores)].set(False)

    left = jax.lax.fori_loop(0, n - 2 * f, pick, valid)
    return jnp.argsort(left | ~valid, stable=True)[: n - 2 * f]


@aggregator(flat=True, requires=("n > 2f", "index < n"), revision=2)
def monna(
    updates: jax.Array,
    *,
    f: int,
    valid: jax.Array,
    gossip: bool,
    root_update: jax.Array | None = None,
    index: Index | None = None,
) -> Aggregate:
    """Mean of the n − f updates nearest to a trusted pivot.

    The pivot is the server's own update. A server without a root set, or a call without `root_update`, has the
    coordinate-wise median as its pivot. Under a `topology` it is the node's own model. An invalid pivot counts as zero.
    Needs n > 2f.

    Departures: the paper has no server, and each honest node's pivot is its own update. ByzFL takes the first row,
    which there is always honest. Here the rows come in a random order, so any of them may be an attacker's.

    Reference: Farhadkhani et al., ICML 2023.

    Args:
        index: Take the update at this position as the pivot, for a caller who knows that it is honest.

    Examples:
        >>> import jax.numpy as jnp
        >>> monna(jnp.array([[100.0], [1.0], [2.0]]), f=1, root_update=jnp.array([3.0])).update.tolist()
        [1.5]
    """
    trusted = jnp.zeros_like(updates[0]) if gossip else root_update
    pivot = updates[index] if index is not None else column_median(updates) if trusted is None else trusted
    return average(updates, lowest(_distances_from(updates, pivot[None]), len(updates) - f, valid))


@jax.jit
def _distances_from(updates: jax.Array, pivot: jax.Array) -> jax.Array:
    return tree.squared_norms(updates - tree.keep(pivot, tree.valid_rows(pivot)))
