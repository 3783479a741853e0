"""The pretrained transformers, without dropout, up to their last states. A family is a row of names in `FAMILIES`.

BERT (Devlin et al., 2019), RoBERTa (Liu et al., 2019), DistilBERT (Sanh et al., 2019), GPT-2 (Radford et al., 2019),
Llama (Touvron et al., 2023) and ViT (Dosovitskiy et al., 2021).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from fljax.models.blocks import Activation
from fljax.models.pretrained import configs
from fljax.models.pretrained.loading import Linear, Loader
from fljax.models.sequences import Attention, Block, FeedForward, token_mean, visible

ACTIVATIONS: dict[str, Activation] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Family(NamedTuple):
    """The names of a family's tensors. Those from `attention` to `norms` lie under `layers` and a number."""

    layers: str
    attention: tuple[str, ...]
    """Queries, keys and values, as one layer or as three, and then the output."""
    feed: tuple[str, ...]
    """Any gate, the expansion and the output."""
    norms: tuple[str, str]
    norm: str
    """It comes after the layers where each branch's input is normalised, and otherwise before them."""
    norm_first: bool
    words: str = "embeddings.word_embeddings"
    places: str | None = "embeddings.position_embeddings"
    """Without these, queries and keys are rotated."""
    segments: str | None = None
    causal: bool = False


_BERT = Family(
    "encoder.layer",
    ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    ("intermediate.dense", "output.dense"),
    ("attention.output.LayerNorm", "output.LayerNorm"),
    "embeddings.LayerNorm",
    norm_first=False,
    segments="embeddings.token_type_embeddings",
)
FAMILIES: dict[type[configs.TransformerConfig], Family] = {
    configs.BertConfig: _BERT,
    configs.RobertaConfig: _BERT,
    configs.DistilBertConfig: Family(
        "layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        ("ffn.lin1", "ffn.lin2"),
        ("sa_layer_norm", "output_layer_norm"),
        "embeddings.LayerNorm",
        norm_first=False,
    ),
    configs.VitConfig: _BERT._replace(
        attention=tuple(name.replace("self", "attention") for name in _BERT.attention),
        norms=("layernorm_before", "layernorm_after"),
        norm="layernorm",
        norm_first=True,
    ),
    configs.Gpt2Config: Family(
        "h",
        ("attn.c_attn", "attn.c_proj"),
        ("mlp.c_fc", "mlp.c_proj"),
        ("ln_1", "ln_2"),
        "ln_f",
        norm_first=True,
        words="wte",
        places="wpe",
        causal=True,
    ),
    configs.LlamaConfig: Family(
        "layers",
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
        ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
        ("input_layernorm", "post_attention_layernorm"),
        "norm",
        norm_first=True,
        words="embed_tokens",
        places=None,
        causal=True,
    ),
}


class SideBySide(nnx.Module):
    def __init__(self, *layers: Linear) -> None:
        self.layers = nnx.List(layers)

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([layer(x) for layer in self.layers], -1)


