"""The server's means of running a client's model, for a rule that asks for `inspector`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from fljax import tree
from fljax.aggregators.last_layer import last_layer
from fljax.tree import PyTree, Update

CHUNK = 25
"""Examples whose features are computed at once."""


@dataclass(frozen=True)
class Inspector:
    """Runs the model that an update describes, in inference mode.

    Args:
        infer: `infer(update, inputs)`, the logits of the global model plus one update.
        losses: `losses(logits, labels)`, each example's loss.
        inputs: The server's anchor set, in the form that `infer` takes.
        labels: Its labels.
        noise: `noise(key, count)`, so many random inputs.
    """

    infer: Callable[[Update, jax.Array], jax.Array]
    losses: Callable[[jax.Array, jax.Array], jax.Array]
    inputs: jax.Array
    labels: jax.Array
    noise: Callable[[jax.Array, int], jax.Array]

    @classmethod
    def of(
        cls, apply: Callable[[PyTree, jax.Array], jax.Array], params: PyTree, inputs: jax.Array, labels: jax.Array
    ) -> "Inspector":
        """For a rule that is called alone. The loss is the cross-entropy, and random inputs are uniform in [0, 1].

        Args:
            apply: `apply(params, inputs)`, a classifier's logits.
            params: The global model.
            inputs: The server's examples.
            labels: Their classes.
        """
        unflatten = tree.unflattener(tree.stack([params]))
        return cls(
            lambda update, inputs: apply(unflatten(tree.ravel(params) + tree.ravel(update)), inputs),
            optax.softmax_cross_entropy_with_integer_labels,
            jnp.asarray(inputs),
            jnp.asarray(labels),
            lambda key, count: jax.random.uniform(key, (count, *inputs.shape[1:])),
        )

    def features(self, update: Update, inputs: jax.Array) -> jax.Array:
        """What enters the model's output layer, `(m, h)`; in next-token prediction, at the place that is asked.

        That layer is the model's last matrix product. A model that does not end in a dense layer is refused.

        Args:
            update: One update.
            inputs: A batch of m inputs.
        """
        return jax.lax.map(lambda one: last_layer(self.infer, update, one).features, inputs, batch_size=CHUNK)

    def output_layer(self, update: Update) -> tuple[jax.Array, jax.Array]:
        """The `(h, C)` kernel and the `(C,)` bias of that layer, in the global model plus the update.

        Args:
            update: One update.
        """
        return last_layer(self.infer, update, self.inputs[0])[1:]
