"""A rule that reads only the updates' signs."""

import jax
import jax.numpy as jnp

from fljax.aggregators.base import aggregator
from fljax.aggregators.weighting import valid_median
from fljax.options import Positive


def typical_magnitude(updates: jax.Array) -> jax.Array:
    """The mean magnitude of each row's coordinates that are not zero."""
    return jnp.abs(updates).sum(axis=-1) / jnp.maximum(jnp.count_nonzero(updates, axis=-1), 1)


@aggregator(flat=True, requires="n > 2f")
def majority_vote(updates: jax.Array, *, valid: jax.Array, step: Positive | None = None) -> jax.Array:
    """In each coordinate, a step in the direction that most clients take.

    The aggregate is step · sign(Σᵢ sign(xᵢ)), which is 0 where the vote is tied. It goes with the transform `sign`.
    Needs n > 2f.

    Departures: the paper's step is a learning rate that the user must find. By default it is here the median of the
    updates' mean magnitudes, so that it follows `clients.lr`.

    Reference: Bernstein, Zhao, Azizzadenesheli and Anandkumar, ICLR 2019.

    Args:
        step: How far each coordinate moves.

    Examples:
        >>> import jax.numpy as jnp
        >>> majority_vote(jnp.array([[1.0, -1.0], [1.0, 1.0], [-9.0, -9.0]])).update.tolist()
        [1.0, -1.0]
    """
    size = valid_median(typical_magnitude(updates), valid) if step is None else step
    return size * jnp.sign(jnp.sign(updates).sum(axis=0))
