"""The deep networks, with torchvision's layers and initial weights.

As in RobustFL-Bench, which replaces it after construction, the first convolution of that benchmark's four networks
starts from PyTorch's default weights.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np
from flax import nnx
from jax import Array

from fljax.models.base import Shape, model
from fljax.models.blocks import (
    ConvNorm,
    DenseLayer,
    InvertedBlock,
    Norm,
    NormActivation,
    ResidualBlock,
    ShuffleUnit,
    SqueezeExcite,
    Style,
    Transition,
)
from fljax.models.initialisers import WeightSampler, fan_in_uniform, he_in, he_out, normal, uniform
from fljax.models.layers import Dense, Mode, keep_factors, pad_to, relu, relu6, require_side

SMALLEST_SIDE = 28

# Kernel, stride, expanded width, squeezed width (0: no squeeze-excite) and output width of each block.
_MOBILENET_V3_BLOCKS = (
    (3, 2, 16, 8, 16),
    (3, 2, 72, 0, 24),
    (3, 1, 88, 0, 24),
    (5, 2, 96, 24, 40),
    (5, 1, 240, 64, 40),
    (5, 1, 240, 64, 40),
    (5, 1, 120, 32, 48),
    (5, 1, 144, 40, 48),
    (5, 2, 288, 72, 96),
    (5, 1, 576, 144, 96),
    (5, 1, 576, 144, 96),
)
# Output width, number of blocks and kernel of each stage.
_MOBILENET_V2_STAGES = ((16, 1, 3), (24, 2, 3), (32, 3, 3), (64, 4, 3), (96, 3, 3), (160, 3, 3), (320, 1, 3))
_EFFICIENTNET_STAGES = ((16, 1, 3), (24, 2, 3), (40, 2, 5), (80, 3, 3), (112, 3, 5), (192, 4, 5), (320, 1, 3))
_STAGE_STRIDES = (1, 2, 2, 2, 1, 2, 1)


class Classifier(nnx.Module):
    """Feature layers, the global average, an optional hard-swish layer, dropout, and the dense layer of logits.

    Args:
        stochastic_depth: Inverted block b of n drops its branch with this probability times b / n.
        side: Smaller images are padded to this length.
    """

    def __init__(
        self,
        features: Sequence[nnx.Module],
        logits: Dense,
        *,
        hidden: Dense | None = None,
        dropout: float = 0.0,
        stochastic_depth: float = 0.0,
        side: int = 0,
    ) -> None:
        self.features = nnx.List(features)
        self.hidden, self.logits = hidden, logits
        self.dropout, self.stochastic_depth, self.side = dropout, stochastic_depth, side

    def __call__(self, x: Array, *, train: bool = False, mask: Array | None = None, key: Array | None = None) -> Array:
        mode, x = Mode(train, mask), pad_to(x, self.side)
        keep: dict[int, Array] = {}
        if train and self.stochastic_depth:
            key, depth_key = (None, None) if key is None else jax.random.split(key)
            blocks = [index for index, layer in enumerate(self.features) if isinstance(layer, InvertedBlock)]
            rates = self.stochastic_depth * np.arange(len(blocks))[:, None] / len(blocks)
            keep = dict(zip(blocks, keep_factors(depth_key, rates, (len(blocks), len(x))), strict=True))
        for index, layer in enumerate(self.features):
            x = layer(x, mode, keep[index]) if index in keep else layer(x, mode)
        x = x.mean((1, 2))
        if self.hidden is not None:
            x = jax.nn.hard_swish(self.hidden(x))
        if train and self.dropout:
            x = x * keep_factors(key, self.dropout, x.shape).astype(x.dtype)
        return self.logits(x)


def _stem(
    style: Style, input_shape: Shape, outputs: int, *, size: int = 3, stride: int = 2, pool: bool = False
) -> nnx.Module:
    require_side(input_shape, SMALLEST_SIDE)
    return ConvNorm(style, input_shape[2], outputs, size, stride, pool=pool)


def _inverted_stages(style: Style, stages: Sequence[tuple[int, int, int]], excite: bool) -> Iterator[nnx.Module]:
    """The blocks of MobileNetV2 or EfficientNet, from 32 channels, and the last convolution to 1280."""
    inputs = 32
    for stage, ((outputs, blocks, size), stride) in enumerate(zip(stages, _STAGE_STRIDES, strict=True)):
        for block in range(blocks):
            expanded = 6 * inputs if stage else inputs
            gate = SqueezeExcite(style, expanded, inputs // 4, jax.nn.silu, jax.nn.sigmoid) if excite else None
            yield InvertedBlock(style, (inputs, expanded, outputs), size, 1 if block else stride, gate)
            inputs = outputs
    yield ConvNorm(style, inputs, 1280)


@model(kinds=["images"])
def resnet18(input_shape: Shape, num_classes: int, rngs: nnx.Rngs, norm: Norm = "batch") -> nnx.Module:
    """ResNet-18 (He et al., 2016) for small images: a 3×3 first convolution and no max-pool.

    Args:
        norm: `batch` or `group` normalisation.
    """
    style = Style(WeightSampler(rngs), norm, he_out)
    features = [_stem(replace(style, init=fan_in_uniform), input_shape, 64, stride=1)]
    for inputs, outputs, stride in ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)):
        features += [ResidualBlock(style, inputs, outputs, stride), ResidualBlock(style, outputs, outputs, 1)]
    return Classifier(features, Dense(style.weights, 512, num_classes))


@model(kinds=["images"])
def mobilenet_v2(input_shape: Shape, num_classes: int, rngs: nnx.Rngs, norm: Norm = "batch") -> nnx.Module:
    """MobileNetV2 (Sandler et al., 2018).

    Args:
        norm: `batch` or `group` normalisation.
    """
    style = Style(WeightSampler(rngs), norm, he_out, relu6)
    features = [_stem(style, input_shape, 32), *_inverted_stages(style, _MOBILENET_V2_STAGES, excite=False)]
    return Classifier(features, Dense(style.weights, 1280, num_classes, normal(0.01), zero_bias=True), dropout=0.2)


@model(kinds=["images"])
def mobilenet_v3_small(input_shape: Shape, num_classes: int, rngs: nnx.Rngs, norm: Norm = "batch") -> nnx.Module:
    """MobileNetV3-Small (Howard et al., 2019).

    Args:
        norm: `batch` or `group` normalisation.
    """
    style = Style(WeightSampler(rngs), norm, he_out, jax.nn.hard_swish, eps=1e-3, momentum=0.01)
    features = [_stem(replace(style, init=fan_in_uniform), input_shape, 16)]
    inputs = 16
    for index, (size, stride, expanded, squeezed, outputs) in enumerate(_MOBILENET_V3_BLOCKS):
        gate = SqueezeExcite(style, expanded, squeezed, relu, jax.nn.hard_sigmoid) if squeezed else None
        own = replace(style, activation=relu) if index < 3 else style
        features.append(InvertedBlock(own, (inputs, expanded, outputs), size, stride, gate))
        inputs = outputs
    features.append(ConvNorm(style, inputs, 576))
    hidden = Dense(style.weights, 576, 1024, normal(0.01), zero_bias=True)
    logits = Dense(style.weights, 1024, num_classes, normal(0.01), zero_bias=True)
    return Classifier(features, logits, hidden=hidden, dropout=0.2)


@model(kinds=["images"])
def efficientnet_b0(input_shape: Shape, num_classes: int, rngs: nnx.Rngs, norm: Norm = "batch") -> nnx.Module:
    """EfficientNet-B0 (Tan and Le, 2019).

    Args:
        norm: `batch` or `group` normalisation.
    """
    style = Style(WeightSampler(rngs), norm, he_out, jax.nn.silu)
    features = [_stem(replace(style, init=fan_in_uniform), input_shape, 32)]
    features += _inverted_stages(style, _EFFICIENTNET_STAGES, excite=True)
    logits = Dense(style.weights, 1280, num_classes, uniform(1 / math.sqrt(num_classes)), zero_bias=True)
    return Classifier(features, logits, dropout=0.2, stochastic_depth=0.2)


@model(kinds=["images"])
def shufflenet_v2(input_shape: Shape, num_classes: int, rngs: nnx.Rngs, norm: Norm = "batch") -> nnx.Module:
    """ShuffleNetV2 ×1.0 (Ma et al., 2018).

    Args:
        norm: `batch` or `group` normalisation.
    """
    style = Style(WeightSampler(rngs), norm, fan_in_uniform)
    features = [_stem(style, input_shape, 24, pool=True)]
    for inputs, outputs, units in ((24, 116, 4), (116, 232, 8), (232, 464, 4)):
        features.append(ShuffleUnit(style, inputs, outputs, 2))
        features += [ShuffleUnit(style, outputs, outputs, 1) for _ in range(units - 1)]
    features.append(ConvNorm(style, 464, 1024))
    return Classifier(features, Dense(style.weights, 1024, num_classes))


@model(kinds=["images"])
def densenet121(input_shape: Shape, num_classes: int, rngs: nnx.Rngs, norm: Norm = "batch") -> nnx.Module:
    """DenseNet-121 (Huang et al., 2017); smaller images are padded to 32×32.

    Args:
        norm: `batch` or `group` normalisation.
    """
    style = Style(WeightSampler(rngs), norm, he_in)
    width, growth = 64, 32
    features = [_stem(style, input_shape, width, size=7, pool=True)]
    for block, layers in enumerate((6, 12, 24, 16)):
        if block:
            features.append(Transition(style, width))
            width //= 2
        features += [DenseLayer(style, width + layer * growth, growth) for layer in range(layers)]
        width += layers * growth
    features.append(NormActivation(style, width))
    return Classifier(features, Dense(style.weights, width, num_classes, zero_bias=True), side=32)
