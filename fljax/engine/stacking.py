"""Pytrees with a leading axis of cells or of lanes."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fljax.registry import is_key
from fljax.tree import PyTree

T = TypeVar("T")


def stacked(rows: list[T]) -> T:
    """Pytrees on a leading axis. A single one is not copied."""

    def stack(*leaves: jax.Array) -> jax.Array | np.ndarray:
        on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
        return leaves[0][None] if len(leaves) == 1 else (np if on_host else jnp).stack(leaves)

    return jax.tree.map(stack, *rows)


def unstacked(rows: T, index: int) -> T:
    """One row of a stacked pytree, on the host."""
    return jax.tree.map(lambda leaf: leaf[index] if is_key(leaf) else np.asarray(leaf)[index], rows)


def take(rows: T, *index: ArrayLike) -> T:
    return jax.tree.map(lambda array: array.at[index].get(mode="promise_in_bounds"), rows)


def as_one(row: T) -> T:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row)


def only(rows: T) -> T:
    return jax.tree.map(lambda leaf: leaf[0], rows)


def over_rows(fn: Callable[..., T], *rows: PyTree) -> T:
    """`jax.vmap(fn)(*rows)`. A single row is not batched, so that a CPU gets plain slices and products."""
    if len(jax.tree.leaves(rows)[0]) > 1:
        return jax.vmap(fn)(*rows)
    return as_one(fn(*only(rows)))
