"""How a convolution is computed when `vmap` gives every lane a kernel of its own. The results are the same."""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from pydantic import BaseModel, ConfigDict

from fljax.models.tuned.windows import add
from fljax.tree import PyTree

Strategy = Literal["grouped", "patches", "per_lane"]
"""One convolution with a group per lane, a batched matrix product over patches, or a convolution per lane in turn."""

THIN = 8
"""With no more input channels than this, a convolution fills neither a CPU's vector registers nor a card's tiles."""
WIDE, SMALL_MAP = 128, 16


class ByLayer(BaseModel):
    """A strategy for each kind of convolution. A layer is of the first kind that describes it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    thin: Strategy = "grouped"
    """Of up to 8 input channels, as most first layers are."""
    depthwise: Strategy = "grouped"
    small_map: Strategy = "grouped"
    """On up to 16 positions."""
    wide: Strategy = "grouped"
    """Of at least 128 input channels."""
    other: Strategy = "grouped"

    def __call__(self, kind: str) -> Strategy:
        return getattr(self, kind)


Choice = Strategy | ByLayer


def as_record(choice: Choice) -> Strategy | dict[str, Strategy]:
    """A choice as a study file and a cell's provenance spell it."""
    return choice if isinstance(choice, str) else choice.model_dump()


def from_record(record: Strategy | dict[str, Strategy]) -> Choice:
    return record if isinstance(record, str) else ByLayer(**record)


_current: contextvars.ContextVar[Strategy | Callable[[str], Strategy]] = contextvars.ContextVar(
    "conv", default="grouped"
)


@contextlib.contextmanager
def convolving(choice: Strategy | Callable[[str], Strategy]) -> Iterator[None]:
    """Networks that are traced in this block use the strategy, or the one for each layer's kind."""
    token = _current.set(choice)
    try:
        yield
    finally:
        _current.reset(token)


def strategy_for(x: Sequence[int], kernel: Sequence[int]) -> Strategy:
    """The strategy in use for a convolution of these shapes, with channels last."""
    describes = {
        "thin": x[-1] <= THIN,
        "depthwise": kernel[-2] == 1,
        "small_map": math.prod(x[1:-1]) <= SMALL_MAP,
        "wide": x[-1] >= WIDE,
        "other": True,
    }
    choice = _current.get()
    return choice if isinstance(choice, str) else choice(next(kind for kind, fits in describes.items() if fits))


def lane_by_lane(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, which under `vmap` is a loop, as are its gradients of every order."""

    @jax.custom_vjp
    def looped(*arrays: PyTree) -> PyTree:
        return sequential_vmap(fn)(*arrays)

    def backward(arrays: PyTree, g: PyTree) -> PyTree:
        return lane_by_lane(lambda arrays, g: jax.vjp(fn, *arrays)[1](g))(arrays, g)

    looped.defvjp(lambda *arrays: (looped(*arrays), arrays), backward)
    return looped


def patches_conv(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    input_dilation: Sequence[int] = (1, 1),
    kernel_dilation: Sequence[int] = (1, 1),
    precision: lax.PrecisionLike = None,
) -> Array:
    """A convolution of channels-last images as a matrix product, or if depthwise as shifted multiplications."""
    *window, inputs, outputs = kernel.shape
    edges = [(*ends, gap - 1) for ends, gap in zip(padding, input_dilation, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    reads = [
        [slice(tap * gap, side - (size - 1 - tap) * gap, stride) for tap in range(size)]
        for side, size, stride, gap in zip(x.shape[1:-1], window, strides, kernel_dilation, strict=True)
    ]
    shifted = [_sliced(x, (slice(0, len(x), 1), *read, slice(0, x.shape[-1], 1))) for read in itertools.product(*reads)]
    groups, positions = x.shape[-1] // inputs, shifted[0].shape[:-1]
    taps = kernel.reshape(math.prod(window), inputs, groups, -1)
    if inputs == 1 and outputs == groups:
        terms = (part.astype(jnp.float32) * tap.ravel() for part, tap in zip(shifted, taps, strict=True))
        return add(terms).astype(x.dtype)
    patches = jnp.concatenate([part.reshape(-1, groups, inputs) for part in shifted], axis=-1)
    product = functools.partial(jnp.einsum, "pgi,igo->pgo", precision=precision)
    return product(patches, taps.reshape(-1, *taps.shape[2:])).reshape(*positions, outputs)


def _sliced(x: Array, parts: Sequence[slice]) -> Array:
    """`x[parts]`. With a stride, NumPy's indexing would be a gather."""
    return lax.slice(x, *zip(*((part.start, part.stop, part.step) for part in parts), strict=True))
