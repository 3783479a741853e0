"""Tuned forms of the convolutions that XLA runs slowly on a CPU. Images are NHWC and kernels HWIO.

`layers` decides where each is used.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from fljax.models.tuned.normalisation import channel_sum
from fljax.models.tuned.pooling import first_maximum
from fljax.models.tuned.products import matmul, over_positions
from fljax.models.tuned.windows import Slide, Tap, Window, add, padded, stock_conv

BLOCK_POSITIONS = 2048
LEAST_POSITIONS = 16
"""On a smaller map, a loop over images costs more than it saves."""


def in_blocks(*arrays: Array) -> list[Array]:
    """Batches as `(blocks, images, ...)`, so few images of the first that their temporary copies stay in the cache."""
    batch, height, width, _ = arrays[0].shape
    images = max(count for count in range(1, max(BLOCK_POSITIONS // (height * width), 1) + 1) if batch % count == 0)
    # Without the barrier, XLA computes an array again for each shape in which it is read.
    return [array.reshape(-1, images, *array.shape[1:]) for array in lax.optimization_barrier(arrays)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def depthwise_conv(x: Array, kernel: Array, window: Window) -> Array:
    """A depthwise convolution as shifted multiplications, summed in float32."""
    return add(part * kernel[i, j, 0] for (i, j), part in window.read(x.astype(jnp.float32)).items()).astype(x.dtype)


def _depthwise_forward(x: Array, kernel: Array, window: Window) -> tuple[Array, tuple[Array, Array]]:
    return depthwise_conv(x, kernel, window), (x, kernel)


def _depthwise_backward(window: Window, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    taps, g = window.live_taps(x.shape), g.astype(jnp.float32)
    dx = window.overlap_add({(i, j): g * kernel[i, j, 0] for i, j in taps}, x.shape)

    def products(x: Array, g: Array) -> dict[Tap, Array]:
        return {tap: part * g for tap, part in window.read(x.astype(jnp.float32)).items()}

    def add_image(totals: dict[Tap, Array], pair: tuple[Array, Array]) -> tuple[dict[Tap, Array], None]:
        return jax.tree.map(jnp.add, totals, products(*pair)), None

    if g.shape[1] * g.shape[2] < LEAST_POSITIONS:
        totals = products(x, g)
    else:  # one image's products stay in the cache
        totals = lax.scan(add_image, dict.fromkeys(taps, jnp.zeros_like(g[:1])), (x[:, None], g[:, None]))[0]
    unused = jnp.zeros_like(g, shape=g.shape[-1:])
    dkernel = jnp.stack([channel_sum(totals[tap]) if tap in totals else unused for tap in window.taps])
    return dx.astype(x.dtype), dkernel.reshape(kernel.shape).astype(kernel.dtype)


depthwise_conv.defvjp(_depthwise_forward, _depthwise_backward)


@jax.custom_vjp
def _max_of_quarters(y: Array) -> Array:
    return _quarters_forward(y)[0]


def _quarters_forward(y: Array) -> tuple[Array, Array]:
    return first_maximum(*jnp.split(y, 4, axis=1))


def _quarters_backward(winner: Array, g: Array) -> tuple[Array]:
    # Without the barriers, XLA fuses the four selections into one loop that it cannot vectorise.
    return (jnp.concatenate([lax.optimization_barrier(jnp.where(winner == i, g, 0)) for i in range(4)], axis=1),)


_max_of_quarters.defvjp(_quarters_forward, _quarters_backward)


def thin_conv_pool(x: Array, kernel: Array, window: Window) -> Array:
    """A 3×3 convolution of few channels and the 2×2 max-pool after it, as one matrix product.

    A pooled value depends on a 4×4 patch, which meets the kernel at each of its four places there.
    """
    x = padded(x, *window.padding)
    batch, channels = len(x), x.shape[-1]
    height, width = ((side - 2) // 2 for side in x.shape[1:3])
    pairs = x[:, : 2 * height + 2, : 2 * width + 2].reshape(batch, height + 1, 2, width + 1, 2 * channels)
    corners = list(itertools.product(range(2), repeat=2))
    patches = [pairs[:, i : i + height, row, j : j + width] for i, row in corners for j in range(2)]
    placed = jnp.stack([jnp.pad(kernel, [(i, 1 - i), (j, 1 - j), (0, 0), (0, 0)]) for i, j in corners], axis=3)
    product = matmul(jnp.concatenate(patches, axis=-1).reshape(-1, 16 * channels), placed.reshape(16 * channels, -1))
    return _max_of_quarters(product).reshape(batch, height, width, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def full_conv(x: Array, kernel: Array, window: Window) -> Array:
    """The stock convolution, with gradients that avoid XLA's slow forms: huge windows, and dilated inputs."""
    return stock_conv(x, kernel, window)


