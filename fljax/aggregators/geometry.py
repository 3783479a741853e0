"""Lengths, angles and distances of the rows of an `(n, d)` matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree

CPU_BLOCK, ACCELERATOR_BLOCK = 2**16, 2**24
"""Differences held at once: few enough for a CPU's cache, and many enough to keep an accelerator busy."""
STRIPS = 4
"""How many such sets of differences one step of the loop adds up."""


def divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """The quotient, which is 0, with a finite gradient, where the denominator is not positive."""
    positive = denominator > 0
    return jnp.where(positive, numerator / jnp.where(positive, denominator, 1), 0)


def _pairwise(x: jax.Array, term: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The `(n, n)` sums of `term` over the differences of two rows. They serve to select, and carry no gradient."""
    x = jax.lax.stop_gradient(x)
    n, d = x.shape
    first, second = np.triu_indices(n, 1)
    budget = CPU_BLOCK if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK
    width = max(budget // max(len(first), 1) // 64, 1) * 64
    blocks, rest = divmod(d, STRIPS * width)

    def terms(columns: jax.Array) -> jax.Array:
        return term(columns[first] - columns[second])

    def add_block(block: jax.Array, sums: jax.Array) -> jax.Array:
        # Sums stay apart by column until the end, so that a step is one elementwise kernel with no reduction.
        for strip in range(STRIPS):
            sums += terms(jax.lax.dynamic_slice_in_dim(x, (block * STRIPS + strip) * width, width, axis=1))
        return sums

    total = jnp.sum(terms(x[:, d - rest :]), axis=1)
    if blocks:
        total += jnp.sum(jax.lax.fori_loop(0, blocks, add_block, jnp.zeros((len(first), width), x.dtype)), axis=1)
    upper = jnp.zeros((n, n), x.dtype).at[first, second].set(total)
    return upper + upper.T


@jax.jit
def squared_distances(x: jax.Array) -> jax.Array:
    """Exactly symmetric, and from differences, since ‖a‖² + ‖b‖² − 2a·b loses close pairs in float32."""
    return _pairwise(x, jnp.square)


@jax.jit
def manhattan_distances(x: jax.Array) -> jax.Array:
    return _pairwise(x, jnp.abs)


@jax.jit
def cosine_distances(x: jax.Array) -> jax.Array:
    """1 − cos between rows, as ½‖u − v‖² on unit vectors. A zero row has cosine 0 with every row."""
    lengths = tree.norms(x)
    distances = squared_distances(divide(x, lengths[:, None])) / 2
    return jnp.where((lengths > 0) & (lengths[:, None] > 0), distances, 1)


@jax.jit
def cosines(x: jax.Array, direction: jax.Array) -> jax.Array:
    """Each row's cosine with one vector. It is 0 where either is zero, and where the vector is not valid."""
    direction = tree.keep(direction[None], tree.valid_rows(direction[None]))
    return divide(tree.dots(x, divide(direction, tree.norms(direction))[0]), tree.norms(x))


def clip_factors(lengths: jax.Array, limit: jax.Array | float) -> jax.Array:
    """min(1, limit / length), which is 1 for a zero row."""
    long = lengths > limit
    return jnp.where(long, limit / jnp.where(long, lengths, 1), 1)


def centred_gram(distances: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """⟨xᵢ − μ, xⱼ − μ⟩ for the weighted mean μ, from squared distances, as a matrix within [−1, 1] and its unit.

    Rows of weight 0 are left out, so that a far outlier costs the others no precision.
    """
    pairs = (weights > 0) & (weights[:, None] > 0)
    distances = jnp.where(pairs, distances, 0)
    unit = jnp.max(distances)
    distances = divide(distances, unit)
    means = jnp.matmul(distances, weights, precision="highest")
    gram = (means + means[:, None] - jnp.sum(weights * means) - distances) / 2
    return jnp.where(pairs, gram, 0), unit
