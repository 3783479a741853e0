"""Gives a user's model the tuned layers, by replacing the stock operations that they match in its traced program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from fljax.models import layers
from fljax.models.tuned import pooling, strategies
from fljax.models.tuned.windows import Slide, Window

_ONE_TYPE = ({"float32"}, {"bfloat16"})
_NHWC = lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))
Producers = dict[int, Any]
"""By a variable's `id`, the equation that gives it."""


class _Layer(NamedTuple):
    """What takes an equation's place: a function of some of the program's variables."""

    fn: Callable[..., Array]
    variables: Sequence[Any]


def _window(sizes: Sequence[int], strides: Sequence[int], padding: Sequence[tuple[int, int]]) -> Window | None:
    """Over one axis or two. One axis counts as the width of an image with one row."""
    slides = [
        Slide(size, stride, (low, high)) for size, stride, (low, high) in zip(sizes, strides, padding, strict=True)
    ]
    usual = all(0 <= pad < slide.size for slide in slides for pad in slide.padding)
    return Window(*[Slide(1), *slides][-2:]) if usual and len(slides) in (1, 2) else None


def _as_images(x: Array) -> Array:
    return x if x.ndim == 4 else x[:, None]


def _conv_window(equation: Any) -> Window | None:
    """The window of a full or depthwise convolution that has no dilation and states no precision."""
    params, kernel = equation.params, equation.invars[1].aval
    outputs, inputs, *size = (kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec)
    groups, dilations = params["feature_group_count"], {*params["lhs_dilation"], *params["rhs_dilation"]}
    plain = dilations == {params["batch_group_count"]} == {1} and params["precision"] is None
    usual = plain and (groups == 1 or (inputs, outputs) == (1, groups))
    return _window(size, params["window_strides"], params["padding"]) if usual else None


def _conv(equation: Any, _: Producers) -> _Layer | None:
    """A tuned convolution where there is one, and otherwise the stock one under the strategy in use."""
    params, window = equation.params, _conv_window(equation)
    (batch, channel, *sides), (outputs, inputs, *taps), (first, second, *rest) = params["dimension_numbers"]
    orders = (batch, *sides, channel), (*taps, inputs, outputs), (first, *rest, second)
    variables = zip((*equation.invars, *equation.outvars), orders, strict=True)
    *shapes, result = (tuple(variable.aval.shape[axis] for axis in order) for variable, order in variables)

    def channels_last(conv: Callable[[Array, Array], Array]) -> _Layer:
        def fn(x: Array, kernel: Array) -> Array:
            y = conv(x.transpose(orders[0]), kernel.transpose(orders[1]))
            return y.reshape(result).transpose(np.argsort(orders[2]))

        return _Layer(fn, equation.invars)

    if window:
        return channels_last(
            lambda x, w: layers.convolve(_as_images(x), w.reshape(*window.size, *w.shape[-2:]), window)
        )
    strategy = strategies.strategy_for(*shapes)
    if strategy == "grouped" or params["batch_group_count"] > 1:
        return None
    if strategy == "per_lane":
        return _Layer(strategies.lane_by_lane(lambda x, w: equation.primitive.bind(x, w, **params)), equation.invars)
    settings = [params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "precision")]
    return channels_last(lambda x, kernel: strategies.patches_conv(x, kernel, *settings))


def _pool_window(params: dict[str, Any]) -> Window | None:
    """For channels that come last."""
    slides = [params[name] for name in ("window_dimensions", "window_strides", "padding")]
    if len(slides[0]) < 3 or np.prod(slides[0]) > pooling.MOST_TAPS:
        return None
    ends = {tuple(setting[axis] for setting in slides) for axis in (0, -1)}
    plain = ends == {(1, 1, (0, 0))} and {*params["base_dilation"], *params["window_dilation"]} == {1}
    return _window(*(setting[1:-1] for setting in slides)) if plain else None


def _pooled(pool: Callable[[Array, Window], Array], variable: Any, window: Window) -> _Layer:
    return _Layer(lambda x: pool(x, window) if x.ndim == 4 else pool(x[:, None], window)[:, 0], [variable])


def _sum_pool(equation: Any, _: Producers) -> _Layer | None:
    window = _pool_window(equation.params)
    return window and _pooled(pooling.sum_pool, equation.invars[0], window)


def _is_relu(equation: Any) -> bool:
    """Whether it is JAX's own, and not a function of the same values with another gradient."""

    def described(equation: Any) -> tuple[str, str]:
        return str(called := equation.params["call_jaxpr"]), called.jaxpr.debug_info.func_src_info

    if equation.primitive.name != "custom_jvp_call":
        return False
    return described(equation) == described(*jax.make_jaxpr(jax.nn.relu)(equation.outvars[0].aval).eqns)


def _adds_bias(equation: Any) -> bool:
    if equation.primitive is not lax.add_p:
        return False
    x, bias, result = (variable.aval.shape for variable in (*equation.invars, *equation.outvars))
    return x == result and set(bias[:-1]) == {1}


def _max_pool(equation: Any, producers: Producers) -> _Layer | None:
    """The maximum commutes with ReLU and with a bias, so it goes before them, and leaves them fewer values."""

    def pooled(variable: Any, window: Window) -> _Layer:
        before = producers.get(id(variable))
        if before and _is_relu(before):
            inner = pooled(before.invars[0], window)
            return inner._replace(fn=lambda *arrays: layers.relu(inner.fn(*arrays)))
        if before and _adds_bias(before):
            inner = pooled(before.invars[0], window)
            return _Layer(lambda bias, *arrays: inner.fn(*arrays) + bias, [before.invars[1], *inner.variables])
        on_images = before and before.params.get("dimension_numbers") == _NHWC and _one_type(before)
        if before and on_images and window == Window.square(2, 2) and (own := _conv_window(before)):
            return _Layer(lambda x, kernel: layers.conv_pool(x, kernel, own), before.invars)
        return _pooled(pooling.max_pool, variable, window)

    window = _pool_window(equation.params)
    return window and pooled(equation.invars[0], window)


_MATCHES = {
    lax.conv_general_dilated_p: _conv,
    lax.reduce_window_max_p: _max_pool,
    lax.reduce_window_sum_p: _sum_pool,
}


def _one_type(equation: Any) -> bool:
    values = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    return {value.dtype.name for value in values} in _ONE_TYPE and all(value.size for value in values)


def _retuned(equation: Any, producers: Producers) -> Any:
    match = _MATCHES.get(equation.primitive)
    if not (match and _one_type(equation) and (layer := match(equation, producers))):
        return equation
    inputs = [variable.aval for variable in layer.variables]
    [call] = jax.make_jaxpr(jax.jit(lambda *arrays: layer.fn(*arrays)))(*inputs).eqns  # a jitted call is one equation
    return equation.replace(primitive=call.primitive, params=call.params, invars=list(layer.variables))


def call_retuned(forward: Callable[[], Any]) -> Any:
    """`forward()`, with tuned layers. Those inside its own `jit` or loops stay as they are."""
    traced, shapes = jax.make_jaxpr(forward, return_shape=True)()
    producers = {id(variable): equation for equation in traced.jaxpr.eqns for variable in equation.outvars}
    equations = [_retuned(equation, producers) for equation in traced.jaxpr.eqns]
    program = traced.replace(jaxpr=traced.jaxpr.replace(eqns=equations))
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)())
