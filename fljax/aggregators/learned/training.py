"""Training the attention encoder on features of rounds whose attackers are known."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import BaseModel, ConfigDict

from fljax.aggregators.learned.encoder import Weights, initial_weights
from fljax.aggregators.learned.passes import FirstQuery, attend
from fljax.aggregators.weighting import normalise
from fljax.options import Count, Index, NonNegative, Positive
from fljax.tree import PyTree

BATCH = 32
VALIDATE_EVERY = 50
"""Steps."""
_product = functools.partial(jnp.matmul, precision="highest")


class Fitting(BaseModel):
    """How an encoder is fitted when a study names none."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    attacks: tuple[str | dict[str, PyTree], ...] = ("omniscient", {"name": "label_flip", "mode": "directed"}, "badnets")
    rounds: Count = 30
    """Of each simulated run."""
    steps: Index = 1000
    """Of Adam, on 32 rounds each; 0 leaves the encoder untrained."""
    lr: Positive = 3e-4
    caution: NonNegative = 3.0
    """The loss is L1, plus this times the attackers' weight."""
    evenness: NonNegative = 1.0
    """The loss also has this times the weights' divergence from even ones on the honest clients."""
    profiles: bool = True
    """Whether the encoder sees each tensor's profile beside its principal components. A shared encoder never does."""


class Rounds(NamedTuple):
    """Examples to learn from. The leading axis is the round."""

    features: PyTree
    """(rounds, n, k)"""
    valid: PyTree
    benign: PyTree


class Passes(NamedTuple):
    """The rule's options that shape its passes, as `attend` takes them."""

    passes: int
    scale: float
    epsilon: float
    init: FirstQuery


def distance_to_benign(query: jax.Array, example: Rounds) -> jax.Array:
    """The mean absolute difference between a round's last query and its benign features' mean."""
    return jnp.mean(jnp.abs(query - _product(normalise(example.benign & example.valid), example.features)))


@functools.partial(jax.jit, static_argnums=2)
def loss(encoder: Weights, rounds: Rounds, passes: Passes, caution: float, evenness: float = 0.0) -> jax.Array:
    """The mean L1 distance in units of each round's benign features, plus the two penalties of `Fitting`.

    L1 alone charges as much for dropping an honest client as for keeping an attacker. But the next round makes up for
    the first, whereas a backdoor that leaks in stays, and its attackers then look ever more honest. And L1 has no
    gradient through a truncated weight, so only the divergence, taken before truncation, brings an honest client back.
    """

    def one(example: Rounds) -> jax.Array:
        _, query, log_weights = attend(encoder, example.features, example.valid, *passes)
        even = normalise(example.benign & example.valid)
        size = jnp.mean(_product(even, jnp.abs(example.features)))
        distance = distance_to_benign(query, example) / jnp.where(size > 0, size, 1)
        divergence = optax.losses.kl_divergence(log_weights.mean(axis=0), even)
        return distance + caution * _product(jnp.exp(log_weights[-1]), ~example.benign) + evenness * divergence

    return jnp.mean(jax.vmap(one)(rounds))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _steps(
    passes: Passes,
    rates: tuple[float, int, float, float],
    encoder: Weights,
    state: PyTree,
    rounds: Rounds,
    draws: PyTree,
) -> PyTree:
    def step(carry: PyTree, draw: PyTree) -> PyTree:
        (encoder, state), (chosen, signs) = carry, draw
        batch = jax.tree.map(lambda column: column[chosen], rounds)
        gradient = jax.grad(loss)(encoder, batch._replace(features=batch.features * signs), passes, *rates[2:])
        change, state = _adam(*rates[:2]).update(gradient, state)
        return (optax.apply_updates(encoder, change), state), None

    return jax.lax.scan(step, (encoder, state), draws)[0]


def _adam(lr: float, steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(lr, max(steps, 1))))


def train_encoder(
    training: Rounds,
    validation: Rounds,
    passes: Passes,
    shared: bool,
    fit: Fitting,
    advance: Callable[[int], None],
    principal: int | None = None,
) -> tuple[Weights, float]:
    """The encoder with the lowest validation loss, and that loss. The first `principal` features are components."""
    rng, width, penalties = np.random.default_rng(0), training.features.shape[-1], (fit.caution, fit.evenness)
    encoder = initial_weights(width, shared, rng)
    training, validation = jax.device_put((training, validation))
    state = _adam(fit.lr, fit.steps).init(encoder)
    best = encoder, float(loss(encoder, validation, passes, *penalties))
    for done in range(0, fit.steps, VALIDATE_EVERY):
        batches = rng.integers(len(training.features), size=(min(VALIDATE_EVERY, fit.steps - done), BATCH))
        # A principal axis has no true sign, so flipping columns makes new rounds that are as real as the old.
        signs = np.ones((*batches.shape, 1, width), np.float32)
        signs[..., :principal] = rng.choice([-1, 1], signs[..., :principal].shape)
        encoder, state = _steps(passes, (fit.lr, fit.steps, *penalties), encoder, state, training, (batches, signs))
        if (score := float(loss(encoder, validation, passes, *penalties))) < best[1]:
            best = encoder, score
        advance(len(batches))
    return jax.device_get(best[0]), best[1]


def detection(encoder: Weights, rounds: Rounds, passes: Passes) -> dict[str, float | None]:
    """How well a weight of zero singles out attackers, and the weight that they keep. None where undefined."""
    raw = jax.jit(jax.vmap(lambda z, valid: attend(encoder, z, valid, *passes).weights))(rounds.features, rounds.valid)
    weights, attackers = np.asarray(normalise(raw)), ~np.asarray(rounds.benign)
    dropped = weights == 0
    caught = np.sum(dropped & attackers)
    return {
        "precision": float(caught / dropped.sum()) if dropped.any() and attackers.any() else None,
        "recall": float(caught / attackers.sum()) if attackers.any() else None,
        "honest_kept": float(np.mean(~dropped[~attackers])),
        "attacker_weight": float(np.sum(weights * attackers) / len(weights)) if attackers.any() else None,
    }
