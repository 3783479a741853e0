"""Any model's output layer, found by cutting its traced program at the last matrix product."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from fljax.errors import InputError
from fljax.tree import Update

_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"})
"""Primitives that only wrap a program."""
_LAYERS = frozenset({"dot_general", "conv_general_dilated"})


class LastLayer(NamedTuple):
    """The parts of logits = features @ kernel + bias, in float32."""

    features: jax.Array
    """(m, h), or (m, L, h) for a model that predicts at every position."""
    kernel: jax.Array
    """(h, C)"""
    bias: jax.Array
    """(C,): what the logits are where the product is zero."""


class _Run:
    """The values of a program's variables, as its equations are taken one by one."""

    def __init__(self, jaxpr: Jaxpr, arguments: Sequence[jax.Array]) -> None:
        self.values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(self, variables: Sequence[Var | Literal]) -> list[jax.Array]:
        return [variable.val if isinstance(variable, Literal) else self.values[variable] for variable in variables]

    def take(self, equations: Sequence[JaxprEqn]) -> "_Run":
        """Calls are inlined, so that tracing this gives a program without them."""
        for equation in equations:
            operands = self.read(equation.invars)
            if equation.primitive.name in _CALLS:
                inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                jaxpr, consts = (inner, []) if isinstance(inner, Jaxpr) else (inner.jaxpr, inner.consts)
                results = _Run(jaxpr, [*consts, *operands]).take(jaxpr.eqns).read(jaxpr.outvars)
            else:
                results = jax.tree.leaves(equation.primitive.bind(*operands, **equation.params))
            self.values.update(zip(equation.outvars, results, strict=True))
        return self


def _shape(variable: Var | Literal) -> tuple[int, ...]:
    return variable.aval.shape  # type: ignore[union-attr, attr-defined]


def _is_layer(equation: JaxprEqn) -> bool:
    inner = (inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    return equation.primitive.name in _LAYERS or any(map(_is_layer, inner))


def _cut(jaxpr: Jaxpr) -> tuple[int, int]:
    """The last layer's place among the equations, and which of its two operands are the features."""
    reached, place, sides = {id(jaxpr.invars[-1])}, None, list[int]()
    for number, equation in enumerate(jaxpr.eqns):
        if fed := [side for side, variable in enumerate(equation.invars) if id(variable) in reached]:
            reached.update(map(id, equation.outvars))
            place, sides = (number, fed) if _is_layer(equation) else (place, sides)
    if place is not None and (last := jaxpr.eqns[place]).primitive.name == "dot_general" and len(sides) == 1:
        (contracted, batched), other = last.params["dimension_numbers"], 1 - sides[0]
        outputs = [size for axis, size in enumerate(_shape(last.invars[other])) if axis not in contracted[other]]
        if not batched[other] and outputs == [_shape(jaxpr.outvars[0])[-1]]:
            return place, sides[0]
    raise InputError(
        "this rule reads the model's output layer, but the model does not end in a dense layer with one output for "
        "each class, outside any loop or branch. End it in one, or choose another rule."
    )


def last_layer(infer: Callable[[Update, jax.Array], jax.Array], update: Update, inputs: jax.Array) -> LastLayer:
    """Of `infer(update, inputs) -> logits`. Under `jit`, the parts that are not read cost nothing."""
    arguments, traced = jax.tree.leaves((update, inputs)), jax.make_jaxpr(infer)(update, inputs)

    def inlined(*arguments: jax.Array) -> list[jax.Array]:
        return _Run(traced.jaxpr, [*traced.consts, *arguments]).take(traced.jaxpr.eqns).read(traced.jaxpr.outvars)

    flat = jax.make_jaxpr(inlined)(*arguments)
    open_program = flat.jaxpr.replace(constvars=[], invars=[*flat.jaxpr.constvars, *flat.jaxpr.invars])
    jaxpr, _ = dce_jaxpr(open_program, [True], instantiate=True)  # drops a second head that is not returned
    place, side = _cut(jaxpr)
    product, run = jaxpr.eqns[place], _Run(jaxpr, [*flat.consts, *arguments]).take(jaxpr.eqns[:place])
    operands, contracted = run.read(product.invars), product.params["dimension_numbers"][0]
    features, kernel = (
        jnp.moveaxis(operands[own], contracted[own], range(-len(contracted[own]), 0)) for own in (side, 1 - side)
    )
    run.values[product.outvars[0]] = jnp.zeros_like(product.outvars[0].aval)  # type: ignore[arg-type]
    [rest] = run.take(jaxpr.eqns[place + 1 :]).read(jaxpr.outvars)
    kernel = kernel.reshape(len(kernel), -1).T
    features = features.reshape(*features.shape[: features.ndim - len(contracted[side])], -1)
    if features.size == rest.size // rest.shape[-1] * len(kernel):  # the model may have folded positions into its batch
        features = features.reshape(*rest.shape[:-1], -1)
    parts = features, kernel, rest.reshape(-1, rest.shape[-1])[0]
    return LastLayer(*(part.astype(jnp.float32) for part in parts))
