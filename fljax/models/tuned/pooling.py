"""Pools for every platform. XLA's own max-pool takes its gradient by a scatter, and writes four index arrays for it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from fljax.models.tuned.windows import Window, add, padded

MOST_TAPS = 49
"""A larger window would add more to compiling than it saves."""


def first_maximum(best: Array, *others: Array) -> tuple[Array, Array]:
    """The elementwise maximum, and which argument first has it."""
    winner = jnp.zeros_like(best, jnp.int8)
    for index, other in enumerate(others, 1):
        winner, best = jnp.where(other > best, jnp.int8(index), winner), lax.max(best, other)
    return best, winner


def _tiles(window: Window) -> bool:
    """Whether the window's positions neither overlap nor leave gaps."""
    return window.size == window.strides and not any(map(any, window.padding))


def _from_tiles(tiles: Array, shape: tuple[int, ...]) -> Array:
    """Images from `(batch, rows, height, columns, width, channels)`, with zeros where no tile reaches."""
    batch, rows, height, columns, width, channels = tiles.shape
    covered = tiles.reshape(batch, rows * height, columns * width, channels)
    return padded(covered, (0, shape[1] - rows * height), (0, shape[2] - columns * width))


def max_pool(x: Array, window: Window) -> Array:
    """It stores the arg-max as int8, and the first maximum of a window gets the gradient."""
    shape = x.shape

    @jax.custom_vjp
    def pool(x: Array) -> Array:
        return functools.reduce(lax.max, window.read(x, -jnp.inf).values())

    def forward(x: Array) -> tuple[Array, Array]:
        return first_maximum(*window.read(x, -jnp.inf).values())

    def backward(winner: Array, g: Array) -> tuple[Array]:
        taps = window.live_taps(shape)
        if not _tiles(window):
            parts = {tap: jnp.where(winner == index, g, 0) for index, tap in enumerate(taps)}
            return (window.overlap_add(parts, shape),)
        places = jnp.arange(len(taps), dtype=jnp.int8).reshape(window.rows.size, 1, -1, 1)
        return (_from_tiles(jnp.where(winner[:, :, None, :, None] == places, g[:, :, None, :, None], 0), shape),)

    pool.defvjp(forward, backward)
    return pool(x)


def sum_pool(x: Array, window: Window) -> Array:
    """The sum of each window. XLA's gradient is another such sum, over an input stuffed with zeros."""
    shape = x.shape

    @jax.custom_vjp
    def pool(x: Array) -> Array:
        return add(window.read(x.astype(jnp.float32)).values()).astype(x.dtype)

    def backward(_: None, g: Array) -> tuple[Array]:
        if not _tiles(window):
            return (window.overlap_add(dict.fromkeys(window.live_taps(shape), g), shape),)
        tiles = len(g), g.shape[1], window.rows.size, g.shape[2], window.columns.size, g.shape[3]
        return (_from_tiles(jnp.broadcast_to(g[:, :, None, :, None], tiles), shape),)

    pool.defvjp(lambda x: (pool(x), None), backward)
    return pool(x)
