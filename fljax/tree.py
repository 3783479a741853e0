"""Arithmetic on stacked updates: pytrees whose leaves have a leading client axis. An `(n, d)` array is one."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Updates: TypeAlias = Any
"""A pytree of arrays of shape (n, ...), a row per client."""
Update: TypeAlias = Any
"""One such row: a pytree shaped like the model's parameters."""

MAX_NORM = 1e15
"""Rows longer than this are invalid. Squared distances between valid rows then fit in float32."""


def as_float(tree: Any) -> Any:
    """The tree with JAX arrays for leaves, integers turned into floats."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32), arrays)


def count(updates: Updates) -> int:
    """The number of rows."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(updates)]
    if not shapes or any(not shape or shape[0] != shapes[0][0] or not shape[0] for shape in shapes):
        raise ValueError(f"stacked updates need arrays with one leading client axis, but have shapes {shapes[:8]}")
    return shapes[0][0]


def _rows(leaf: jax.Array) -> jax.Array:
    return leaf.reshape(len(leaf), -1).astype(jnp.promote_types(leaf.dtype, jnp.float32))


def _column(values: jax.Array, leaf: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, range(1, leaf.ndim))


def flatten(updates: Updates) -> jax.Array:
    """The `(n, d)` matrix of the rows, in float32 or wider."""
    return jnp.concatenate([_rows(leaf) for leaf in jax.tree.leaves(updates)], axis=1)


def ravel(update: Update) -> jax.Array:
    """One update as a `(d,)` vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(update)])


def unflattener(updates: Updates) -> Callable[[jax.Array], Any]:
    """The inverse of `flatten` for `(m, d)` matrices, and of `ravel` for `(d,)` vectors."""
    leaves, structure = jax.tree.flatten(updates)
    layout = [(leaf.shape[1:], leaf.dtype) for leaf in leaves]
    ends = np.cumsum([math.prod(shape) for shape, _ in layout])

    def unflatten(flat: jax.Array) -> Any:
        parts = jnp.split(flat, ends[:-1], axis=-1)
        return jax.tree.unflatten(
            structure,
            [
                part.reshape(flat.shape[:-1] + shape).astype(dtype)
                for part, (shape, dtype) in zip(parts, layout, strict=True)
            ],
        )

    return unflatten


def squared_norms(updates: Updates) -> jax.Array:
    """Each row's squared Euclidean norm, `(n,)`."""
    return sum(
        (jnp.sum(jnp.square(_rows(leaf)), axis=1) for leaf in jax.tree.leaves(updates)), jnp.zeros((), jnp.float32)
    )


def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with gradient 0 at 0."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


@jax.jit
def norms(updates: Updates) -> jax.Array:
    """Each row's Euclidean norm, `(n,)`."""
    return safe_sqrt(squared_norms(updates))


def dots(updates: Updates, other: Update) -> jax.Array:
    """Each row's inner product with one update, `(n,)`."""
    parts = jax.tree.map(lambda x, y: jnp.matmul(_rows(x), jnp.ravel(y), precision="highest"), updates, other)
    return sum(jax.tree.leaves(parts), jnp.zeros((), jnp.float32))


def weighted_sum(updates: Updates, weights: jax.Array) -> Update:
    """Σ wᵢxᵢ for `(n,)` weights, or stacked sums for `(m, n)` weights."""

    def combine(leaf: jax.Array) -> jax.Array:
        total = jnp.matmul(weights, _rows(leaf), precision="highest")
        return total.reshape(total.shape[:-1] + leaf.shape[1:]).astype(leaf.dtype)

    return jax.tree.map(combine, updates)


def scale(updates: Updates, factors: jax.Array) -> Updates:
    """Each row times its own factor."""
    return jax.tree.map(lambda leaf: (_column(factors, leaf) * leaf).astype(leaf.dtype), updates)


def where(rows: jax.Array, chosen: Any, otherwise: Updates) -> Updates:
    """`chosen` (stacked, or one update for all) in the marked rows, and `otherwise` in the rest."""
    return jax.tree.map(lambda a, b: jnp.where(_column(rows, b), jnp.asarray(a, b.dtype), b), chosen, otherwise)


@jax.jit
def keep(updates: Updates, rows: jax.Array) -> Updates:
    """The marked rows, and zeros in place of the rest, whatever they held."""
    return jax.tree.map(lambda leaf: jnp.where(_column(rows, leaf), leaf, 0), updates)


@jax.jit
def valid_rows(updates: Updates) -> jax.Array:
    """Which rows are finite and no longer than `MAX_NORM`."""
    return squared_norms(updates) <= MAX_NORM**2


def flatten_supplied(supplied: dict[str, Any], updates: Updates) -> dict[str, Any]:
    """The engine's supplied values, with those shaped like one update turned into `(d,)` vectors."""
    flat = dict(supplied)
    for name in ("global_params", "root_update", "previous_update"):
        if supplied.get(name) is not None:
            flat[name] = ravel(supplied[name])
    if "trainable" in supplied:
        masks = jax.tree.map(lambda mask, leaf: jnp.broadcast_to(mask, leaf.shape[1:]), supplied["trainable"], updates)
        flat["trainable"] = ravel(masks)
    return flat
