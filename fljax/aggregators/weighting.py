"""Steps that many rules share: choosing rows, averaging them, and adding noise."""

import functools
import math
from fractions import Fraction
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from fljax import tree
from fljax.aggregators.base import Aggregate
from fljax.aggregators.geometry import clip_factors, divide
from fljax.aggregators.sorting import NETWORK_LIMIT
from fljax.errors import InputError
from fljax.options import STATIC

StaticShare = Annotated[float, Field(gt=0, le=1), STATIC]
"""An option for `share_of`."""


@jax.jit
def normalise(shares: jax.Array) -> jax.Array:
    """Non-negative shares, or a mask, as weights that sum to 1 along the last axis; to 0 if all are zero."""
    shares = shares.astype(jnp.promote_types(shares.dtype, jnp.float32))
    return divide(shares, jnp.sum(shares, axis=-1, keepdims=True))


@jax.jit
def lowest(scores: jax.Array, count: int | jax.Array, valid: jax.Array) -> jax.Array:
    """A mask of the `count` valid entries of least score, along the last axis. Ties go to the lowest index."""
    order = jnp.argsort(jnp.where(valid, jax.lax.stop_gradient(scores), jnp.inf), stable=True)
    return valid & (jnp.argsort(order) < count)


def valid_median(values: jax.Array, valid: jax.Array, lower: bool = False) -> jax.Array:
    """The median of the valid entries of a vector, or the `lower` of the two central ones; 0 if there is none."""
    count = jnp.sum(valid)
    ordered = jnp.sort(jnp.where(valid, values, jnp.inf))
    below = ordered[(count - 1) // 2]
    return jnp.where(count > 0, below if lower else (below + ordered[count // 2]) / 2, 0)


@jax.jit
def deviations(values: jax.Array, valid: jax.Array) -> jax.Array:
    """|v − median v| / std v over the valid entries of a vector, with divisor n. All are 0 if the values are equal."""
    values = jax.lax.stop_gradient(values)
    # Fused with its own arithmetic, a value less itself can leave a rounding error, so equality is tested first.
    varied = jnp.max(values, where=valid, initial=-jnp.inf) > jnp.min(values, where=valid, initial=jnp.inf)
    offsets, weights = jnp.where(valid & varied, values - valid_median(values, valid), 0), normalise(valid)
    offsets = divide(offsets, jnp.max(jnp.abs(offsets)))
    return divide(jnp.abs(offsets), jnp.sqrt(jnp.sum(weights * jnp.square(offsets - jnp.sum(weights * offsets)))))


@jax.jit
def average(x: jax.Array, shares: jax.Array) -> Aggregate:
    """The mean of the rows in proportion to `shares`, which may be a mask."""
    weights = normalise(shares)
    if len(x) > NETWORK_LIMIT:
        return Aggregate(tree.weighted_sum(x, weights), weights)
    # Unlike a matrix product, this sum fuses with the zeroing of invalid rows, which saves a copy of the matrix.
    return Aggregate(functools.reduce(jnp.add, map(jnp.multiply, weights, x)), weights)


@jax.jit
def clipped_average(x: jax.Array, chosen: jax.Array, limit: jax.Array | float) -> Aggregate:
    """The mean of the rows, each cut to length `limit`, in proportion to `chosen`, which may be a mask."""
    weights = normalise(chosen)
    return Aggregate(tree.weighted_sum(x, weights * clip_factors(tree.norms(x), limit)), weights)


def radius(x: jax.Array, valid: jax.Array, given: float | None) -> jax.Array | float:
    """The length to clip to: the given one, or else the valid rows' median, which suits updates of any scale."""
    return valid_median(tree.norms(x), valid) if given is None else given


def needed(key: jax.Array | None, reason: str) -> jax.Array:
    """The key of a rule that is random only under some options."""
    if key is None:
        raise TypeError(f"{reason}, so the call needs key=, such as jax.random.key(0)")
    return key


def with_noise(result: Aggregate, key: jax.Array | None, level: float, unit: jax.Array | float = 1.0) -> Aggregate:
    """The aggregate plus normal noise of deviation `level · unit`. A zero step stays zero."""
    if not isinstance(level, jax.core.Tracer) and level == 0:
        return result
    noise = jax.random.normal(needed(key, "the rule adds noise"), result.update.shape, result.update.dtype)
    moved = jnp.any(jnp.asarray(result.weights) > 0)
    return result._replace(update=result.update + jnp.where(moved, level * unit, 0) * noise)


def decimal(name: str, value: float) -> Fraction:
    """An option that decides a count, as the decimal that was written: in binary, 0.29 · 100 is below 29."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{name} decides how many values are used, so it must be static under jit.")
    return Fraction(str(value))


def share_of(name: str, share: float, total: int) -> int:
    """⌊share · total⌋, and at least 1."""
    return max(math.floor(decimal(name, share) * total), 1)
