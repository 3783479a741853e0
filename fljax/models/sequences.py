"""Layers over sequences of tokens, which the text models and the pretrained transformers share.

Activations are (batch, length, width). A text is padded on the right with negative ids.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from fljax.models.blocks import Activation

UNSEEN = -1e30
"""The score of a position that attention may not see. It is finite, so that an empty text gives no NaN."""


class Embedding(nnx.Module):
    def __init__(self, table: nnx.Variable) -> None:
        self.table = table
        self.dtype: DTypeLike | None = None

    def __call__(self, tokens: Array | np.ndarray) -> Array:
        return jnp.take(self.table.get_value(), tokens, axis=0, mode="clip").astype(self.dtype)


@functools.partial(jax.jit, static_argnames="eps")
def standardise(x: Array, eps: float = 1e-5) -> Array:
    """Mean 0 and variance 1 along the last axis, computed in float32."""
    centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
    return (centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps)).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, scale: nnx.Variable, bias: nnx.Variable, eps: float = 1e-5) -> None:
        self.scale, self.bias, self.eps = scale, bias, eps

    def __call__(self, x: Array) -> Array:
        return (standardise(x, self.eps) * self.scale.get_value() + self.bias.get_value()).astype(x.dtype)


def token_mean(x: Array, real: Array) -> Array:
    """The mean over a text's real tokens. An empty text gives zeros."""
    shares = real / jnp.maximum(real.sum(-1, keepdims=True), 1)
    return jnp.einsum("bl,blw->bw", shares.astype(x.dtype), x)


def visible(real: Array, causal: bool) -> Array:
    """What to add to attention's scores, (batch, head, query, key), to hide the padding or else the future."""
    seen = jnp.tri(real.shape[1], dtype=bool)[None, None] if causal else real[:, None, None, :]
    return jnp.where(seen, np.float32(0), np.float32(UNSEEN))


def _shares(query: Array, key: Array, bias: Array) -> Array:
    return jax.nn.softmax((query @ key.mT).astype(jnp.float32) + bias).astype(query.dtype)


@jax.custom_vjp
def _attention(query: Array, key: Array, value: Array, bias: Array) -> Array:
    """Over (batch, head, length, width). The bias is a constant, and gets no gradient."""
    return _shares(query, key, bias) @ value


def _attention_forward(query: Array, key: Array, value: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    shares = _shares(query, key, bias)
    mixed = shares @ value
    return mixed, (query, key, value, shares, mixed)


def _back_on_cpu(weights: Array, x: Array) -> Array:
    """weightsᵀx. A CPU is slow at a product whose left side is transposed, so the small operand is copied instead."""
    return lax.optimization_barrier(lax.optimization_barrier(x.mT) @ weights).mT


def _attention_backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, Array, Array, None]:
    """The softmax's sum is taken over the width and not the length (Dao et al., 2022)."""
    query, key, value, shares, mixed = saved
    dscores = shares * (g @ value.mT - (g * mixed).sum(-1, keepdims=True))
    # With the CPU's form and shared weights, XLA's GPU compiler fails to tile the next product.
    back = functools.partial(lax.platform_dependent, cpu=_back_on_cpu, default=lambda weights, x: weights.mT @ x)
    return dscores @ key, back(dscores, query), back(shares, g), None


_attention.defvjp(_attention_forward, _attention_backward)


@functools.partial(jax.jit, static_argnames="heads")
def attend(projected: Array, bias: Array, heads: int) -> Array:
    """Scaled dot-product attention of queries, keys and values that lie side by side on the last axis."""
    batch, length, _ = projected.shape
    query, key, value = (x.reshape(batch, length, heads, -1).swapaxes(1, 2) for x in jnp.split(projected, 3, -1))
    mixed = _attention(query / math.sqrt(query.shape[-1]), key, value, bias)
    return mixed.swapaxes(1, 2).reshape(batch, length, -1)


class Attention(nnx.Module):
    def __init__(self, project: nnx.Module, out: nnx.Module, heads: int) -> None:
        self.project, self.out, self.heads = project, out, heads

    def __call__(self, x: Array, bias: Array) -> Array:
        return self.out(attend(self.project(x), bias, self.heads))


class FeedForward(nnx.Module):
    def __init__(self, expand: nnx.Module, out: nnx.Module, activation: Activation) -> None:
        self.expand, self.out, self.activation = expand, out, activation

    def __call__(self, x: Array) -> Array:
        return self.out(self.activation(self.expand(x)))


class Block(nnx.Module):
    """A transformer's layer. It normalises each branch's input, as GPT-2 does, or else each sum, as BERT does."""

    def __init__(
        self, attention: Attention, feed: FeedForward, norms: tuple[nnx.Module, nnx.Module], *, norm_first: bool
    ) -> None:
        self.attention, self.feed, self.norms, self.norm_first = attention, feed, nnx.List(norms), norm_first

    def __call__(self, x: Array, bias: Array) -> Array:
        branches: list[Activation] = [functools.partial(self.attention, bias=bias), self.feed]
        for branch, norm in zip(branches, self.norms, strict=True):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x
