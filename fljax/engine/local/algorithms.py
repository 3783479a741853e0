"""Client algorithms: what a client adds to local SGD, and what it keeps between rounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fljax.engine.local.program import Linear, Proximal, Term
from fljax.options import Decay, NonNegative
from fljax.registry import Component, Registry
from fljax.tree import PyTree


class Work(NamedTuple):
    """What each row's client did in a round. The server's root run has the identity `clients.total` and no samples."""

    ids: jax.Array
    num_samples: jax.Array
    effective_steps: jax.Array
    lr: jax.Array


def effective_steps(steps: ArrayLike, momentum: ArrayLike) -> jax.Array:
    """How far K heavy-ball steps carry a constant gradient, in units of the rate. It is K without momentum."""
    reached = -jnp.expm1(steps * jnp.log(jnp.maximum(momentum, 1e-30)))  # 1 − momentum^K, without cancellation
    return (steps - momentum * reached / (1 - momentum)) / (1 - momentum)


@dataclass(frozen=True)
class LocalSgd:
    """Plain local SGD, and the hooks that the other algorithms fill. Updates here are `(n, d)` matrices."""

    one_batch: ClassVar[bool] = False
    needs_sgd: ClassVar[bool] = False
    """Whether it reads gradients off an update, which only SGD's allows."""

    def init(self, num_clients: int, size: int) -> PyTree:
        return ()

    def terms(self, state: PyTree, clients: jax.Array) -> tuple[Term, ...]:
        """What is added to the local loss, with a row for each of the clients and then one for the root run."""
        return ()

    def submit(self, state: PyTree, updates: jax.Array, work: Work) -> tuple[jax.Array, jax.Array | None]:
        """What honest clients send, from local minus global, and anything that `settle` needs of it."""
        return updates, None

    def settle(self, state: PyTree, kept: jax.Array, submitted: jax.Array, valid: jax.Array, work: Work) -> PyTree:
        """The state after the round. `submitted` are the clients' rows as they were really sent."""
        return state


@dataclass(frozen=True)
class FedProx(LocalSgd):
    mu: float

    def terms(self, state: PyTree, clients: jax.Array) -> tuple[Term, ...]:
        return (Proximal(jnp.full(len(clients) + 1, self.mu, jnp.float32)),)


@dataclass(frozen=True)
class ClientMomentum(LocalSgd):
    one_batch = needs_sgd = True
    beta: float = 0.9

    def init(self, num_clients: int, size: int) -> PyTree:
        return np.zeros((num_clients + 1, size), np.float32)

    def submit(self, state: jax.Array, updates: jax.Array, work: Work) -> tuple[jax.Array, jax.Array]:
        momenta = self.beta * state[work.ids] - (1 - self.beta) / work.lr * updates
        return -work.lr * momenta, momenta

    def settle(self, state: jax.Array, kept: jax.Array, submitted: jax.Array, valid: jax.Array, work: Work) -> PyTree:
        return state.at[work.ids].set(kept)


@dataclass(frozen=True)
class Scaffold(LocalSgd):
    needs_sgd = True

    def init(self, num_clients: int, size: int) -> PyTree:
        return {"clients": np.zeros((num_clients, size), np.float32), "server": np.zeros(size, np.float32)}

    def terms(self, state: PyTree, clients: jax.Array) -> tuple[Term, ...]:
        return (Linear(jnp.pad(state["server"] - state["clients"][clients], [(0, 1), (0, 0)])),)

    def settle(self, state: PyTree, kept: jax.Array, submitted: jax.Array, valid: jax.Array, work: Work) -> PyTree:
        n = len(submitted)
        gradients = -submitted / (work.effective_steps[:n, None] * work.lr)
        change = jnp.where(valid[:, None], gradients - state["server"], 0)
        return {
            "clients": state["clients"].at[work.ids[:n]].add(change),
            "server": state["server"] + change.sum(axis=0) / len(state["clients"]),
        }


@dataclass(frozen=True)
class FedNova(LocalSgd):
    needs_sgd = True

    def submit(self, state: PyTree, updates: jax.Array, work: Work) -> tuple[jax.Array, None]:
        typical = jnp.average(work.effective_steps, weights=work.num_samples)
        return updates * (typical / work.effective_steps)[:, None], None


class Algorithm(Component):
    kind = "client algorithm"


ALGORITHMS: Registry[Algorithm] = Registry("client algorithm")


def algorithm(*aliases: str) -> Callable[[Callable[..., LocalSgd]], Algorithm]:
    return lambda fn: ALGORITHMS.add(Algorithm(fn, aliases=aliases))


@algorithm()
def sgd() -> LocalSgd:
    """Plain local training with `clients.optimizer`, whose state is reset every round."""
    return LocalSgd()


@algorithm("momentum")
def client_momentum(*, beta: Decay = 0.9) -> LocalSgd:
    """One batch a round; a client keeps m ← βm + (1−β)g and sends −ηm (Karimireddy, He and Jaggi, 2021)."""
    return ClientMomentum(beta=beta)


@algorithm()
def fedprox(*, mu: NonNegative = 0.01) -> LocalSgd:
    """Add (μ/2)·‖θ − global‖² to the local loss (Li et al., MLSys 2020)."""
    return FedProx(mu)


@algorithm()
def scaffold() -> LocalSgd:
    """Step along g − cᵢ + c, then cᵢ ← cᵢ − c − xᵢ/(aᵢη) (Karimireddy et al., ICML 2020).

    aᵢ is the number of local steps, or with momentum FedNova's effective number, without which the variates would
    overshoot by 1/(1 − momentum). xᵢ is the submitted update, so attacks reach the variates, which no rule guards.
    """
    return Scaffold()


@algorithm()
def fednova() -> LocalSgd:
    """Send xᵢ·ā/aᵢ, where aᵢ is the effective number of local steps (Wang et al., NeurIPS 2020).

    ā, the sample-weighted mean of the aᵢ, is applied before the rule and not after it. That is the same for every
    rule that has no scale of its own, and keeps clipping radii and evidence in the units of an update for the rest.
    """
    return FedNova()
