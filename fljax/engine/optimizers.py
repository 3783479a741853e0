"""Server optimisers: optax transformations whose gradient is minus the aggregate (Reddi et al., ICLR 2021)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from fljax.options import Decay, Positive
from fljax.registry import Component, Registry


class Optimizer(Component):
    """A function from options to a transformation. The engine scales its output by `server.lr`."""

    kind = "server optimizer"

    def __init__(self, fn: Callable[..., optax.GradientTransformation], default_lr: float) -> None:
        super().__init__(fn)
        self.default_lr = default_lr


OPTIMIZERS: Registry[Optimizer] = Registry("server optimizer")

Moments = tuple[jax.Array, jax.Array]

ADAPTIVE_LR = 0.01
"""An adaptive optimiser moves every weight by about its rate, so a rate of 1 would wreck any model."""


def optimizer(default_lr: float = 1.0) -> Callable[[Callable[..., optax.GradientTransformation]], Optimizer]:
    return lambda fn: OPTIMIZERS.add(Optimizer(fn, default_lr))


def _adaptive(
    beta1: float, tau: float, grow: Callable[[jax.Array, jax.Array], jax.Array]
) -> optax.GradientTransformation:
    """m/(√v + τ) from zero moments. Unlike `optax.adam` and `optax.yogi`, it has no bias correction."""

    def update(gradient: jax.Array, state: Moments, params: None = None) -> tuple[jax.Array, Moments]:
        m, v = beta1 * state[0] + (1 - beta1) * gradient, grow(state[1], jnp.square(gradient))
        return m / (jnp.sqrt(v) + tau), (m, v)

    return optax.GradientTransformation(lambda params: (jnp.zeros_like(params), jnp.zeros_like(params)), update)  # type: ignore[arg-type]


@optimizer()
def sgd() -> optax.GradientTransformation:
    """Add the aggregate to the model."""
    return optax.identity()


@optimizer()
def fedavgm(*, momentum: Decay = 0.9) -> optax.GradientTransformation:
    """Heavy-ball momentum on the server: m ← momentum·m + Δ."""
    return optax.trace(momentum)


@optimizer(ADAPTIVE_LR)
def fedadagrad(*, beta1: Decay = 0.0, tau: Positive = 1e-3) -> optax.GradientTransformation:
    """Step m/(√v + τ), with m ← β₁m + (1−β₁)Δ and v ← v + Δ²."""
    return _adaptive(beta1, tau, lambda v, square: v + square)


@optimizer(ADAPTIVE_LR)
def fedadam(*, beta1: Decay = 0.9, beta2: Decay = 0.99, tau: Positive = 1e-3) -> optax.GradientTransformation:
    """As fedadagrad, with v ← β₂v + (1−β₂)Δ² and no bias correction."""
    return _adaptive(beta1, tau, lambda v, square: beta2 * v + (1 - beta2) * square)


@optimizer(ADAPTIVE_LR)
def fedyogi(*, beta1: Decay = 0.9, beta2: Decay = 0.99, tau: Positive = 1e-3) -> optax.GradientTransformation:
    """As fedadagrad, with v ← v − (1−β₂)Δ²·sign(v − Δ²)."""
    return _adaptive(beta1, tau, lambda v, square: v - (1 - beta2) * square * jnp.sign(v - square))
