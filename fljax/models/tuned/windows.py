"""The geometry of a window that slides over NHWC images, which convolutions and pools share."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

Tap = tuple[int, int]
"""A row and a column within a window."""


def add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def padded(x: Array, rows: tuple[int, int] = (0, 0), columns: tuple[int, int] = (0, 0), fill: float = 0) -> Array:
    """Images with so many rows and columns before and after them. A negative number cuts."""
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (*rows, 0), (*columns, 0), (0, 0, 0)])


class Slide(NamedTuple):
    """How a window moves along one axis of an image."""

    size: int
    stride: int = 1
    padding: tuple[int, int] = (0, 0)

    def outputs(self, side: int) -> int:
        return (side + sum(self.padding) - self.size) // self.stride + 1

    def live_taps(self, side: int) -> list[int]:
        """The offsets within the window that meet more than padding."""
        starts = [step * self.stride - self.padding[0] for step in range(self.outputs(side))]
        return [tap for tap in range(self.size) if any(0 <= start + tap < side for start in starts)]


class Window(NamedTuple):
    rows: Slide
    columns: Slide

    @classmethod
    def square(cls, size: int, stride: int, padded: bool = True) -> "Window":
        """Padded by (size − 1) // 2 on every side, or not at all."""
        pad = (size - 1) // 2 * padded
        return cls(*[Slide(size, stride, (pad, pad))] * 2)

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def strides(self) -> tuple[int, int]:
        return self.rows.stride, self.columns.stride

    @property
    def padding(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return self.rows.padding, self.columns.padding

    @property
    def taps(self) -> list[Tap]:
        return list(itertools.product(range(self.rows.size), range(self.columns.size)))

    def outputs(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The height and width of the result, for images of this shape."""
        return self.rows.outputs(shape[1]), self.columns.outputs(shape[2])

    def live_taps(self, shape: tuple[int, ...]) -> list[Tap]:
        return list(itertools.product(self.rows.live_taps(shape[1]), self.columns.live_taps(shape[2])))

    def read(self, x: Array, fill: float = 0) -> dict[Tap, Array]:
        """For each live tap, in row-major order, the input that it meets at every output position."""
        whole, steps = padded(x, *self.padding, fill), (1, *self.strides, 1)
        tall, wide = (
            (count - 1) * stride + 1 for count, stride in zip(self.outputs(x.shape), self.strides, strict=True)
        )
        return {
            (i, j): lax.slice(whole, (0, i, j, 0), (len(x), i + tall, j + wide, x.shape[3]), steps)
            for i, j in self.live_taps(x.shape)
        }

    def phase_shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The height and width of a phase: the positions of an image that are equal modulo the strides."""
        return -(-shape[1] // self.rows.stride), -(-shape[2] // self.columns.stride)

    def interleave(self, phases: dict[Tap, Array], shape: tuple[int, ...]) -> Array:
        """Images of this shape from their phases. A phase that is not given holds zeros."""
        (down, across), zeros = self.strides, jnp.zeros_like(next(iter(phases.values())))
        batch, rows, columns, channels = zeros.shape
        woven = jnp.stack([jnp.stack([phases.get((i, j), zeros) for j in range(across)], 3) for i in range(down)], 2)
        return woven.reshape(batch, rows * down, columns * across, channels)[:, : shape[1], : shape[2]]

    def overlap_add(self, parts: dict[Tap, Array], shape: tuple[int, ...]) -> Array:
        """The transpose of `read`. Each phase is summed apart, so no zeros are added."""
        rows, columns = self.phase_shape(shape)
        terms: dict[Tap, list[Array]] = {}
        for (i, j), part in parts.items():
            down, row = divmod(i - self.rows.padding[0], self.rows.stride)
            right, column = divmod(j - self.columns.padding[0], self.columns.stride)
            moved = padded(part, (down, rows - part.shape[1] - down), (right, columns - part.shape[2] - right))
            terms.setdefault((row, column), []).append(moved)
        return self.interleave({phase: add(own) for phase, own in terms.items()}, shape)


def stock_conv(x: Array, kernel: Array, window: Window) -> Array:
    """XLA's convolution with an HWIO kernel, in as many groups as the kernel's inputs go into the channels."""
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )
