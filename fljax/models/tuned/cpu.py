"""Tuned forms of the operations that XLA runs slowly on a CPU. Images are NHWC and kernels HWIO.

`layers` decides where each is used. Windows are square and padded by (size − 1) // 2 on both sides.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

Tap = tuple[int, int]
"""A row and a column within a window."""
BLOCK_POSITIONS = 2048
LEAST_POSITIONS = 16
"""On a smaller map, a loop over images costs more than it saves."""


def add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def over_positions(a: Array, b: Array) -> Array:
    """aᵀb, over all axes but the last."""
    return lax.dot_general(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]), (((0,), (0,)), ((), ())))


def in_blocks(*arrays: Array) -> list[Array]:
    """Batches as `(blocks, images, ...)`, so few images of the first that their temporary copies stay in the cache."""
    batch, height, width, _ = arrays[0].shape
    images = max(count for count in range(1, max(BLOCK_POSITIONS // (height * width), 1) + 1) if batch % count == 0)
    # Without the barrier, XLA computes an array again for each shape in which it is read.
    return [array.reshape(-1, images, *array.shape[1:]) for array in lax.optimization_barrier(arrays)]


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


def _output_side(side: int, size: int, stride: int) -> int:
    return (side + 2 * ((size - 1) // 2) - size) // stride + 1


def _live_taps(side: int, size: int, stride: int) -> list[int]:
    """The offsets within a window that meet more than padding."""
    starts = [step * stride - (size - 1) // 2 for step in range(_output_side(side, size, stride))]
    return [tap for tap in range(size) if any(0 <= start + tap < side for start in starts)]


def _windows(x: Array, size: int, stride: int, fill: float) -> dict[Tap, Array]:
    """For each live tap, in row-major order, the input that it meets at every output position."""
    batch, height, width, channels = x.shape
    pad = (size - 1) // 2
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (pad, pad, 0), (pad, pad, 0), (0, 0, 0)])
    tall, wide = ((_output_side(side, size, stride) - 1) * stride + 1 for side in (height, width))
    return {
        (i, j): lax.slice(padded, (0, i, j, 0), (batch, i + tall, j + wide, channels), (1, stride, stride, 1))
        for i in _live_taps(height, size, stride)
        for j in _live_taps(width, size, stride)
    }


def _overlap_add(parts: dict[Tap, Array], shape: tuple[int, ...], size: int, stride: int) -> Array:
    """The transpose of `_windows`. Each of the stride² interleaved grids is summed apart, so no zeros are added."""
    batch, height, width, channels = shape
    pad = (size - 1) // 2
    rows, columns = -(-height // stride), -(-width // stride)
    like = next(iter(parts.values()))
    grids: dict[Tap, list[Array]] = {(i, j): [] for i, j in itertools.product(range(stride), repeat=2)}
    for (i, j), part in parts.items():
        (down, row), (right, column) = divmod(i - pad, stride), divmod(j - pad, stride)
        edges = [(down, rows - part.shape[1] - down, 0), (right, columns - part.shape[2] - right, 0)]
        grids[row, column].append(lax.pad(part, jnp.zeros((), part.dtype), [(0, 0, 0), *edges, (0, 0, 0)]))
    sums = {
        grid: add(terms) if terms else jnp.zeros_like(like, shape=(batch, rows, columns, channels))
        for grid, terms in grids.items()
    }
    woven = jnp.stack([jnp.stack([sums[i, j] for j in range(stride)], 3) for i in range(stride)], 2)
    return woven.reshape(batch, rows * stride, columns * stride, channels)[:, :height, :width]


def _first_maximum(best: Array, *others: Array) -> tuple[Array, Array]:
    """The elementwise maximum, and which argument first has it."""
    winner = jnp.zeros_like(best, jnp.int8)
    for index, other in enumerate(others, 1):
        winner, best = jnp.where(other > best, jnp.int8(index), winner), lax.max(best, other)
    return best, winner


def max_pool(x: Array, size: int) -> Array:
    """Max-pool with stride 2. It stores the arg-max as int8, and the first maximum of a window gets the gradient."""
    shape = batch, height, width, channels = x.shape
    taps = list(itertools.product(_live_taps(height, size, 2), _live_taps(width, size, 2)))

    @jax.custom_vjp
    def pool(x: Array) -> Array:
        return functools.reduce(lax.max, _windows(x, size, 2, -jnp.inf).values())

    def forward(x: Array) -> tuple[Array, Array]:
        return _first_maximum(*_windows(x, size, 2, -jnp.inf).values())

    def backward(winner: Array, g: Array) -> tuple[Array]:
        if size > 2:
            parts = {tap: jnp.where(winner == index, g, 0) for index, tap in enumerate(taps)}
            return (_overlap_add(parts, shape, size, 2),)
        places = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
        spread = jnp.where(winner[:, :, None, :, None] == places, g[:, :, None, :, None], 0)
        even = spread.reshape(batch, height // 2 * 2, width // 2 * 2, channels)
        return (jnp.pad(even, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)]),)

    pool.defvjp(forward, backward)
    return pool(x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def depthwise_conv(x: Array, kernel: Array, stride: int) -> Array:
    """A depthwise convolution as shifted multiplications, summed in float32."""
    windows = _windows(x.astype(jnp.float32), len(kernel), stride, 0)
    return add(window * kernel[i, j, 0] for (i, j), window in windows.items()).astype(x.dtype)


def _depthwise_forward(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return depthwise_conv(x, kernel, stride), (x, kernel)


def _depthwise_backward(stride: int, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    size, g = len(kernel), g.astype(jnp.float32)
    taps = list(itertools.product(_live_taps(x.shape[1], size, stride), _live_taps(x.shape[2], size, stride)))
    dx = _overlap_add({(i, j): g * kernel[i, j, 0] for i, j in taps}, x.shape, size, stride)

    def products(x: Array, g: Array) -> dict[Tap, Array]:
        return {tap: window * g for tap, window in _windows(x.astype(jnp.float32), size, stride, 0).items()}

    def add_image(totals: dict[Tap, Array], pair: tuple[Array, Array]) -> tuple[dict[Tap, Array], None]:
        return jax.tree.map(jnp.add, totals, products(*pair)), None

    if g.shape[1] * g.shape[2] < LEAST_POSITIONS:
        totals = products(x, g)
    else:  # one image's products stay in the cache
        totals = lax.scan(add_image, dict.fromkeys(taps, jnp.zeros_like(g[:1])), (x[:, None], g[:, None]))[0]
    unused, every = jnp.zeros_like(g, shape=g.shape[-1:]), itertools.product(range(size), repeat=2)
    dkernel = jnp.stack([_channel_sum(totals[tap]) if tap in totals else unused for tap in every])
    return dx.astype(x.dtype), dkernel.reshape(kernel.shape).astype(kernel.dtype)


depthwise_conv.defvjp(_depthwise_forward, _depthwise_backward)


def pointwise_conv(x: Array, kernel: Array, stride: int) -> Array:
    """A 1×1 convolution as one matrix product."""
    if stride > 1:
        x = lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))
    return matmul(x.reshape(-1, x.shape[-1]), kernel.reshape(kernel.shape[2:])).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _max_of_quarters(y: Array) -> Array:
    return _quarters_forward(y)[0]


def _quarters_forward(y: Array) -> tuple[Array, Array]:
    return _first_maximum(*jnp.split(y, 4, axis=1))


def _quarters_backward(winner: Array, g: Array) -> tuple[Array]:
    # Without the barriers, XLA fuses the four selections into one loop that it cannot vectorise.
    return (jnp.concatenate([lax.optimization_barrier(jnp.where(winner == i, g, 0)) for i in range(4)], axis=1),)


_max_of_quarters.defvjp(_quarters_forward, _quarters_backward)


def thin_conv_pool(x: Array, kernel: Array, padded: bool) -> Array:
    """A 3×3 convolution of few channels and the 2×2 max-pool after it, as one matrix product.

    A pooled value depends on a 4×4 patch, which meets the kernel at each of its four places there.
    """
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]) if padded else x
    batch, channels = len(x), x.shape[-1]
    height, width = ((side - 2) // 2 for side in x.shape[1:3])
    pairs = x[:, : 2 * height + 2, : 2 * width + 2].reshape(batch, height + 1, 2, width + 1, 2 * channels)
    corners = list(itertools.product(range(2), repeat=2))
    patches = [pairs[:, i : i + height, row, j : j + width] for i, row in corners for j in range(2)]
    placed = jnp.stack([jnp.pad(kernel, [(i, 1 - i), (j, 1 - j), (0, 0), (0, 0)]) for i, j in corners], axis=3)
    product = matmul(jnp.concatenate(patches, axis=-1).reshape(-1, 16 * channels), placed.reshape(16 * channels, -1))
    return _max_of_quarters(product).reshape(batch, height, width, -1)


def stock_conv(x: Array, kernel: Array, stride: int, padded: bool = True) -> Array:
    pad = len(kernel) // 2 if padded else 0
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(pad, pad)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def full_conv(x: Array, kernel: Array, stride: int) -> Array:
    """The stock convolution, with gradients that avoid XLA's slow forms: huge windows, and dilated inputs."""
    return stock_conv(x, kernel, stride)


