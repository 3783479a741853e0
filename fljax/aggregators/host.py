"""`host=True`: calling a function of NumPy arrays from inside a compiled round.

A compiled program must know what comes back, so tracing calls the function once on made-up values.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from fljax import recording
from fljax.errors import InputError
from fljax.inputs import ON_DEVICE, Input
from fljax.registry import Component, call_by_name
from fljax.tensors import from_tensor
from fljax.tree import PyTree, Supplied

T = TypeVar("T")
Trial = Callable[[int], PyTree]
"""Calls a host function on the made-up values of a seed."""
_TRIALS: ContextVar[list[tuple[Component, Trial]] | None] = ContextVar("trials", default=None)
_CALLER: ContextVar[Component | None] = ContextVar("caller", default=None)


class LostState(InputError):
    """A user's function remembers something that fljax cannot carry from round to round."""


@contextlib.contextmanager
def _holding(variable: ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def trials() -> contextlib.AbstractContextManager[Any]:
    """A list that gets each host function that is traced in the block, as its component and a `Trial`."""
    return _holding(_TRIALS, [])


class Hostable(Component):
    """A rule or an attack, which runs traced unless it has `host=True`."""

    def __init__(self, fn: Callable[..., PyTree], *, host: bool = False, **settings: Any) -> None:
        super().__init__(fn, **settings)
        self.host = host or None  # an attribute that is None is no part of a live function's fingerprint
        for name in sorted(self.needs & ON_DEVICE) if host else ():
            raise InputError(f"{self} has host=True, so it gets arrays only, and '{name}' is not one.")

    @property
    def constants(self) -> Collection[str]:
        return self.options if self.host else ()

    def invoke(self, *data: PyTree, **given: PyTree) -> PyTree:
        with _holding(_CALLER, self if recording.collector()[1] else _CALLER.get()):
            return on_host(self, self.fn, data, given) if self.host else self.fn(*data, **given)

    def require_state(self, init: object, given: Supplied) -> None:
        """A first call needs no state, but inside a round's rule or attack every call would be a first one."""
        caller = _CALLER.get()
        surrogate = caller and caller.kind == "attack" != self.kind  # an attacker's own model of the rule
        if init and caller and not surrogate and given.get(Input.STATE) is None:
            raise LostState(
                f"{caller} calls {self} without its state, so that would start afresh in every round. Take `state`, "
                f"pass it on and return the new one, with an `init=` that calls {self.name}.initial_state."
            )

    def hook(self, fn: Callable[..., PyTree], available: Supplied, *data: PyTree) -> PyTree:
        """One of the decorator's functions, with what it asks for. It runs where the component does."""
        if not self.host:
            return call_by_name(fn, available, *data)
        asked = {name: available[name] for name in inspect.signature(fn).parameters if name in available}
        return on_host(self, lambda *data, **given: call_by_name(fn, given, *data), data, asked)


def callback(fn: Callable[[PyTree], PyTree], shapes: PyTree, arrays: PyTree) -> PyTree:
    """`jax.pure_callback`, but that on a CPU copies large arrays on the threads that wait for it, and can deadlock."""

    def in_place(_: object, out: PyTree, buffers: PyTree) -> None:
        results = fn(jax.tree.map(np.asarray, buffers))
        jax.tree.map(lambda buffer, value: np.copyto(np.asarray(buffer), value), out, results)

    return jax.lax.platform_dependent(
        jax.lax.stop_gradient(arrays),
        cpu=buffer_callback(in_place, shapes, vmap_method="sequential"),
        default=functools.partial(jax.pure_callback, fn, shapes, vmap_method="sequential"),
    )


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _made_up(path: tuple[PyTree, ...], leaf: jax.Array, seed: int) -> np.ndarray:
    name = path[1].key if path[0].idx else None
    if name == Input.STATE:
        return np.zeros(leaf.shape, leaf.dtype)
    if name in (Input.CLIENT_IDS, Input.MALICIOUS):
        return np.arange(leaf.size, dtype=np.int32) if name == Input.CLIENT_IDS else np.arange(leaf.size) == 0
    if name != Input.NUM_SAMPLES and jnp.issubdtype(leaf.dtype, jnp.floating):
        return np.asarray(np.random.default_rng(seed).random(leaf.shape, np.float32), leaf.dtype)
    return np.ones(leaf.shape, leaf.dtype)


def on_host(owner: Component, fn: Callable[..., PyTree], data: tuple[PyTree, ...], given: Supplied) -> PyTree:
    """`fn(*data, **given)` on NumPy arrays, with what it records. A key becomes a seed, and no gradient passes."""
    if _is_array(key := given.get(Input.KEY)) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):  # type: ignore[union-attr]
        given = {**given, Input.KEY: jax.random.key_data(key)}  # type: ignore[arg-type]
    leaves, structure = jax.tree.flatten_with_path((data, {str(name): value for name, value in given.items()}))
    traced = {number: leaf for number, (_, leaf) in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    constants = [None if number in traced else leaf for number, (_, leaf) in enumerate(leaves)]
    collector = recording.collector()

    def call(values: dict[int, PyTree]) -> tuple[PyTree, recording.Records]:
        known = [values.get(number, leaf) for number, leaf in enumerate(constants)]
        data, given = jax.tree.unflatten(structure, [np.array(x) if _is_array(x) else x for x in known])
        with recording.collecting(*collector) as records:
            result = jax.tree.map(from_tensor, fn(*data, **given))
        return jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x))), result), records

    def trial(seed: int) -> tuple[PyTree, recording.Records]:
        with jax.ensure_compile_time_eval(), warnings.catch_warnings(action="ignore"):
            return call({number: _made_up(leaves[number][0], leaf, seed) for number, leaf in traced.items()})

    if traced:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trial(0))
        if (kept := _TRIALS.get()) is not None:
            kept.append((owner, trial))

        def checked(values: dict[int, PyTree]) -> tuple[PyTree, recording.Records]:
            result, records = call(values)
            got = result, recording.blank(shapes[1]) | records
            if jax.tree.map(np.shape, got) != jax.tree.map(np.shape, shapes):
                raise InputError(
                    f"{owner} must return and record the same things in every round, with NaN for no value. It gave "
                    f"{jax.tree.map(np.shape, shapes)} at first, and then {jax.tree.map(np.shape, got)}."
                )
            return jax.tree.map(lambda x, like: np.asarray(x, like.dtype), got, shapes)

        result, records = callback(checked, shapes, traced)
    else:
        result, records = call({})
    for name, value in records.items():
        recording.record(name, value)
    return jax.tree.map(jnp.asarray, result)
