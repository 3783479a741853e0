"""Text models that train from scratch. Their scales are chosen for plain SGD, which moves rare tokens slowly."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from fljax.errors import InputError
from fljax.models.base import model
from fljax.models.initialisers import WeightSampler, fan_in_uniform, normal
from fljax.models.layers import Dense
from fljax.models.sequences import Attention, Block, Embedding, FeedForward, LayerNorm, token_mean, visible
from fljax.models.tuned import cpu
from fljax.options import Count


def _embedding(weights: WeightSampler, vocab_size: int, width: int, deviation: float, gain: float) -> Embedding:
    return Embedding(weights.draw(normal(deviation / gain), vocab_size, width), gain)


def _dense(weights: WeightSampler, inputs: int, outputs: int, gain: float = 1.0) -> Dense:
    return Dense(weights, inputs, outputs, normal(gain / math.sqrt(inputs)), zero_bias=True)


class Bag(nnx.Module):
    def __init__(self, weights: WeightSampler, vocab_size: int, width: int, num_classes: int) -> None:
        self.embedding = _embedding(weights, vocab_size, width, 0.01, 4)
        self.logits = _dense(weights, width, num_classes)

    def __call__(self, tokens: Array) -> Array:
        return self.logits(token_mean(self.embedding(tokens), tokens >= 0, power=0.5))


class Reader(nnx.Module):
    """Embeddings, layers that give a state at each position, and logits of each state or else of their mean."""

    def __init__(self, embedding: Embedding, layers: nnx.Module, logits: Dense, next_token: bool) -> None:
        self.embedding, self.layers, self.logits, self.next_token = embedding, layers, logits, next_token

    def __call__(self, tokens: Array) -> Array:
        real = tokens >= 0
        states = self.layers(self.embedding(tokens), real)
        return self.logits(states if self.next_token else token_mean(states, real, 1.0))


class Gru(nnx.Module):
    """PyTorch's GRU, less the bias of its recurrent product."""

    def __init__(self, weights: WeightSampler, inputs: int, width: int) -> None:
        self.gates = _dense(weights, inputs, 3 * width)
        self.recurrent = weights.draw(fan_in_uniform, width, 3 * width)

    def __call__(self, x: Array, real: Array) -> Array:
        kernel = self.recurrent.get_value().astype(x.dtype)

        def step(state: Array, gates: Array) -> tuple[Array, Array]:
            new, old = jnp.split(gates, 3, -1), jnp.split(cpu.matmul(state, kernel), 3, -1)
            reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
            state = keep * state + (1 - keep) * jnp.tanh(new[2] + reset * old[2])
            return state, state

        gates = self.gates(x.swapaxes(0, 1))
        return lax.scan(step, jnp.zeros_like(gates[0, :, : len(kernel)]), gates)[1].swapaxes(0, 1)


class Encoder(nnx.Module):
    """Transformer layers that know a position only by a penalty on its distance (Press et al., 2022)."""

    def __init__(self, weights: WeightSampler, width: int, layers: int, heads: int, causal: bool) -> None:
        def norm() -> LayerNorm:
            return LayerNorm(nnx.Param(weights.full(width, 1)), nnx.Param(weights.full(width, 0)))

        def block() -> Block:
            out = 0.5
            attention = Attention(_dense(weights, width, 3 * width), _dense(weights, width, width, out), heads)
            feed = FeedForward(_dense(weights, width, 4 * width), _dense(weights, 4 * width, width, out), jax.nn.relu)
            return Block(attention, feed, (norm(), norm()), norm_first=True)

        self.blocks, self.norm = nnx.List([block() for _ in range(layers)]), norm()
        self.heads, self.causal = heads, causal

    def __call__(self, x: Array, real: Array) -> Array:
        positions = jnp.arange(x.shape[1], dtype=jnp.float32)
        slopes = np.geomspace(2, 1 / 32, self.heads, dtype=np.float32)[:, None, None]
        bias = visible(real, self.causal) - slopes * jnp.abs(positions[:, None] - positions)
        for block in self.blocks:
            x = block(x, bias)
        return self.norm(x)


@model(kinds=["text"], aliases=["bag_of_embeddings"])
def bag(vocab_size: int, num_classes: int, rngs: nnx.Rngs, width: Count = 16) -> nnx.Module:
    """The sum of a text's embeddings over the root of their number, and a dense layer (Joulin et al., 2017).

    Args:
        width: The size of an embedding.
    """
    return Bag(WeightSampler(rngs), vocab_size, width, num_classes)


@model(kinds=["text", "next_token"])
def gru(
    vocab_size: int, num_classes: int, next_token: bool, rngs: nnx.Rngs, width: Count = 128, embedding: Count = 32
) -> nnx.Module:
    """One layer of gated recurrent units (Cho et al., 2014).

    Args:
        width: The size of its state.
        embedding: The size of an embedding.
    """
    weights = WeightSampler(rngs)
    table = _embedding(weights, vocab_size, embedding, 1, 8)
    return Reader(table, Gru(weights, embedding, width), _dense(weights, width, num_classes, 1), next_token)


@model(kinds=["text", "next_token"])
def transformer(
    vocab_size: int,
    num_classes: int,
    next_token: bool,
    rngs: nnx.Rngs,
    width: Count = 64,
    layers: Count = 2,
    heads: Count = 4,
) -> nnx.Module:
    """A small transformer (Vaswani et al., 2017), which is causal in next-token prediction.

    Args:
        width: The size of an embedding and of each position's state.
        layers: How many layers it has.
        heads: Its heads of attention, which share the width.
    """
    if width % heads:
        raise InputError(f"its width, {width}, must be a multiple of its heads, {heads}.")
    weights = WeightSampler(rngs)
    table = _embedding(weights, vocab_size, width, 1, 8)
    encoder = Encoder(weights, width, layers, heads, causal=next_token)
    return Reader(table, encoder, _dense(weights, width, num_classes, 1), next_token)
