"""A cell's state as named arrays. This walks the state, and knows no stage."""

from collections.abc import Mapping

import jax
import numpy as np

from fljax.engine.round import State
from fljax.engine.task import tensor_name
from fljax.registry import is_key
from fljax.tree import PyTree

Arrays = dict[str, np.ndarray]
MODEL = "model.0"
"""The name of the model's array."""


def _on_host(leaf: jax.Array) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _restored(stored: PyTree, like: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like)) if is_key(like) else stored


def by_name(tree: PyTree) -> Arrays:
    """Under names such as `params/hidden/kernel`."""
    return {tensor_name(path): _on_host(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_names(arrays: Mapping[str, np.ndarray], like: PyTree) -> PyTree:
    """The inverse of `by_name`."""
    return jax.tree.map_with_path(lambda path, leaf: _restored(arrays[tensor_name(path)], leaf), like)


def _names(state: State) -> State:
    """The name of each array: a stage's name and a number, which counts what the clients keep first."""
    clients, stages = dict(state.clients), dict(state.stages)
    for name in clients | stages:
        leaves, structure = jax.tree.flatten((clients.get(name), stages.get(name)))
        named = jax.tree.unflatten(structure, [f"{name}.{number}" for number in range(len(leaves))])
        for table, names in zip((clients, stages), named, strict=True):
            table |= {name: names} if name in table else {}
    return State("round", MODEL, stages, clients)  # type: ignore[arg-type]


def to_arrays(state: State) -> Arrays:
    arrays = dict(zip(jax.tree.leaves(_names(state)), map(_on_host, jax.tree.leaves(state)), strict=True))
    return arrays | {"round": np.array(int(state.round))}


def from_arrays(arrays: Mapping[str, np.ndarray], first: State) -> State:
    """The inverse of `to_arrays`, given the cell's state before its first round."""
    state = jax.tree.map(lambda name, like: _restored(arrays[name], like), _names(first), first)
    return state._replace(round=state.round.astype(np.int32))
