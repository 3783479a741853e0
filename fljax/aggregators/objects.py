"""A host rule that remembers on an object, as defences written for PyTorch and Flower do.

The object travels in the rule's `state`, as bytes. So the rule is pure like any other: each cell starts with a new
object, an attacker's probes leave no trace in it, and checkpoints hold it.
"""

import inspect
import io
import math
import pickle
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import jax
import numpy as np

from fljax import recording
from fljax.errors import InputError
from fljax.registry import Function
from fljax.tensors import from_tensor, is_tensor
from fljax.tree import PyTree, Supplied

_SEEN: dict[str, object] = {}
"""The classes and functions that this process has met in such objects."""
_ROOM: weakref.WeakKeyDictionary[Function, dict[str, int]] = weakref.WeakKeyDictionary()
"""The bytes that a rule's state has, for each shape of its inputs."""
_LENGTH = 8
"""The first bytes of a state say how many more count. With none, the object is still to be made."""


def _tensor(array: np.ndarray, requires_grad: bool, parameter: bool) -> object:
    import torch

    return torch.nn.Parameter(torch.tensor(array), requires_grad) if parameter else torch.tensor(array)


class _Writer(pickle.Pickler):
    """Writes data only. Classes and functions go by the names that it gives them in `code`."""

    def __init__(self, file: io.BytesIO, code: dict[str, object]) -> None:
        super().__init__(file, protocol=4)
        self._code, self._names = code, {id(value): name for name, value in code.items()}

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, type | FunctionType | BuiltinFunctionType):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        if "<" not in name:
            _SEEN[name] = value
        elif id(value) not in self._names:  # lambdas and local functions share names
            self._names[id(value)] = f"{name} {len(self._code)}"
            self._code[self._names[id(value)]] = value
        return self._names.get(id(value), name)

    def reducer_override(self, value: Any) -> Any:
        if not is_tensor(value):
            return NotImplemented
        array = value.numpy(force=True) if value.element_size() > 2 else from_tensor(value)
        return _tensor, (array, value.requires_grad, type(value).__name__ == "Parameter")


class _Reader(pickle.Unpickler):
    """Imports nothing, since a checkpoint may be a stranger's."""

    def __init__(self, content: bytes, code: dict[str, object]) -> None:
        super().__init__(io.BytesIO(content))
        self._code = _SEEN | code

    def persistent_load(self, name: str) -> object:
        return self._code[name] if name in self._code else self.find_class("", name)

    def find_class(self, module: str, name: str) -> Any:
        raise InputError(f"the rule's object holds {name}, which it did not at first. Make that in its constructor.")


def _written(value: object, code: dict[str, object]) -> bytes:
    try:
        _Writer(file := io.BytesIO(), code).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"fljax cannot keep the {type(value).__name__} between rounds: {error}.") from None
    return file.getvalue()


def _room(step: Callable[..., object], kept: object, updates: PyTree, given: Supplied) -> int:
    """Twice what the object will take in the last round, if it grows as it does once it has met every client."""
    n, rng, sizes = len(jax.tree.leaves(updates)[0]), np.random.default_rng(0), []
    for round in range(1, math.ceil(given["num_clients"] / n) + 3):
        rows = jax.tree.map(lambda leaf: rng.normal(0, 0.01, leaf.shape).astype(leaf.dtype), updates)
        ids = (np.arange(n, dtype=np.int32) + n * (round - 1)) % given["num_clients"]
        made_up = {"round": np.int32(round), "client_ids": ids, "valid": np.ones(n, bool), "num_samples": np.ones(n)}
        with recording.collecting(n, keep=False):
            step(kept, rows, given | made_up)
        sizes.append(len(_written(kept, {})))
    return 2 * (max(sizes) + max(sizes[-1] - sizes[-2], 0) * (given.get("num_rounds") or 100)) + 2**16


def carried(make: Callable[..., object], call: Function, result: Callable[..., PyTree]) -> tuple[Function, Function]:
    """A rule's function and its `init`. Its inputs and options are those of both `make` and `call`.

    Args:
        make: Returns a new object.
        call: `call(object, updates, ...)` aggregates, and may change the object.
        result: Joins what `call` returns and the next state.
    """

    def step(kept: object, updates: PyTree, given: Supplied) -> PyTree:
        return call(kept, updates, **{name: given[name] for name in list(_named(call))[2:] if name in given})

    def new(given: Supplied) -> object:
        return make(**{name: given[name] for name in _named(make) if name in given})

    def init(updates: PyTree, **given: PyTree) -> np.ndarray:
        rooms = _ROOM.setdefault(init, {})
        shapes = str(jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), (updates, given)))
        if shapes not in rooms:
            rooms[shapes] = 2 ** _room(step, new(given), updates, given).bit_length()
        return np.zeros(rooms[shapes], np.uint8)

    def rule(updates: PyTree, *, state: np.ndarray, **given: PyTree) -> PyTree:
        kept, code = new(given), dict[str, object]()
        _written(kept, code)
        if length := int.from_bytes(state[:_LENGTH]):
            kept = _Reader(state[_LENGTH : _LENGTH + length].tobytes(), code).load()
        returned, content = step(kept, updates, given), _written(kept, code)
        if _LENGTH + len(content) > len(state):
            raise InputError(
                f"the {type(kept).__name__} has grown past the {len(state):,} bytes that its first rounds called for. "
                "Let its constructor make arrays of their full size."
            )
        return result(
            returned, np.frombuffer((len(content).to_bytes(_LENGTH) + content).ljust(len(state), b"\0"), np.uint8)
        )

    def signature(*more: str) -> inspect.Signature:
        only = inspect.Parameter.KEYWORD_ONLY
        named = (
            {name: inspect.Parameter(name, only) for name in more} | _named(make) | dict(list(_named(call).items())[2:])
        )
        first = inspect.Parameter("updates", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return inspect.Signature([first, *(parameter.replace(kind=only) for parameter in named.values())])

    vars(rule)["__signature__"], vars(init)["__signature__"] = (
        signature("state"),
        signature("num_clients", "num_rounds"),
    )
    rule.__name__, rule.__module__, rule.__doc__ = getattr(make, "__name__", "rule"), make.__module__, make.__doc__
    return rule, init


def _named(fn: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(fn, eval_str=True).parameters
    return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
