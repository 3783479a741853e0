"""Compression of what a client sends."""

import functools
import math
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from pydantic import Field

from fljax.aggregators.sorting import kth_magnitude
from fljax.aggregators.voting import typical_magnitude
from fljax.aggregators.weighting import share_of
from fljax.clients.transforms import client_transform
from fljax.options import STATIC, Count

Share = Annotated[float, Field(gt=0, le=1), STATIC]
Sent = tuple[jax.Array, jax.Array | None]
"""What a client sends, and the error that it keeps."""
FLOAT_BITS = 32


def _no_error(update: jax.Array, *, error_feedback: bool) -> jax.Array | None:
    return jnp.zeros_like(update) if error_feedback else None


def _fed_back(compress: Callable[[jax.Array], jax.Array], update: jax.Array, error: jax.Array | None) -> Sent:
    """Send C(x + e), and keep e ← x + e − C(x + e) (Karimireddy et al., ICML 2019)."""
    owed = update if error is None else update + error
    sent = compress(owed)
    return sent, None if error is None else owed - sent


def _largest(x: jax.Array, k: int) -> jax.Array:
    """A mask of exactly k magnitudes. Of equals, the first are taken."""
    edge = kth_magnitude(x, k)
    above, tied = jnp.abs(x) > edge, jnp.abs(x) == edge
    return above | (tied & (jnp.cumsum(tied) <= k - above.sum()))


def _sparse(update: jax.Array, *, share: float) -> jax.Array:
    return jnp.where(_largest(update, share_of("share", share, len(update))), update, 0)


def _sparse_bits(size: int, *, share: float) -> int:
    """Each value with its position, unless all values without positions are shorter."""
    return min(share_of("share", share, size) * (FLOAT_BITS + (size - 1).bit_length()), FLOAT_BITS * size)


@client_transform(flat=True, init=_no_error, bits=_sparse_bits)
def top_k(update: jax.Array, *, state: jax.Array | None, share: Share = 0.01, error_feedback: bool = False) -> Sent:
    """Keep the largest `share` of the coordinates, and send zeros for the rest."""
    return _fed_back(functools.partial(_sparse, share=share), update, state)


@client_transform(flat=True, init=_no_error, bits=_sparse_bits, form=_sparse)
def random_k(
    update: jax.Array, *, state: jax.Array | None, key: jax.Array, share: Share = 0.01, error_feedback: bool = False
) -> Sent:
    """Keep a random `share` of the coordinates, enlarged so that the result is unbiased.

    With error feedback they are not enlarged, since the error would then grow without bound.
    """
    k = share_of("share", share, len(update))
    kept, factor = _largest(jax.random.uniform(key, update.shape), k), 1 if error_feedback else len(update) / k
    return _fed_back(lambda x: jnp.where(kept, factor * x, 0), update, state)


def _qsgd_bits(size: int, *, levels: int, bucket: int) -> int:
    return size * (2 * levels).bit_length() + FLOAT_BITS * math.ceil(size / bucket)


def _quantised(x: jax.Array, *, levels: int, bucket: int, chance: ArrayLike = 0.5) -> jax.Array:
    """Each value moves up to the next level if it lies further above the one below than 1 − `chance`."""
    tops = jnp.pad(jnp.abs(x), (0, -len(x) % bucket)).reshape(-1, bucket).max(axis=1)
    spacing = jnp.repeat(jnp.where(tops > 0, tops / levels, 1), bucket)[: len(x)]
    return jnp.sign(x) * spacing * jnp.minimum(jnp.floor(jnp.abs(x) / spacing + chance), levels)


@client_transform(flat=True, init=_no_error, bits=_qsgd_bits, form=_quantised)
def qsgd(
    update: jax.Array,
    *,
    state: jax.Array | None,
    key: jax.Array,
    levels: Count = 7,
    bucket: Count = 512,
    error_feedback: bool = False,
) -> Sent:
    """Round each coordinate at random, without bias, to one of `levels` magnitudes (Alistarh et al., NeurIPS 2017).

    Each `bucket` of coordinates is scaled by its largest, as in the paper's experiments. With error feedback the
    nearest level is taken, since random rounding can make the error grow without bound.
    """
    chance = 0.5 if error_feedback else jax.random.uniform(key, update.shape)
    return _fed_back(functools.partial(_quantised, levels=levels, bucket=bucket, chance=chance), update, state)


@client_transform(flat=True, init=_no_error, bits=lambda size: size + FLOAT_BITS)
def sign(update: jax.Array, *, state: jax.Array | None, error_feedback: bool = False) -> Sent:
    """Send each coordinate's sign, and one magnitude for all: their mean (Karimireddy et al., ICML 2019)."""
    return _fed_back(lambda x: jnp.sign(x) * typical_magnitude(x), update, state)
