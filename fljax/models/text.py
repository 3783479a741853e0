"""Text models that train from scratch.

Their scales suit plain SGD at the rates that image models take. A word is in few examples, and a loss that is averaged
over every token has small gradients, so the usual scales would need rates tens to thousands of times as high.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from fljax.errors import InputError
from fljax.models.base import model
from fljax.models.initialisers import WeightSampler, normal
from fljax.models.layers import project
from fljax.models.sequences import Attention, Block, Embedding, FeedForward, LayerNorm, standardise, token_mean, visible
from fljax.options import Count

COMMON = 200
"""The rank of the token that a bag weighs by half; in a small vocabulary, a fiftieth of its size."""
BAG_GAIN = 24
"""The length of a bag's output weights. Small vocabularies, whose tokens are all common, get less."""


class Amplified(nnx.Module):
    """A dense layer whose weights are stored divided by a gain, which multiplies SGD's rate by its square."""

    def __init__(
        self, weights: WeightSampler, inputs: int, outputs: int, gain: float, length: float = 1.0, bias: bool = True
    ) -> None:
        self.kernel = weights.draw(normal(length / gain / math.sqrt(inputs)), inputs, outputs)
        self.bias = weights.bias(self.kernel, zero=True) if bias else None
        self.gain = gain

    def __call__(self, x: Array) -> Array:
        y = project(x, self.gain * self.kernel.get_value())
        return y if self.bias is None else y + (self.gain * self.bias.get_value()).astype(y.dtype)


class Bag(nnx.Module):
    """Vocabularies list common tokens first, so by Zipf's law a token's id can stand in for its inverse frequency."""

    def __init__(self, weights: WeightSampler, vocab_size: int, width: int, num_classes: int) -> None:
        self.table = weights.draw(normal(0.01), vocab_size, width)
        self.logits = Amplified(weights, width, num_classes, 1, length=min(math.sqrt(vocab_size), BAG_GAIN))
        self.dtype: DTypeLike | None = None

    def __call__(self, tokens: Array) -> Array:
        ranks, texts = jnp.arange(1, len(self.table) + 1), jnp.arange(len(tokens))[:, None]
        counts = jnp.zeros((len(tokens), len(ranks)), jnp.float32).at[texts, tokens].add(tokens >= 0)
        shares = jnp.log1p(counts) * (ranks / (ranks + min(COMMON, len(ranks) / 50)))
        shares *= lax.rsqrt(jnp.square(shares).sum(-1, keepdims=True) + 1e-12)
        return self.logits(project(shares.astype(self.dtype), self.table.get_value()))


class Reader(nnx.Module):
    """Embeddings, layers that give a state at each position, and logits of each state or else of their mean.

    Embeddings start small and are standardised, so a token's first steps are long, and shorten as its row grows.
    """

    def __init__(self, table: nnx.Param, layers: nnx.Module, logits: Amplified, next_token: bool) -> None:
        self.embedding, self.layers, self.logits, self.next_token = Embedding(table), layers, logits, next_token

    def __call__(self, tokens: Array) -> Array:
        real = tokens >= 0
        states = self.layers(standardise(self.embedding(tokens), 1e-10), real)
        return self.logits(states if self.next_token else token_mean(states, real))


def _table(weights: WeightSampler, vocab_size: int, width: int, next_token: bool) -> nnx.Param:
    return weights.draw(normal((1 if next_token else 0.25) / math.sqrt(vocab_size)), vocab_size, width)


class Gru(nnx.Module):
    """PyTorch's GRU, less the bias of its recurrent product."""

    def __init__(self, weights: WeightSampler, inputs: int, width: int, gain: float) -> None:
        self.gates = Amplified(weights, inputs, 3 * width, gain)
        self.recurrent = Amplified(weights, width, 3 * width, gain, length=0.5, bias=False)

    def __call__(self, x: Array, real: Array) -> Array:
        kernel = self.recurrent.gain * self.recurrent.kernel.get_value()

        def step(state: Array, gates: Array) -> tuple[Array, Array]:
            new, old = jnp.split(gates, 3, -1), jnp.split(project(state, kernel), 3, -1)
            reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
            state = keep * state + (1 - keep) * jnp.tanh(new[2] + reset * old[2])
            return state, state

        gates = self.gates(x.swapaxes(0, 1))
        return lax.scan(step, jnp.zeros_like(gates[0, :, : len(kernel)]), gates)[1].swapaxes(0, 1)


class Encoder(nnx.Module):
    """Transformer layers without positional embeddings, which SGD learns slowly.

    As in ALiBi (Press et al., 2022), attention pays a penalty for distance. Head h prefers the distance h, each head
    less strongly than the one before.
    """

    def __init__(self, weights: WeightSampler, width: int, layers: int, heads: int, causal: bool, gain: float) -> None:
        def norm() -> LayerNorm:
            return LayerNorm(nnx.Param(weights.full(width, 1)), nnx.Param(weights.full(width, 0)))

        def dense(inputs: int, outputs: int, length: float = 1.0) -> Amplified:
            return Amplified(weights, inputs * width, outputs * width, gain, length)

        def block() -> Block:
            attention = Attention(dense(1, 3), dense(1, 1, 0.5), heads)
            feed = FeedForward(dense(1, 4), dense(4, 1, 0.5), jax.nn.relu)
            return Block(attention, feed, (norm(), norm()), norm_first=True)

        self.blocks, self.norm = nnx.List([block() for _ in range(layers)]), norm()
        self.heads, self.causal = heads, causal

    def __call__(self, x: Array, real: Array) -> Array:
        positions, preferred = jnp.arange(x.shape[1]), np.arange(1, self.heads + 1)[:, None, None]
        slopes = np.geomspace(4, 1 / 16, self.heads, dtype=np.float32)[:, None, None]
        bias = visible(real, self.causal) - slopes * jnp.abs(jnp.abs(positions[:, None] - positions) - preferred)
        for block in self.blocks:
            x = block(x, bias)
        return self.norm(x)


@model(kinds=["text"], aliases=["bag_of_embeddings"])
def bag(vocab_size: int, num_classes: int, rngs: nnx.Rngs, width: Count = 16) -> nnx.Module:
    """A weighted sum of a text's embeddings, and a dense layer (after Joulin et al., 2017).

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
    weights, gain = WeightSampler(rngs), 4 if next_token else 1
    table, layer = _table(weights, vocab_size, embedding, next_token), Gru(weights, embedding, width, gain)
    return Reader(table, layer, Amplified(weights, width, num_classes, gain), next_token)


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
    weights, gain = WeightSampler(rngs), 2 if next_token else 1
    table = _table(weights, vocab_size, width, next_token)
    encoder = Encoder(weights, width, layers, heads, next_token, gain)
    return Reader(table, encoder, Amplified(weights, width, num_classes, gain, length=0.5), next_token)
