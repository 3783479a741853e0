"""Arithmetic on stacked updates: pytrees whose leaves have a leading client axis. An `(n, d)` array is one.

An integer or boolean leaf beside float ones, such as PyTorch's `num_batches_tracked`, is a counter. It is no coordinate
of the update, so it counts in no norm, inner product or flat matrix.
"""

import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fljax.errors import InputError

PyTree: TypeAlias = Any
"""An array, or dictionaries, lists and tuples of arrays, nested at will."""
Updates: TypeAlias = PyTree
"""A pytree of arrays of shape (n, ...), a row per client."""
Update: TypeAlias = PyTree
"""One such row: a pytree shaped like the model's parameters."""
Supplied: TypeAlias = dict[str, PyTree]
"""The values that the engine supplies to a rule or an attack, by name."""

MAX_NORM = 1e15
"""Rows longer than this are invalid. Squared distances between valid rows then fit in float32."""

_SHAPED_LIKE_AN_UPDATE = ("global_params", "root_update", "previous_update")
_known_stacked: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def stack(clients: Iterable[Update]) -> Updates:
    """One update for each client, as the stacked updates that rules and attacks take.

    Args:
        clients: Arrays, or pytrees of one structure, such as Flower's lists of layers or PyTorch's state dicts.

    Examples:
        >>> stack([{"w": np.ones(3)}, {"w": np.zeros(3)}])["w"].shape
        (2, 3)
    """
    updates = [] if isinstance(clients, Mapping) else list(clients)
    if not updates:
        raise InputError("stack takes a list with one update for each client. Of a dictionary, pass its values().")
    for index, update in enumerate(updates):
        if _shapes(update) != _shapes(updates[0]):
            raise InputError(f"client {index}'s update has shapes {_shapes(update)}, client 0's {_shapes(updates[0])}.")
    return mark_stacked(jax.tree.map(lambda *leaves: jnp.stack([jnp.asarray(leaf) for leaf in leaves]), *updates))


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(np.shape, tree)


def mark_stacked(updates: Updates) -> Updates:
    """The same updates, remembered as stacked, so that `as_updates` does not warn of a list of layers of one shape.

    Args:
        updates: Stacked updates.
    """
    if isinstance(updates, list | tuple):
        _known_stacked.update({id(leaf): leaf for leaf in jax.tree.leaves(updates)})
    return updates


def as_updates(updates: Updates) -> Updates:
    """A caller's updates as JAX arrays: floats, but for counters. Warns of a list that may hold clients, not layers.

    Args:
        updates: What a rule or an attack was called with.
    """
    n = count(updates)
    if (
        type(updates) in (list, tuple)
        and all(_shapes(item) == _shapes(updates[0]) for item in updates)
        and not all(id(leaf) in _known_stacked for leaf in jax.tree.leaves(updates))
    ):
        warnings.warn(
            f"This {type(updates).__name__} is read as {len(updates)} layers, each with a row for each of {n} clients. "
            f"If it holds the updates of {len(updates)} clients, pass fljax.tree.stack(updates). If it does hold "
            "layers, pass them in a dictionary, which cannot be misread.",
            stacklevel=3,
        )
    arrays = jax.tree.map(jnp.asarray, updates)
    return with_counters(as_float(arrays), arrays)


def as_float(tree: PyTree) -> PyTree:
    """The tree with JAX arrays for leaves, integers turned into floats.

    Args:
        tree: Any pytree of numbers.
    """
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32), arrays)


def count(updates: Updates) -> int:
    """The number of rows.

    Args:
        updates: Stacked updates.
    """
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(updates)]
    if not shapes or any(not shape or shape[0] != shapes[0][0] or not shape[0] for shape in shapes):
        raise InputError(
            f"stacked updates need arrays with one leading client axis, but have shapes {shapes[:8]}. "
            "For a list with one update for each client, pass fljax.tree.stack(updates)."
        )
    return shapes[0][0]


def _counters(tree: PyTree) -> list[bool]:
    """For each leaf, whether it is a counter."""
    whole = [not jnp.issubdtype(jnp.result_type(getattr(x, "dtype", x)), jnp.inexact) for x in jax.tree.leaves(tree)]
    return [False] * len(whole) if all(whole) else whole


