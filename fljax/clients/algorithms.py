"""Client algorithms: what a client adds to local training, and what it and the server keep between rounds."""

from collections.abc import Callable, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax.errors import InputError
from fljax.options import Decay, NonNegative
from fljax.registry import Component, Function, Registry, call_by_name, same_shapes
from fljax.tree import PyTree, Update, Updates


class Algorithm(Component):
    """A function from a local step's gradient to the one that the client follows. See `client_algorithm`."""

    kind = "client algorithm"
    positional = 1
    supplied = frozenset({"params", "global_params", "state", "loss", "key", "round", "step", "last"})

    def __init__(
        self,
        fn: Function,
        *,
        loss: Function | None = None,
        init: Function | None = None,
        begin: Function | None = None,
        send: Function | None = None,
        keep: Function | None = None,
        init_server: Function | None = None,
        serve: Function | None = None,
        one_batch: bool = False,
        needs_sgd: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.loss, self.init, self.begin, self.send, self.keep = loss, init, begin, send, keep
        self.init_server, self.serve, self.one_batch, self.needs_sgd = init_server, serve, one_batch, needs_sgd
        if not init and (keep or ("state" in self.needs and not begin)):
            raise InputError(f"{self} has a state for each client, so it needs `init=` to make the first one.")

    @property
    def gradient(self) -> Function | None:
        """The function, as a hook. A built-in one that asks for nothing leaves the gradient as it is."""
        return None if self.builtin and not self.needs else self.fn

    def hook(self, name: str, options: Mapping[str, PyTree], /, *data: PyTree, **available: PyTree) -> PyTree:
        """Call one of the decorator's functions with the inputs and options that it asks for."""
        return call_by_name(getattr(self, name), available | self.parse_options(options), *data)

    def changed(
        self, name: str, options: Mapping[str, PyTree], value: PyTree, state: str, /, **available: PyTree
    ) -> tuple:
        """What `send` or `serve` makes of a value, and the next state, or None if it has returned the value alone."""
        result = self.hook(name, options, value, **available)
        new, kept = result if isinstance(result, tuple) else (result, None)
        new = same_shapes(f"{self}: `{name}`", new, value)
        return new, None if kept is None else same_shapes(f"{self}: the state of `{name}`", kept, available[state])


ALGORITHMS: Registry[Algorithm] = Registry("client algorithm")


@overload
def client_algorithm(fn: Function, /, **settings: Any) -> Algorithm: ...
@overload
def client_algorithm(**settings: Any) -> Callable[[Function], Algorithm]: ...
def client_algorithm(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(gradient, *, ...)` a client algorithm, for `clients.algorithm`.

    It is called in every local step, and the optimiser follows the gradient that it returns. It may ask by name for
    `params`, `global_params`, the client's `state`, `key`, `round`, `step` (from 1), `last`, and `loss`, which is this
    batch's loss as a function of the parameters. Any other keyword is an option, which needs a default.

    Every function below may ask for those options. `begin`, `send`, `keep` and `serve` may also ask for `state`,
    `server_state`, `global_params`, `round`, `lr`, `num_clients`, `num_samples`, `steps`, `effective_steps` and
    `mean_effective_steps`. The effective steps are how far the steps carry a constant gradient under momentum.

    Args:
        fn: Returns a gradient of the same shapes.
        **settings: Any of these.

            - `name`, `aliases`, `version`, `revision`, `exempt`: as for `aggregator`.
            - `loss`: `loss(loss, *, ...) -> loss`, what the client lowers in place of a batch's mean loss. It may ask
              for what an attack's `loss` may, and for `state`.
            - `init`: `init(params) -> state`, what each client keeps between rounds.
            - `init_server`: `init_server(params) -> server_state`, what the server keeps.
            - `begin`: `begin(*, ...)`, called before a client trains. Its steps get the result as their `state`.
            - `send`: `send(update, *, ...)`, called after a client trains. It returns the update to send, or
              `(update, state)`.
            - `serve`: `serve(aggregate, *, ...)`, called after the rule. It returns the aggregate to apply, or
              `(aggregate, server_state)`. It may also ask for the stacked `updates` as they arrived, and for `valid`.
              It gets a row for each client of whatever describes one client.
            - `keep`: `keep(state, *, ...) -> state`, called for each client after the rule. It may also ask for the
              client's `update` as it arrived, and whether that was `valid`.
            - `one_batch`: True if a client takes one step a round.
            - `needs_sgd`: True if it reads gradients off an update, which only the optimiser `sgd` allows.
    """
    return ALGORITHMS.decorator(Algorithm, fn, **settings)


def effective_steps(steps: ArrayLike, momentum: ArrayLike) -> jax.Array:
    """How far K heavy-ball steps carry a constant gradient, in units of the rate. It is K without momentum."""
    reached = -jnp.expm1(steps * jnp.log(jnp.maximum(momentum, 1e-30)))  # 1 − momentum^K, without cancellation
    return (steps - momentum * reached / (1 - momentum)) / (1 - momentum)


def _zeros(params: Update) -> Update:
    return optax.tree.zeros_like(params)


@client_algorithm
def sgd(gradient: Update) -> Update:
    """Plain local training with `clients.optimizer`, whose state is reset every round."""
    return gradient


def _send_momentum(update: Update, *, state: Update, lr: jax.Array, beta: float) -> tuple[Update, Update]:
    momentum = jax.tree.map(lambda m, x: beta * m - (1 - beta) / lr * x, state, update)
    return optax.tree.scale(-lr, momentum), momentum


@client_algorithm(aliases=["momentum"], init=_zeros, send=_send_momentum, one_batch=True, needs_sgd=True)
def client_momentum(gradient: Update, *, beta: Decay = 0.9) -> Update:
    """One batch a round; a client keeps m ← βm + (1−β)g and sends −ηm (Karimireddy, He and Jaggi, 2021)."""
    return gradient


@client_algorithm
def fedprox(gradient: Update, *, params: Update, global_params: Update, mu: NonNegative = 0.01) -> Update:
    """Add (μ/2)·‖θ − global‖² to the local loss (Li et al., MLSys 2020)."""
    return optax.tree.add_scale(gradient, mu, optax.tree.sub(params, global_params))


@client_algorithm
def ditto(gradient: Update, *, lam: NonNegative = 0.1) -> Update:
    """`sgd`, beside a personal model whose loss has (λ/2)·‖θ − global‖² added (Li et al., ICML 2021)."""
    return gradient


def _correction(*, state: Update, server_state: Update) -> Update:
    return optax.tree.sub(server_state, state)


def _change_of_variate(update: Update, variate: Update, valid: jax.Array, distance: jax.Array) -> Update:
    return jax.tree.map(lambda x, c: jnp.where(valid, -x / distance - c, 0), update, variate)


def _client_variate(
    state: Update, *, update: Update, valid: jax.Array, server_state: Update, effective_steps: jax.Array, lr: jax.Array
) -> Update:
    return optax.tree.add(state, _change_of_variate(update, server_state, valid, effective_steps * lr))


def _server_variate(
    aggregate: Update,
    *,
    updates: Updates,
    valid: jax.Array,
    server_state: Update,
    effective_steps: jax.Array,
    lr: jax.Array,
    num_clients: int,
) -> tuple[Update, Update]:
    changes = jax.vmap(_change_of_variate, (0, None, 0, 0))(updates, server_state, valid, effective_steps * lr)
    return aggregate, jax.tree.map(lambda c, change: c + change.sum(axis=0) / num_clients, server_state, changes)


@client_algorithm(
    init=_zeros, init_server=_zeros, begin=_correction, keep=_client_variate, serve=_server_variate, needs_sgd=True
)
def scaffold(gradient: Update, *, state: Update) -> Update:
    """Step along g − cᵢ + c, then cᵢ ← cᵢ − c − xᵢ/(aᵢη) (Karimireddy et al., ICML 2020).

    aᵢ is the number of local steps, or with momentum FedNova's effective number, without which the variates would
    overshoot by 1/(1 − momentum). xᵢ is the submitted update, so attacks reach the variates, which no rule guards.
    """
    return optax.tree.add(gradient, state)


def _normalised(update: Update, *, effective_steps: jax.Array, mean_effective_steps: jax.Array) -> Update:
    return optax.tree.scale(mean_effective_steps / effective_steps, update)


@client_algorithm(send=_normalised, needs_sgd=True)
def fednova(gradient: Update) -> Update:
    """Send xᵢ·ā/aᵢ, where aᵢ is the effective number of local steps (Wang et al., NeurIPS 2020).

    ā, the sample-weighted mean of the aᵢ, is applied before the rule and not after it. That is the same for every
    rule that has no scale of its own, and keeps clipping radii and evidence in the units of an update for the rest.
    """
    return gradient
