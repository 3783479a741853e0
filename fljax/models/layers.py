"""The primitive layers of the built-in networks, and the choice between stock and tuned operations.

A layer computes in the type of its input and keeps its weights in float32. The functions are jitted so that layers of
equal shape are traced and lowered once; XLA inlines them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from fljax.errors import InputError
from fljax.models.base import Shape
from fljax.models.initialisers import Initialiser, WeightSampler, fan_in_uniform
from fljax.models.tuned import accelerator, cpu, normalisation, pooling, products, strategies, strips, tiles
from fljax.models.tuned.strategies import THIN, Strategy
from fljax.models.tuned.windows import Window

GROUPS = 2
"""Group norm's number of groups. It divides every width, and leaves each group many values even on a 1×1 map."""


class Mode(NamedTuple):
    """What normalisation needs to know about a batch."""

    train: bool
    mask: Array | None


def _by_platform(
    on_cpu: Callable[..., Array], elsewhere: Callable[..., Array], *arrays: Array, window: Window
) -> Array:
    """The choice is made when the program is lowered."""
    return lax.platform_dependent(
        *arrays, cpu=lambda *arrays: on_cpu(*arrays, window), default=lambda *arrays: elsewhere(*arrays, window)
    )


def _clipped(top: float | None) -> Callable[[Array], Array]:
    """A ReLU whose gradient reads its output. JAX's own reads the input, which a step must then write as well."""

    @jax.custom_jvp
    def activation(x: Array) -> Array:
        return jnp.clip(x, 0, top)

    @activation.defjvp
    def tangent(inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        y = activation(*inputs)
        flat = y == 0 if top is None else (y == 0) | (y == top)  # XLA would turn `y > 0` back into `x > 0`
        return y, jnp.where(flat, 0, *tangents)

    return jax.jit(activation)


relu, relu6 = _clipped(None), _clipped(6)


def conv(x: Array, kernel: Array, stride: int, padded: bool = True) -> Array:
    """A square convolution, padded on both sides by half the kernel or not at all."""
    return convolve(x, kernel, Window.square(len(kernel), stride, padded))


def convolve(x: Array, kernel: Array, window: Window) -> Array:
    """A full or depthwise convolution."""
    kernel, full = kernel.astype(x.dtype), kernel.shape[2] == x.shape[-1]
    if full and window.size == (1, 1):
        return products.pointwise_conv(x, kernel, window)
    if full and products.covers(window, x.shape):
        return products.covering_conv(x, kernel, window)
    return _convolve(x, kernel, window, strategies.strategy_for(x.shape, kernel.shape))


@functools.partial(jax.jit, static_argnames=("window", "strategy"))
def _convolve(x: Array, kernel: Array, window: Window, strategy: Strategy) -> Array:
    if strategy == "patches":
        return strategies.patches_conv(x, kernel, window.strides, window.padding)
    plain = functools.partial(_by_platform, _conv_for_cpu(x, kernel, window), accelerator.conv, window=window)
    return (strategies.lane_by_lane(plain) if strategy == "per_lane" else plain)(x, kernel)


def _conv_for_cpu(x: Array, kernel: Array, window: Window) -> Callable[[Array, Array, Window], Array]:
    if kernel.shape[2] != x.shape[-1]:
        return cpu.depthwise_conv
    winograds = (form.conv for form in (tiles, strips) if x.shape[-1] > THIN and form.pays(x, kernel, window))
    return next(winograds, cpu.full_conv)


def conv_pool(x: Array, kernel: Array, window: Window) -> Array:
    """A convolution, and then a 2×2 max-pool."""
    thin = kernel.shape[2] == x.shape[-1] <= THIN and (window.size, window.strides) == ((3, 3), (1, 1))
    if thin and strategies.strategy_for(x.shape, kernel.shape) == "grouped":
        return _thin_conv_pool(x, kernel, window)
    return max_pool(convolve(x, kernel, window), 2)


@functools.partial(jax.jit, static_argnames="window")
def _thin_conv_pool(x: Array, kernel: Array, window: Window) -> Array:
    def in_turn(x: Array, kernel: Array, window: Window) -> Array:
        return max_pool(accelerator.conv(x, kernel, window), 2)

    return _by_platform(cpu.thin_conv_pool, in_turn, x, kernel.astype(x.dtype), window=window)


@functools.partial(jax.jit, static_argnames="size")
def max_pool(x: Array, size: int) -> Array:
    """Max-pool with stride 2: 2×2 without padding, or 3×3 padded by 1."""
    return pooling.max_pool(x, Window.square(size, 2))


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
    shares = jnp.asarray(np.kron(windows(height), windows(width)).T, x.dtype)
    # A product for each image spares XLA from transposing the whole input.
    averages = jnp.broadcast_to(shares, (batch, *shares.shape)) @ x.reshape(batch, -1, channels)
    return averages.swapaxes(1, 2).reshape(batch, -1)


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
    matmul = products.narrowing_matmul if x.ndim > 2 and len(kernel) > kernel.shape[1] else products.matmul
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
        x = (conv_pool if self.pool else convolve)(x, self.kernel.get_value(), Window.square(3, 1, self.padded))
        # The maximum commutes with the bias and with ReLU, which then touch a quarter of the values.
        return relu(x + self.bias.get_value().astype(x.dtype))


class Standardised(NamedTuple):
    """A batch in training with mean 0 and variance 1 in each channel, and the statistics that it had."""

    values: Array
    mean: Array
    var: Array


@functools.partial(jax.jit, static_argnames="eps")
def _standardise(x: Array, mask: Array | None, eps: float) -> Standardised:
    ones = jnp.ones_like(x, jnp.float32, x.shape[-1:])  # under `shard_map`, it must vary by device as its gradient does
    values, mean, var = normalisation.batch_norm(x, ones, jnp.zeros_like(ones), mask, eps)
    return Standardised(values, *lax.stop_gradient((mean, var)))


@functools.partial(jax.jit, static_argnames=("eps", "momentum"))
def batch_norm_training(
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
        y, batch_mean, batch_var = normalisation.affine(x.values, scale, bias), x.mean, x.var
    else:
        y, batch_mean, batch_var = normalisation.batch_norm(x, scale, bias, mask, eps)
    count = normalisation.real_count(y, mask)
    unbiased = batch_var * (count / jnp.maximum(count - 1, 1))
    # No values say nothing of the mean, and one value says nothing of the variance.
    mean = jnp.where(count > 0, (1 - momentum) * mean + momentum * lax.stop_gradient(batch_mean), mean)
    var = jnp.where(count > 1, (1 - momentum) * var + momentum * lax.stop_gradient(unbiased), var)
    return y, mean, var


@functools.partial(jax.jit, static_argnames="eps")
def batch_norm_inference(x: Array, scale: Array, bias: Array, mean: Array, var: Array, eps: float) -> Array:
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
            return batch_norm_inference(x, *state, self.eps)
        y, mean, var = batch_norm_training(x, *state, mode.mask, self.eps, self.momentum)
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