def _coordinates(tree: PyTree, like: PyTree) -> list[jax.Array]:
    """The leaves of `tree`, but for those in whose place `like` has a counter."""
    leaves, counters = jax.tree.leaves(tree), _counters(like)
    return [x for x, counter in zip(leaves, counters, strict=True) if not counter] if any(counters) else leaves


def _map_counters(like: PyTree, fn: Callable[..., jax.Array], tree: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` where `like` has a counter, and the leaves of `tree` elsewhere."""
    if not any(counters := _counters(like)):
        return tree
    marks = jax.tree.unflatten(jax.tree.structure(tree), counters)
    return jax.tree.map(lambda counter, *leaves: fn(*leaves) if counter else leaves[0], marks, tree, *rest)


def _rows(leaf: jax.Array) -> jax.Array:
    return leaf.reshape(len(leaf), -1).astype(jnp.promote_types(leaf.dtype, jnp.float32))


def _column(values: jax.Array, leaf: jax.Array) -> jax.Array:
    return jnp.expand_dims(values, range(1, leaf.ndim))


def flatten(updates: Updates) -> jax.Array:
    """The `(n, d)` matrix of the rows, in float32 or wider.

    Args:
        updates: Stacked updates.
    """
    return jnp.concatenate([_rows(leaf) for leaf in _coordinates(updates, updates)], axis=1)


def ravel(update: Update) -> jax.Array:
    """One update as a `(d,)` vector.

    Args:
        update: A pytree without a client axis.
    """
    return jnp.concatenate([jnp.ravel(leaf) for leaf in _coordinates(update, update)])


def unflattener(updates: Updates) -> Callable[[jax.Array], PyTree]:
    """The inverse of `flatten` for `(m, d)` matrices, and of `ravel` for `(d,)` vectors. Counters come back as 0.

    Args:
        updates: Stacked updates, of which only the structure, shapes and dtypes are read.
    """
    leaves, structure = jax.tree.flatten(updates)
    layout = [(x.shape[1:], x.dtype, counter) for x, counter in zip(leaves, _counters(updates), strict=True)]
    ends = np.cumsum([0 if counter else math.prod(shape) for shape, _, counter in layout])

    def unflatten(flat: jax.Array) -> PyTree:
        lead, parts = flat.shape[:-1], jnp.split(flat, ends[:-1], axis=-1)
        shaped = [
            jnp.zeros(lead + shape, dtype) if counter else part.reshape(lead + shape).astype(dtype)
            for part, (shape, dtype, counter) in zip(parts, layout, strict=True)
        ]
        return jax.tree.unflatten(structure, shaped)

    return unflatten


def squared_norms(updates: Updates) -> jax.Array:
    """Each row's squared Euclidean norm, `(n,)`.

    Args:
        updates: Stacked updates.
    """
    parts = (jnp.sum(jnp.square(_rows(leaf)), axis=1) for leaf in _coordinates(updates, updates))
    return sum(parts, jnp.zeros((), jnp.float32))


def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with gradient 0 at 0.

    Args:
        x: Non-negative numbers.
    """
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


@jax.jit
def norms(updates: Updates) -> jax.Array:
    """Each row's Euclidean norm, `(n,)`.

    Args:
        updates: Stacked updates.
    """
    return safe_sqrt(squared_norms(updates))


def dots(updates: Updates, other: Update) -> jax.Array:
    """Each row's inner product with one update, `(n,)`.

    Args:
        updates: Stacked updates.
        other: One update of the same structure.
    """
    parts = jax.tree.map(lambda x, y: jnp.matmul(_rows(x), jnp.ravel(y), precision="highest"), updates, other)
    return sum(_coordinates(parts, updates), jnp.zeros((), jnp.float32))


def weighted_sum(updates: Updates, weights: jax.Array) -> Update:
    """Σ wᵢxᵢ, in the dtypes of the updates.

    Args:
        updates: Stacked updates.
        weights: `(n,)` for one sum, or `(m, n)` for m stacked sums.
    """

    def combine(leaf: jax.Array) -> jax.Array:
        total = jnp.matmul(weights, _rows(leaf), precision="highest")
        return total.reshape(total.shape[:-1] + leaf.shape[1:]).astype(leaf.dtype)

    return with_counters(jax.tree.map(combine, updates), updates, weights)


def scale(updates: Updates, factors: jax.Array) -> Updates:
    """Each row times its own factor. Counters stay as they are.

    Args:
        updates: Stacked updates.
        factors: `(n,)`.
    """
    scaled = jax.tree.map(lambda leaf: (_column(factors, leaf) * leaf).astype(leaf.dtype), updates)
    return with_counters(scaled, updates)


def where(rows: jax.Array, chosen: Update | Updates, otherwise: Updates) -> Updates:
    """`chosen` in the marked rows, and `otherwise` in the rest.

    Args:
        rows: An `(n,)` mask.
        chosen: Stacked updates, or one update for all marked rows.
        otherwise: Stacked updates, whose dtypes the result has.
    """
    return jax.tree.map(lambda a, b: jnp.where(_column(rows, b), jnp.asarray(a, b.dtype), b), chosen, otherwise)


@jax.jit
def keep(updates: Updates, rows: jax.Array) -> Updates:
    """The marked rows, and zeros in place of the rest, whatever they held.

    Args:
        updates: Stacked updates.
        rows: An `(n,)` mask.
    """
    return jax.tree.map(lambda leaf: jnp.where(_column(rows, leaf), leaf, leaf.dtype.type(0)), updates)


@jax.jit
def valid_rows(updates: Updates) -> jax.Array:
    """Which rows are finite and no longer than `MAX_NORM`.

    Args:
        updates: Stacked updates.
    """
    return squared_norms(updates) <= MAX_NORM**2


def with_counters(result: PyTree, updates: Updates, weights: jax.Array | None = None) -> PyTree:
    """`result` with the clients' counters: their lower weighted median, which is a value that some client sent.

    Args:
        result: What was made of the updates' coordinates.
        updates: The stacked updates that hold the counters.
        weights: `(n,)` or `(m, n)`; all zero gives 0. Without them, each row keeps its own counters.
    """

    def median(leaf: jax.Array, shares: jax.Array) -> jax.Array:
        below = jnp.cumsum(shares[jnp.argsort(leaf, axis=0)], axis=0)
        middle = jnp.argmax(below >= below[-1] * (0.5 - 1e-6), axis=0, keepdims=True)
        chosen = jnp.take_along_axis(jnp.sort(leaf, axis=0), middle, axis=0)[0]
        return jnp.where(below[-1] > 0, chosen, jnp.zeros_like(chosen))

    def restore(_: jax.Array, leaf: jax.Array) -> jax.Array:
        if weights is None:
            return leaf
        combine = median if jnp.ndim(weights) == 1 else jax.vmap(median, (None, 0))
        return combine(jnp.asarray(leaf), jnp.abs(jnp.asarray(weights, jnp.float32)))

    return _map_counters(updates, restore, result, updates)


def view(updates: Updates, supplied: Supplied, flat: bool) -> tuple[Updates, Supplied]:
    """The updates and the supplied values as the function of a rule or an attack sees them.

    Args:
        updates: Stacked updates.
        supplied: The values that go with them.
        flat: Whether to give a matrix and vectors, which leave counters out. In a pytree, counters are float zeros.
    """
    if flat:
        return flatten(updates), flatten_supplied(supplied, updates)

    def blank(tree: PyTree) -> PyTree:
        return _map_counters(updates, lambda leaf: jnp.zeros(jnp.shape(leaf)), tree)

    blanked = {name: blank(supplied[name]) for name in _SHAPED_LIKE_AN_UPDATE if supplied.get(name) is not None}
    return mark_stacked(blank(updates)), supplied | blanked


def flatten_supplied(supplied: Supplied, updates: Updates) -> Supplied:
    """The supplied values, with those shaped like one update turned into `(d,)` vectors.

    Args:
        supplied: The values, by name.
        updates: The stacked updates that they go with.
    """
    trees = {name: supplied[name] for name in _SHAPED_LIKE_AN_UPDATE if supplied.get(name) is not None}
    if "trainable" in supplied:
        trees["trainable"] = jax.tree.map(
            lambda mask, x: jnp.broadcast_to(mask, x.shape[1:]), supplied["trainable"], updates
        )
    return supplied | {
        name: jnp.concatenate([jnp.ravel(leaf) for leaf in _coordinates(tree, updates)]) for name, tree in trees.items()
    }
