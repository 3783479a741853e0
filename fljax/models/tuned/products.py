"""Matrix products, and the convolutions that are one, for every platform."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from fljax.models.tuned.windows import Slide, Window


def over_positions(a: Array, b: Array) -> Array:
    """aᵀb, over all axes but the last."""
    return lax.dot_general(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]), (((0,), (0,)), ((), ())))


@jax.custom_vjp
def matmul(x: Array, kernel: Array) -> Array:
    """A product of matrices. JAX's own rule computes the kernel's gradient transposed, and then copies it."""
    return x @ kernel


matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, over_positions(saved[0], g)))


@jax.custom_vjp
def narrowing_matmul(x: Array, kernel: Array) -> Array:
    """The same, for thousands of rows and fewer outputs than inputs. That gradient is faster transposed and copied."""
    return x @ kernel


narrowing_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (g @ saved[1].T, lax.optimization_barrier(over_positions(g, saved[0])).T),
)


@functools.partial(jax.jit, static_argnames="window")
def pointwise_conv(x: Array, kernel: Array, window: Window) -> Array:
    """A 1×1 convolution as one matrix product."""
    x = window.read(x)[0, 0]
    return matmul(x.reshape(-1, x.shape[-1]), kernel.reshape(kernel.shape[2:])).reshape(*x.shape[:-1], -1)


def _starts(slide: Slide, side: int) -> list[int]:
    """For each output position, the tap that meets the input's first."""
    return [slide.padding[0] - slide.stride * step for step in range(slide.outputs(side))]


def covers(window: Window, shape: tuple[int, ...]) -> bool:
    """Whether the window holds the whole image wherever it stands, and stands in few places."""
    axes = zip(window, shape[1:3], strict=True)
    few = math.prod((*window.outputs(shape), *shape[1:3])) <= 2 * math.prod(window.size)
    return few and all(0 <= start <= slide.size - side for slide, side in axes for start in _starts(slide, side))


@functools.partial(jax.jit, static_argnames="window")
def covering_conv(x: Array, kernel: Array, window: Window) -> Array:
    """A convolution whose window `covers` the map, as 3×3 does 2×2: one matrix product for all positions."""
    batch, height, width, _ = x.shape
    flat, tops, lefts = x.reshape(batch, -1), _starts(window.rows, height), _starts(window.columns, width)
    columns = [kernel[i : i + height, j : j + width].reshape(flat.shape[1], -1) for i in tops for j in lefts]
    return matmul(flat, jnp.concatenate(columns, 1)).reshape(batch, len(tops), len(lefts), -1)
