"""Compression of what a client sends."""

import math
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from fljax.aggregators.sorting import kth_magnitude
from fljax.clients.transforms import client_transform
from fljax.options import STATIC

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


def _count(share: float, size: int) -> int:
    return max(math.floor(share * size * (1 + 1e-12)), 1)  # or 0.29 of 100 would be 28


def _largest(x: jax.Array, k: int) -> jax.Array:
    """A mask of exactly k magnitudes. Of equals, the first are taken."""
    edge = kth_magnitude(x, k)
    above, tied = jnp.abs(x) > edge, jnp.abs(x) == edge
    return above | (tied & (jnp.cumsum(tied) <= k - above.sum()))


def _top_k_bits(size: int, *, share: float) -> int:
    """Each value with its position, unless all values without positions are shorter."""
    return min(_count(share, size) * (FLOAT_BITS + (size - 1).bit_length()), FLOAT_BITS * size)


@client_transform(flat=True, init=_no_error, bits=_top_k_bits)
def top_k(update: jax.Array, *, state: jax.Array | None, share: Share = 0.01, error_feedback: bool = False) -> Sent:
    """Keep the largest `share` of the coordinates, and send zeros for the rest."""
    return _fed_back(lambda x: jnp.where(_largest(x, _count(share, len(x))), x, 0), update, state)
