"""Training the attention encoder on features of rounds whose attackers are known."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fljax.aggregators.learned.encoder import Weights, initial_weights
from fljax.aggregators.learned.options import Recipe
from fljax.aggregators.learned.passes import FirstQuery, attend
from fljax.aggregators.weighting import normalise
from fljax.tree import PyTree

BATCH = 32
VALIDATE_EVERY = 50
"""Steps."""
_product = functools.partial(jnp.matmul, precision="highest")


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


class Variation(NamedTuple):
    """What makes new rounds of stored ones. The leading axes are the step and the round."""

    factor: PyTree
    offset: PyTree
    suspects: PyTree
    """Clients that count as attackers from then on."""

    def of(self, rounds: Rounds) -> Rounds:
        return Rounds(rounds.features * self.factor + self.offset, rounds.valid, rounds.benign & ~self.suspects)


Vary = Callable[[np.random.Generator, np.ndarray, int], Variation]
"""Draws one, given who is benign in each step and round, and the number of features."""


def flipped_axes(rng: np.random.Generator, benign: np.ndarray, width: int) -> Variation:
    """A principal axis has no true sign, so flipping columns makes rounds as real as the old."""
    signs = rng.choice([-1, 1], (*benign.shape[:2], 1, width)).astype(np.float32)
    return Variation(signs, np.zeros_like(signs), np.zeros_like(benign))


def made_odd(rng: np.random.Generator, benign: np.ndarray, width: int, share: float) -> Variation:
    """In a `share` of clean rounds, up to two fifths of the clients stand out in a few kinds of oddity, whichever.

    Without this, training keeps only the features that tell its own attacks apart, and is blind to the next attack.
    """
    one, n = (*benign.shape[:2], 1), benign.shape[2]
    group = rng.random(benign.shape).argsort(axis=2) < rng.integers(1, max(2 * n // 5, 1) + 1, one)
    chosen = group & benign.all(axis=2, keepdims=True) & (rng.random(one) < share)
    kinds = (*one, width // 2)
    greatest = (rng.random(kinds) < 0.2) * rng.uniform(2, 4, kinds)
    offset = chosen[..., None] * np.concatenate([greatest, greatest * rng.random(kinds)], axis=-1)
    return Variation(np.where(offset > 0, 0.5, 1).astype(np.float32), offset.astype(np.float32), offset.any(axis=3))


def distance_to_benign(query: jax.Array, example: Rounds) -> jax.Array:
    """The mean absolute difference between a round's last query and its benign features' mean."""
    return jnp.mean(jnp.abs(query - _product(normalise(example.benign & example.valid), example.features)))


@functools.partial(jax.jit, static_argnums=2)
def loss(encoder: Weights, rounds: Rounds, passes: Passes, caution: float, evenness: float = 0.0) -> jax.Array:
    """The mean L1 distance in units of each round's benign features, plus the two penalties of a `Recipe`.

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
        (encoder, state), (chosen, variation) = carry, draw
        batch = variation.of(jax.tree.map(lambda column: column[chosen], rounds))
        gradient = jax.grad(loss)(encoder, batch, passes, *rates[2:])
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
    fit: Recipe,
    advance: Callable[[int], None],
    vary: Vary = flipped_axes,
) -> tuple[Weights, float]:
    """The encoder with the lowest validation loss, and that loss."""
    rng, width, penalties = np.random.default_rng(0), training.features.shape[-1], (fit.caution, fit.evenness)
    encoder, benign = initial_weights(width, shared, rng), np.asarray(training.benign)
    training, validation = jax.device_put((training, validation))
    state = _adam(fit.lr, fit.steps).init(encoder)
    best = encoder, float(loss(encoder, validation, passes, *penalties))
    for done in range(0, fit.steps, VALIDATE_EVERY):
        batches = rng.integers(len(training.features), size=(min(VALIDATE_EVERY, fit.steps - done), BATCH))
        draws = batches, vary(rng, benign[batches], width)
        encoder, state = _steps(passes, (fit.lr, fit.steps, *penalties), encoder, state, training, draws)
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
