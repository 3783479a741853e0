"""Rules that treat each coordinate by itself, and so give clients no weights."""

import math
from typing import Annotated

import jax
from pydantic import Field

from fljax.aggregators.base import aggregator
from fljax.aggregators.sorting import column_median, column_trimmed_mean, mean_around_median
from fljax.aggregators.weighting import decimal
from fljax.errors import InputError
from fljax.options import STATIC


@aggregator(flat=True, requires="n > 2f")
def median(updates: jax.Array, *, lower: bool = False) -> jax.Array:
    """Median of each coordinate.

    For an even n it is the midpoint of the two central values. An invalid row takes part as zeros. Needs n > 2f.

    Reference: Yin et al., ICML 2018.

    Args:
        lower: Take the lower of the two central values, as RobustFL-Bench does. This biases the result downward.

    Examples:
        >>> import jax.numpy as jnp
        >>> median(jnp.array([[1.0], [2.0], [3.0], [100.0]])).update.tolist()
        [2.5]
    """
    return column_median(updates, lower)


def _some_value_is_left(n: int, f: int | None, trim_ratio: float | None) -> bool:
    """n > 2f, unless trim_ratio is given"""
    return trim_ratio is not None or f is None or n > 2 * f


@aggregator(flat=True, requires=_some_value_is_left)
def trimmed_mean(
    updates: jax.Array, *, f: int | None = None, trim_ratio: Annotated[float | None, Field(ge=0, lt=0.5), STATIC] = None
) -> jax.Array:
    """Mean of each coordinate without its f smallest and f largest values.

    An invalid row takes part as zeros. Needs n > 2f.

    Reference: Yin et al., ICML 2018.

    Args:
        trim_ratio: Drop ⌊trim_ratio · n⌋ values at each end, whatever f is. Static under `jit`.

    Examples:
        >>> import jax.numpy as jnp
        >>> trimmed_mean(jnp.array([[-50.0], [1.0], [2.0], [100.0]]), f=1).update.tolist()
        [1.5]
    """
    trim = f if trim_ratio is None else math.floor(decimal("trim_ratio", trim_ratio) * len(updates))
    if trim is None:
        raise InputError("aggregator 'trimmed_mean' needs f or trim_ratio.")
    return column_trimmed_mean(updates, trim)


@aggregator(flat=True, requires="n > 2f")
def meamed(updates: jax.Array, *, f: int, valid: jax.Array) -> jax.Array:
    """Mean around the median: in each coordinate, the mean of the n − f values nearest the median.

    Ties go to the lowest client index. Needs n > 2f.

    Reference: Xie, Koyejo and Gupta, arXiv 1802.10116.

    Examples:
        >>> import jax.numpy as jnp
        >>> meamed(jnp.array([[1.0], [2.0], [3.0], [6.0], [100.0]]), f=1).update.tolist()
        [3.0]
    """
    return mean_around_median(updates, valid, len(updates) - f)