def _full_forward(x: Array, kernel: Array, window: Window) -> tuple[Array, tuple[Array, Array]]:
    return stock_conv(x, kernel, window), (x, kernel)


def shifted_across(x: Array, columns: Slide) -> Array:
    """What each of a window's columns meets at every position, at stride 1, side by side as channels."""
    width, whole = columns.outputs(x.shape[2]), padded(x, columns=columns.padding)
    return jnp.concatenate([whole[:, :, j : j + width] for j in range(columns.size)], axis=-1)


def reverse(slide: Slide) -> Slide:
    """The slide that takes the gradient of a convolution of stride 1 back to its input."""
    return Slide(slide.size, 1, (slide.size - 1 - slide.padding[0], slide.size - 1 - slide.padding[1]))


def _unit_stride_kernel_gradient(window: Window, x: Array, g: Array) -> Array:
    """One product for all taps: the input shifted along the width, against the gradient shifted along the height."""
    (rows, columns), (_, height, _, inputs) = window, x.shape
    across, g = shifted_across(x, columns), padded(g, reverse(rows).padding)
    down = jnp.concatenate([g[:, i : i + height] for i in reversed(range(rows.size))], axis=-1)
    return over_positions(across, down).reshape(columns.size, inputs, rows.size, -1)


def _patches_kernel_gradient(window: Window, x: Array, g: Array) -> Array:
    parts, unused = window.read(x), jnp.zeros_like(x, shape=(*g.shape[:-1], x.shape[-1]))
    patches = [parts.get(tap, unused) for tap in window.taps]
    rows = jnp.concatenate(patches, axis=-1)
    if rows.shape[-1] < 4 * g.shape[-1]:
        return over_positions(rows, g)
    # With the small operand transposed first, the product runs up to twice as fast.
    return (lax.optimization_barrier(g.reshape(-1, g.shape[-1]).T) @ rows.reshape(-1, rows.shape[-1])).T


def _summed_in_blocks(gradient: Callable[[Array, Array], Array], x: Array, g: Array) -> Array:
    """The gradient of one block of images at a time."""
    blocks = in_blocks(g, x)[::-1]
    zero = jnp.zeros_like(x, jnp.float32, jax.eval_shape(gradient, x, g).shape)
    return lax.scan(lambda total, block: (total + gradient(*block), None), zero, blocks)[0]


def _full_backward(window: Window, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    # The first way computes at every position of the input, which is a waste where the output has far fewer.
    if window.strides == (1, 1) and 4 * math.prod(g.shape[1:3]) >= 3 * math.prod(x.shape[1:3]):
        dx = stock_conv(g, lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3)), Window(*map(reverse, window)))
        dkernel = _summed_in_blocks(functools.partial(_unit_stride_kernel_gradient, window), x, g).transpose(2, 0, 1, 3)
    else:
        dx = window.overlap_add({(i, j): g @ kernel[i, j].T for i, j in window.live_taps(x.shape)}, x.shape)
        dkernel = _summed_in_blocks(functools.partial(_patches_kernel_gradient, window), x, g)
    return dx, dkernel.reshape(kernel.shape).astype(kernel.dtype)


full_conv.defvjp(_full_forward, _full_backward)
