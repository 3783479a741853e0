"""DeepSight, which clusters the clients by what their models reveal of their labels."""

import functools
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import cosine_distances, divide
from fljax.aggregators.host import callback
from fljax.aggregators.inspector import Inspector
from fljax.aggregators.weighting import clipped_average, normalise, valid_median
from fljax.errors import optional
from fljax.options import Count, Positive
from fljax.recording import record

CHUNK = 128
"""Random inputs that a model is given at once."""
LARGEST_LOG = 300.0
"""A ratio beyond e to this power would overflow float64 in a squared distance."""


def _can_cluster() -> bool:
    """scikit-learn is installed"""
    return bool(optional("sklearn.cluster", "sklearn"))


@aggregator(flat=True, requires=("n > 2f", _can_cluster))
def deepsight(
    updates: jax.Array,
    *,
    valid: jax.Array,
    key: jax.Array,
    inspector: Inspector,
    samples: Count = 256,
    seeds: Count = 3,
    tau: Annotated[Positive, Field(le=1)] = 1 / 3,
    min_cluster_size: Annotated[int, Field(ge=2)] = 5,
) -> Aggregate:
    """Clipped mean of the clusters of clients in which few seem to have trained on few labels.

    In the output layer, class c of C has the energy E = |Δbias| + Σ|Δweight| and the share P = E²/ΣE². A client's
    `score` T counts the classes with P > max(0.01, 1/C) · max P, and it is a `suspect` if T ≤ median(T)/2. D is the
    mean ratio of its model's probabilities to the global model's on random inputs. HDBSCAN clusters the clients by P,
    by the cosines of Δbias, and by D for each seed, and then once more by how often those three set two clients apart.
    Clusters with a share of suspects below τ are accepted, and a client in no cluster is judged alone. The accepted are
    clipped to the median of all norms and averaged. The model must end in a dense layer. Needs n > 2f.

    The models run on the device, and only HDBSCAN on the host. It needs the extra `fljax[sklearn]`.

    Departures: `samples` is far below the sources' 20,000, which cost 60,000 (n + 1) forward passes a round, and the
    inputs are drawn afresh in each round. BackFed and FLPoison divide logits and not probabilities. FLPoison drops
    clients that are in no cluster. A model with outputs that are not finite counts as invalid.

    Reference: Rieger, Nguyen, Miettinen and Sadeghi, NDSS 2022.

    Args:
        samples: Random inputs for each seed, rounded up to whole chunks of 128 if there are more.
        seeds: How many times D is drawn and clustered.
        tau: τ, the share of suspects at which a cluster is rejected.
        min_cluster_size: HDBSCAN's, as in BackFed and FLPoison. With fewer than twice as many clients in a round there
            is no cluster, and T alone decides.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import Inspector
        >>> inspector = Inspector.of(lambda kernel, x: x @ kernel, jnp.zeros((3, 3)), jnp.eye(3), jnp.arange(3))
        >>> updates = jnp.ones((3, 9)).at[2, ::3].set(9)  # the last client's energy is all in one class
        >>> deepsight(updates, key=jax.random.key(0), inspector=inspector).weights.tolist()
        [0.5, 0.5, 0.0]
    """
    rows = jax.lax.stop_gradient(updates)
    rows = jnp.concatenate([jnp.zeros_like(rows[:1]), rows])  # the global model comes first
    kernels, biases = (part[1:] - part[0] for part in jax.lax.map(inspector.output_layer, rows))
    energies = jnp.abs(biases) + jnp.sum(jnp.abs(kernels), axis=1)
    relative = jnp.square(divide(energies, jnp.max(energies, axis=1, keepdims=True)))
    exceedings = jnp.sum(relative > max(0.01, 1 / energies.shape[1]), axis=1)
    ratios = jax.lax.map(functools.partial(log_ratios, inspector, rows, samples), jax.random.split(key, seeds))
    usable = valid & jnp.isfinite(ratios).all(axis=(0, 2)) & jnp.isfinite(energies).all(axis=1)
    suspect = usable & (exceedings <= valid_median(exceedings, usable) / 2)
    pairs = jax.ShapeDtypeStruct((len(valid), len(valid)), bool)
    prints = usable, normalise(relative), cosine_distances(biases), ratios
    together = callback(functools.partial(_together, size=min_cluster_size), pairs, prints)
    accepted = usable & (jnp.sum(together & suspect, axis=1) / jnp.sum(together, axis=1) < tau)
    record("score", jnp.where(usable, exceedings, jnp.nan))
    record("suspect", suspect)
    return clipped_average(updates, accepted, valid_median(tree.norms(updates), valid))


def log_ratios(inspector: Inspector, rows: jax.Array, samples: int, key: jax.Array) -> jax.Array:
    """ln D, `(n, C)`, of the models after the first against the first. Ratios themselves could overflow."""

    def chunk(key: jax.Array) -> jax.Array:
        inputs = inspector.noise(key, min(samples, CHUNK))

        def log_probs(update: jax.Array) -> jax.Array:
            return jax.nn.log_softmax(inspector.infer(update, inputs))

        before = log_probs(rows[0])
        return jax.lax.map(lambda update: _log_mean_exp(log_probs(update) - before), rows[1:])

    return _log_mean_exp(jax.lax.map(chunk, jax.random.split(key, -(-samples // CHUNK))))


def _log_mean_exp(x: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(x, axis=0) - np.log(len(x)).item()


def _same_cluster(points: np.ndarray, size: int, metric: str = "euclidean") -> np.ndarray:
    """`(n, n)`. A point that HDBSCAN leaves out is together with itself only."""
    # scikit-learn counts a point among its own neighbours, and the hdbscan package of the sources does not.
    hdbscan = optional("sklearn.cluster", "sklearn").HDBSCAN(size, min_samples=size + 1, metric=metric, copy=True)
    labels = hdbscan.fit_predict(points.astype(np.float64))
    return (labels == labels[:, None]) & (labels >= 0) | np.eye(len(labels), dtype=bool)


def _together(prints: tuple[np.ndarray, ...], size: int) -> np.ndarray:
    """Which clients end up in one cluster, on the host."""
    usable, shares, angles, ratios = map(np.asarray, prints)
    together = np.eye(len(usable), dtype=bool)
    if usable.sum() >= 2 * size:
        order = np.lexsort(shares.T)  # HDBSCAN settles ties by position, which should not be the clients' order
        own = order[usable[order]]
        pairs = np.ix_(own, own)
        outputs = [_same_cluster(np.exp(np.minimum(log[own], LARGEST_LOG), dtype=np.float64), size) for log in ratios]
        angles = angles[pairs] * (1 - np.eye(len(own)))
        votes = np.mean(outputs, axis=0), _same_cluster(shares[own], size), _same_cluster(angles, size, "precomputed")
        together[pairs] = _same_cluster(1 - np.mean(votes, axis=0), size, "precomputed")
    return together
