"""Metrics that a study adds by name, each the mean of a value for every example."""

from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
import optax

from fljax.options import Count
from fljax.registry import Component, Function, Registry


class Metric(Component):
    """A function from logits and labels to a value for each example. See `metric`."""

    kind = "metric"
    positional = 2

    def __init__(self, fn: Function, *, lower_is_better: bool = False, by_class: bool = False, **settings: Any) -> None:
        super().__init__(fn, **settings)
        self.lower_is_better, self.by_class = lower_is_better, by_class

    def __call__(self, logits: jax.Array, labels: jax.Array, **options: Any) -> jax.Array:  # type: ignore[override]
        values = jnp.asarray(super().__call__(logits, labels, **options), jnp.float32)
        if values.shape != (len(labels),):
            raise ValueError(
                f"{self} must give a value for each example, of shape ({len(labels)},), not {values.shape}"
            )
        return values

    def mean(self, values: jax.Array, labels: jax.Array, counted: jax.Array, num_classes: int) -> jax.Array:
        """The metric of a set, in which only some examples count."""
        if not self.by_class:
            return jnp.mean(values, where=counted)
        classes = jnp.where(counted, labels, -1).ravel()
        sums, sizes = (jax.ops.segment_sum(x, classes, num_classes) for x in (values.ravel(), jnp.ones(values.size)))
        return jnp.mean(sums / sizes, where=sizes > 0)


METRICS: Registry[Metric] = Registry("metric")


@overload
def metric(fn: Function, /, **settings: Any) -> Metric: ...
@overload
def metric(**settings: Any) -> Callable[[Function], Metric]: ...
def metric(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(logits, labels, *, ...)` a metric, for the list `metrics` and for `tune.by`.

    The mean of its values on the test set is a column of its name, and on the validation data the column `val_NAME`.
    In next-token prediction, each scored token is an example. Any keyword is an option, which needs a default.

    Args:
        fn: Takes `(m, C)` logits and `(m,)` labels, and returns `(m,)` values.
        **settings: Any of these.

            - `name`, `aliases`, `version`, `revision`, `exempt`: as for `aggregator`.
            - `lower_is_better`: True if tuning should choose the lowest value.
            - `by_class`: True to take the mean of the classes' means, so that every class counts the same.
    """
    return METRICS.decorator(Metric, fn, **settings)


@metric(lower_is_better=True)
def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The cross-entropy. Every cell has it for the test set, so naming it adds `val_loss`."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@metric(by_class=True)
def balanced_accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean recall of the classes. Naming it adds `val_balanced_accuracy`."""
    return logits.argmax(axis=-1) == labels


@metric
def top_k_accuracy(logits: jax.Array, labels: jax.Array, *, k: Count = 5) -> jax.Array:
    """Whether the label is among the k likeliest classes. A tie counts against it."""
    return jnp.sum(~(logits < jnp.take_along_axis(logits, labels[:, None], axis=-1)), axis=-1) <= k


@metric(lower_is_better=True)
def brier(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The squared distance of the probabilities from the true class's."""
    return jnp.sum(jnp.square(jax.nn.softmax(logits) - jax.nn.one_hot(labels, logits.shape[-1])), axis=-1)
