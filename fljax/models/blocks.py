"""Blocks that the deep networks share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from fljax.models.initialisers import Initialiser, WeightSampler
from fljax.models.layers import BatchNorm, Conv, Dense, GroupNorm, Mode, average_pool, max_pool, relu
from fljax.tree import PyTree

Norm = Literal["batch", "group"]
Activation = Callable[[Array], Array]


def identity(x: Array) -> Array:
    return x


@dataclass(frozen=True)
class Style:
    """What the layers of one network have in common."""

    weights: WeightSampler
    norm: Norm
    init: Initialiser
    activation: Activation = relu
    eps: float = 1e-5
    momentum: float = 0.1

    @property
    def linear(self) -> "Style":
        return replace(self, activation=identity)

    def normaliser(self, width: int) -> BatchNorm | GroupNorm:
        if self.norm == "group":
            return GroupNorm(self.weights, width, self.eps)
        return BatchNorm(self.weights, width, self.eps, self.momentum)


class Chain(nnx.Module):
    def __init__(self, *layers: nnx.Module) -> None:
        self.layers = nnx.List(layers)

    def __call__(self, x: Array, mode: Mode) -> Array:
        for layer in self.layers:
            x = layer(x, mode)
        return x


class ConvNorm(nnx.Module):
    """Convolution, normalisation, a 3×3 max-pool if `pool`, and the activation."""

    def __init__(
        self, style: Style, inputs: int, outputs: int, size: int = 1, stride: int = 1, *, pool: bool = False
    ) -> None:
        self.conv = Conv(style.weights, inputs, outputs, size, stride, style.init)
        self.norm = style.normaliser(outputs)
        self.activation, self.pool = style.activation, pool

    def __call__(self, x: Array, mode: Mode) -> Array:
        x = self.norm(self.conv(x), mode)
        return self.activation(max_pool(x, 3) if self.pool else x)


def depthwise(style: Style, width: int, size: int, stride: int) -> ConvNorm:
    return ConvNorm(style, 1, width, size, stride)


class ResidualBlock(nnx.Module):
    def __init__(self, style: Style, inputs: int, outputs: int, stride: int) -> None:
        self.branch = Chain(ConvNorm(style, inputs, outputs, 3, stride), ConvNorm(style.linear, outputs, outputs, 3))
        same_shape = stride == 1 and inputs == outputs
        self.shortcut = Chain() if same_shape else ConvNorm(style.linear, inputs, outputs, 1, stride)

    def __call__(self, x: Array, mode: Mode) -> Array:
        return relu(self.branch(x, mode) + self.shortcut(x, mode))


class SqueezeExcite(nnx.Module):
    def __init__(self, style: Style, width: int, squeezed: int, activation: Activation, gate: Activation) -> None:
        self.squeeze = Dense(style.weights, width, squeezed, style.init, zero_bias=True)
        self.excite = Dense(style.weights, squeezed, width, style.init, zero_bias=True)
        self.activation, self.gate = activation, gate

    def __call__(self, x: Array, mode: Mode) -> Array:
        return x * self.gate(self.excite(self.activation(self.squeeze(x.mean((1, 2))))))[:, None, None]


class InvertedBlock(nnx.Module):
    """The block of MobileNet and EfficientNet. `widths` are the input's, the expanded one and the output's."""

    def __init__(
        self, style: Style, widths: tuple[int, int, int], size: int, stride: int, excite: SqueezeExcite | None = None
    ) -> None:
        inputs, expanded, outputs = widths
        self.branch = Chain(
            *([ConvNorm(style, inputs, expanded)] if expanded != inputs else []),
            depthwise(style, expanded, size, stride),
            *([] if excite is None else [excite]),
            ConvNorm(style.linear, expanded, outputs),
        )
        self.skip = stride == 1 and inputs == outputs

    def __call__(self, x: Array, mode: Mode, keep: Array | None = None) -> Array:
        """`keep` holds each example's stochastic-depth factor."""
        y = self.branch(x, mode)
        if not self.skip:
            return y
        return x + (y if keep is None else y * keep.astype(y.dtype)[:, None, None, None])


class ShuffleUnit(nnx.Module):
    """With stride 2 both branches see the whole input; with stride 1 each takes half its channels."""

    def __init__(self, style: Style, inputs: int, outputs: int, stride: int) -> None:
        half = outputs // 2
        self.halve = stride == 1
        side = [] if self.halve else [depthwise(style.linear, inputs, 3, stride), ConvNorm(style, inputs, half)]
        self.side = Chain(*side)
        self.main = Chain(
            ConvNorm(style, half if self.halve else inputs, half),
            depthwise(style.linear, half, 3, stride),
            ConvNorm(style, half, half),
        )

    def __call__(self, x: Array, mode: Mode) -> Array:
        side, main = jnp.split(x, 2, -1) if self.halve else (x, x)
        pairs = jnp.stack([self.side(side, mode), self.main(main, mode)], -1)
        return pairs.reshape(*pairs.shape[:3], -1)


class NormActivation(nnx.Module):
    def __init__(self, style: Style, width: int) -> None:
        self.norm, self.activation = style.normaliser(width), style.activation

    def __call__(self, x: Array, mode: Mode) -> Array:
        return self.activation(self.norm(x, mode))


class DenseLayer(nnx.Module):
    """DenseNet's layer, which appends `growth` channels to its input.

    Every later layer of the block starts by normalising those channels, so in training they are standardised once.
    """

    def __init__(self, style: Style, inputs: int, growth: int) -> None:
        self.bottleneck = Chain(NormActivation(style, inputs), ConvNorm(style, inputs, 4 * growth))
        self.conv = Conv(style.weights, 4 * growth, growth, 3, 1, style.init)

    def __call__(self, x: PyTree, mode: Mode) -> PyTree:
        norm = cast(NormActivation, self.bottleneck.layers[0]).norm
        x = norm.shared(x, mode)
        new = norm.shared(self.conv(self.bottleneck(x, mode)), mode)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), x, new)


class Transition(nnx.Module):
    """DenseNet's step between blocks, which halves the width and both sides."""

    def __init__(self, style: Style, inputs: int) -> None:
        self.before = NormActivation(style, inputs)
        self.conv = Conv(style.weights, inputs, inputs // 2, 1, 1, style.init)

    def __call__(self, x: Array, mode: Mode) -> Array:
        # A 1×1 convolution commutes with the average, and costs a quarter as much after it.
        return self.conv(average_pool(self.before(x, mode)))
