"""Attack-adaptive aggregation: learned attention over principal components of the updates."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, ConfigDict

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.learned.encoder import Encoder, Weights, encode, is_shared
from fljax.aggregators.learned.features import LARGEST, features_of, trainable_tensors
from fljax.aggregators.weighting import normalise
from fljax.errors import InputError
from fljax.options import Count, Index, NonNegative, Positive
from fljax.tree import Updates

FirstQuery = Literal["median_lower", "mean"]


class Fitting(BaseModel):
    """How an encoder is fitted when a study names none."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    attacks: tuple[str | dict[str, Any], ...] = ("omniscient", {"name": "label_flip", "mode": "directed"}, "badnets")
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


class Attended(NamedTuple):
    weights: jax.Array
    """The last pass's, truncated and not renormalised."""
    query: jax.Array
    log_weights: jax.Array
    """Every pass's, before truncation."""


def attend(
    encoder: Weights, features: jax.Array, valid: jax.Array, passes: int, scale: float, epsilon: float, init: FirstQuery
) -> Attended:
    """The passes of alignment, softmax and truncation over `(n, k)` features."""
    features = tree.keep(features, valid)
    # A shared encoder has no biases and so ignores scale. Its features are not relative, and this keeps them in range.
    unit = jnp.max(jnp.abs(features)) if is_shared(encoder) else 1.0
    rows = features / jnp.where(unit > 0, unit, 1)
    count = jnp.maximum(jnp.sum(valid), 1)
    if init == "mean":
        query = rows.sum(axis=0) / count
    else:
        ordered = jnp.sort(jnp.where(valid[:, None], rows, 2 * LARGEST), axis=0)
        query = ordered[(count - 1) // 2]
    keys = encode(encoder, "key", rows)
    log_weights = []
    for _ in range(passes):
        alignment = scale * jnp.matmul(keys, encode(encoder, "query", query), precision="highest")
        alignment = jnp.where(valid, alignment, -1e30)
        log_weights.append(jax.nn.log_softmax(alignment))
        weights = jax.nn.softmax(alignment)
        weights = jnp.where(valid & (weights > epsilon / len(rows)), weights, 0)
        query = jnp.matmul(weights, rows, precision="highest")
    return Attended(weights, query * unit, jnp.stack(log_weights))


@aggregator(
    revision=2,
    exempt={
        "pytree": "it takes principal components of each tensor apart, so it needs the model's structure",
        "smallest n": "an encoder is fitted for one number of clients",
    },
)
def attention(
    updates: Updates,
    *,
    valid: jax.Array,
    trainable: Any,
    encoder: Path | Encoder | None = None,
    shared_encoder: bool = False,
    passes: Count = 5,
    scale: Positive = 10.0,
    epsilon: NonNegative = 0.5,
    init: FirstQuery = "median_lower",
    components: Count = 10,
    layer_sizes: tuple[Count, ...] | None = None,
    fit: Fitting = Fitting(),  # noqa: B008
) -> Aggregate:
    """Weights from attention that is trained, on simulated attacks, to find the mean of the honest updates.

    zᵢ holds update i's principal components, tensor by tensor. From q, their coordinate-wise median, each pass takes
    aᵢ = softmax(scale · cos(Q(q), K(zᵢ))), sets aᵢ ≤ epsilon/n to 0, and moves q to Σ aᵢzᵢ. The last a, renormalised,
    weighs the original updates. No bound on f is claimed. Q and K are two-layer ReLU perceptrons, and each tensor's
    components are in units of the round's median length. Unless the encoder was fitted with `profiles: false`, zᵢ also
    holds a profile of each tensor: how update i compares with the median, and whose outlying entries it shares.

    Reference: Wan and Chen, arXiv 2102.05257.

    Args:
        encoder: A file from `fljax fit`. A study that names none fits one for each task.
        shared_encoder: The form in the authors' code: one leaky-ReLU perceptron without biases, on unscaled components.
        layer_sizes: Splits the rows into tensors of these sizes, for updates that are one matrix.
        fit: The `attacks`, `rounds`, `steps`, `lr`, `caution`, `evenness` and `profiles` of fitting.

    Example:
        >>> import numpy as np
        >>> from fljax.aggregators.attention_encoder import Encoder, initial_weights
        >>> untrained = Encoder(initial_weights(2, False, np.random.default_rng(0)))
        >>> rows = np.array([[1.0, 1.0], [1.0, 1.1], [1.1, 1.0], [-1.0, -1.0]])
        >>> float(attention(rows, encoder=untrained).weights[3])
        0.0
    """
    if encoder is None:
        raise InputError("attention needs encoder=, a file from `fljax fit`, when it is called outside a study.")
    encoder = encoder if isinstance(encoder, Encoder) else Encoder.load(encoder)
    tensors = trainable_tensors(updates, trainable)
    if layer_sizes:
        matrix = tree.flatten(tensors)
        if sum(layer_sizes) != matrix.shape[1]:
            raise InputError(f"layer_sizes add up to {sum(layer_sizes)}, but an update has {matrix.shape[1]} entries.")
        tensors = jnp.split(matrix, np.cumsum(layer_sizes)[:-1], axis=1)
    shapes = [tensor.shape[1:] for tensor in tensors]
    encoder.check(len(valid), shapes, components, shared_encoder)
    features = features_of(tensors, valid, components, is_shared(encoder.weights), encoder.profiled)
    weights = normalise(attend(encoder.weights, features, valid, passes, scale, epsilon, init).weights)
    return Aggregate(tree.weighted_sum(updates, weights), weights)
