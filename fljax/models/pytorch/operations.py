"""PyTorch's operations in JAX, under the names that ATen gives them and their arguments.

An operation may also ask for `real`, the mask of a batch's examples, a random `key`, and the `precision` of products.
Convolutions and pools are JAX's stock ones, which `tuned/retuning.py` then replaces as in any user's model.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from fljax.models import layers
from fljax.models.pytorch.layouts import (
    Moved,
    Tensor,
    along,
    channels_last,
    elementwise,
    in_order,
    order_of,
    outputs_last,
    plain,
)
from fljax.models.sequences import standardise
from fljax.tree import safe_sqrt

Sizes = Sequence[int]


def _last(x: Tensor) -> Array:
    return in_order(x, channels_last(len(x.shape)))


def _first(y: Array) -> Moved:
    return Moved(y, channels_last(y.ndim))


def _each(sizes: Sizes | int, count: int) -> list[int]:
    return np.broadcast_to(sizes, count).tolist()


def _affine(y: Array, weight: Tensor | None, bias: Tensor | None) -> Array:
    y = y if weight is None else y * plain(weight).astype(y.dtype)
    return y if bias is None else y + plain(bias).astype(y.dtype)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    precision: DTypeLike,
) -> Moved:
    count = len(weight.shape) - 2
    sides = "HWD"[:count]
    y = lax.conv_general_dilated(
        _last(x).astype(precision),
        in_order(weight, outputs_last(count + 2)).astype(precision),
        _each(stride, count),
        padding.upper() if isinstance(padding, str) else [(pad, pad) for pad in _each(padding, count)],
        rhs_dilation=_each(dilation, count),
        dimension_numbers=(f"N{sides}C", f"{sides}IO", f"N{sides}C"),
        feature_group_count=groups,
    )
    return _first(_affine(y, None, bias))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, precision: DTypeLike) -> Array:
    return _affine(plain(x).astype(precision) @ in_order(weight, (1, 0)).astype(precision), None, bias)


def _windows(shape: Sizes, size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> tuple[Any, ...]:
    """What `lax.reduce_window` takes, for channels that come last."""
    count, pads = len(shape) - 2, []
    sizes, strides = _each(size, count), _each(stride or size, count)
    for side, width, step, pad in zip(shape[2:], sizes, strides, _each(padding, count), strict=True):
        more = -(side + 2 * pad - width) % step * ceil_mode
        pads.append((pad, pad + more * (pad + more < width)))  # no window begins in the padding
    return (1, *sizes, 1), (1, *strides, 1), [(0, 0), *pads, (0, 0)]


def max_pool(x: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> Moved:
    windows = _windows(x.shape, kernel_size, stride, padding, ceil_mode)
    return _first(lax.reduce_window(_last(x), -jnp.inf, lax.max, *windows))


def avg_pool(
    x: Tensor, kernel_size: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, count_include_pad: bool
) -> Moved:
    sizes, strides, pads = _windows(x.shape, kernel_size, stride, padding, ceil_mode)
    sums = lax.reduce_window(_last(x), 0.0, lax.add, sizes, strides, pads)
    counts = np.ones(())
    for axis, side in enumerate(x.shape[2:], 1):
        starts, counted = np.arange(sums.shape[axis]) * strides[axis] - pads[axis][0], pads[axis][0] * count_include_pad
        counts = (
            counts[..., None] * np.diff(np.clip([starts, starts + sizes[axis]], -counted, side + counted), axis=0)[0]
        )
    return _first(sums / counts[..., None].astype(sums.dtype))


def adaptive_pool(reduce: Callable[..., Array], x: Tensor, output_size: Sizes) -> Moved:
    y = _last(x)
    if set(output_size) == {1}:
        return _first(reduce(y, tuple(range(1, y.ndim - 1)), keepdims=True))
    for axis, count in enumerate(output_size, 1):
        if (side := y.shape[axis]) != count:
            ends = [(side * place // count, math.ceil(side * (place + 1) / count)) for place in range(count)]
            y = jnp.stack([reduce(lax.slice_in_dim(y, *own, axis=axis), axis) for own in ends], axis)
    return _first(y)


def _scale_and_bias(x: Tensor, weight: Array | None, bias: Array | None) -> tuple[Array, Array]:
    ones = jnp.ones_like(_last(x), jnp.float32, x.shape[1:2])  # under `shard_map`, it must vary by device as x does
    return ones if weight is None else weight, 0 * ones if bias is None else bias


def batch_norm(
    x: Tensor,
    weight: Array | None,
    bias: Array | None,
    training: bool,
    momentum: float,
    eps: float,
    real: Array | None,
    running_mean: Array | None = None,
    running_var: Array | None = None,
) -> tuple[Any, ...]:
    """Its results are the output, two that only PyTorch's backward pass reads, and the new statistics."""
    scale, shift = _scale_and_bias(x, weight, bias)
    if not training:
        return _first(layers.batch_norm_inference(_last(x), scale, shift, running_mean, running_var, eps)), None, None
    if real is not None:  # a module may fold other axes, such as a clip's frames, into the batch
        real = jnp.repeat(real, x.shape[0] // len(real))
    old = (shift, scale) if running_mean is None else (running_mean, running_var)
    images = _last(x).reshape(x.shape[0], -1, *(x.shape[-1:] if len(x.shape) > 2 else [1]), x.shape[1])
    y, mean, var = layers.batch_norm_training(images, scale, shift, *old, real, eps, momentum)
    return _first(y.reshape(_last(x).shape)), None, None, mean, var


def group_norm(x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Moved:
    y = _last(x)
    groups = y.astype(jnp.float32).reshape(len(y), -1, num_groups, y.shape[-1] // num_groups)
    centred = groups - groups.mean((1, 3), keepdims=True)
    normalised = centred * lax.rsqrt(jnp.square(centred).mean((1, 3), keepdims=True) + eps)
    return _first(_affine(normalised.reshape(y.shape).astype(y.dtype), weight, bias))


def layer_norm(x: Tensor, normalized_shape: Sizes, weight: Tensor | None, bias: Tensor | None, eps: float) -> Array:
    rows = plain(x).reshape(-1, math.prod(normalized_shape))
    return _affine(standardise(rows, eps).reshape(x.shape), weight, bias)


def dropout(x: Tensor, p: float, train: bool | None, key: Array | None) -> tuple[Tensor, None]:
    def dropped(y: Array) -> Array:
        return (y * layers.keep_factors(key, p, y.shape)).astype(y.dtype) if p < 1 else 0 * y

    return elementwise(dropped, x) if p and train is not False else x, None


def bernoulli(x: Tensor, p: float, key: Array | None) -> Array:
    return (layers.keep_factors(key, 1 - p, x.shape) > 0).astype(jnp.float32)


def reduction(reduce: Callable[..., Array]) -> Callable[..., Tensor]:
    def operation(x: Tensor, dim: Sizes | int | None = None, keepdim: bool = False) -> Tensor:
        dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
        y = along(functools.partial(reduce, keepdims=True), x, dims)
        return y if keepdim else plain(y).squeeze(tuple(dims))

    return operation


def cat(tensors: Sequence[Tensor], dim: int) -> Moved:
    order = order_of(tensors[0])
    return Moved(jnp.concatenate([in_order(x, order) for x in tensors], order.index(dim % len(order))), order)


def sliced(x: Tensor, dim: int, start: int | None, end: int | None, step: int = 1) -> Tensor:
    return along(lambda y, axes: y[(*[slice(None)] * axes[0], slice(start, end, step))], x, [dim])


def split(x: Tensor, split_sizes: Sizes, dim: int) -> list[Tensor]:
    return [sliced(x, dim, end - size, end) for size, end in zip(split_sizes, np.cumsum(split_sizes), strict=True)]


def permute(x: Tensor, dims: Sizes) -> Moved:
    order, dims = order_of(x), [dim % len(dims) for dim in dims]
    return Moved(in_order(x, order), tuple(map(dims.index, order)))


def expand(x: Tensor, size: Sizes) -> Array:
    return jnp.broadcast_to(plain(x), [x.shape[i - len(size)] if n < 0 else n for i, n in enumerate(size)])


def padded(x: Tensor, pad: Sizes, value: float) -> Moved:
    order = order_of(x)
    by_dim = [*[(0, 0)] * (len(order) - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2], strict=True)))]
    y = in_order(x, order)
    return Moved(lax.pad(y, jnp.asarray(value, y.dtype), [(*by_dim[dim], 0) for dim in order]), order)


