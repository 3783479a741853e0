"""What the attention rule sees of a round: a short vector for each client. No feature carries a gradient."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators.geometry import divide
from fljax.aggregators.sorting import column_median
from fljax.aggregators.weighting import valid_median
from fljax.tree import Updates

LARGEST = 1e4
"""A bound on relative features, which keeps the encoder's squares within float32."""
PROFILE = 12
"""Features in a tensor's profile."""
TAIL = (4.0, 20.0)
"""An entry's tail is its part between these multiples of its coordinate's median magnitude."""


def trainable_tensors(updates: Updates, trainable: Any) -> list[Any]:
    pairs = zip(jax.tree.leaves(updates), jax.tree.leaves(trainable), strict=True)
    return [leaf if free is True else leaf * free for leaf, free in pairs if free is not False]


def pca_width(shapes: Sequence[Sequence[int]], clients: int, components: int) -> int:
    """How many columns `pca_features` gives for tensors of these shapes."""
    return sum(min(components, clients, math.prod(shape)) for shape in shapes)


def pca_features(tensors: list[jax.Array], components: int = 10, relative_to: jax.Array | None = None) -> jax.Array:
    """Each row's coordinates along the leading uncentred principal axes of each `(n, ...)` tensor, side by side.

    The entry of largest magnitude in each column is positive. The features carry no gradient. Given a mask
    `relative_to`, each tensor's columns are in units of the median length of those rows there: small tensors then count
    as much as large ones, late rounds as much as early ones, and a row's length says how it compares with the others.
    """
    blocks = [tree.flatten(jax.lax.stop_gradient(tensor)) for tensor in tensors]
    n = len(blocks[0])
    grams = jnp.stack([jnp.matmul(block, block.T, precision="highest") for block in blocks])
    unit = jnp.max(jnp.abs(grams), axis=(1, 2), keepdims=True)
    values, vectors = jnp.linalg.eigh(grams / jnp.where(unit > 0, unit, 1))
    values, vectors = values[:, None, ::-1], vectors[:, :, ::-1]
    real = values > 8 * jnp.finfo(values.dtype).eps * values[..., :1]  # below this, an eigenpair is rounding noise
    columns = vectors * jnp.sqrt(jnp.where(real, values, 0)) * jnp.sqrt(unit)
    columns = jnp.where(columns.max(axis=1, keepdims=True) < -columns.min(axis=1, keepdims=True), -columns, columns)
    if relative_to is not None:
        lengths = jnp.sqrt(jnp.diagonal(grams, axis1=1, axis2=2))
        typical = jax.vmap(valid_median, (0, None))(lengths, relative_to)[:, None, None]
        columns = jnp.clip(columns / jnp.maximum(typical, 1e-20), -LARGEST, LARGEST)
    kept = [own[:, : min(components, n, block.shape[1])] for own, block in zip(columns, blocks, strict=True)]
    return jnp.concatenate(kept, axis=1)


def tails(x: jax.Array, magnitude: jax.Array) -> jax.Array:
    """Of `(n, d)` rows, given each coordinate's median magnitude."""
    ratio = x / jnp.maximum(magnitude + magnitude.mean() / 100, 1e-30)
    return jnp.clip(ratio, -TAIL[1], TAIL[1]) - jnp.clip(ratio, -TAIL[0], TAIL[0])


@jax.jit
def _measure(x: jax.Array, median: jax.Array, magnitude: jax.Array) -> tuple[jax.Array, ...]:
    """Of one tensor's `(n, d)` rows: lengths, cosines and signs shared with the median, and the tails' Gram matrix."""
    outlying, lengths = tails(x, magnitude), tree.norms(x)
    cosines = divide(tree.dots(x, median), lengths * jnp.linalg.norm(median))
    signs = jnp.mean(jnp.sign(x) * jnp.sign(median), axis=1)
    return lengths, cosines, signs, jnp.matmul(outlying, outlying.T, precision="highest")


def profiles(tensors: list[jax.Array], valid: jax.Array) -> jax.Array:
    """How each row compares with the others in each `(n, ...)` tensor, in terms that mean the same in every round.

    Principal axes turn from round to round, and follow the large coordinates. A backdoor's mark is elsewhere: its
    attackers all move weights that most clients barely move. So six numbers are taken: the row's relative length, its
    cosine and its share of signs with the coordinate-wise median, the greatest and the mean cosine of its tails with
    other rows' tails, and the tails' relative length. Each appears as it is, and standardised over the valid rows.
    """
    blocks = [tree.flatten(jax.lax.stop_gradient(tensor)) for tensor in tensors]
    matrix, ends = jnp.concatenate(blocks, axis=1), np.cumsum([block.shape[1] for block in blocks])[:-1]
    # Without the barrier, XLA sorts again for every use.
    typical = jax.lax.optimization_barrier([column_median(matrix), column_median(jnp.abs(matrix))])
    measured = map(_measure, blocks, *(jnp.split(vector, ends) for vector in typical))
    lengths, cosines, signs, grams = map(jnp.stack, zip(*measured, strict=True))
    middle = jnp.vectorize(lambda values: valid_median(values, valid)[None], signature="(n)->(m)")
    count = jnp.maximum(jnp.sum(valid), 1)

    def relative(values: jax.Array) -> jax.Array:
        return jnp.clip(jnp.log(values + 1e-20) - jnp.log(middle(values) + 1e-20), -5, 5)

    reach = jnp.sqrt(jnp.diagonal(grams, axis1=1, axis2=2))
    alike = divide(grams, reach[:, None] * reach[..., None]) * (1 - jnp.eye(len(valid)))
    plain = jnp.stack(
        [relative(lengths), cosines, signs, alike.max(axis=2), 3 * alike.sum(axis=2) / count, relative(reach + 1)]
    )
    centred = jnp.where(valid, plain - middle(plain), 0)
    standard = centred / (jnp.abs(centred).sum(axis=2, keepdims=True) / count + 1e-3)
    return jnp.concatenate([3 * plain, standard]).reshape(-1, len(valid)).T  # 3 brings both near unit size


def features_of(tensors: list[jax.Array], valid: jax.Array, components: int, shared: bool, profiled: bool) -> jax.Array:
    """The `(n, k)` features: principal components and then, if asked for, profiles. Invalid rows must be zeros."""
    principal = pca_features(tensors, components, None if shared else valid)
    return jnp.concatenate([principal, profiles(tensors, valid)], axis=1) if profiled else principal
