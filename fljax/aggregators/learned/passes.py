"""The attention rule's passes over a round's features."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.learned.encoder import Weights, encode, is_shared

FirstQuery = Literal["median_lower", "mean"]
BEYOND = 2e4
"""More than any feature, so that invalid rows are sorted last."""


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
        ordered = jnp.sort(jnp.where(valid[:, None], rows, BEYOND), axis=0)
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
