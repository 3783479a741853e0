"""Batch norm over a batch's real examples, with gradients written by hand, for every platform."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax


def channel_sum(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).sum(0)


def _real(x: Array, mask: Array | None) -> Array:
    """Float32 values, with zeros for filler examples."""
    x = x.astype(jnp.float32)
    return x if mask is None else jnp.where(mask[:, None, None, None], x, 0)


def _real_sum(x: Array, mask: Array | None) -> Array:
    """Each channel's sum over the real examples. Masking an example's sums is less work than masking its values."""
    return channel_sum(_real(x.sum((1, 2), jnp.float32, keepdims=True), mask))


def real_count(x: Array, mask: Array | None) -> Array:
    """How many values of each channel belong to real examples."""
    examples = jnp.float32(len(x)) if mask is None else mask.sum(dtype=jnp.float32)
    return examples * (x.shape[1] * x.shape[2])


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def batch_norm(x: Array, scale: Array, bias: Array, mask: Array | None, eps: float) -> tuple[Array, Array, Array]:
    """The normalised batch, and the mean and biased variance of its real examples, which carry no gradient.

    The variance is taken about the mean, since E[x²] − E[x]² cancels in float32. Filler examples come out as zeros:
    scaled by the statistics of a few real examples, they could otherwise grow from layer to layer until they overflow.
    """
    count = jnp.maximum(real_count(x, mask), 1)
    mean = _real_sum(x, mask) / count
    variance = _real_sum(jnp.square(x - mean), mask) / count
    y = (x - mean) * (scale * lax.rsqrt(variance + eps)) + bias
    return _real(y, mask).astype(x.dtype), mean, variance


def _batch_norm_forward(x: Array, scale: Array, bias: Array, mask: Array | None, eps: float) -> tuple[tuple, tuple]:
    y, mean, variance = batch_norm.fun(x, scale, bias, mask, eps)  # a second derivative must see the statistics vary
    return (y, mean, variance), (x, scale, mask, mean, lax.rsqrt(variance + eps))


def _batch_norm_backward(eps: float, saved: tuple, cotangents: tuple) -> tuple[Array, Array, Array, None]:
    x, scale, mask, mean, inverse = saved
    count = jnp.maximum(real_count(x, mask), 1)
    g, centred = cotangents[0].astype(jnp.float32), x - mean
    dbias, dscale = _real_sum(g, mask), _real_sum(g * centred, mask) * inverse
    dx = (g - dbias / count - centred * (dscale * inverse / count)) * (scale * inverse)
    return _real(dx, mask).astype(x.dtype), dscale, dbias, None


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


@jax.custom_vjp
def affine(x: Array, scale: Array, bias: Array) -> Array:
    """Each channel scaled and shifted."""
    return (x * scale + bias).astype(x.dtype)


def _affine_backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array, Array]:
    (x, scale), g = saved, g.astype(jnp.float32)
    return (g * scale).astype(x.dtype), channel_sum(g * x), channel_sum(g)


affine.defvjp(lambda x, scale, bias: (affine(x, scale, bias), (x, scale)), _affine_backward)