class Rotary(SideBySide):
    """Queries and keys turn with their positions (Su et al., 2021), and several heads may share keys and values."""

    def __init__(self, *layers: Linear, config: configs.LlamaConfig) -> None:
        super().__init__(*layers)
        self.heads, self.size, self.base = config.heads, config.head_size, config.base

    def __call__(self, x: Array) -> Array:
        angles = np.arange(x.shape[1])[:, None, None] * self.base ** -np.arange(0, 1, 2 / self.size)[: self.size // 2]
        cos, sin = (jnp.asarray(wave(angles), x.dtype) for wave in (np.cos, np.sin))

        def turned(y: Array) -> Array:
            a, b = jnp.split(y, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        query, key, value = (layer(x).reshape(*x.shape[:2], -1, self.size) for layer in self.layers)
        heads = [jnp.repeat(y, self.heads // y.shape[2], 2) for y in (turned(query), turned(key), value)]
        return jnp.concatenate(heads, 2).reshape(*x.shape[:2], -1)


class RmsNorm(nnx.Module):
    def __init__(self, scale: nnx.Variable, eps: float) -> None:
        self.scale, self.eps = scale, eps

    def __call__(self, x: Array) -> Array:
        mean = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
        return (x * lax.rsqrt(mean + self.eps) * self.scale.get_value()).astype(x.dtype)


class GatedFeedForward(FeedForward):
    def __init__(self, gate: Linear, expand: Linear, out: Linear, activation: Activation) -> None:
        super().__init__(expand, out, activation)
        self.gate = gate

    def __call__(self, x: Array) -> Array:
        return self.out(self.activation(self.gate(x)) * self.expand(x))


class Transformer(nnx.Module):
    """The layers. LoRA adapts queries and values, or all three where they are one layer."""

    def __init__(self, load: Loader, config: configs.TransformerConfig) -> None:
        family, width, inner = FAMILIES[type(config)], config.width, config.inner or 4 * config.width
        llama = config if isinstance(config, configs.LlamaConfig) else None
        mixed, shared = (llama.heads * llama.head_size, llama.shared_width) if llama else (width, width)

        def norm(name: str) -> nnx.Module:
            if llama:
                return RmsNorm(load.variable(load.tensor(f"{name}.weight", width)), config.eps)
            return load.layer_norm(name, width, config.eps)

        def dense(name: str, inputs: int, outputs: int, adapted: bool = False) -> Linear:
            as_stored = isinstance(config, configs.Gpt2Config)
            kernel = load.tensor(f"{name}.weight", *((inputs, outputs) if as_stored else (outputs, inputs)))
            bias = load.tensor(f"{name}.bias", outputs) if config.biased or load.has(f"{name}.bias") else None
            return load.linear(kernel if as_stored else kernel.T, bias, adapted)

        def block(at: str) -> Block:
            *names, out = (f"{at}.{name}" for name in family.attention)
            sizes = [(mixed, True), (shared, False), (shared, True)] if len(names) == 3 else [(3 * width, True)]
            parts = [dense(name, width, *size) for name, size in zip(names, sizes, strict=True)]
            project = Rotary(*parts, config=llama) if llama else SideBySide(*parts) if len(parts) == 3 else parts[0]
            attention = Attention(project, dense(out, mixed, width), config.heads)
            *names, out = (f"{at}.{name}" for name in family.feed)
            layers = *(dense(name, width, inner) for name in names), dense(out, inner, width)
            feed = (GatedFeedForward if len(names) == 2 else FeedForward)(*layers, ACTIVATIONS[config.activation])  # type: ignore[call-arg]
            norms = norm(f"{at}.{family.norms[0]}"), norm(f"{at}.{family.norms[1]}")
            return Block(attention, feed, norms, norm_first=family.norm_first)

        self.blocks = nnx.List([block(f"{family.layers}.{index}") for index in range(config.layers)])
        self.norm, self.norm_first, self.width = norm(family.norm), family.norm_first, width

    def states(self, x: Array, bias: Array) -> Array:
        x = x if self.norm_first else self.norm(x)
        for block in self.blocks:
            x = block(x, bias)
        return self.norm(x) if self.norm_first else x


class TextTransformer(Transformer):
    """It gives the `mean` of a text's states, the `first` token's, or `all` of them."""

    def __init__(self, load: Loader, config: configs.TextConfig, pooling: str) -> None:
        super().__init__(load, config)
        family, rows = FAMILIES[type(config)], config.first_position + config.positions
        self.words = load.embedding(family.words, config.vocab_size, config.width)
        self.places = load.embedding(family.places, rows, config.width) if family.places else None
        self.segments = load.embedding(family.segments, None, config.width) if family.segments else None
        self.first_position, self.causal, self.pooling = config.first_position, family.causal, pooling

    def __call__(self, tokens: Array) -> Array:
        real, x = tokens >= 0, self.words(tokens)
        x = x + self.places(self.first_position + np.arange(tokens.shape[1])) if self.places else x
        x = x + self.segments(np.zeros(1, np.int32)) if self.segments else x
        x = self.states(x, visible(real, self.causal))
        return token_mean(x, real) if self.pooling == "mean" else x[:, 0] if self.pooling == "first" else x


class VisionTransformer(Transformer):
    """It resizes normalised RGB images itself, and gives the state of the class token."""

    def __init__(self, load: Loader, config: configs.VitConfig, image_size: int | None) -> None:
        super().__init__(load, config)
        width, patch, name = config.width, config.patch_size, "embeddings.patch_embeddings.projection"
        kernel = load.tensor(f"{name}.weight", width, 3, patch, patch).transpose(2, 3, 1, 0).reshape(-1, width)
        self.patches = load.linear(kernel, load.tensor(f"{name}.bias", width), adapted=False)
        self.patch, self.known = patch, config.image_size // patch
        self.side = (image_size or config.image_size) // patch
        self.first = load.variable(load.tensor("embeddings.cls_token", 1, 1, width))
        self.places = load.variable(load.tensor("embeddings.position_embeddings", 1, 1 + self.known**2, width))

    def __call__(self, x: Array) -> Array:
        side, patch, places = self.side, self.patch, jnp.asarray(self.places.get_value())
        x = jax.image.resize(x, (len(x), side * patch, side * patch, 3), "bilinear")
        x = self.patches(x.reshape(len(x), side, patch, side, -1).swapaxes(2, 3).reshape(len(x), side**2, -1))
        grid = jax.image.resize(places[0, 1:].reshape(self.known, self.known, -1), (side, side, self.width), "bicubic")
        first = jnp.broadcast_to(self.first.get_value() + places[:, :1], (len(x), 1, self.width))
        x = jnp.concatenate([first, x + grid.reshape(side**2, -1)], 1).astype(x.dtype)
        return self.states(x, jnp.zeros((), jnp.float32))[:, 0]


class LanguageModel(nnx.Module):
    """A causal transformer with its own head, which is its table of embeddings unless it has `outputs`."""

    def __init__(self, body: TextTransformer, outputs: nnx.Variable | None, num_classes: int) -> None:
        self.body, self.outputs, self.num_classes = body, outputs, num_classes

    @property
    def table(self) -> Array:
        return (self.body.words.table if self.outputs is None else self.outputs).get_value()[: self.num_classes]

    def __call__(self, tokens: Array) -> Array:
        states = self.body(tokens)
        return jnp.einsum("blw,vw->blv", states, self.table.astype(states.dtype))
