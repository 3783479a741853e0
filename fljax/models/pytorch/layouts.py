"""PyTorch puts channels first, and fljax's layers want them last. Arrays move only when an operation needs them to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

Order = tuple[int, ...]
"""PyTorch's axes, in the order in which an array holds them."""


@dataclass(frozen=True)
class Moved:
    """A tensor whose `array` is `tensor.permute(order)`."""

    array: Array
    order: Order

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in np.argsort(self.order))


Tensor = Moved | Array


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def outputs_last(rank: int) -> Order:
    """Of a kernel."""
    return (*range(2, rank), 1, 0)


def order_of(x: Tensor) -> Order:
    return x.order if isinstance(x, Moved) else tuple(range(len(x.shape)))


def in_order(x: Tensor, order: Order) -> Array:
    """A tensor of a lower rank first gains axes, as in broadcasting."""
    if len(x.shape) < len(order):
        x = jnp.expand_dims(plain(x), range(len(order) - len(x.shape)))
    axes = tuple(map(order_of(x).index, order))
    array = x.array if isinstance(x, Moved) else x
    return array if axes == tuple(range(len(axes))) else jnp.transpose(array, axes)


def plain(x: Any) -> Any:
    """With its axes as PyTorch has them."""
    return in_order(x, tuple(range(len(x.order)))) if isinstance(x, Moved) else x


def elementwise(fn: Callable[..., Array], *operands: Any) -> Tensor:
    rank = max(len(getattr(x, "shape", ())) for x in operands)
    order = next((x.order for x in operands if isinstance(x, Moved) and len(x.order) == rank), None)
    if order is None:
        return fn(*map(plain, operands))
    return Moved(fn(*(in_order(x, order) if getattr(x, "shape", ()) else x for x in operands)), order)


def along(fn: Callable[[Array, tuple[int, ...]], Array], x: Tensor, dims: Sequence[int]) -> Tensor:
    """`fn(array, axes)`, which keeps the rank."""
    order = order_of(x)
    return Moved(fn(in_order(x, order), tuple(order.index(dim % len(order)) for dim in dims)), order)
