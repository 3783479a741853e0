"""Differential privacy's three mechanisms. Each clips, and adds noise of deviation `noise` × `clip`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import jaxpr_as_fun
from jax.typing import ArrayLike

from fljax import tree
from fljax.aggregators.base import Aggregate, Aggregator
from fljax.aggregators.weighting import normalise
from fljax.tree import PyTree, Update


def _factors(norms: jax.Array, clip: ArrayLike) -> jax.Array:
    return jnp.divide(clip, jnp.maximum(norms, clip))


def _private_mean(
    updates: jax.Array, *, valid: jax.Array, key: jax.Array, clip: float = 1.0, noise: float = 1.0, cohort: float = 1.0
) -> Aggregate:
    """DP-FedAvg (McMahan et al., ICLR 2018). It divides by the expected cohort, since the real one is a secret."""
    total = tree.weighted_sum(updates, _factors(tree.norms(updates), clip))
    return Aggregate((total + noise * clip * jax.random.normal(key, total.shape)) / cohort, normalise(valid))


private_mean = Aggregator(_private_mean, name="fedavg", flat=True)
"""What `fedavg` is at the level `client`."""


def privatised(update: jax.Array, key: jax.Array, clip: ArrayLike, noise: ArrayLike) -> jax.Array:
    """What a client sends at the level `local`."""
    return update * _factors(tree.norms(update[None]), clip) + noise * clip * jax.random.normal(key, update.shape)


def _outer_factors(variable: Any, producers: dict[int, Any]) -> tuple[Any, ...]:
    """The variables of two vectors, if this one is their outer product; otherwise itself."""
    equation: Any = producers.get(id(variable))
    name = equation and variable.aval.ndim == 2 and equation.primitive.name
    if name == "transpose" and equation.params["permutation"] == (1, 0):
        found = _outer_factors(equation.invars[0], producers)
        return found[::-1] if len(found) == 2 else (variable,)
    if name == "dot_general" and tuple(x.aval.size for x in equation.invars) == variable.aval.shape:
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        if not batch and all(equation.invars[0].aval.shape[axis] == 1 for axis in summed):
            return tuple(equation.invars)
    return (variable,)


def clipped_sum(
    gradient: Callable[..., Update], examples: tuple[PyTree, ...], real: jax.Array, clip: ArrayLike
) -> Update:
    """The sum of the real examples' gradients, each no longer than `clip`. `gradient` takes one example.

    For one example, a dense kernel's gradient is an outer product a ⊗ b. Its length is |a||b|, and the sum over
    examples is one matrix product, so those gradients are never formed (Goodfellow, 2015).
    """
    traced, shapes = jax.make_jaxpr(lambda *one: gradient(*one), return_shape=True)(
        *jax.tree.map(lambda x: x[0], examples)
    )
    producers = {id(variable): equation for equation in traced.jaxpr.eqns for variable in equation.outvars}
    parts = [_outer_factors(variable, producers) for variable in traced.jaxpr.outvars]
    wanted = traced.jaxpr.replace(outvars=[variable for part in parts for variable in part])
    values = iter(jax.vmap(jaxpr_as_fun(traced.replace(jaxpr=wanted)))(*jax.tree.leaves(examples)))
    leaves = [[next(values).reshape(len(real), -1).astype(jnp.float32) for _ in part] for part in parts]
    squares = sum(jnp.prod(jnp.stack(list(map(tree.squared_norms, factors))), axis=0) for factors in leaves)
    weights = jnp.where(real, _factors(tree.safe_sqrt(jnp.asarray(squares)), clip), 0)

    def summed(first: jax.Array, second: jax.Array | None = None) -> jax.Array:
        if second is None:
            return jnp.matmul(weights, first, precision="highest")
        return jnp.matmul(first.T, weights[:, None] * second, precision="highest")

    sums = jax.tree.unflatten(jax.tree.structure(shapes), [summed(*factors) for factors in leaves])
    return jax.tree.map(lambda total, like: total.reshape(like.shape), sums, shapes)


class PrivateSteps(NamedTuple):
    """DP-SGD (Abadi et al., CCS 2016), as hooks of local training."""

    clip: ArrayLike
    noise: ArrayLike

    @property
    def elementwise(self) -> bool:
        return False

    def has(self, *names: str) -> bool:
        return "estimate" in names

    def asks_for(self, name: str) -> bool:
        return False

    def hooks(self, name: str) -> Iterator[Callable[..., PyTree]]:
        yield from [self._estimate] if self.has(name) else []

    def _estimate(
        self, _: Update, *, by_example: Callable[..., Update], key: jax.Array, expected: jax.Array, **rest: PyTree
    ) -> Update:
        """It divides by the expected size of a batch, since the real one is a secret."""
        total = by_example(lambda gradient, examples, real: clipped_sum(gradient, examples, real, self.clip))
        noisy = optax.tree.add_scale(total, self.noise * self.clip, optax.tree.random_like(key, total))
        return optax.tree.scale(1 / expected, noisy)
