"""The metrics, as plain jittable functions of a whole evaluation set."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def accuracy(predictions: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The share of predictions that equal their label.

    Args:
        predictions: `(m,)` predicted classes.
        labels: `(m,)` true classes.
    """
    return jnp.mean(jnp.equal(predictions, labels))


def ece(probs: ArrayLike, labels: ArrayLike, *, bins: int = 15) -> jax.Array:
    """Expected calibration error (Guo et al., 2017) over bins that are open on the left. NaN if an output is.

    Args:
        probs: `(m, C)` predicted probabilities.
        labels: `(m,)` true classes.
        bins: How many equal bins of confidence; static under `jit`.
    """
    confidence = jnp.max(probs, axis=-1)
    gap = confidence - jnp.equal(jnp.argmax(probs, axis=-1), labels)
    position = jnp.sum(confidence[:, None] > jnp.arange(1, bins) / bins, axis=-1)
    per_bin = jnp.sum(jnp.where(position[:, None] == jnp.arange(bins), gap[:, None], 0), axis=0)
    return jnp.sum(jnp.abs(per_bin)) / len(confidence)


def worst_client_accuracy(
    predictions: ArrayLike, labels: ArrayLike, client_ids: ArrayLike, *, num_clients: int
) -> jax.Array:
    """The lowest accuracy on any client's examples. Clients without an example do not count.

    Args:
        predictions: `(m,)` predicted classes.
        labels: `(m,)` true classes.
        client_ids: `(m,)`, each example's client.
        num_clients: How many clients there are; static under `jit`.
    """
    correct = jnp.equal(predictions, labels).astype(jnp.int32)
    hits = jax.ops.segment_sum(correct, client_ids, num_clients)
    sizes = jax.ops.segment_sum(jnp.ones_like(correct), client_ids, num_clients)
    return jnp.nanmin(hits / sizes)


def asr(triggered_predictions: ArrayLike, labels: ArrayLike, *, target_label: int) -> jax.Array:
    """Attack success rate: the share of triggered inputs of the other classes that are predicted as the target.

    Args:
        triggered_predictions: `(m,)` classes predicted for the inputs with the trigger on them.
        labels: `(m,)` true classes.
        target_label: The class that the attacker wants.
    """
    others = jnp.not_equal(labels, target_label)
    return jnp.sum(others & jnp.equal(triggered_predictions, target_label)) / jnp.maximum(jnp.sum(others), 1)


def ttlr(triggered_predictions: ArrayLike, *, target_label: int) -> jax.Array:
    """Triggered target-label rate: the share of all triggered inputs that are predicted as the target.

    Args:
        triggered_predictions: `(m,)` classes predicted for the inputs with the trigger on them.
        target_label: The class that the attacker wants.
    """
    return jnp.mean(jnp.equal(triggered_predictions, target_label))


def weight_entropy(weights: ArrayLike) -> jax.Array:
    """−Σ w ln w in nats, with the weights clamped to [1e-12, 1].

    Args:
        weights: A rule's `(n,)` weights.
    """
    clamped = jnp.clip(weights, 1e-12, 1)
    return -jnp.sum(clamped * jnp.log(clamped))
