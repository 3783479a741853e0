"""Attack-adaptive aggregation: learned attention over features of the updates, in two forms."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import clip_factors
from fljax.aggregators.learned.encoder import SPREAD, Encoder
from fljax.aggregators.learned.features import pca_features, trainable_tensors
from fljax.aggregators.learned.fitting import GeneralEncoderFitting, PaperEncoderFitting
from fljax.aggregators.learned.oddities import oddities, pooled
from fljax.aggregators.learned.options import GeneralFitting, PaperFitting
from fljax.aggregators.learned.passes import FirstQuery, attend
from fljax.aggregators.weighting import normalise, valid_median
from fljax.errors import InputError
from fljax.options import Count, NonNegative, Positive
from fljax.tree import PyTree, Updates


def _loaded(encoder: Path | Encoder | None) -> Encoder:
    if encoder is None:
        raise InputError("attention needs encoder=, a file from `fljax fit`, when it is called outside a study.")
    return encoder if isinstance(encoder, Encoder) else Encoder.load(encoder)


@aggregator(
    prepare=PaperEncoderFitting(),
    exempt={
        "pytree": "it takes principal components of each tensor apart, so it needs the model's structure",
        "smallest n": "an encoder is fitted for one number of clients",
    },
)
def attention_paper(
    updates: Updates,
    *,
    valid: jax.Array,
    trainable: PyTree,
    encoder: Path | Encoder | None = None,
    passes: Count = 5,
    scale: Positive = 10.0,
    epsilon: NonNegative = 0.5,
    init: FirstQuery = "median_lower",
    components: Count = 10,
    layer_sizes: tuple[Count, ...] | None = None,
    fit: PaperFitting = PaperFitting(),  # noqa: B008
) -> Aggregate:
    """Weights from attention that is trained, on simulated attacks, to find the mean of the honest updates.

    zᵢ holds update i's principal components, tensor by tensor. From q, their coordinate-wise median, each pass takes
    aᵢ = softmax(scale · cos(E(q), E(zᵢ))), sets aᵢ ≤ epsilon/n to 0, and moves q to Σ aᵢzᵢ. The last a, renormalised,
    weighs the original updates. E is a two-layer leaky-ReLU perceptron without biases, fitted under the L1 loss. No
    bound on f is claimed. Use it to reproduce the paper, and `attention` to defend.

    Reference: Wan and Chen, arXiv 2102.05257, as their code has it.

    Args:
        encoder: A file from `fljax fit`. A study that names none fits one for each task.
        passes: How often the weights are computed and the query is moved.
        scale: The factor on the cosines, before the softmax.
        epsilon: A weight of at most this over n becomes 0.
        init: The first query: the features' lower median, or their mean.
        components: Principal components of each tensor.
        layer_sizes: Splits the rows into tensors of these sizes, for updates that are one matrix.
        fit: The `attacks`, `rounds`, `steps` and `lr` of fitting.

    Examples:
        >>> import numpy as np
        >>> from fljax.aggregators.learned.encoder import Encoder, initial_weights
        >>> untrained = Encoder(initial_weights(2, True, np.random.default_rng(0)))
        >>> rows = np.array([[1.0, 1.0], [1.0, 1.1], [1.1, 1.0], [-1.0, -1.0]])
        >>> float(attention_paper(rows, encoder=untrained).weights[3])
        0.0
    """
    encoder, tensors = _loaded(encoder), trainable_tensors(updates, trainable)
    if layer_sizes:
        matrix = tree.flatten(tensors)
        if sum(layer_sizes) != matrix.shape[1]:
            raise InputError(f"layer_sizes add up to {sum(layer_sizes)}, but an update has {matrix.shape[1]} entries.")
        tensors = jnp.split(matrix, np.cumsum(layer_sizes)[:-1], axis=1)
    encoder.check_paper(len(valid), [tensor.shape[1:] for tensor in tensors], components)
    features = pca_features(tensors, components)
    weights = normalise(attend(encoder.weights, features, valid, passes, scale, epsilon, init).weights)
    return Aggregate(tree.weighted_sum(updates, weights), weights)


@aggregator(
    aliases=["attention_general"],
    _stored_as="attention_general",
    revision=2,
    prepare=GeneralEncoderFitting(),
    exempt={"pytree": "it measures each tensor apart, so it needs the model's structure"},
)
def attention(
    updates: Updates,
    *,
    valid: jax.Array,
    trainable: PyTree,
    encoder: Path | Encoder | None = None,
    passes: Count = 3,
    scale: Positive = 10.0,
    epsilon: NonNegative = 0.5,
    init: FirstQuery = "median_lower",
    max_length: Positive = 2.0,
    fit: GeneralFitting = GeneralFitting(),  # noqa: B008
) -> Aggregate:
    """Attention over the ways in which an update stands out, trained to distrust ways that no known attack has shown.

    The passes are those of `attention_paper`, with one ReLU perceptron for the query and another for the keys.
    For each tensor, eleven numbers say how far update i exceeds the round's
    median: in length and in shortness; in its cosine with the coordinate-wise median, either way; in signs that differ
    from it; in its outlying entries, and in sharing those with another update; in sharing its departure from the
    median, that departure's peaks, and its peaks in weights that others barely move; and in how few entries hold the
    departure. Copies count once in the medians. zᵢ is the greatest and the mean of each number over the tensors. The
    weighted updates are first cut to `max_length`. It needs an honest majority, and claims no bound.

    This form is fljax's own, after Wan and Chen, arXiv 2102.05257.

    Args:
        encoder: A file from `fljax fit`. A study that names none fits one for each task.
        passes: How often the weights are computed and the query is moved.
        scale: The factor on the cosines, before the softmax.
        epsilon: A weight of at most this over n becomes 0.
        init: The first query: the features' lower median, or their mean.
        max_length: In units of the round's median length.
        fit: The `attacks`, `rounds`, `steps`, `lr`, `caution`, `evenness` and `exposure` of fitting.

    Examples:
        >>> import numpy as np
        >>> from fljax.aggregators.learned.encoder import Encoder, initial_weights
        >>> untrained = Encoder(initial_weights(22, False, np.random.default_rng(0)) | {"spread": np.float32(0.1)})
        >>> rows = np.random.default_rng(0).normal(1, 0.5, (5, 100)) * [[1], [1], [1], [1], [-9]]
        >>> float(attention(rows, encoder=untrained).weights[4])
        0.0
    """
    encoder, tensors = _loaded(encoder), trainable_tensors(updates, trainable)
    encoder.check([tensor.shape[1:] for tensor in tensors])
    features = pooled(oddities(tensors, valid), encoder.weights[SPREAD])
    weights = normalise(attend(encoder.weights, features, valid, passes, scale, epsilon, init).weights)
    lengths = tree.norms(updates)
    cut = clip_factors(lengths, max_length * valid_median(lengths, valid))
    return Aggregate(tree.weighted_sum(updates, weights * cut), weights)
