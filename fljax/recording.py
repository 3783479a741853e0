"""`fljax.record`: values that a rule or an attack keeps beside a round's results."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from fljax.errors import InputError
from fljax.tensors import from_tensor
from fljax.tree import PyTree

REJECTED, RESTART = "rejected", "restart"
PREFIX = "recorded/"
"""Before any other record's name, among a round's diagnostics."""
TAKEN = ("cell", "round", "client", "malicious", "weight", "update_norm")
"""The other columns of `Results.clients`."""
Records = dict[str, PyTree]


class _Sink(NamedTuple):
    records: Records
    rows: int | None
    trace: object


_SINK: ContextVar[_Sink | None] = ContextVar("sink", default=None)


def record(name: str, value: ArrayLike) -> None:
    """Keep a value of this round, as a column of `Results.clients`. In a direct call or a probe, it does nothing.

    Call it in a rule, an attack on updates or a data attack's `adapt`, outside any `jit`, `cond` or loop of JAX.

    Args:
        name: The column's name. `rejected` is a rule's verdict, from which `tpr` and `fpr` are counted.
        value: A number, or one for each row of the updates. For `rejected`, an `(n,)` mask.
    """
    if (sink := _SINK.get()) is None:
        return
    call = f"fljax.record({name!r}, ...)"
    if sink.rows is None:
        raise InputError(f"{call} is called for every batch, and a round keeps one value. Record it in `adapt`.")
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or name in TAKEN or "/" in name:
        raise InputError(f"{call} needs a name of one line without a slash, other than {', '.join(TAKEN)}.")
    if name in sink.records:
        raise InputError(f"{call} is called twice in a round. Give each value a name of its own.")
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    if traced and get_opaque_trace_state() != sink.trace:
        raise InputError(f"{call} is called inside jit, vmap, cond or a loop. Return the value, and record it outside.")
    array = (jax.numpy if traced else np).asarray(from_tensor(value))
    if array.shape not in ([(sink.rows,)] if name == REJECTED else [(), (sink.rows,)]) or array.dtype.kind in "USO":
        wanted = "a mask" if name == REJECTED else "a number, or numbers"
        raise InputError(f"{call} takes {wanted} of shape ({sink.rows},), not {array.dtype} of shape {array.shape}.")
    sink.records[name] = array.astype(bool if name == REJECTED else np.float32)


@contextlib.contextmanager
def collecting(rows: int | None, keep: bool = True) -> Iterator[Records]:
    """What is recorded in the block, over so many rows. With None for rows, recording is refused."""
    records: Records = {}
    token = _SINK.set(_Sink(records, rows, get_opaque_trace_state()) if keep else None)
    try:
        yield records
    finally:
        _SINK.reset(token)


def collector() -> tuple[int | None, bool]:
    """The arguments of the `collecting` block that is open."""
    sink = _SINK.get()
    return (sink.rows, True) if sink else (None, False)


def as_columns(records: Records, by_rule: bool) -> Records:
    """What a rule or an attack has recorded, under its names among a round's diagnostics."""
    if REJECTED in records and not by_rule:
        raise InputError(f"an attack records '{REJECTED}', which is the name of a rule's verdict. Choose another.")
    return {name if name == REJECTED else PREFIX + name: value for name, value in records.items()}


def merged(first: Records, second: Records) -> Records:
    for name in first.keys() & second.keys():
        raise InputError(f"two of the cell's rules and attacks record '{name.removeprefix(PREFIX)}'. Rename one.")
    return first | second


def blank(shapes: Records) -> Records:
    """Records of a round in which nothing was recorded."""
    return {name: np.full(x.shape, False if name == REJECTED else np.nan, x.dtype) for name, x in shapes.items()}
