"""Scope, which compares updates by how much they change each weight relative to its size."""

import jax
import jax.numpy as jnp

from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import cosine_distances, divide
from fljax.aggregators.weighting import average
from fljax.recording import record

COPY, FAR = 1e-6, 100.0
"""A cosine distance below the first marks a copy, and counts as the second."""


@aggregator(flat=True, requires="n > 2f")
def scope(updates: jax.Array, *, global_params: jax.Array, num_samples: jax.Array, valid: jax.Array) -> Aggregate:
    """Mean of a chain of nearest neighbours that starts at the most central update, judged by relative changes.

    In each coordinate, zᵢ = sign(xᵢ) · (|xᵢ| / (|global + xᵢ| + |global|))², which brings out small weights that change
    much. Two clients are 1 − cos(zᵢ, zⱼ) apart, or 100 if that is below 10⁻⁶, so that copies do not support each
    other. The `score` is the sum of a client's distances. The chain starts at the lowest, and moves to the nearest
    neighbour until it meets one of its own. Its members, who are often only two or three, are averaged by their numbers
    of examples. No length is bounded. Needs n > 2f.

    Departures: z is 0 for a weight that is and stays 0, and a zero update is at distance 1 from all others. The
    authors' code gives NaN for both.

    Reference: Huang, Li, Yan, Gao, Chen, Shi, Chen and Ng, IEEE Transactions on Information Forensics and Security 20,
    2025.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[1.0, 0.5], [0.5, 1.0], [-0.5, -0.5]])
        >>> scope(updates, global_params=jnp.ones(2)).weights.tolist()
        [0.5, 0.5, 0.0]
    """
    distances = cosine_distances(relative_changes(updates, global_params))
    distances = jnp.where(distances < COPY, FAR, distances)
    others = valid & ~jnp.eye(len(valid), dtype=bool)
    scores = jnp.sum(distances, axis=1, where=others)
    record("score", jnp.where(valid, scores, jnp.nan))
    start = jnp.argmin(jnp.where(valid, scores, jnp.inf))
    nearest = jnp.argmin(jnp.where(others, distances, jnp.inf), axis=1)
    return average(updates, num_samples * _chain(start, nearest))


@jax.jit
def relative_changes(updates: jax.Array, model: jax.Array) -> jax.Array:
    """Each zᵢ, at a scale of its own at which its squares do not underflow."""
    updates, model = jax.lax.stop_gradient((updates, model))
    ratios = divide(updates, jnp.abs(model + updates) + jnp.abs(model))
    ratios = divide(ratios, jnp.max(jnp.abs(ratios), axis=1, keepdims=True))
    return ratios * jnp.abs(ratios)


@jax.jit
def _chain(start: jax.Array, following: jax.Array) -> jax.Array:
    """The mask of all that is reached from `start`."""
    _, visited = jax.lax.scan(lambda place, _: (following[place], place), start, length=len(following))
    return jnp.zeros(len(following), bool).at[visited].set(True)
