"""Pretrained models, read from safetensors files without PyTorch."""

import math
from typing import Annotated, Literal

from flax import nnx
from jax import Array
from pydantic import Field

from fljax.errors import InputError
from fljax.models.adapters import FrozenBody
from fljax.models.base import KINDS, Location, model
from fljax.models.initialisers import WeightSampler, normal
from fljax.models.layers import Dense
from fljax.models.pretrained.configs import Config, LlamaConfig, ResNetConfig, TextConfig, VitConfig
from fljax.models.pretrained.loading import Linear, Loader
from fljax.models.pretrained.resnet import ResNet
from fljax.models.pretrained.source import open_source
from fljax.models.pretrained.transformers import LanguageModel, TextTransformer, VisionTransformer
from fljax.models.sequences import standardise
from fljax.options import Count, Positive
from fljax.registry import call_by_name

FEATURE_NORM = 8
"""The length to which a new head scales the features, so that one learning rate suits every body."""

_EXAMPLES = {
    "images": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "next_token": "distilbert/distilgpt2",
}


class Head(nnx.Module):
    def __init__(self, weights: WeightSampler, width: int, num_classes: int) -> None:
        self.logits = Dense(weights, width, num_classes, normal(0.01), zero_bias=True)

    def __call__(self, features: Array) -> Array:
        return self.logits(standardise(features) * (FEATURE_NORM / math.sqrt(features.shape[-1])))


class FineTuned(nnx.Module):
    def __init__(self, body: nnx.Module, head: Head) -> None:
        self.body, self.head = body, head

    def __call__(self, x: Array, *, train: bool = False, mask: Array | None = None) -> Array:
        return self.head(call_by_name(self.body, {"train": train, "mask": mask}, x))  # type: ignore[arg-type]


def _require_fit(
    name: str, config: Config, task: str, input_shape: tuple[int, ...], vocab_size: int | None, image_size: int | None
) -> None:
    if task not in (fits := config.fits):
        raise InputError(
            f"{name} is for {' and '.join(KINDS[kind] for kind in fits)}, not for {KINDS[task]}. "
            f"Choose a source such as {_EXAMPLES[task]}."
        )
    if not isinstance(config, TextConfig):
        if input_shape[2] != 3:
            raise InputError(f"{name} takes images of 3 channels, not {input_shape[2]}.")
        if isinstance(config, VitConfig) and (image_size or 0) % config.patch_size:
            raise InputError(
                f"{name} cuts images into patches of {config.patch_size}, so image_size must be a multiple."
            )
    elif image_size:
        raise InputError(f"image_size is for images, and {name} reads text.")
    elif input_shape[0] > config.positions:
        raise InputError(f"{name} reads at most {config.positions} tokens of a text, not {input_shape[0]}.")
    elif vocab_size and vocab_size > config.vocab_size:
        raise InputError(f"{name} knows {config.vocab_size} tokens, not {vocab_size}. Use its own tokenizer.")
    elif config.width % config.heads:
        raise InputError(f"the width of {name}, {config.width}, is no multiple of its heads, {config.heads}.")


@model(kinds=list(_EXAMPLES), files=open_source)
def pretrained(
    input_shape: tuple[int, ...],
    num_classes: int,
    kind: str,
    vocab_size: int | None,
    next_token: bool,
    rngs: nnx.Rngs,
    source: Location = "",
    train: Literal["all", "head", "lora"] = "head",
    rank: Count = 8,
    alpha: Positive = 16.0,
    image_size: Annotated[int, Field(ge=16, le=1024)] | None = None,
) -> nnx.Module | FrozenBody:
    """A pretrained ResNet, ViT, BERT, DistilBERT, RoBERTa, GPT-2 or Llama. For classification it gets a new head.

    Args:
        source: A folder, or a name on the Hugging Face hub with an optional `@revision`.
        train: `all` weights, the `head` alone, or `lora`: low-rank changes to frozen weights, and any new head.
        rank: The rank of LoRA's changes.
        alpha: LoRA's changes are multiplied by alpha / rank.
        image_size: The side to which it resizes images; by default the one that it was trained on.
    """
    files = open_source(source)
    config, load = files.config, Loader(files, WeightSampler(rngs), (rank, alpha) if train == "lora" else None)
    _require_fit(source, config, "next_token" if next_token else kind, input_shape, vocab_size, image_size)
    body: ResNet | VisionTransformer | TextTransformer
    if isinstance(config, ResNetConfig):
        body = ResNet(load, config, image_size)
    elif isinstance(config, VitConfig):
        body = VisionTransformer(load, config, image_size)
    elif not next_token:
        first = files.pooling.first_token and "next_token" not in config.fits
        body = TextTransformer(load, config, "first" if first else "mean")
    else:
        apart = isinstance(config, LlamaConfig) and not config.tie_word_embeddings
        outputs = load.variable(load.tensor("lm_head.weight", config.vocab_size, config.width)) if apart else None
        whole = LanguageModel(TextTransformer(load, config, "all"), outputs, num_classes)
        return FrozenBody(whole.body, Linear(nnx.Param(whole.table.T), None)) if train == "head" else whole
    head = Head(WeightSampler(rngs), body.width, num_classes)
    return FrozenBody(body, head) if train == "head" else FineTuned(body, head)
