"""The primitive layers of the built-in networks, and the choice between stock and tuned operations.

A layer computes in the type of its input and keeps its weights in float32. The functions are jitted so that layers of
equal shape are traced and lowered once; XLA inlines them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from fljax.errors import InputError
from fljax.models.base import Shape
from fljax.models.initialisers import Initialiser, WeightSampler, fan_in_uniform
from fljax.models.tuned import cpu, strategies, winograd
from fljax.models.tuned.cpu import stock_conv

GROUPS = 2
"""Group norm's number of groups. It divides every width, and leaves each group many values even on a 1×1 map."""
THIN = 8
"""With no more input channels than this, a CPU's stock convolution cannot fill its vector registers."""


class Mode(NamedTuple):
    """What normalisation needs to know about a batch."""

    train: bool
    mask: Array | None


def _on_cpu(tuned: Callable[..., Array], stock: Callable[..., Array], *arrays: Array, **settings: Any) -> Array:
    """`tuned` when the program is lowered for a CPU, and `stock` on other platforms."""
    return lax.platform_dependent(
        *arrays, cpu=functools.partial(tuned, **settings), default=functools.partial(stock, **settings)
    )


def stock_max_pool(x: Array, size: int) -> Array:
    pad = ((size - 1) // 2,) * 2
    return lax.reduce_window(x, -np.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), [(0, 0), pad, pad, (0, 0)])


def conv(x: Array, kernel: Array, stride: int, padded: bool = True) -> Array:
    """A full or depthwise convolution, padded on both sides by half the kernel or not at all."""
    return _conv(x, kernel, stride, padded, strategies.current.get())


