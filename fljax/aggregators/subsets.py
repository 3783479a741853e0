"""Rules that search all subsets of n − f updates for the tightest."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import centred_gram, squared_distances
from fljax.aggregators.weighting import average, normalise

BATCH_ENTRIES = 2**20
"""Subsets are scored in batches whose n × n matrices hold about this many numbers."""


def _few_subsets(n: int, f: int) -> bool:
    """C(n, f) <= 200,000 subsets to search"""
    return math.comb(n, f) <= 200_000


@functools.partial(jax.jit, static_argnames=("f", "spread"))
def _tightest(
    distances: jax.Array, valid: jax.Array, f: int, spread: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """The mask of the subset of least `spread`, among those with the most valid rows."""
    if f == 0:
        return valid
    n = len(valid)
    # Reversed, the rows left out give the subsets in lexicographic order, which settles ties.
    left_out = jnp.asarray(np.array(list(itertools.combinations(range(n), f))[::-1], np.int32))

    def members(out: jax.Array) -> jax.Array:
        return valid & jnp.all(jnp.arange(n) != out[:, None], axis=0)

    def cost(out: jax.Array) -> jax.Array:
        full = jnp.sum(members(out)) == jnp.minimum(n - f, jnp.sum(valid))
        return jnp.where(full, spread(distances, members(out)), jnp.inf)

    costs = jax.lax.map(cost, left_out, batch_size=min(max(BATCH_ENTRIES // n**2, 1), len(left_out)))
    return members(left_out[jnp.argmin(costs)])


def _diameter(distances: jax.Array, members: jax.Array) -> jax.Array:
    return jnp.max(jnp.where(members & members[:, None], distances, 0))


def _top_variance(distances: jax.Array, members: jax.Array) -> jax.Array:
    """The covariance's top eigenvalue, times the number of members."""
    gram, unit = centred_gram(distances, normalise(members))
    return jnp.linalg.eigvalsh(gram)[-1] * unit


@aggregator(flat=True, requires=("n > 2f", _few_subsets))
def mda(updates: jax.Array, *, f: int, valid: jax.Array) -> Aggregate:
    """Minimum diameter averaging: mean of the n − f updates whose largest pairwise distance is least.

    Ties go to the lexicographically first subset. Needs n > 2f. The search tries all C(n, f) subsets, and refuses more
    than 200,000.

    Reference: El Mhamdi et al., PODC 2020.

    Examples:
        >>> import jax.numpy as jnp
        >>> mda(jnp.array([[1.0], [100.0], [2.0]]), f=1).update.tolist()
        [1.5]
    """
    return average(updates, _tightest(squared_distances(updates), valid, f, _diameter))


@aggregator(flat=True, requires=("n > 2f", _few_subsets))
def smea(updates: jax.Array, *, f: int, valid: jax.Array) -> Aggregate:
    """Smallest maximum eigenvalue averaging: mean of the n − f updates whose covariance has the least top eigenvalue.

    The eigenvalue is exact, where ByzFL estimates it by one power step. Needs n > 2f. The search solves an n × n
    eigenproblem for each of the C(n, f) subsets, and refuses more than 200,000.

    Reference: Allouah et al., ICML 2023.

    Examples:
        >>> import jax.numpy as jnp
        >>> smea(jnp.array([[1.0], [100.0], [2.0]]), f=1).update.tolist()
        [1.5]
    """
    return average(updates, _tightest(squared_distances(updates), valid, f, _top_variance))
