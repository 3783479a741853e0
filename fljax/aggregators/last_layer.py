"""Any model's output layer, found by cutting its traced program at the last matrix product."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from fljax.aggregators.geometry import divide
from fljax.errors import InputError
from fljax.tree import Update

_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"})
"""Primitives that only wrap a program."""
_LAYERS = frozenset({"dot_general", "conv_general_dilated"})


class LastLayer(NamedTuple):
    """The parts of one example's logits = features @ kernel + bias, in float32."""

    features: jax.Array
    """(h,). Of a layer that runs at several positions, those whose outputs become the logits."""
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


def _live(fn: Callable[..., jax.Array], *arguments: jax.Array) -> tuple[Jaxpr, list[jax.Array]]:
    """The program of `fn` without calls or unused equations, and the values of all its inputs, the arguments last."""
    traced = jax.make_jaxpr(fn)(*arguments)

    def inlined(*arguments: jax.Array) -> list[jax.Array]:
        return _Run(traced.jaxpr, [*traced.consts, *arguments]).take(traced.jaxpr.eqns).read(traced.jaxpr.outvars)

    leaves = jax.tree.leaves(arguments)
    flat = jax.make_jaxpr(inlined)(*leaves)
    program = flat.jaxpr.replace(constvars=[], invars=[*flat.jaxpr.constvars, *flat.jaxpr.invars])
    return dce_jaxpr(program, [True], instantiate=True)[0], [*flat.consts, *leaves]


def reads(fn: Callable[[jax.Array], jax.Array], argument: jax.Array) -> bool:
    """Whether the result of `fn` is computed from its argument."""
    return dce_jaxpr(_live(fn, argument)[0], [True])[1][-1]


def last_layer(infer: Callable[[Update, jax.Array], jax.Array], update: Update, example: jax.Array) -> LastLayer:
    """Of `infer(update, inputs) -> logits`, for one input. Under `jit`, the parts that are not read cost nothing."""
    jaxpr, arguments = _live(infer, update, example[None])
    place, side = _cut(jaxpr)
    product, run = jaxpr.eqns[place], _Run(jaxpr, arguments).take(jaxpr.eqns[:place])

    def matrix(own: int) -> jax.Array:
        """An operand, with the axes that are summed over as its columns."""
        operand, summed = run.read(product.invars)[own], product.params["dimension_numbers"][0][own]
        moved = jnp.moveaxis(operand, summed, range(-len(summed), 0))
        return moved.reshape(-1, math.prod(moved.shape[-len(summed) :])).astype(jnp.float32)

    def rest(outputs: jax.Array) -> jax.Array:
        """The logits, given the product as a row for each position."""
        [result] = product.outvars
        run.values[result] = (outputs.T if side else outputs).reshape(_shape(result)).astype(result.aval.dtype)  # type: ignore[attr-defined]
        [logits] = run.take(jaxpr.eqns[place + 1 :]).read(jaxpr.outvars)
        return logits.reshape(-1, logits.shape[-1]).astype(jnp.float32).mean(axis=0)

    features, kernel = matrix(side), matrix(1 - side)
    nothing = jnp.zeros((len(features), len(kernel)), jnp.float32)
    if len(features) > 1:
        shares = jnp.abs(jax.grad(lambda outputs: rest(outputs)[0])(nothing)[:, :1])
        features = features * divide(shares, jnp.sum(shares))
    return LastLayer(features.sum(axis=0), kernel.T, rest(nothing))