@functools.partial(jax.jit, static_argnames=("stride", "padded", "strategy"))
def _conv(x: Array, kernel: Array, stride: int, padded: bool, strategy: strategies.Strategy) -> Array:
    kernel = kernel.astype(x.dtype)
    if strategy == "patches":
        return strategies.patches_conv(x, kernel, (stride, stride), [(len(kernel) // 2 * padded,) * 2] * 2)
    plain = functools.partial(_fastest_conv, stride=stride, padded=padded)
    return (strategies.lane_by_lane(plain) if strategy == "per_lane" else plain)(x, kernel)


def _fastest_conv(x: Array, kernel: Array, stride: int, padded: bool) -> Array:
    if not padded:
        return stock_conv(x, kernel, stride, padded=False)
    if kernel.shape[2] != x.shape[-1]:
        return _on_cpu(cpu.depthwise_conv, stock_conv, x, kernel, stride=stride)
    if len(kernel) == 1:
        return _on_cpu(cpu.pointwise_conv, stock_conv, x, kernel, stride=stride)
    if max(x.shape[1:3]) <= 2:
        return _on_cpu(cpu.tiny_map_conv, stock_conv, x, kernel, stride=stride)
    if x.shape[-1] > THIN and winograd.pays(x, kernel, stride):
        return _on_cpu(winograd.conv, functools.partial(stock_conv, stride=1), x, kernel)
    return _on_cpu(cpu.full_conv, stock_conv, x, kernel, stride=stride)


def stock_conv_pool(x: Array, kernel: Array, padded: bool) -> Array:
    return stock_max_pool(stock_conv(x, kernel, 1, padded), 2)


def conv_pool(x: Array, kernel: Array, padded: bool) -> Array:
    """A 3×3 convolution, and then a 2×2 max-pool."""
    if x.shape[-1] > THIN or strategies.current.get() != "grouped":
        return max_pool(conv(x, kernel, 1, padded), 2)
    return _thin_conv_pool(x, kernel, padded)


@functools.partial(jax.jit, static_argnames="padded")
def _thin_conv_pool(x: Array, kernel: Array, padded: bool) -> Array:
    return _on_cpu(cpu.thin_conv_pool, stock_conv_pool, x, kernel.astype(x.dtype), padded=padded)


@functools.partial(jax.jit, static_argnames="size")
def max_pool(x: Array, size: int) -> Array:
    """Max-pool with stride 2: 2×2 without padding, or 3×3 padded by 1."""
    return _on_cpu(cpu.max_pool, stock_max_pool, x, size=size)


@jax.jit
def average_pool(x: Array) -> Array:
    """The average of 2×2 windows; an odd last row or column is dropped."""
    batch, height, width, channels = x.shape
    even = x[:, : height // 2 * 2, : width // 2 * 2]
    return even.reshape(batch, height // 2, 2, width // 2, 2, channels).mean((2, 4))


def adaptive_average(x: Array, side: int) -> Array:
    """PyTorch's adaptive average pool to side × side, flattened channel first."""

    def windows(length: int) -> np.ndarray:
        position, window = np.arange(length)[:, None], np.arange(side)
        inside = (position >= length * window // side) & (position < np.ceil(length * (window + 1) / side))
        return inside / inside.sum(0)

    batch, height, width, channels = x.shape
    shares = jnp.asarray(np.kron(windows(height), windows(width)), x.dtype)
    return jnp.einsum("bpc,pw->bcw", x.reshape(batch, -1, channels), shares).reshape(batch, -1)


def require_side(input_shape: Shape, least: int) -> None:
    height, width, _ = input_shape
    if min(height, width) < least:
        raise InputError(
            f"it needs images of at least {least}×{least} pixels, not {height}×{width}. "
            "Raise the dataset's image_size, or choose another model."
        )


def pad_to(x: Array, side: int) -> Array:
    """Images centred in zeros until both sides have at least this length."""
    missing = [max(side - length, 0) for length in x.shape[1:3]]
    return jnp.pad(x, [(0, 0), *((gap // 2, gap - gap // 2) for gap in missing), (0, 0)]) if any(missing) else x


def keep_factors(key: Array | None, rate: float | np.ndarray, shape: tuple[int, ...]) -> Array:
    """Dropout's factors: 0 with probability `rate`, and else 1 / (1 − rate)."""
    if key is None:
        raise InputError("this model draws random numbers in training. Pass a key.")
    return (jax.random.uniform(key, shape) >= rate) / jnp.float32(1 - rate)


def project(x: Array, kernel: Array) -> Array:
    """A matrix product with the last axis."""
    matmul = cpu.narrowing_matmul if x.ndim > 2 and len(kernel) > kernel.shape[1] else cpu.matmul
    return matmul(x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype)).reshape(*x.shape[:-1], -1)


class Dense(nnx.Module):
    def __init__(
        self,
        weights: WeightSampler,
        inputs: int,
        outputs: int,
        init: Initialiser = fan_in_uniform,
        zero_bias: bool = False,
    ) -> None:
        self.kernel = weights.draw(init, inputs, outputs)
        self.bias = weights.bias(self.kernel, zero_bias)

    def __call__(self, x: Array) -> Array:
        return project(x, self.kernel.get_value()) + self.bias.get_value().astype(x.dtype)


class Conv(nnx.Module):
    """A convolution without bias. It is depthwise when `inputs` is 1 and the image has more channels."""

    def __init__(
        self, weights: WeightSampler, inputs: int, outputs: int, size: int, stride: int, init: Initialiser
    ) -> None:
        self.kernel = weights.draw(init, size, size, inputs, outputs)
        self.stride = stride

    def __call__(self, x: Array) -> Array:
        return conv(x, self.kernel.get_value(), self.stride)


class ConvRelu(nnx.Module):
    """A 3×3 convolution with bias, ReLU and, if `pool`, a 2×2 max-pool."""

    def __init__(self, weights: WeightSampler, inputs: int, outputs: int, *, pool: bool, padded: bool = True) -> None:
        self.kernel = weights.draw(fan_in_uniform, 3, 3, inputs, outputs)
        self.bias = weights.bias(self.kernel, zero=False)
        self.pool, self.padded = pool, padded

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel.get_value()
        x = conv_pool(x, kernel, self.padded) if self.pool else conv(x, kernel, 1, self.padded)
        # The maximum commutes with the bias and with ReLU, which then touch a quarter of the values.
        return jax.nn.relu(x + self.bias.get_value().astype(x.dtype))


class Standardised(NamedTuple):
    """A batch in training with mean 0 and variance 1 in each channel, and the statistics that it had."""

    values: Array
    mean: Array
    var: Array


@functools.partial(jax.jit, static_argnames="eps")
def _standardise(x: Array, mask: Array | None, eps: float) -> Standardised:
    ones = jnp.ones_like(x, jnp.float32, x.shape[-1:])  # under `shard_map`, it must vary by device as its gradient does
    values, mean, var = cpu.batch_norm(x, ones, jnp.zeros_like(ones), mask, eps)
    return Standardised(values, *lax.stop_gradient((mean, var)))


@functools.partial(jax.jit, static_argnames=("eps", "momentum"))
def _batch_norm_training(
    x: Array | Standardised,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    mask: Array | None,
    eps: float,
    momentum: float,
) -> tuple[Array, Array, Array]:
    if isinstance(x, Standardised):
        y, batch_mean, batch_var = cpu.affine(x.values, scale, bias), x.mean, x.var
    else:
        y, batch_mean, batch_var = cpu.batch_norm(x, scale, bias, mask, eps)
    count = cpu.real_count(y, mask)
    unbiased = batch_var * (count / jnp.maximum(count - 1, 1))
    # No values say nothing of the mean, and one value says nothing of the variance.
    mean = jnp.where(count > 0, (1 - momentum) * mean + momentum * lax.stop_gradient(batch_mean), mean)
    var = jnp.where(count > 1, (1 - momentum) * var + momentum * lax.stop_gradient(unbiased), var)
    return y, mean, var


@functools.partial(jax.jit, static_argnames="eps")
def _batch_norm_inference(x: Array, scale: Array, bias: Array, mean: Array, var: Array, eps: float) -> Array:
    return ((x - mean) * (scale * lax.rsqrt(var + eps)) + bias).astype(x.dtype)


class BatchNorm(nnx.Module):
    """PyTorch's batch norm, over the real examples only. `momentum` is the weight of the new batch."""

    def __init__(self, weights: WeightSampler, width: int, eps: float, momentum: float) -> None:
        self.scale, self.bias = nnx.Param(weights.full(width, 1)), nnx.Param(weights.full(width, 0))
        self.mean, self.var = nnx.BatchStat(weights.full(width, 0)), nnx.BatchStat(weights.full(width, 1))
        self.eps, self.momentum = eps, momentum

    def shared(self, x: Array | Standardised, mode: Mode) -> Array | Standardised:
        """`x` after the part of the work that is the same for every such layer that reads it."""
        return _standardise(x, mode.mask, self.eps) if mode.train and not isinstance(x, Standardised) else x

    def __call__(self, x: Array | Standardised, mode: Mode) -> Array:
        state = [variable.get_value() for variable in (self.scale, self.bias, self.mean, self.var)]
        if not mode.train:
            return _batch_norm_inference(x, *state, self.eps)
        y, mean, var = _batch_norm_training(x, *state, mode.mask, self.eps, self.momentum)
        self.mean.set_value(mean)
        self.var.set_value(var)
        return y


@functools.partial(jax.jit, static_argnames="eps")
def _group_norm(x: Array, scale: Array, bias: Array, eps: float) -> Array:
    groups = x.astype(jnp.float32).reshape(len(x), -1, GROUPS, x.shape[-1] // GROUPS)
    centred = groups - groups.mean((1, 3), keepdims=True)
    normalised = centred * lax.rsqrt(jnp.square(centred).mean((1, 3), keepdims=True) + eps)
    return (normalised.reshape(x.shape) * scale + bias).astype(x.dtype)


class GroupNorm(nnx.Module):
    def __init__(self, weights: WeightSampler, width: int, eps: float) -> None:
        self.scale, self.bias = nnx.Param(weights.full(width, 1)), nnx.Param(weights.full(width, 0))
        self.eps = eps

    def shared(self, x: Array, mode: Mode) -> Array:
        """Layers of different widths have different groups, and so share no work."""
        return x

    def __call__(self, x: Array, mode: Mode) -> Array:
        return _group_norm(x, self.scale.get_value(), self.bias.get_value(), self.eps)
