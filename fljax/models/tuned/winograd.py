"""A 3×3 convolution in half the multiplications, for a CPU: Winograd's F(4, 3) down the height (Lavin and Gray, 2016).

Four output rows come from six mixtures of input rows, each convolved along the width with a mixture of the kernel's
rows. Mixing along the width too would save more multiplications, but XLA would spend more than that on moving data.
The mixtures cost about a decimal digit of float32's precision, so bfloat16 must not use them.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fljax.models.tuned.cpu import add, in_blocks, over_positions, shifted_across

ROWS = 4
"""Output rows in a strip."""
LEAST_WORK = 300_000
"""Positions × inputs × outputs. A smaller layer, such as DenseNet's many, would add more to compiling than it saves."""
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def pays(x: Array, kernel: Array, stride: int) -> bool:
    """Whether `conv` suits this padded convolution."""
    large = x.shape[1] >= ROWS and math.prod(x.shape[1:]) * kernel.shape[-1] >= LEAST_WORK
    return large and (len(kernel), stride, x.dtype) == (3, 1, jnp.float32)


def _mix(matrix: np.ndarray, parts: Sequence[Array]) -> list[Array]:
    return [add(float(c) * part for c, part in zip(row, parts, strict=True) if c) for row in matrix]


def _rows(x: Array, above: int, count: int) -> list[Array]:
    """For each of `count` offsets from `above` rows over a strip's top, that row of every strip."""
    batch, height, width, channels = x.shape
    strips = -(-height // ROWS)
    total = (strips + (count > ROWS)) * ROWS
    # Here and below, a barrier keeps XLA from fusing a copy into arithmetic, which it would then not vectorise.
    padded = lax.optimization_barrier(jnp.pad(x, [(0, 0), (above, total - above - height), (0, 0), (0, 0)]))
    split = padded.reshape(batch, -1, ROWS, width, channels)
    return [split[:, row // ROWS : row // ROWS + strips, row % ROWS] for row in range(count)]


def _woven(rows: list[Array], height: int) -> Array:
    """Images from each row of every strip."""
    batch, _, width, channels = rows[0].shape
    return jnp.stack(lax.optimization_barrier(rows), axis=2).reshape(batch, -1, width, channels)[:, :height]


def _along_width(parts: list[Array], kernels: list[Array]) -> list[Array]:
    layout = "NHWC", "HWIO", "NHWC"
    return [
        lax.conv_general_dilated(part, kernel[None], (1, 1), [(0, 0), (1, 1)], dimension_numbers=layout)
        for part, kernel in zip(parts, kernels, strict=True)
    ]


def _mixed_input(x: Array) -> list[Array]:
    return lax.optimization_barrier(_mix(_INPUT, _rows(x, 1, ROWS + 2)))


def _kernel_gradient(x: Array, g: Array) -> Array:
    return over_positions(shifted_across(x, 3), g).reshape(3, x.shape[-1], -1)


@jax.custom_vjp
def conv(x: Array, kernel: Array) -> Array:
    """A padded 3×3 convolution of stride 1."""
    kernels = lax.optimization_barrier(_mix(_KERNEL, list(kernel)))

    def convolve(x: Array) -> Array:
        return _woven(_mix(_OUTPUT, _along_width(_mixed_input(x), kernels)), x.shape[1])

    return lax.map(convolve, *in_blocks(x)).reshape(*x.shape[:3], -1)


def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    kernels = lax.optimization_barrier(_mix(_KERNEL, list(kernel[:, ::-1].swapaxes(2, 3))))

    def shifted(rows: Array, strips: int) -> Array:
        return lax.pad(rows, jnp.zeros((), rows.dtype), [(0, 0, 0), (strips, -strips, 0), (0, 0, 0), (0, 0, 0)])

    def block(totals: list[Array], arrays: list[Array]) -> tuple[list[Array], Array]:
        mixed = lax.optimization_barrier(_mix(_OUTPUT.T, _rows(arrays[1], 0, ROWS)))
        above, first, second, third, last, below = _mix(_INPUT.T, _along_width(mixed, kernels))
        dx = _woven([first + shifted(below, 1), second, third, last + shifted(above, -1)], x.shape[1])
        return list(map(jnp.add, totals, map(_kernel_gradient, _mixed_input(arrays[0]), mixed))), dx

    totals, dx = lax.scan(block, [jnp.zeros_like(kernel[0])] * len(_KERNEL), in_blocks(x, g))
    return dx.reshape(x.shape), jnp.stack(_mix(_KERNEL.T, totals))


conv.defvjp(lambda x, kernel: (conv(x, kernel), (x, kernel)), _backward)