def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    """As in PyTorch, and unlike `jnp.clip`, a value at an end keeps its whole gradient."""
    x = x if low is None else elementwise(lambda y, end: jnp.where(y < end, end, y), x, low)
    return x if high is None else elementwise(lambda y, end: jnp.where(y > end, end, y), x, high)


def hardtanh(x: Tensor, min_val: float, max_val: float) -> Tensor:
    return elementwise(lambda y: jnp.where(y <= min_val, min_val, jnp.where(y >= max_val, max_val, y)), x)


def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return elementwise(lambda y: scale * jnp.where(y > 0, y, alpha * jnp.expm1(jnp.minimum(y, 0) * input_scale)), x)


def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    """PyTorch would break it into steps whose gradient is NaN for large values, as it would a length's at zero."""
    return elementwise(lambda y: jnp.where(beta * y > threshold, y, jax.nn.softplus(beta * y) / beta), x)


def length(x: Tensor, dim: Sizes | None, keepdim: bool) -> Tensor:
    return elementwise(safe_sqrt, reduction(jnp.sum)(elementwise(jnp.square, x), dim, keepdim))


def variance(x: Tensor, dim: Sizes | None, correction: int | None, keepdim: bool) -> Tensor:
    return reduction(functools.partial(jnp.var, ddof=1 if correction is None else correction))(x, dim, keepdim)


