"""Training the attention encoder on features of rounds whose attackers are known."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fljax.aggregators.attending import FirstQuery, Fitting, attend
from fljax.aggregators.attention_encoder import Weights, initial_weights
from fljax.aggregators.weighting import normalise

BATCH = 32
VALIDATE_EVERY = 100
"""Steps."""


class Rounds(NamedTuple):
    """Examples to learn from. The leading axis is the round."""

    features: Any
    """(rounds, n, k)"""
    valid: Any
    benign: Any


class Passes(NamedTuple):
    """The rule's options that shape its passes, as `attend` takes them."""

    passes: int
    scale: float
    epsilon: float
    init: FirstQuery


def distance_to_benign(encoder: Weights, example: Rounds, passes: Passes) -> jax.Array:
    """One round's loss: the mean absolute difference between the last query and the benign features' mean."""
    target = normalise(example.benign & example.valid) @ example.features
    return jnp.mean(jnp.abs(attend(encoder, example.features, example.valid, *passes).query - target))


@functools.partial(jax.jit, static_argnums=2)
def loss(encoder: Weights, rounds: Rounds, passes: Passes) -> jax.Array:
    """The mean over rounds, each in units of its benign features' size, since updates shrink as a model converges."""

    def one(example: Rounds) -> jax.Array:
        size = jnp.mean(normalise(example.benign & example.valid) @ jnp.abs(example.features))
        return distance_to_benign(encoder, example, passes) / jnp.where(size > 0, size, 1)

    return jnp.mean(jax.vmap(one)(rounds))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _steps(passes: Passes, lr: float, encoder: Weights, state: Any, rounds: Rounds, batches: jax.Array) -> Any:
    def step(carry: Any, batch: jax.Array) -> Any:
        encoder, state = carry
        gradient = jax.grad(loss)(encoder, jax.tree.map(lambda column: column[batch], rounds), passes)
        change, state = _adam(lr).update(gradient, state)
        return (optax.apply_updates(encoder, change), state), None

    return jax.lax.scan(step, (encoder, state), batches)[0]


def _adam(lr: float) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(lr))


def train_encoder(
    training: Rounds, validation: Rounds, passes: Passes, shared: bool, fit: Fitting, advance: Callable[[int], None]
) -> tuple[Weights, float]:
    """The encoder with the lowest validation loss, and that loss."""
    rng = np.random.default_rng(0)
    encoder = initial_weights(training.features.shape[-1], shared, rng)
    training, validation = jax.device_put((training, validation))
    state, best = _adam(fit.lr).init(encoder), (encoder, float(loss(encoder, validation, passes)))
    for done in range(0, fit.steps, VALIDATE_EVERY):
        batches = rng.integers(len(training.features), size=(min(VALIDATE_EVERY, fit.steps - done), BATCH))
        encoder, state = _steps(passes, fit.lr, encoder, state, training, batches)
        if (score := float(loss(encoder, validation, passes))) < best[1]:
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
