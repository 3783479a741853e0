"""What several update attacks share: statistics of the honest rows, and random draws for the malicious ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate

DefenceFn = Callable[[jax.Array], Aggregate]
"""The cell's pre-aggregators and rule, closed over their live state."""


class Honest(NamedTuple):
    """The rows that an attacker learns from. Under `jit`, the fields that an attack does not read cost nothing."""

    mask: jax.Array
    """(n,): the valid honest rows. If there is none, the attackers' own valid rows stand in."""
    mean: jax.Array
    """(d,)"""
    centred: jax.Array
    """(n, d): the rows minus the mean, and zero outside the mask."""
    std: jax.Array
    """(d,): the sample deviation, which is 0 for a single row."""

    @property
    def spread(self) -> jax.Array:
        """How far a row lies from the mean, typically. If the rows are all the same, their length."""
        spread = jnp.linalg.norm(self.std)
        return jnp.where(spread > 0, spread, jnp.linalg.norm(self.mean))

    def squared_distances(self) -> jax.Array:
        """(n, n), meaningful within the mask. The rows are centred, so little is lost to cancellation."""
        gram = jnp.matmul(self.centred, self.centred.T, precision="highest")
        squares = jnp.diagonal(gram)
        return jnp.maximum(squares[:, None] + squares - (gram + gram.T), 0)


def honest_rows(updates: jax.Array, malicious: jax.Array) -> Honest:
    valid = tree.valid_rows(updates)
    mask = jnp.where(jnp.any(valid & ~malicious), valid & ~malicious, valid)
    count = jnp.sum(mask)
    mean = tree.weighted_sum(tree.keep(updates, mask), mask / jnp.maximum(count, 1))
    centred = tree.keep(updates - mean, mask)
    variance = tree.weighted_sum(jnp.square(centred), mask / jnp.maximum(count - 1, 1))
    return Honest(mask, mean, centred, jnp.sqrt(variance))


def unit(vectors: jax.Array) -> jax.Array:
    """Vectors along the last axis at length 1. A zero or non-finite one becomes zero."""
    length = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
    return jnp.where(jnp.isfinite(length) & (length > 0), vectors / length, 0)


def draw_for_attackers(
    draw: Callable[[jax.Array, jax.Array], jax.Array],
    updates: jax.Array,
    malicious: jax.Array,
    key: jax.Array,
    client_ids: jax.Array,
) -> jax.Array:
    """`draw(client's key, row)` in each malicious row. Random numbers are slow, so honest rows draw none."""

    def one(client: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        row, attacks, identity = client
        return jax.lax.cond(attacks, lambda: draw(jax.random.fold_in(key, identity), row), lambda: row)

    return jax.lax.map(one, (updates, malicious, jnp.asarray(client_ids)))
