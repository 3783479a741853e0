"""A 3×3 convolution in a quarter of the multiplications, for a CPU: Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

A tile of 4×4 outputs comes from 36 mixtures of its 6×6 inputs, each of which meets one mixture of the kernel's taps in
a matrix product. Mixing is a matrix product too, down the height and then along the width, since XLA runs those much
faster than sums of slices. It costs about a decimal digit of float32's precision, so bfloat16 must not use it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fljax.models.tuned import strips
from fljax.models.tuned.cpu import in_blocks
from fljax.models.tuned.windows import Window, padded

TILE, SPAN = 4, 6
"""A tile's side among the outputs, and among the inputs."""
WIDE = 64
"""From so many input channels on, the saving outweighs tiles that hang over the image's edge."""


def _values(coefficients: int) -> np.ndarray:
    """Takes a polynomial to its values at five points and at infinity. These points round less than the paper's."""
    return np.vstack([np.vander([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], coefficients, True), np.eye(coefficients)[-1]])


_INPUT, _KERNEL, _OUTPUT = np.linalg.inv(_values(SPAN)).T, _values(3), _values(TILE)


def pays(x: Array, kernel: Array, window: Window) -> bool:
    """Whether `conv` suits this convolution, and better than `strips` does."""
    sides = window.outputs(x.shape)
    whole = not any(side % TILE for side in sides)
    return strips.pays(x, kernel, window) and min(sides) >= TILE and (whole or x.shape[-1] >= WIDE)


def _mix(matrix: np.ndarray, x: Array) -> Array:
    """Mixtures along the first axis."""
    return (jnp.asarray(matrix, x.dtype) @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


class _Tiling(NamedTuple):
    """How tiles lie on images. The tuples have a value for the rows and one for the columns."""

    counts: tuple[int, ...]
    sides: tuple[int, ...]
    before: tuple[int, ...]
    """How far before the image the first tile begins."""

    def mixtures(self, matrix: np.ndarray, x: Array) -> Array:
        """From images to `(36, tiles, channels)`."""
        span, channels = matrix.shape[1], x.shape[-1]
        rooms = [TILE * (count + (span > TILE)) for count in self.counts]
        rows, columns = (
            (pad, room - side - pad) for pad, room, side in zip(self.before, rooms, self.sides, strict=True)
        )
        x = padded(x, rows, columns)
        for count, room, rest in zip(self.counts, rooms, (rooms[1] * channels, channels), strict=True):
            # Here and below, barriers keep XLA from rewriting the copies, as in `strips`.
            split = lax.optimization_barrier(x).reshape(-1, room // TILE, TILE, rest)
            lines = [split[:, line // TILE : line // TILE + count, line % TILE] for line in range(span)]
            x = _mix(matrix, jnp.stack(lax.optimization_barrier(lines)))
        return x.reshape(SPAN**2, -1, channels)

    def images(self, matrix: np.ndarray, x: Array) -> Array:
        """The transpose of `mixtures`, so tiles are added where they overlap."""
        more, channels = int(matrix.shape[1] > TILE), x.shape[-1]
        rooms = [TILE * (count + more) for count in self.counts]
        for count, rest in zip(self.counts[::-1], (channels, rooms[1] * channels), strict=True):
            mixed = _mix(matrix.T, x.reshape(SPAN, -1, count, rest))
            lines = [jnp.pad(line, [(0, 0), (0, more), (0, 0)]) for line in mixed[:TILE]]
            for line, shared in enumerate(mixed[TILE:]):
                lines[line] += jnp.pad(shared, [(0, 0), (1, 0), (0, 0)])
            x = lax.optimization_barrier(jnp.stack(lax.optimization_barrier(lines), axis=2))
        (top, left), (height, width) = self.before, self.sides
        return x.reshape(-1, *rooms, channels)[:, top : top + height, left : left + width]


def _tilings(x: Array, window: Window) -> tuple[_Tiling, _Tiling]:
    """Of the inputs, and of the outputs."""
    sides, before = window.outputs(x.shape), tuple(slide.padding[0] for slide in window)
    counts = tuple(-(-side // TILE) for side in sides)
    return _Tiling(counts, x.shape[1:3], before), _Tiling(counts, sides, (0, 0))


def _mix_kernel(matrix: np.ndarray, kernel: Array) -> Array:
    """Along both of the first axes, which change places, as those of a tile's mixtures do."""
    return _mix(matrix, _mix(matrix, kernel).swapaxes(0, 1))


def _kernels(kernel: Array) -> Array:
    return _mix_kernel(_KERNEL, kernel).reshape(-1, *kernel.shape[2:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv(x: Array, kernel: Array, window: Window) -> Array:
    """A 3×3 convolution of stride 1."""
    (inputs, outputs), kernels = _tilings(x, window), _kernels(kernel)
    y = lax.map(lambda x: outputs.images(_OUTPUT, inputs.mixtures(_INPUT, x) @ kernels), *in_blocks(x))
    return y.reshape(len(x), *y.shape[2:])


def _backward(window: Window, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    # The barrier has the kernel mixed again here. Kept from the forward pass, it would take four times its memory.
    (x, kernel), g = lax.optimization_barrier((saved, g))
    (inputs, outputs), kernels = _tilings(x, window), _kernels(kernel)

    def block(total: Array, arrays: list[Array]) -> tuple[Array, Array]:
        across = lax.optimization_barrier(inputs.mixtures(_INPUT, arrays[0]).swapaxes(1, 2))
        mixed = outputs.mixtures(_OUTPUT, arrays[1])
        return total + across @ mixed, inputs.images(_INPUT, jnp.einsum("pto,pio->pti", mixed, kernels))

    total, dx = lax.scan(block, jnp.zeros_like(kernels), in_blocks(x, g))
    return dx.reshape(x.shape), _mix_kernel(_KERNEL.T, total.reshape(SPAN, SPAN, *total.shape[1:]))


conv.defvjp(lambda x, kernel, window: (conv(x, kernel, window), (x, kernel)), _backward)