def _unary(fn: Callable[[Array], Array]) -> Callable[..., Tensor]:
    return lambda x: elementwise(fn, x)


def _binary(fn: Callable[[Array, Array], Array]) -> Callable[..., Tensor]:
    return lambda x, other: elementwise(fn, x, other)


def _plus(sign: int) -> Callable[..., Tensor]:
    def operation(x: Tensor, other: Tensor, alpha: float) -> Tensor:
        return elementwise(lambda a, b: a + b if sign * alpha == 1 else a + sign * alpha * b, x, other)

    return operation


_UNARY = {
    **{name: getattr(jnp, name) for name in ("abs", "cos", "exp", "log", "log1p", "logical_not", "reciprocal")},
    **{name: getattr(jnp, name) for name in ("bitwise_not", "floor", "sign", "sin", "sqrt", "tanh")},
    **{"relu": jax.nn.relu, "sigmoid": jax.nn.sigmoid, "silu": jax.nn.silu, "erf": lax.erf, "neg": jnp.negative},
    **{"hardswish": jax.nn.hard_swish, "hardsigmoid": jax.nn.hard_sigmoid, "mish": jax.nn.mish},
    **{"rsqrt": lax.rsqrt, "detach": lax.stop_gradient, "clone": lambda x: x, "alias": lambda x: x},
}
_BINARY: dict[str, Any] = {
    **{"mul": jnp.multiply, "div": jnp.divide, "maximum": jnp.maximum, "minimum": jnp.minimum},
    **{"eq": jnp.equal, "ne": jnp.not_equal, "lt": jnp.less, "le": jnp.less_equal},
    **{"gt": jnp.greater, "ge": jnp.greater_equal},
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _unary(fn) for name, fn in _UNARY.items()},
    **{name: _binary(fn) for name, fn in _BINARY.items()},
    **{name: reduction(getattr(jnp, name)) for name in ("mean", "sum", "amax", "amin", "any")},
    **{f"conv{count}d": conv for count in (1, 2, 3)},
    **{f"max_pool{count}d": max_pool for count in (1, 2, 3)},
    **{f"avg_pool{count}d": avg_pool for count in (1, 2, 3)},
    "adaptive_avg_pool2d": functools.partial(adaptive_pool, jnp.mean),
    "adaptive_max_pool2d": lambda x, output_size: (adaptive_pool(jnp.max, x, output_size), None),
    "linear": linear,
    "mm": lambda x, mat2: plain(x) @ plain(mat2),
    "bmm": lambda x, mat2: plain(x) @ plain(mat2),
    "embedding": lambda table, indices, padding_idx: elementwise(
        lambda rows, frozen: jnp.where(frozen, lax.stop_gradient(rows), rows),
        jnp.take(plain(table), plain(indices), axis=0, mode="clip"),
        jnp.maximum(plain(indices), 0)[..., None] == padding_idx,
    ),
    "_native_batch_norm_legit": batch_norm,
    "_native_batch_norm_legit_functional": batch_norm,
    "_native_batch_norm_legit_no_training": functools.partial(batch_norm, training=False),
    "group_norm": group_norm,
    "instance_norm": lambda x, weight, bias, eps, use_input_stats, momentum: group_norm(
        x, x.shape[1], weight, bias, eps
    ),
    "layer_norm": layer_norm,
    "native_dropout": dropout,
    "bernoulli": bernoulli,
    "add": _plus(1),
    "sub": _plus(-1),
    "pow": lambda x, exponent: elementwise(jnp.power, x, exponent),
    "where": lambda condition, self, other: elementwise(jnp.where, condition, self, other),
    "clamp": lambda x, min, max: clamp(x, min, max),
    "hardtanh": hardtanh,
    "elu": elu,
    "softplus": softplus,
    "linalg_vector_norm": length,
    "var": variance,
    "gelu": lambda x, approximate: elementwise(lambda y: jax.nn.gelu(y, approximate == "tanh"), x),
    "leaky_relu": lambda x, negative_slope: elementwise(lambda y: jnp.where(y > 0, y, negative_slope * y), x),
    "_softmax": lambda x, dim, half_to_float: along(jax.nn.softmax, x, [dim]),
    "_log_softmax": lambda x, dim, half_to_float: along(jax.nn.log_softmax, x, [dim]),
    "view": lambda x, size: plain(x).reshape(size),
    "squeeze": lambda x, dim: plain(x).squeeze([own for own in np.ravel(dim).tolist() if x.shape[own] == 1]),
    "unsqueeze": lambda x, dim: jnp.expand_dims(plain(x), dim),
    "select": lambda x, dim, index: lax.index_in_dim(plain(x), index, dim % len(x.shape), keepdims=False),
    "permute": permute,
    "expand": expand,
    "cat": cat,
    "slice": sliced,
    "split_with_sizes": split,
    "constant_pad_nd": padded,
    "empty": lambda size, dtype: jnp.zeros(size, dtype),
    "full": lambda size, fill_value, dtype: jnp.full(size, fill_value, dtype),
    "full_like": lambda x, fill_value, dtype: elementwise(lambda y: jnp.full_like(y, fill_value, dtype), x),
    "scalar_tensor": lambda value, dtype: jnp.asarray(value, dtype),
    "arange": lambda start, end, step, dtype: jnp.arange(start, end, step, dtype),
    "_to_copy": lambda x, dtype: elementwise(lambda y: y.astype(dtype or y.dtype), x),
    "sym_size": lambda x, dim: x.shape[dim],
}
