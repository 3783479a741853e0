"""Client algorithms: what a client adds to local SGD, and what it keeps between rounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax.options import Decay, NonNegative
from fljax.registry import Component, Registry


class Work(NamedTuple):
    """What each row's client did in a round. The server's root run has the identity `clients.total` and no samples."""

    ids: Any
    num_samples: Any
    effective_steps: Any
    lr: Any


def effective_steps(steps: np.ndarray, momentum: float) -> np.ndarray:
    """How far K heavy-ball steps carry a constant gradient, in units of the rate. It is K without momentum."""
    return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


@dataclass(frozen=True)
class LocalSgd:
    """Plain local SGD, and the hooks that the other algorithms fill. Updates here are `(n, d)` matrices."""

    proximal: float = 0.0
    one_batch: bool = False
    corrected: bool = False

    def init(self, num_clients: int, size: int) -> Any:
        return ()

    def correction(self, state: Any, client: int) -> jax.Array:
        """A vector added to each of the client's gradients, if the algorithm is `corrected`."""
        raise NotImplementedError

    def submit(self, state: Any, updates: jax.Array, work: Work) -> tuple[jax.Array, Any]:
        """What honest clients send, from local minus global."""
        return updates, state

    def settle(self, state: Any, submitted: jax.Array, valid: jax.Array, work: Work) -> Any:
        """The state after the round, from what was really sent."""
        return state


@dataclass(frozen=True)
class ClientMomentum(LocalSgd):
    beta: float = 0.9

    def init(self, num_clients: int, size: int) -> jax.Array:
        return jnp.zeros((num_clients + 1, size))

    def submit(self, state: jax.Array, updates: jax.Array, work: Work) -> tuple[jax.Array, jax.Array]:
        momenta = self.beta * state[work.ids] - (1 - self.beta) * updates / work.lr
        return -work.lr * momenta, state.at[work.ids].set(momenta)


@dataclass(frozen=True)
class Scaffold(LocalSgd):
    def init(self, num_clients: int, size: int) -> dict[str, jax.Array]:
        return {"clients": jnp.zeros((num_clients, size)), "server": jnp.zeros(size)}

    def correction(self, state: Any, client: int) -> jax.Array:
        if client == len(state["clients"]):
            return jnp.zeros_like(state["server"])
        return state["server"] - jax.lax.dynamic_index_in_dim(state["clients"], np.int32(client), keepdims=False)

    def settle(self, state: Any, submitted: jax.Array, valid: jax.Array, work: Work) -> Any:
        gradients = -submitted / (work.effective_steps[:, None] * work.lr)
        change = jnp.where(valid[:, None], gradients - state["server"], 0)
        return {
            "clients": state["clients"].at[work.ids].add(change),
            "server": state["server"] + change.sum(axis=0) / len(state["clients"]),
        }


@dataclass(frozen=True)
class FedNova(LocalSgd):
    def submit(self, state: Any, updates: jax.Array, work: Work) -> tuple[jax.Array, Any]:
        typical = jnp.average(work.effective_steps, weights=work.num_samples)
        return updates * (typical / work.effective_steps)[:, None], state


class Algorithm(Component):
    kind = "client algorithm"


ALGORITHMS: Registry[Algorithm] = Registry("client algorithm")


def algorithm(*aliases: str) -> Callable[[Callable[..., LocalSgd]], Algorithm]:
    return lambda fn: ALGORITHMS.add(Algorithm(fn, aliases=aliases))


@algorithm()
def sgd() -> LocalSgd:
    """Local SGD: weight decay joins the gradient, then heavy-ball momentum, which is reset every round."""
    return LocalSgd()


@algorithm("momentum")
def client_momentum(*, beta: Decay = 0.9) -> LocalSgd:
    """One batch a round; a client keeps m ← βm + (1−β)g and sends −ηm (Karimireddy, He and Jaggi, 2021)."""
    return ClientMomentum(one_batch=True, beta=beta)


@algorithm()
def fedprox(*, mu: NonNegative = 0.01) -> LocalSgd:
    """Add (μ/2)·‖θ − global‖² to the local loss (Li et al., MLSys 2020)."""
    return LocalSgd(proximal=mu)


@algorithm()
def scaffold() -> LocalSgd:
    """Step along g − cᵢ + c, then cᵢ ← cᵢ − c − xᵢ/(aᵢη) (Karimireddy et al., ICML 2020).

    aᵢ is the number of local steps, or with momentum FedNova's effective number, without which the variates would
    overshoot by 1/(1 − momentum). xᵢ is the submitted update, so attacks reach the variates, which no rule guards.
    """
    return Scaffold(corrected=True)


@algorithm()
def fednova() -> LocalSgd:
    """Send xᵢ·ā/aᵢ, where aᵢ is the effective number of local steps (Wang et al., NeurIPS 2020).

    ā, the sample-weighted mean of the aᵢ, is applied before the rule and not after it. That is the same for every
    rule that has no scale of its own, and keeps clipping radii and evidence in the units of an update for the rest.
    """
    return FedNova()
