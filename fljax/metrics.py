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


def accuracy_by(groups: ArrayLike, predictions: ArrayLike, labels: ArrayLike, *, count: int) -> jax.Array:
    """Each group's accuracy, or NaN if it has no example. With the labels as groups, this is each class's recall.

    Args:
        groups: `(m,)`, each example's group. One outside 0 to `count` − 1 counts nowhere.
        predictions: `(m,)` predicted classes.
        labels: `(m,)` true classes.
        count: How many groups there are; static under `jit`.
    """
    return _count(jnp.equal(predictions, labels), groups, count) / _count(True, groups, count)


def _count(chosen: ArrayLike, groups: ArrayLike, count: int) -> jax.Array:
    return jax.ops.segment_sum(jnp.broadcast_to(chosen, jnp.shape(groups)).astype(jnp.int32), groups, count)


def balanced_accuracy(predictions: ArrayLike, labels: ArrayLike, *, num_classes: int) -> jax.Array:
    """The mean recall of the classes that occur among the labels.

    Args:
        predictions: `(m,)` predicted classes.
        labels: `(m,)` true classes.
        num_classes: How many classes there are; static under `jit`.
    """
    return jnp.nanmean(accuracy_by(labels, predictions, labels, count=num_classes))


def macro_f1(predictions: ArrayLike, labels: ArrayLike, *, num_classes: int) -> jax.Array:
    """The mean F1 score of the classes that occur among the labels or the predictions.

    Args:
        predictions: `(m,)` predicted classes.
        labels: `(m,)` true classes.
        num_classes: How many classes there are; static under `jit`.
    """
    hits = _count(jnp.equal(predictions, labels), labels, num_classes)
    return jnp.nanmean(2 * hits / (_count(True, labels, num_classes) + _count(True, predictions, num_classes)))


def auc(scores: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The area under the ROC curve: the chance that a positive scores above a negative, where a tie counts half.

    It is NaN if a class is absent, or a score is NaN.

    Args:
        scores: `(m,)`, higher for class 1: its probability, or the difference of the two logits.
        labels: `(m,)` true classes, 0 or 1.
    """
    scores, positive = jnp.asarray(scores), jnp.equal(labels, 1)
    ordered, negative = jax.lax.sort_key_val(scores, (~positive).astype(jnp.int32))
    negatives = jnp.cumulative_sum(negative, include_initial=True)
    below, up_to = (negatives[jnp.searchsorted(ordered, scores, side=side)] for side in ("left", "right"))
    return jnp.where(jnp.isnan(scores).any(), jnp.nan, jnp.mean((below + up_to) / (2 * negatives[-1]), where=positive))


def perplexity(losses: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The exponential of the mean cross-entropy of the tokens that are scored.

    Args:
        losses: Each token's cross-entropy in nats, in any shape.
        labels: The true tokens, in the same shape; −1 where none is scored.
    """
    return jnp.exp(jnp.mean(losses, where=jnp.greater_equal(labels, 0)))


def ece(probs: ArrayLike, labels: ArrayLike, *, bins: int = 15) -> jax.Array:
    """Expected calibration error (Guo et al., 2017) over bins that are open on the left. NaN if an output is.

    Args:
        probs: `(m, C)` predicted probabilities.
        labels: `(m,)` true classes.
        bins: How many equal bins of confidence; static under `jit`.
    """
    confidence = jnp.max(probs, axis=-1)
    gap = confidence - jnp.equal(jnp.argmax(probs, axis=-1), labels)
    return binned_gap(confidence, gap, bins=bins) / len(confidence)


def binned_gap(confidence: jax.Array, gap: jax.Array, *, bins: int) -> jax.Array:
    """The numerator of `ece`: the size of each bin's summed gap, summed over the bins.

    Args:
        confidence: `(m,)`, each prediction's probability.
        gap: `(m,)`, that less 1 where the prediction is right; 0 for one that does not count.
        bins: How many equal bins of confidence; static under `jit`.
    """
    position = jnp.sum(confidence[:, None] > jnp.arange(1, bins) / bins, axis=-1)
    per_bin = jnp.sum(jnp.where(position[:, None] == jnp.arange(bins), gap[:, None], 0), axis=0)
    return jnp.sum(jnp.abs(per_bin))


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
    return jnp.nanmin(accuracy_by(client_ids, predictions, labels, count=num_clients))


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
