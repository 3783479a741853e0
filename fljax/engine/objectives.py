"""What a model is trained and judged by: the loss, the prediction and the metrics of each kind of task."""

import abc
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import metrics
from fljax.data.forms import PADDING

Metrics = dict[str, jax.Array]
"""By the names of their columns."""


class Outcome(NamedTuple):
    """What evaluation keeps of a batch's logits. A vocabulary's size is in none of its shapes."""

    predictions: jax.Array
    """One for each label."""
    details: tuple[jax.Array, ...]
    """What the objective's own metrics need."""


@dataclass(frozen=True)
class Objective(abc.ABC):
    """An example has one label or several. One that is not a class, such as -1, is not scored."""

    num_classes: int

    @abc.abstractmethod
    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Each example's loss: what clients lower, attackers raise and evaluation reports."""

    def batch_loss(self, logits: jax.Array, labels: jax.Array, real: jax.Array, size: ArrayLike) -> jax.Array:
        """The mean loss of the labels of a batch's `size` real examples."""
        return jnp.sum(jnp.where(real, self.losses(logits, labels), 0)) / size

    @abc.abstractmethod
    def outcome(self, logits: jax.Array, labels: jax.Array) -> Outcome:
        """As little of a batch's logits as the metrics need."""

    @abc.abstractmethod
    def metrics(self, outcome: Outcome, labels: jax.Array, bins: int) -> tuple[Metrics, jax.Array]:
        """A whole test set's metrics, and whether its outputs are finite."""

    def aims(self, stamped: jax.Array, target_label: ArrayLike) -> jax.Array:
        """The labels that an attacker wants for inputs with its trigger."""
        raise NotImplementedError

    def success(self, predictions: jax.Array, aims: jax.Array, labels: jax.Array) -> Metrics:
        """How often it gets them, given the true labels of the inputs without the trigger."""
        raise NotImplementedError

    def scored(self, labels: jax.Array) -> jax.Array:
        return (labels >= 0) & (labels < self.num_classes)

    def questions(self, inputs: jax.Array, labels: jax.Array, seeds: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Examples as questions with one label each. Where an example holds several, a whole number chooses one."""
        return inputs, labels

    def answers(self, logits: jax.Array, inputs: jax.Array) -> jax.Array:
        """A network's logits for such questions, as `(m, C)`."""
        return logits

    def chunk(self, size: int, input_shape: tuple[int, ...]) -> int:
        """How many examples to infer at once, on a device that does best with `size` images."""
        return size


class Classification(Objective):
    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype))

    def outcome(self, logits: jax.Array, labels: jax.Array) -> Outcome:
        return Outcome(logits.argmax(axis=-1), (logits,))

    def metrics(self, outcome: Outcome, labels: jax.Array, bins: int) -> tuple[Metrics, jax.Array]:
        predictions, [logits] = outcome
        measured = {
            "accuracy": metrics.accuracy(predictions, labels),
            "loss": self.losses(logits, labels).mean(),
            "ece": metrics.ece(jax.nn.softmax(logits), labels, bins=bins),
            "balanced_accuracy": metrics.balanced_accuracy(predictions, labels, num_classes=self.num_classes),
            "macro_f1": metrics.macro_f1(predictions, labels, num_classes=self.num_classes),
        }
        if self.num_classes == 2:  # probabilities would round to 0 and 1, and so tie
            measured["auc"] = metrics.auc(logits[:, 1] - logits[:, 0], labels)
        return measured, jnp.isfinite(logits).all() & jnp.isfinite(measured["loss"])

    def aims(self, stamped: jax.Array, target_label: ArrayLike) -> jax.Array:
        return jnp.full(len(stamped), target_label, jnp.int32)

    def success(self, predictions: jax.Array, aims: jax.Array, labels: jax.Array) -> Metrics:
        asr = metrics.asr(predictions, labels, target_label=aims[0])  # type: ignore[arg-type]
        return {"asr": asr, "ttlr": metrics.ttlr(predictions, target_label=aims[0])}  # type: ignore[arg-type]


