"""A cell's state as the named arrays of a checkpoint."""

from collections.abc import Mapping

import jax
import numpy as np

from fljax.engine.parties import State, is_key
from fljax.study.start import tensor_name
from fljax.tree import PyTree

PARTS = State._fields[1:]


def _on_host(leaf: jax.Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def by_name(tree: PyTree) -> dict[str, np.ndarray]:
    return {tensor_name(path): _on_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _restored(stored: PyTree, like: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like)) if is_key(like) else stored


def from_names(arrays: Mapping[str, np.ndarray], like: PyTree) -> PyTree:
    """The inverse of `by_name`."""
    return jax.tree.map_with_path(lambda path, leaf: _restored(arrays[tensor_name(path)], leaf), like)


def to_arrays(state: State) -> dict[str, np.ndarray]:
    arrays = {"round": np.array(int(state.round))}
    for name in PARTS:
        for number, leaf in enumerate(jax.tree.leaves(getattr(state, name))):
            arrays[f"{name}.{number}"] = _on_host(leaf)
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray], first: State) -> State:
    """The inverse of `to_arrays`, given the cell's state before its first round."""
    parts = {}
    for name in PARTS:
        leaves, structure = jax.tree.flatten(getattr(first, name))
        parts[name] = jax.tree.unflatten(structure, [_restored(arrays[f"{name}.{i}"], x) for i, x in enumerate(leaves)])
    return first._replace(round=arrays["round"].astype(np.int32), **parts)  # type: ignore[arg-type]
