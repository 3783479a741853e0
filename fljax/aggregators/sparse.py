"""Rules that let only the largest coordinates through. They give no client a weight or a verdict."""

import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import clip_factors, divide
from fljax.aggregators.sorting import kth_magnitude
from fljax.aggregators.weighting import (
    StaticShare,
    clipped_average,
    decimal,
    deviations,
    normalise,
    radius,
    share_of,
    valid_median,
)
from fljax.options import STATIC, Count, Decay, Positive
from fljax.recording import record
from fljax.tree import Update, Updates


@aggregator(exempt={"pytree": "It judges each tensor by itself."})
def lasa(
    updates: Updates,
    *,
    valid: jax.Array,
    sparsity: Annotated[Decay, STATIC] = 0.3,
    lambda_n: Positive = 1.0,
    lambda_s: Positive = 1.0,
) -> Update:
    """Layer-adaptive sparsified aggregation: in each tensor, the mean of the sparse updates that are ordinary there.

    Every update is clipped to the lower median norm. Of its D entries in tensors of two or more axes, those strictly
    above the ⌊(1 − sparsity) D⌋-th largest magnitude stay, and other tensors stay whole. With z(v) = |v − median v| /
    std v, each tensor is then the mean over the clients with z(norm) < `lambda_n` and z(share of positives among the
    non-zero entries) < `lambda_s`, or over all if none passes. The `score` is the share of the tensors in which a
    client is left out.

    Departures: the clipping is that of the authors' code; the paper has none. z is 0 where all values are equal.

    Reference: Xu, Zhang and Hu, WACV 2025.

    Args:
        sparsity: The share of the entries that is dropped. Static under `jit`.
        lambda_n: The bound on a tensor's norm, in deviations from the median.
        lambda_s: The bound on its share of positive entries, likewise.

    Examples:
        >>> import jax.numpy as jnp
        >>> lasa({"bias": jnp.array([[3.0, 4.0], [4.0, 3.0], [-3.0, -4.0]])}, lambda_n=3.0).update["bias"].tolist()
        [3.5, 3.5]
    """
    leaves, structure = jax.tree.flatten(updates)
    tensors, lengths = [tree.flatten(leaf) for leaf in leaves], tree.norms(updates)
    if matrices := [tensor for tensor, leaf in zip(tensors, leaves, strict=True) if leaf.ndim > 2]:
        entries = tree.flatten(matrices)
        edge = kth_magnitude(entries, max(math.floor((1 - decimal("sparsity", sparsity)) * entries.shape[1]), 1))
        tensors = [
            jnp.where(jnp.abs(tensor) > edge, tensor, 0) if leaf.ndim > 2 else tensor
            for tensor, leaf in zip(tensors, leaves, strict=True)
        ]
    factors = clip_factors(lengths, valid_median(lengths, valid, lower=True))
    norms, positives = jnp.stack([_norm_and_positives(tensor) for tensor in tensors], axis=1)
    by_tensor = jax.vmap(deviations, (0, None))
    kept = valid & (by_tensor(factors * norms, valid) < lambda_n) & (by_tensor(positives, valid) < lambda_s)
    kept = jnp.where(jnp.any(kept, axis=1, keepdims=True), kept, valid)
    record("score", jnp.where(valid, jnp.mean(~kept, axis=0), jnp.nan))
    means = map(tree.weighted_sum, tensors, normalise(kept) * factors)
    return jax.tree.unflatten(
        structure, [mean.reshape(leaf.shape[1:]) for mean, leaf in zip(means, leaves, strict=True)]
    )


@jax.jit
def _norm_and_positives(tensor: jax.Array) -> jax.Array:
    return jnp.stack([tree.norms(tensor), divide(jnp.sum(tensor > 0, axis=1), jnp.sum(tensor != 0, axis=1))])


class Unsent(NamedTuple):
    """What `sparsefed` has not yet applied."""

    velocity: jax.Array
    memory: jax.Array


def _nothing_unsent(updates: jax.Array) -> Unsent:
    return Unsent(jnp.zeros_like(updates[0]), jnp.zeros_like(updates[0]))


@aggregator(flat=True, init=_nothing_unsent, revision=2)
def sparsefed(
    updates: jax.Array,
    *,
    state: Unsent,
    valid: jax.Array,
    share: StaticShare = 0.05,
    k: Count | None = None,
    clip_norm: Positive | None = None,
    momentum: Decay = 0.0,
) -> Aggregate:
    """The k largest coordinates of the clipped mean, with the rest carried over to later rounds.

    From R = W = 0, each round sets R ← ρR + meanᵢ clip(xᵢ, L) and W ← W + R. The aggregate is the k largest magnitudes
    of W, and those coordinates are then zeroed in both W and R. With k ≥ d it is `norm_clipping`.

    Departures: the authors' code has k = 50,000 and L = 1, with which a small model's short updates get a plain mean.
    Magnitudes that tie with the k-th are taken too. A round without a valid update leaves the state alone.

    Reference: Panda, Mahloujifar, Bhagoji, Chakraborty and Mittal, AISTATS 2022.

    Args:
        share: The share of the coordinates that move in a round. Static under `jit`.
        k: Their number, in place of `share`.
        clip_norm: L, the longest that an update may be; by default the round's median length.
        momentum: ρ.

    Examples:
        >>> import jax.numpy as jnp
        >>> result = sparsefed(jnp.array([[1.0, 2.0], [1.0, 4.0]]), k=1, clip_norm=10.0)
        >>> result.update.tolist(), result.state.memory.tolist()
        ([0.0, 3.0], [1.0, 0.0])
    """
    velocity = momentum * state.velocity + clipped_average(updates, valid, radius(updates, valid, clip_norm)).update
    memory, any_valid = state.memory + velocity, jnp.any(valid)
    sent = jnp.abs(memory) >= kth_magnitude(memory, min(k or share_of("share", share, len(memory)), len(memory)))
    left = jax.tree.map(
        lambda new, old: jnp.where(any_valid, jnp.where(sent, 0, new), old), Unsent(velocity, memory), state
    )
    return Aggregate(jnp.where(sent & any_valid, memory, 0), state=left)
