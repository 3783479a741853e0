"""The clients' optimisers, which are optax's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias, overload

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from fljax.errors import InputError
from fljax.options import Decay, Positive
from fljax.registry import Component, Function, Registry, is_key
from fljax.tree import Update

Transformation: TypeAlias = optax.GradientTransformation


class Rates(NamedTuple):
    lr: ArrayLike
    momentum: ArrayLike
    weight_decay: ArrayLike


class ClientOptimizer(Component):
    """A function from the clients' rates and its options to a transformation, whose state is reset every round."""

    kind = "client optimizer"
    supplied = frozenset(Rates._fields)

    def is_random(self, params: Update) -> bool:
        """Whether its state for parameters of these shapes has a random key."""
        state = jax.eval_shape(lambda params: self(lr=1.0, momentum=0.0, weight_decay=0.0).init(params), params)
        return any(map(holds_a_key, jax.tree.leaves(state)))

    @classmethod
    def around(cls, factory: Callable[..., Transformation], name: str) -> Self:
        """From an optax factory, such as `optax.rmsprop`, which is given the learning rate."""
        try:
            if not isinstance(made := factory(1.0), optax.GradientTransformation):
                raise TypeError(f"it returns {type(made).__name__}")
        except TypeError as error:
            raise InputError(f"{name} must take a learning rate and return an optax optimiser, but: {error}.") from None

        def live(*, lr: ArrayLike, weight_decay: ArrayLike) -> Transformation:
            return optax.chain(optax.add_decayed_weights(weight_decay), factory(lr))

        live.__module__ = ""
        return cls(live, name=name)


def holds_a_key(leaf: jax.Array) -> bool:
    """Whether a leaf of an optimiser's state is a random key, of either of JAX's kinds."""
    return is_key(leaf) or (getattr(leaf, "dtype", None) == np.uint32 and leaf.shape == (2,))


def rekeyed(state: optax.OptState, words: jax.Array) -> optax.OptState:
    """An optimiser's first state with these words folded into its keys, or every client would draw the same noise."""
    return jax.tree.map(lambda x: functools.reduce(jax.random.fold_in, words, x) if holds_a_key(x) else x, state)


CLIENT_OPTIMIZERS: Registry[ClientOptimizer] = Registry("client optimizer")


@overload
def client_optimizer(fn: Function, /, **settings: Any) -> ClientOptimizer: ...
@overload
def client_optimizer(**settings: Any) -> Callable[[Function], ClientOptimizer]: ...
def client_optimizer(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(*, lr, ...)` a client optimiser, for `clients.optimizer`. It may ask for `momentum` and `weight_decay`.

    Args:
        fn: Returns an optax optimiser. Any other keyword is an option, which needs a default.
        **settings: `name`, `aliases`, `version` and `revision`, as for `aggregator`.
    """
    return CLIENT_OPTIMIZERS.decorator(ClientOptimizer, fn, **settings)


@client_optimizer
def sgd(*, lr: float, momentum: float, weight_decay: float) -> Transformation:
    """Weight decay joins the gradient, and then heavy-ball momentum."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.trace(momentum), optax.scale(-lr))


@client_optimizer
def adam(
    *, lr: ArrayLike, weight_decay: ArrayLike, b1: Decay = 0.9, b2: Decay = 0.999, eps: Positive = 1e-8
) -> Transformation:
    """Weight decay joins the gradient, and then Adam (Kingma and Ba, ICLR 2015). `clients.momentum` plays no part."""
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adam(lr, b1, b2, eps))


@client_optimizer
def adamw(
    *, lr: ArrayLike, weight_decay: ArrayLike, b1: Decay = 0.9, b2: Decay = 0.999, eps: Positive = 1e-8
) -> Transformation:
    """Adam, and then a decay of the weights by lr·weight_decay (Loshchilov and Hutter, ICLR 2019)."""
    return optax.adamw(lr, b1, b2, eps, weight_decay=weight_decay)
