"""Rules that drop the updates which stand out along the direction of largest variance."""

import functools
import math
from typing import Annotated

import jax
import jax.numpy as jnp

from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import centred_gram, divide, squared_distances
from fljax.aggregators.weighting import average, decimal, lowest, needed, normalise
from fljax.options import STATIC, Count, NonNegative


def _top_component(distances: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weighted covariance's top eigenvalue, and each row's squared offset along its vector, up to a factor."""
    gram, unit = centred_gram(distances, weights)
    roots = jnp.sqrt(weights)
    values, vectors = jnp.linalg.eigh(roots[:, None] * gram * roots)
    return values[-1] * unit, jnp.square(jnp.matmul(gram, roots * vectors[:, -1], precision="highest"))


@aggregator(flat=True, requires="n > 2f")
def caf(updates: jax.Array, *, f: int, valid: jax.Array) -> Aggregate:
    """Covariance-bound agnostic filter: the weighted mean of least variance met while outliers lose weight.

    Start with cᵢ = 1. While Σ cᵢ > n − 2f, take the c-weighted mean μ and the top eigenpair (λ, v) of the covariance,
    and set cᵢ ← cᵢ (1 − τᵢ / max τ), where τᵢ = ⟨v, xᵢ − μ⟩² and the maximum is over clients with cᵢ > 0. The aggregate
    is the μ of least λ. With f = 0 it is the mean. Needs n > 2f.

    Reference: Allouah, Guerraoui and Stephan, ICML 2025.

    Examples:
        >>> import jax.numpy as jnp
        >>> round(caf(jnp.array([[1.0], [1.0], [1.0], [100.0]]), f=1).update.item(), 3)
        1.0
    """
    return average(updates, _filter(squared_distances(updates), valid, f))


@functools.partial(jax.jit, static_argnames="f")
def _filter(distances: jax.Array, valid: jax.Array, f: int) -> jax.Array:
    def step(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        shares, best, least = carry
        variance, offsets = _top_component(distances, normalise(shares))
        better = (jnp.sum(shares) > len(valid) - 2 * f) & (variance < least)
        furthest = jnp.max(offsets)
        reduced = shares * divide(furthest - offsets, furthest) * (offsets < furthest)
        return reduced, jnp.where(better, shares, best), jnp.where(better, variance, least)

    # Each step takes one share to zero, so the loop's condition fails within 2f steps.
    start = valid.astype(distances.dtype)
    return jax.lax.fori_loop(0, 2 * f, step, (start, start, jnp.array(jnp.inf, distances.dtype)))[1]


def _kept(n: int, f: int, c: float) -> int:
    return math.floor(n - decimal("c", c) * f)


def _some_update_is_kept(n: int, f: int, c: float) -> bool:
    """n - c * f >= 1"""
    return _kept(n, f, c) >= 1


@aggregator(flat=True, requires=("n > 2f", _some_update_is_kept), revision=2)
def dnc(
    updates: jax.Array,
    *,
    f: int,
    valid: jax.Array,
    key: jax.Array | None = None,
    c: Annotated[NonNegative, STATIC] = 1.0,
    iterations: Count = 1,
    subsample: Count = 10_000,
    one_by_one: bool = True,
) -> Aggregate:
    """Divide and conquer: mean of the updates that do not stand out along the top singular vector.

    Each iteration draws some coordinates, centres them, and drops the update with the largest squared projection on
    the top right singular vector. It does so again among the rest, until ⌊n − c f⌋ are left. The updates that every
    iteration keeps are averaged; if there is none, the step is zero. Needs n > 2f.

    Departures: the paper drops them all at once, along one vector. A far attacker then decides that vector and the
    centre, and hides a nearer one.

    Reference: Shejwalkar and Houmansadr, NDSS 2021.

    Args:
        c: The multiple of f that an iteration drops. Static under `jit`.
        iterations: The number of draws.
        subsample: Coordinates in a draw. If the updates have more, a call needs `key`.
        one_by_one: False drops all at once, as the paper does.

    Examples:
        >>> import jax.numpy as jnp
        >>> dnc(jnp.array([[1.0, 0.0], [2.0, 0.0], [90.0, 90.0]]), f=1).update.tolist()
        [1.5, 0.0]
    """
    n, d = updates.shape
    if d <= subsample:
        samples = updates[None]
    else:
        columns = draw_coordinates(needed(key, "dnc draws coordinates"), d, subsample, iterations)
        samples = jnp.swapaxes(updates[:, columns], 0, 1)
    return average(updates, _always_kept(samples, valid, _kept(n, f, c), one_by_one))


@functools.partial(jax.jit, static_argnames=("d", "size", "draws"))
def draw_coordinates(key: jax.Array, d: int, size: int, draws: int) -> jax.Array:
    """`(draws, size)` indices, distinct within a draw. `jax.random.choice` would sort all d several times."""
    return jax.lax.map(lambda one: jax.lax.top_k(jax.random.uniform(one, (d,)), size)[1], jax.random.split(key, draws))


@functools.partial(jax.jit, static_argnames=("count", "one_by_one"))
def _always_kept(samples: jax.Array, valid: jax.Array, count: int, one_by_one: bool) -> jax.Array:
    sizes = jnp.arange(len(valid) - 1, count - 1, -1) if one_by_one else jnp.array([count])

    def kept(sample: jax.Array) -> jax.Array:
        distances = squared_distances(sample)

        def drop(left: jax.Array, size: jax.Array) -> tuple[jax.Array, None]:
            return lowest(_top_component(distances, normalise(left))[1], size, left), None

        return jax.lax.scan(drop, valid, sizes)[0]

    return jnp.all(jax.lax.map(kept, samples), axis=0)
