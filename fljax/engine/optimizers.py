"""Server optimisers: optax transformations whose gradient is minus the aggregate (Reddi et al., ICLR 2021)."""

from collections.abc import Callable
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import tree
from fljax.engine.task import Layout
from fljax.errors import InputError
from fljax.options import Decay, Positive
from fljax.registry import Component, Configured, Function, Registry

Moments = tuple[jax.Array, jax.Array]

ADAPTIVE_LR = 0.01
"""An adaptive optimiser moves every weight by about its rate, so a rate of 1 would wreck any model."""


class Optimizer(Component):
    """A function from options to an optax transformation. See `server_optimizer`."""

    kind = "server optimizer"
    supplied = frozenset({"lr"})

    def __init__(self, fn: Function, *, default_lr: float = 1.0, **settings: Any) -> None:
        super().__init__(fn, **settings)
        self.default_lr = default_lr

    @classmethod
    def around(cls, live: Callable[..., Any], name: str) -> Self:
        """From an optax factory, such as `optax.adam`, which is given `server.lr`."""
        try:
            made, one = live(1.0), jnp.ones(2)
            short, long = (jnp.abs(made.update(size * one, made.init(one), one)[0]).sum() for size in (1, 100))
        except (TypeError, AttributeError) as error:
            raise InputError(f"{name} must take a learning rate and return an optax optimiser, but: {error}.") from None

        def with_rate(*, lr: ArrayLike) -> optax.GradientTransformation:
            return live(lr)

        with_rate.__module__ = ""
        return cls(
            with_rate,
            name=name,
            default_lr=ADAPTIVE_LR if long < 2 * short and not hasattr(live, "transformation") else 1.0,
        )


OPTIMIZERS: Registry[Optimizer] = Registry("server optimizer")


@overload
def server_optimizer(fn: Function, /, **settings: Any) -> Optimizer: ...
@overload
def server_optimizer(**settings: Any) -> Callable[[Function], Optimizer]: ...
def server_optimizer(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(*, lr, ...)` a server optimiser, for `server.optimizer`. Its gradient is minus the aggregate.

    Args:
        fn: Returns an optax optimiser for the rate `server.lr`. Any other keyword is an option, which needs a default.
        **settings: `default_lr`, which is 1 unless given; and `name`, `aliases`, `version` and `revision`.
    """
    return OPTIMIZERS.decorator(Optimizer, fn, **settings)


def first_state(optimizer: Configured[Optimizer], lr: ArrayLike, layout: Layout, params: jax.Array) -> optax.OptState:
    return optimizer(lr=lr).init(layout.view(optimizer.component.builtin)(params))


def optimise(
    optimizer: Configured[Optimizer],
    lr: ArrayLike,
    layout: Layout,
    params: jax.Array,
    aggregate: jax.Array,
    state: optax.OptState,
) -> tuple[jax.Array, optax.OptState]:
    """The server's step. The built-in optimisers treat all weights alike, and any other may work tensor by tensor."""
    view = layout.view(optimizer.component.builtin)
    step, state = optimizer(lr=lr).update(view(-aggregate), state, view(params))
    return tree.ravel(step), state


def _at_rate(lr: ArrayLike, direction: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(direction, optax.stateless(lambda along, _: -(lr * along)))


def _adaptive(
    beta1: float, tau: float, grow: Callable[[jax.Array, jax.Array], jax.Array]
) -> optax.GradientTransformation:
    """m/(√v + τ) from zero moments. Unlike `optax.adam` and `optax.yogi`, it has no bias correction."""

    def update(gradient: jax.Array, state: Moments, params: None = None) -> tuple[jax.Array, Moments]:
        m, v = beta1 * state[0] + (1 - beta1) * gradient, grow(state[1], jnp.square(gradient))
        return m / (jnp.sqrt(v) + tau), (m, v)

    return optax.GradientTransformation(lambda params: (jnp.zeros_like(params), jnp.zeros_like(params)), update)  # type: ignore[arg-type]


@server_optimizer
def sgd(*, lr: ArrayLike) -> optax.GradientTransformation:
    """Add the aggregate to the model."""
    return _at_rate(lr, optax.identity())


@server_optimizer
def fedavgm(*, lr: ArrayLike, momentum: Decay = 0.9) -> optax.GradientTransformation:
    """Heavy-ball momentum on the server: m ← momentum·m + Δ."""
    return _at_rate(lr, optax.trace(momentum))


@server_optimizer(default_lr=ADAPTIVE_LR)
def fedadagrad(*, lr: ArrayLike, beta1: Decay = 0.0, tau: Positive = 1e-3) -> optax.GradientTransformation:
    """Step m/(√v + τ), with m ← β₁m + (1−β₁)Δ and v ← v + Δ²."""
    return _at_rate(lr, _adaptive(beta1, tau, lambda v, square: v + square))


@server_optimizer(default_lr=ADAPTIVE_LR)
def fedadam(
    *, lr: ArrayLike, beta1: Decay = 0.9, beta2: Decay = 0.99, tau: Positive = 1e-3
) -> optax.GradientTransformation:
    """As fedadagrad, with v ← β₂v + (1−β₂)Δ² and no bias correction."""
    return _at_rate(lr, _adaptive(beta1, tau, lambda v, square: beta2 * v + (1 - beta2) * square))


@server_optimizer(default_lr=ADAPTIVE_LR)
def fedyogi(
    *, lr: ArrayLike, beta1: Decay = 0.9, beta2: Decay = 0.99, tau: Positive = 1e-3
) -> optax.GradientTransformation:
    """As fedadagrad, with v ← v − (1−β₂)Δ²·sign(v − Δ²)."""
    return _at_rate(lr, _adaptive(beta1, tau, lambda v, square: v - (1 - beta2) * square * jnp.sign(v - square)))