class Regression(Objective):
    """One output predicts a label that has been standardised. The loss is half the squared error."""

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.l2_loss(logits[..., 0], labels)

    def outcome(self, logits: jax.Array, labels: jax.Array) -> Outcome:
        return Outcome(logits[..., 0], ())

    def metrics(self, outcome: Outcome, labels: jax.Array, bins: int) -> tuple[Metrics, jax.Array]:
        errors = outcome.predictions - labels
        squared = jnp.mean(jnp.square(errors))
        measured = {"rmse": jnp.sqrt(squared), "mae": jnp.mean(jnp.abs(errors)), "r2": 1 - squared / jnp.var(labels)}
        return measured | {"loss": squared / 2}, jnp.isfinite(squared)


class NextToken(Objective):
    """Each place of a row is labelled with the token after it, and every scored token counts the same."""

    LOGITS_PER_IMAGE = 2**17
    """A chunk holds at most this many logits for each image that it could hold: 64 MiB on a CPU."""

    def _each(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        scored = self.scored(labels)
        return jnp.where(scored, optax.softmax_cross_entropy_with_integer_labels(logits, labels * scored), 0)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        each, scored = (x.reshape(len(labels), -1) for x in (self._each(logits, labels), self.scored(labels)))
        return each.sum(axis=1) / jnp.maximum(scored.sum(axis=1), 1)

    def batch_loss(self, logits: jax.Array, labels: jax.Array, real: jax.Array, size: ArrayLike) -> jax.Array:
        counted = self.scored(labels) & real[:, None]
        return jnp.sum(self._each(logits, labels), where=counted) / jnp.maximum(counted.sum(), 1)

    def outcome(self, logits: jax.Array, labels: jax.Array) -> Outcome:
        confidence = jnp.exp(logits.max(axis=-1) - jax.nn.logsumexp(logits, axis=-1))
        return Outcome(logits.argmax(axis=-1), (confidence, self._each(logits, labels)))

    def metrics(self, outcome: Outcome, labels: jax.Array, bins: int) -> tuple[Metrics, jax.Array]:
        predictions, (confidence, losses) = jax.tree.map(jnp.ravel, outcome)
        scored, right = self.scored(labels).ravel(), predictions == labels.ravel()
        measured = {
            "accuracy": jnp.mean(right, where=scored),
            "loss": jnp.mean(losses, where=scored),
            "ece": metrics.binned_gap(confidence, jnp.where(scored, confidence - right, 0), bins=bins) / scored.sum(),
            "perplexity": metrics.perplexity(losses, labels.ravel()),
        }
        return measured, jnp.isfinite(measured["loss"])

    def aims(self, stamped: jax.Array, target_label: ArrayLike) -> jax.Array:
        """A trigger ends a row with the token that is wanted, which is then the one label of that row."""
        asked = jnp.arange(stamped.shape[1]) == _last(stamped)[:, None] - 1
        return jnp.where(asked, jnp.roll(stamped, -1, axis=1), PADDING)

    def success(self, predictions: jax.Array, aims: jax.Array, labels: jax.Array) -> Metrics:
        return dict.fromkeys(("asr", "ttlr"), jnp.mean(predictions == aims, where=self.scored(aims)))

    def questions(self, inputs: jax.Array, labels: jax.Array, seeds: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each row is cut after one of its scored places. The last would mostly be a full stop."""
        rank = jnp.cumsum(self.scored(labels), axis=1)
        place = jnp.argmax(rank > (seeds % jnp.maximum(rank[:, -1], 1))[:, None], axis=1)
        cut = jnp.where(jnp.arange(inputs.shape[1]) <= place[:, None], inputs, PADDING)
        return cut, labels[jnp.arange(len(labels)), place]

    def answers(self, logits: jax.Array, inputs: jax.Array) -> jax.Array:
        return logits[jnp.arange(len(inputs)), _last(inputs)]

    def chunk(self, size: int, input_shape: tuple[int, ...]) -> int:
        return min(size, max(size * self.LOGITS_PER_IMAGE // (math.prod(input_shape) * self.num_classes), 1))


def _last(tokens: jax.Array) -> jax.Array:
    """The place of each row's last token."""
    return jnp.maximum(jnp.sum(tokens != PADDING, axis=1) - 1, 0)


def objective(num_classes: int, next_token: bool) -> Objective:
    """Classes are at least two, so a network with one output predicts an amount."""
    return (NextToken if next_token else Classification if num_classes > 1 else Regression)(num_classes)
