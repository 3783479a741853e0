"""A cell's whole state between rounds, and its form as named arrays for a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np


@dataclass(frozen=True)
class Unmade:
    """A rule's or an attack's state before its `init` has run, which needs a round's updates.

    After a restart it holds the stored leaves, and `init` then serves only to give them their structure.
    """

    leaves: list[np.ndarray] | None = None


class State(NamedTuple):
    """No random state is needed: every draw is a function of the seed and the round."""

    round: int
    model: jax.Array
    previous_update: jax.Array | None
    optimizer: Any
    algorithm: Any
    rule: Any
    attack: Any


PARTS = State._fields[1:]


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _fill(template: Any, stored: list[Any], place: Callable[[Any], Any]) -> Any:
    leaves, structure = jax.tree.flatten(template)
    return place(
        jax.tree.unflatten(
            structure,
            [
                jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
                for leaf, array in zip(leaves, stored, strict=True)
            ],
        )
    )


def made(part: Any, init: Callable[[], Any], place: Callable[[Any], Any]) -> Any:
    """The part itself, or for an `Unmade` one its first or its stored value."""
    if not isinstance(part, Unmade):
        return part
    return place(init()) if part.leaves is None else _fill(init(), part.leaves, place)


def to_arrays(state: State) -> dict[str, np.ndarray]:
    arrays = {"round": np.array(state.round)}
    for name in PARTS:
        part = getattr(state, name)
        leaves = (part.leaves or []) if isinstance(part, Unmade) else jax.tree.leaves(part)
        for number, leaf in enumerate(leaves):
            arrays[f"{name}.{number}"] = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray], first: State, place: Callable[[Any], Any]) -> State:
    """The inverse of `to_arrays`, given the cell's state before its first round."""
    parts: dict[str, Any] = {}
    for name in PARTS:
        count = sum(key.startswith(f"{name}.") for key in arrays)
        stored, template = [arrays[f"{name}.{number}"] for number in range(count)], getattr(first, name)
        parts[name] = Unmade(stored or None) if isinstance(template, Unmade) else _fill(template, stored, place)
    return State(int(arrays["round"]), **parts)