def _full_forward(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return stock_conv(x, kernel, stride), (x, kernel)


def shifted_across(x: Array, size: int) -> Array:
    """What each of a window's `size` columns meets at every position, side by side as channels."""
    width, padded = x.shape[2], jnp.pad(x, [(0, 0), (0, 0), (size // 2, size // 2), (0, 0)])
    return jnp.concatenate([padded[:, :, j : j + width] for j in range(size)], axis=-1)


def _unit_stride_kernel_gradient(size: int, x: Array, g: Array) -> Array:
    """One product for all taps: the input shifted along the width, against the gradient shifted along the height."""
    pad, (_, height, _, inputs) = size // 2, x.shape
    across, g = shifted_across(x, size), jnp.pad(g, [(0, 0), (pad, pad), (0, 0), (0, 0)])
    down = jnp.concatenate([g[:, i : i + height] for i in reversed(range(size))], axis=-1)
    return over_positions(across, down).reshape(size, inputs, size, -1)


def _strided_kernel_gradient(size: int, stride: int, x: Array, g: Array) -> Array:
    windows, unused = _windows(x, size, stride, 0), jnp.zeros_like(x, shape=(*g.shape[:-1], x.shape[-1]))
    patches = [windows.get((i, j), unused) for i in range(size) for j in range(size)]
    return over_positions(jnp.concatenate(patches, axis=-1), g)


def _summed_in_blocks(gradient: Callable[[Array, Array], Array], x: Array, g: Array) -> Array:
    """The gradient of one block of images at a time."""
    blocks = in_blocks(g, x)[::-1]
    zero = jnp.zeros_like(x, jnp.float32, jax.eval_shape(gradient, x, g).shape)
    return lax.scan(lambda total, block: (total + gradient(*block), None), zero, blocks)[0]


def _full_backward(stride: int, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    size = len(kernel)
    if stride == 1:
        dx = stock_conv(g, lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3)), 1)
        dkernel = _summed_in_blocks(functools.partial(_unit_stride_kernel_gradient, size), x, g).transpose(2, 0, 1, 3)
    else:
        taps = itertools.product(*(_live_taps(side, size, stride) for side in x.shape[1:3]))
        dx = _overlap_add({(i, j): g @ kernel[i, j].T for i, j in taps}, x.shape, size, stride)
        dkernel = _summed_in_blocks(functools.partial(_strided_kernel_gradient, size, stride), x, g)
    return dx, dkernel.reshape(kernel.shape).astype(kernel.dtype)


full_conv.defvjp(_full_forward, _full_backward)


def tiny_map_conv(x: Array, kernel: Array, stride: int) -> Array:
    """A convolution on a map of at most 2×2, which every window covers: one matrix product for all positions."""
    batch, height, width, _ = x.shape
    centre, flat = len(kernel) // 2, x.reshape(batch, -1)
    tops, lefts = ([centre - position for position in range(0, side, stride)] for side in (height, width))
    columns = [kernel[i : i + height, j : j + width].reshape(flat.shape[1], -1) for i in tops for j in lefts]
    return matmul(flat, jnp.concatenate(columns, 1)).reshape(batch, len(tops), len(lefts), -1)


def _channel_sum(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).sum(0)


def _real(x: Array, mask: Array | None) -> Array:
    """Float32 values, with zeros for filler examples."""
    x = x.astype(jnp.float32)
    return x if mask is None else jnp.where(mask[:, None, None, None], x, 0)


def _real_sum(x: Array, mask: Array | None) -> Array:
    """Each channel's sum over the real examples. Masking an example's sums is less work than masking its values."""
    return _channel_sum(_real(x.sum((1, 2), jnp.float32, keepdims=True), mask))


def real_count(x: Array, mask: Array | None) -> Array:
    """How many values of each channel belong to real examples."""
    examples = jnp.float32(len(x)) if mask is None else mask.sum(dtype=jnp.float32)
    return examples * (x.shape[1] * x.shape[2])


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def batch_norm(x: Array, scale: Array, bias: Array, mask: Array | None, eps: float) -> tuple[Array, Array, Array]:
    """The normalised batch, and the mean and biased variance of its real examples, which carry no gradient.

    The variance is taken about the mean, since E[x²] − E[x]² cancels in float32. Filler examples come out as zeros:
    scaled by the statistics of a few real examples, they could otherwise grow from layer to layer until they overflow.
    """
    count = jnp.maximum(real_count(x, mask), 1)
    mean = _real_sum(x, mask) / count
    variance = _real_sum(jnp.square(x - mean), mask) / count
    y = (x - mean) * (scale * lax.rsqrt(variance + eps)) + bias
    return _real(y, mask).astype(x.dtype), mean, variance


def _batch_norm_forward(x: Array, scale: Array, bias: Array, mask: Array | None, eps: float) -> tuple[tuple, tuple]:
    y, mean, variance = batch_norm.fun(x, scale, bias, mask, eps)  # a second derivative must see the statistics vary
    return (y, mean, variance), (x, scale, mask, mean, lax.rsqrt(variance + eps))


def _batch_norm_backward(eps: float, saved: tuple, cotangents: tuple) -> tuple[Array, Array, Array, None]:
    x, scale, mask, mean, inverse = saved
    count = jnp.maximum(real_count(x, mask), 1)
    g, centred = cotangents[0].astype(jnp.float32), x - mean
    dbias, dscale = _real_sum(g, mask), _real_sum(g * centred, mask) * inverse
    dx = (g - dbias / count - centred * (dscale * inverse / count)) * (scale * inverse)
    return _real(dx, mask).astype(x.dtype), dscale, dbias, None


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


@jax.custom_vjp
def affine(x: Array, scale: Array, bias: Array) -> Array:
    """Each channel scaled and shifted."""
    return (x * scale + bias).astype(x.dtype)


def _affine_backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array, Array]:
    (x, scale), g = saved, g.astype(jnp.float32)
    return (g * scale).astype(x.dtype), _channel_sum(g * x), _channel_sum(g)


affine.defvjp(lambda x, scale, bias: (affine(x, scale, bias), (x, scale)), _affine_backward)
