"""A 3×3 convolution in half the multiplications, for a CPU: Winograd's F(4, 3) down the height (Lavin and Gray, 2016).

Four output rows come from six mixtures of input rows, each convolved along the width with a mixture of the kernel's
rows. On narrow layers this beats `tiles`, which saves more multiplications but moves more data.
The mixtures cost about a decimal digit of float32's precision, so bfloat16 must not use them.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fljax.models.tuned.cpu import in_blocks, reverse, shifted_across
from fljax.models.tuned.products import over_positions
from fljax.models.tuned.windows import Slide, Window, add, padded, stock_conv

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


def pays(x: Array, kernel: Array, window: Window) -> bool:
    """Whether `conv` suits this convolution."""
    height, width = window.outputs(x.shape)
    large = height >= ROWS and height * width * math.prod(kernel.shape[2:]) >= LEAST_WORK
    return large and (window.size, window.strides, x.dtype) == ((3, 3), (1, 1), jnp.float32)


def _mix(matrix: np.ndarray, parts: Sequence[Array]) -> list[Array]:
    return [add(float(c) * part for c, part in zip(row, parts, strict=True) if c) for row in matrix]


def _rows(x: Array, strips: int, above: int, count: int) -> list[Array]:
    """For each of `count` offsets from `above` rows over a strip's top, that row of every strip."""
    batch, height, width, channels = x.shape
    total = (strips + (count > ROWS)) * ROWS
    # Here and below, a barrier keeps XLA from fusing a copy into arithmetic, which it would then not vectorise.
    split = lax.optimization_barrier(padded(x, (above, total - above - height))).reshape(
        batch, -1, ROWS, width, channels
    )
    return [split[:, row // ROWS : row // ROWS + strips, row % ROWS] for row in range(count)]


def _woven(rows: list[Array], height: int) -> Array:
    """Images from each row of every strip."""
    batch, _, width, channels = rows[0].shape
    return jnp.stack(lax.optimization_barrier(rows), axis=2).reshape(batch, -1, width, channels)[:, :height]


def _along_width(parts: list[Array], kernels: list[Array], columns: Slide) -> list[Array]:
    return [stock_conv(x, kernel[None], Window(Slide(1), columns)) for x, kernel in zip(parts, kernels, strict=True)]


def _strips(height: int) -> int:
    return -(-height // ROWS)


def _mixed_input(x: Array, rows: Slide) -> list[Array]:
    strips = _strips(rows.outputs(x.shape[1]))
    return lax.optimization_barrier(_mix(_INPUT, _rows(x, strips, rows.padding[0], ROWS + 2)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv(x: Array, kernel: Array, window: Window) -> Array:
    """A 3×3 convolution of stride 1."""
    kernels, sides = lax.optimization_barrier(_mix(_KERNEL, list(kernel))), window.outputs(x.shape)

    def convolve(x: Array) -> Array:
        return _woven(_mix(_OUTPUT, _along_width(_mixed_input(x, window.rows), kernels, window.columns)), sides[0])

    return lax.map(convolve, *in_blocks(x)).reshape(len(x), *sides, -1)


def _backward(window: Window, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (x, kernel), (rows, columns) = saved, window
    kernels = lax.optimization_barrier(_mix(_KERNEL, list(kernel[:, ::-1].swapaxes(2, 3))))

    def input_gradient(mixed: list[Array]) -> Array:
        """Neighbouring strips share two rows of the input."""
        terms: list[list[Array]] = [[] for _ in range(ROWS)]
        for offset, part in enumerate(_mix(_INPUT.T, _along_width(mixed, kernels, reverse(columns)))):
            down, row = divmod(offset - rows.padding[0], ROWS)
            terms[row].append(padded(part, (down, _strips(x.shape[1]) - part.shape[1] - down)))
        return _woven(list(map(add, terms)), x.shape[1])

    def kernel_gradient(x: Array, g: Array) -> Array:
        return over_positions(shifted_across(x, columns), g).reshape(3, x.shape[-1], -1)

    def block(totals: list[Array], arrays: list[Array]) -> tuple[list[Array], Array]:
        mixed = lax.optimization_barrier(_mix(_OUTPUT.T, _rows(arrays[1], _strips(g.shape[1]), 0, ROWS)))
        gradients = map(kernel_gradient, _mixed_input(arrays[0], rows), mixed)
        return list(map(jnp.add, totals, gradients)), input_gradient(mixed)

    totals, dx = lax.scan(block, [jnp.zeros_like(kernel[0])] * len(_KERNEL), in_blocks(x, g))
    return dx.reshape(x.shape), jnp.stack(_mix(_KERNEL.T, totals))


conv.defvjp(lambda x, kernel, window: (conv(x, kernel, window), (x, kernel)), _backward)
