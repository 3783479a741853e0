"""BERT (Devlin et al., 2019) and GPT-2 (Radford et al., 2019), without dropout, up to their last states."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from fljax.models.blocks import Activation
from fljax.models.pretrained.configs import BertConfig, Gpt2Config
from fljax.models.pretrained.loading import Linear, Loader
from fljax.models.sequences import Attention, Block, FeedForward, token_mean, visible

ACTIVATIONS: dict[str, Activation] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


class SideBySide(nnx.Module):
    def __init__(self, *layers: Linear) -> None:
        self.layers = nnx.List(layers)

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([layer(x) for layer in self.layers], -1)


class Bert(nnx.Module):
    """A text's features are the mean of its tokens' states, or the first one's. LoRA adapts queries and values."""

    def __init__(self, load: Loader, config: BertConfig, first_token: bool) -> None:
        width, inner = config.width, config.inner
        norm = functools.partial(load.layer_norm, width=width, eps=config.eps)

        def dense(name: str, inputs: int = width, outputs: int = width, adapted: bool = False) -> Linear:
            kernel = load.tensor(f"{name}.weight", outputs, inputs).T
            return load.linear(kernel, load.tensor(f"{name}.bias", outputs), adapted)

        def block(name: str) -> Block:
            parts = [dense(f"{name}.attention.self.{p}", adapted=p != "key") for p in ("query", "key", "value")]
            attention = Attention(SideBySide(*parts), dense(f"{name}.attention.output.dense"), config.heads)
            layers = dense(f"{name}.intermediate.dense", width, inner), dense(f"{name}.output.dense", inner, width)
            norms = norm(f"{name}.attention.output.LayerNorm"), norm(f"{name}.output.LayerNorm")
            return Block(attention, FeedForward(*layers, ACTIVATIONS[config.activation]), norms, norm_first=False)

        self.words = load.embedding("embeddings.word_embeddings", config.vocab_size, width)
        self.places = load.embedding("embeddings.position_embeddings", config.positions, width)
        self.segments = load.embedding("embeddings.token_type_embeddings", None, width)
        self.norm = norm("embeddings.LayerNorm")
        self.blocks = nnx.List([block(f"encoder.layer.{index}") for index in range(config.layers)])
        self.width, self.first_token = width, first_token

    def __call__(self, tokens: Array) -> Array:
        real, positions = tokens >= 0, np.arange(tokens.shape[1])
        x = self.norm(self.words(tokens) + self.places(positions) + self.segments(np.zeros(1, np.int32)))
        for block in self.blocks:
            x = block(x, visible(real, causal=False))
        return x[:, 0] if self.first_token else token_mean(x, real)


class Gpt2(nnx.Module):
    """It gives each token's state, or their mean if `pooled`. LoRA adapts queries, keys and values as one layer."""

    def __init__(self, load: Loader, config: Gpt2Config, pooled: bool) -> None:
        width, inner = config.width, config.inner or 4 * config.width
        norm = functools.partial(load.layer_norm, width=width, eps=config.eps)

        def dense(name: str, inputs: int = width, outputs: int = width, adapted: bool = False) -> Linear:
            kernel = load.tensor(f"{name}.weight", inputs, outputs)
            return load.linear(kernel, load.tensor(f"{name}.bias", outputs), adapted)

        def block(name: str) -> Block:
            project = dense(f"{name}.attn.c_attn", width, 3 * width, adapted=True)
            attention = Attention(project, dense(f"{name}.attn.c_proj"), config.heads)
            layers = dense(f"{name}.mlp.c_fc", width, inner), dense(f"{name}.mlp.c_proj", inner, width)
            norms = norm(f"{name}.ln_1"), norm(f"{name}.ln_2")
            return Block(attention, FeedForward(*layers, ACTIVATIONS[config.activation]), norms, norm_first=True)

        self.words = load.embedding("wte", config.vocab_size, width)
        self.places = load.embedding("wpe", config.positions, width)
        self.blocks = nnx.List([block(f"h.{index}") for index in range(config.layers)])
        self.norm = norm("ln_f")
        self.width, self.pooled = width, pooled

    def __call__(self, tokens: Array) -> Array:
        real = tokens >= 0
        x = self.words(tokens) + self.places(np.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, visible(real, causal=True))
        return token_mean(self.norm(x), real) if self.pooled else self.norm(x)


class LanguageModel(nnx.Module):
    """GPT-2 with its own head, which is its table of embeddings."""

    def __init__(self, body: Gpt2, num_classes: int) -> None:
        self.body, self.num_classes = body, num_classes

    def __call__(self, tokens: Array) -> Array:
        states = self.body(tokens)
        table = self.body.words.table.get_value()[: self.num_classes]
        return jnp.einsum("blw,vw->blv", states, table.astype(states.dtype))
