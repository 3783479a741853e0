"""Gives a user's model the tuned layers, by replacing the stock operations that they match in its traced program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from fljax.models import layers
from fljax.models.tuned import strategies

_NHWC = lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))
_ONE_TYPE = ({"float32"}, {"bfloat16"})


def _tuned_pool(params: dict[str, Any]) -> Callable[..., jax.Array] | None:
    for size in (2, 3):
        pad = ((size - 1) // 2,) * 2
        wanted = {
            "window_dimensions": (1, size, size, 1),
            "window_strides": (1, 2, 2, 1),
            "padding": ((0, 0), pad, pad, (0, 0)),
            "base_dilation": (1,) * 4,
            "window_dilation": (1,) * 4,
        }
        if wanted.items() <= params.items():
            return functools.partial(layers.max_pool, size=size)
    return None


def _tuned_conv(params: dict[str, Any], x: Any, kernel: Any) -> Callable[..., jax.Array] | None:
    size, stride, channels = kernel.shape[0], params["window_strides"][0], x.shape[-1]
    wanted = {
        "dimension_numbers": _NHWC,
        "window_strides": (stride, stride),
        "padding": ((size // 2,) * 2,) * 2,
        "lhs_dilation": (1, 1),
        "rhs_dilation": (1, 1),
        "feature_group_count": channels if kernel.shape[2:] == (1, channels) else 1,
        "batch_group_count": 1,
        "precision": None,
    }
    usual = size in (3, 5, 7) and kernel.shape[1] == size and stride in (1, 2)
    return functools.partial(layers.conv, stride=stride) if usual and wanted.items() <= params.items() else None


def _by_strategy(params: dict[str, Any]) -> Callable[..., jax.Array] | None:
    """Any other convolution, under the strategy in use."""
    stock, strategy = functools.partial(lax.conv_general_dilated_p.bind, **params), strategies.current.get()
    if strategy == "grouped" or params["batch_group_count"] > 1:
        return None
    if strategy == "per_lane":
        return jax.jit(strategies.lane_by_lane(lambda x, kernel: stock(x, kernel)))
    (batch, channel, *sides), (outputs, inputs, *window), result = params["dimension_numbers"]
    settings = [params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "precision")]

    def conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x, kernel = x.transpose(batch, *sides, channel), kernel.transpose(*window, inputs, outputs)
        y = strategies.patches_conv(x, kernel, *settings)
        return y.transpose(*np.argsort([result[0], *result[2:], result[1]]))

    return jax.jit(conv)


def _retuned(equation: Any) -> Any:
    inputs, tuned = [variable.aval for variable in equation.invars], None
    if equation.primitive is lax.reduce_window_max_p:
        tuned = _tuned_pool(equation.params)
    elif equation.primitive is lax.conv_general_dilated_p:
        tuned = _tuned_conv(equation.params, *inputs) or _by_strategy(equation.params)
    if tuned is None or {value.dtype.name for value in (*inputs, equation.outvars[0].aval)} not in _ONE_TYPE:
        return equation
    [call] = jax.make_jaxpr(lambda *arrays: tuned(*arrays))(*inputs).eqns  # a tuned layer is one jitted call
    return equation.replace(primitive=call.primitive, params=call.params)


def call_retuned(forward: Callable[[], Any]) -> Any:
    """`forward()`, with tuned max-pools and convolutions. Those inside its own `jit` or loops stay as they are."""
    traced, shapes = jax.make_jaxpr(forward, return_shape=True)()
    program = traced.replace(jaxpr=traced.jaxpr.replace(eqns=list(map(_retuned, traced.jaxpr.eqns))))
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)())
