"""What `attention` sees of a round: in which ways each update stands out. No feature carries a gradient.

Each is measured against the round's own median, and larger always means odder. So they mean much the same among
pretend clients as among real ones, and in a tensor that no known attack has marked as in one that many have.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators.geometry import divide
from fljax.aggregators.sorting import column_median
from fljax.aggregators.weighting import valid_median

KINDS = 11
WIDTH = 2 * KINDS
"""Features after pooling."""
SMALLEST = 50
"""A tensor with fewer entries says too little, unless the model has no larger one."""
NEAR = 0.1
"""Directions this near, as a share of the round's usual distance, are copies. So a majority never counts as copies."""
ROUNDING = 1e-5
"""Of a cosine."""
TAIL = (4.0, 20.0)
"""An entry's tail is its part between these multiples of its coordinate's median magnitude."""


def tails(x: jax.Array, magnitude: jax.Array) -> jax.Array:
    """Of `(n, d)` rows, given each coordinate's median magnitude."""
    ratio = x / jnp.maximum(magnitude + magnitude.mean() / 100, 1e-30)
    return jnp.clip(ratio, -TAIL[1], TAIL[1]) - jnp.clip(ratio, -TAIL[0], TAIL[0])


def _likeness(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's greatest cosine with another, and its length."""
    gram = jnp.matmul(rows, rows.T, precision="highest")
    lengths = jnp.sqrt(jnp.diagonal(gram))
    return (divide(gram, lengths * lengths[:, None]) * (1 - jnp.eye(len(rows)))).max(axis=1), lengths


@jax.jit
def _measure(x: jax.Array, median: jax.Array, magnitude: jax.Array, whole: jax.Array) -> jax.Array:
    """`(n, KINDS)`, for one tensor's part of rows that were divided by their `whole` lengths."""
    lengths = tree.norms(x)
    size = jnp.log(lengths * whole + 1e-30)
    cosine = divide(tree.dots(x, median), lengths * jnp.linalg.norm(median))
    signs = jnp.mean(jnp.sign(x) * jnp.sign(median), axis=1)
    shared_tail, tail = _likeness(tails(x, magnitude))
    away = divide(x - median, jnp.max(jnp.abs(x - median), axis=1, keepdims=True))
    (way, distance), (peaks, _) = _likeness(away), _likeness(away**3)
    # A trigger moves weights that others leave alone. Among the peaks of common features, that would go unseen.
    unusual = x / (magnitude + magnitude.mean() + 1e-30)
    rare, _ = _likeness(divide(unusual, jnp.max(jnp.abs(unusual), axis=1, keepdims=True)) ** 3)
    # On this scale, copies stand far apart from honest clients with like data.
    shared = (-jnp.log(1.01 - likeness) for likeness in (way, peaks, rare))
    peaked = jnp.log(divide(jnp.sum(away**4, axis=1), distance**4) + 1e-20)
    kinds = size, -size, -cosine, cosine, -signs, shared_tail, jnp.log1p(tail), *shared, peaked
    return jnp.stack(kinds, axis=1)


def _distinct(directions: jax.Array, valid: jax.Array) -> jax.Array:
    """The valid rows that copy no earlier one. Copies would drag the medians their way, and make the rest look odd."""
    gaps = jnp.maximum(1 - jnp.matmul(directions, directions.T, precision="highest"), ROUNDING)
    usual = valid_median(jax.vmap(valid_median, (0, None))(gaps, valid), valid)
    return valid & ~jnp.tril((gaps < NEAR**2 * usual) & valid, -1).any(axis=1)


def oddities(tensors: list[jax.Array], valid: jax.Array) -> jax.Array:
    """`(n, tensors, KINDS)`: how far each row exceeds the distinct rows' median. Invalid rows must be zeros."""
    telling = [tensor for tensor in tensors if math.prod(tensor.shape[1:]) >= SMALLEST] or tensors
    blocks = [tree.flatten(jax.lax.stop_gradient(tensor)) for tensor in telling]
    matrix, ends = jnp.concatenate(blocks, axis=1), np.cumsum([block.shape[1] for block in blocks])[:-1]
    lengths = tree.norms(matrix)
    # Without the barriers, XLA divides and sorts again for every use.
    matrix = jax.lax.optimization_barrier(divide(matrix, lengths[:, None]))
    distinct = _distinct(matrix, valid)
    counted = jax.lax.optimization_barrier(tree.keep(matrix, distinct))
    typical = jax.lax.optimization_barrier([column_median(counted), column_median(jnp.abs(counted))])
    parts = zip(*(jnp.split(array, ends, axis=-1) for array in (matrix, *typical)), strict=True)
    measured = jnp.stack([_measure(*part, lengths) for part in parts], axis=1)
    return measured - jnp.apply_along_axis(valid_median, 0, measured, distinct)


def spread(clean: np.ndarray) -> np.ndarray:
    """`(tensors, KINDS)`: the usual size of `(m, tensors, KINDS)` oddities of honest clients."""
    return np.sqrt(np.mean(np.square(clean), axis=0)) + 0.02


def pooled(oddities: jax.Array | np.ndarray, spread: np.ndarray) -> jax.Array:
    """`(..., WIDTH)`: each kind's greatest and mean over the tensors, in units of `spread`; far values are drawn in."""
    scores = 3 * jnp.arcsinh(oddities / spread / 3)
    return jnp.concatenate([scores.max(axis=-2), 1.5 * scores.mean(axis=-2)], axis=-1)
