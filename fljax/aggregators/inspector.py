"""The server's means of running a client's model, for a rule that asks for `inspector`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

from fljax.tree import Update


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
