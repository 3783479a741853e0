"""What `attention_paper` sees of a round: each client's principal components. No feature carries a gradient."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.tree import Updates


def trainable_tensors(updates: Updates, trainable: Any) -> list[Any]:
    pairs = zip(jax.tree.leaves(updates), jax.tree.leaves(trainable), strict=True)
    return [leaf if free is True else leaf * free for leaf, free in pairs if free is not False]


def pca_width(shapes: Sequence[Sequence[int]], clients: int, components: int) -> int:
    """How many columns `pca_features` gives for tensors of these shapes."""
    return sum(min(components, clients, math.prod(shape)) for shape in shapes)


def pca_features(tensors: list[jax.Array], components: int = 10) -> jax.Array:
    """Each row's coordinates along the leading uncentred principal axes of each `(n, ...)` tensor, side by side.

    The entry of largest magnitude in each column is positive.
    """
    blocks = [tree.flatten(jax.lax.stop_gradient(tensor)) for tensor in tensors]
    n = len(blocks[0])
    grams = jnp.stack([jnp.matmul(block, block.T, precision="highest") for block in blocks])
    unit = jnp.max(jnp.abs(grams), axis=(1, 2), keepdims=True)
    values, vectors = jnp.linalg.eigh(grams / jnp.where(unit > 0, unit, 1))
    values, vectors = values[:, None, ::-1], vectors[:, :, ::-1]
    real = values > 8 * jnp.finfo(values.dtype).eps * values[..., :1]  # below this, an eigenpair is rounding noise
    columns = vectors * jnp.sqrt(jnp.where(real, values, 0)) * jnp.sqrt(unit)
    columns = jnp.where(columns.max(axis=1, keepdims=True) < -columns.min(axis=1, keepdims=True), -columns, columns)
    kept = [own[:, : min(components, n, block.shape[1])] for own, block in zip(columns, blocks, strict=True)]
    return jnp.concatenate(kept, axis=1)
