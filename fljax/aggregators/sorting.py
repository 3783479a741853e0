"""Order statistics of the columns of an `(n, d)` matrix, and of its rows."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators.geometry import CPU_BLOCK

NETWORK_LIMIT = 32
"""The most rows that an unrolled network sorts. Its compile time grows as n log² n."""


def _stages(n: int) -> Iterator[list[tuple[int, int]]]:
    """Batcher's merge exchange network for any n (Knuth, algorithm 5.2.2M). No row is in two pairs of a stage."""
    powers = [1 << bit for bit in reversed(range((n - 1).bit_length()))]
    for p in powers:
        for gap, side in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            yield [(i, i + gap) for i in range(n - gap) if i & p == side]


def _looped_middle_mean(x: jax.Array, low: int, high: int) -> jax.Array:
    """The network as a loop over its stages, on a block of columns at a time. A CPU's own sort is ten times slower."""
    n, d = x.shape
    stages = list(_stages(n))
    partners = np.tile(np.arange(n, dtype=np.int32), (len(stages), 1))
    for partner, pairs in zip(partners, stages, strict=True):
        for i, j in pairs:
            partner[i], partner[j] = j, i
    width = min(d, max(CPU_BLOCK // n // 64, 1) * 64)

    def exchange(rows: jax.Array, partner: jax.typing.ArrayLike) -> tuple[jax.Array, None]:
        others, first = rows.at[partner].get(mode="promise_in_bounds"), jnp.arange(n) < partner
        return jnp.where(first[:, None] == (others < rows), others, rows), None

    def block(number: jax.Array, means: jax.Array) -> jax.Array:
        start = jnp.minimum(number * width, d - width)
        rows = jax.lax.scan(exchange, jax.lax.dynamic_slice_in_dim(x, start, width, axis=1), partners)[0]
        return jax.lax.dynamic_update_slice_in_dim(means, rows[low:high].mean(axis=0), start, axis=0)

    return jax.lax.fori_loop(0, -(-d // width), block, jnp.zeros_like(x[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _middle_mean(x: jax.Array, low: int, high: int) -> jax.Array:
    """The mean of each column's sorted values from `low` up to, but without, `high`."""
    if len(x) > NETWORK_LIMIT:
        return jax.lax.platform_dependent(
            x,
            cpu=lambda x: _looped_middle_mean(x, low, high),
            default=lambda x: jnp.mean(jnp.sort(x, axis=0, stable=False)[low:high], axis=0),
        )
    rows = list(x)
    for i, j in itertools.chain(*_stages(len(rows))):
        rows[i], rows[j] = jnp.minimum(rows[i], rows[j]), jnp.maximum(rows[i], rows[j])
    return functools.reduce(jnp.add, rows[low:high]) / (high - low)


@_middle_mean.defjvp
def _middle_mean_jvp(low: int, high: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The values that were kept, and any tied with them, share the slope. The network's own is 100 times slower."""
    (x,), (change,) = primals, tangents
    least, most = jax.lax.optimization_barrier([_middle_mean(x, rank, rank + 1) for rank in (low, high - 1)])
    kept = ((least <= x) & (x <= most)).astype(x.dtype)
    share = jax.lax.optimization_barrier(1 / jnp.maximum(functools.reduce(jnp.add, kept), 1))
    return _middle_mean(x, low, high), jnp.sum(kept * share * change, axis=0)


@functools.partial(jax.jit, static_argnames="trim")
def column_trimmed_mean(x: jax.Array, trim: int) -> jax.Array:
    """Each column's mean without its `trim` smallest and `trim` largest values."""
    return _middle_mean(x, trim, len(x) - trim)


@functools.partial(jax.jit, static_argnames="lower")
def column_median(x: jax.Array, lower: bool = False) -> jax.Array:
    """Each column's median: for an even count the midpoint, or the lower of the central values."""
    low = (len(x) - 1) // 2
    return _middle_mean(x, low, low + 1 if lower else len(x) - low)


@functools.partial(jax.jit, static_argnames="count")
def mean_around_median(x: jax.Array, valid: jax.Array, count: int) -> jax.Array:
    """Each column's mean over the `count` valid values nearest its median. Ties go to the first row."""
    fixed = jax.lax.stop_gradient(x)
    gaps = jnp.where(valid[:, None], jnp.abs(fixed - column_median(fixed)), jnp.inf)
    radius = _middle_mean(gaps, count - 1, count)

    def add(carry: tuple[jax.Array, jax.Array], row: tuple[jax.Array, jax.Array]) -> tuple[tuple[jax.Array, ...], None]:
        (total, places), (values, gap) = carry, row
        on_edge = (gap == radius) & (places > 0)
        return (total + jnp.where((gap < radius) | on_edge, values, 0), places - on_edge), None

    start = jnp.zeros_like(radius), count - jnp.sum(gaps < radius, axis=0)
    (total, _), _ = jax.lax.scan(add, start, (x, gaps), unroll=len(x) <= NETWORK_LIMIT)  # type: ignore[arg-type]
    return total / jnp.clip(jnp.sum(valid), 1, count)


@jax.jit
def kth_magnitude(x: jax.Array, k: int | jax.Array) -> jax.Array:
    """The k-th largest magnitude along the last axis, which is kept. It carries no gradient."""
    # Non-negative floats are ordered as their bits are, so a count for each bit finds it, ten times faster than a sort.
    width = 8 * x.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(jnp.abs(jax.lax.stop_gradient(x)), f"int{width}")

    def set_bit(found: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        enough = jnp.sum(bits >= found | bit, axis=-1, keepdims=True) >= k
        return jnp.where(enough, found | bit, found), None

    powers = jnp.asarray([1 << place for place in reversed(range(width - 1))], bits.dtype)
    return jax.lax.bitcast_convert_type(jax.lax.scan(set_bit, jnp.zeros_like(bits[..., :1]), powers)[0], x.dtype)
