"""The small networks, which have no normalisation and start from PyTorch's default weights."""

import itertools
import math
from collections.abc import Sequence

from flax import nnx
from jax import Array

from fljax.models.base import Shape, model
from fljax.models.initialisers import WeightSampler
from fljax.models.layers import ConvRelu, Dense, adaptive_average, pad_to, relu, require_side
from fljax.options import Count


class Perceptron(nnx.Module):
    """Dense layers with ReLU between them, on the flattened input."""

    def __init__(self, weights: WeightSampler, *widths: int) -> None:
        self.dense = nnx.List([Dense(weights, *pair) for pair in itertools.pairwise(widths)])

    def __call__(self, x: Array) -> Array:
        *hidden, last = self.dense
        x = x.reshape(len(x), -1)
        for layer in hidden:
            x = relu(layer(x))
        return last(x)


class LeNet(nnx.Module):
    SIDE = 32

    def __init__(self, weights: WeightSampler, input_shape: Shape, num_classes: int) -> None:
        *sides, channels = input_shape
        pairs = itertools.pairwise((channels, 6, 16))
        self.convs = nnx.List([ConvRelu(weights, *pair, pool=True, padded=False) for pair in pairs])
        positions = math.prod(((max(side, self.SIDE) - 2) // 2 - 2) // 2 for side in sides)
        self.head = Perceptron(weights, 16 * positions, 120, 84, num_classes)

    def __call__(self, x: Array) -> Array:
        x = pad_to(x, self.SIDE)
        for layer in self.convs:
            x = layer(x)
        return self.head(x)


class PlainCnn(nnx.Module):
    """Convolutions of the given widths, with a max-pool after the last of each width."""

    def __init__(self, weights: WeightSampler, input_shape: Shape, num_classes: int, widths: Sequence[int]) -> None:
        require_side(input_shape, 4)
        layers = zip([input_shape[2], *widths[:-1]], widths, [*widths[1:], None], strict=True)
        self.convs = nnx.List([ConvRelu(weights, before, now, pool=now != after) for before, now, after in layers])
        self.head = Perceptron(weights, 16 * widths[-1], 128, num_classes)

    def __call__(self, x: Array) -> Array:
        for layer in self.convs:
            x = layer(x)
        return self.head(adaptive_average(x, 4))


@model(kinds=["images", "tables"])
def mlp(
    input_shape: tuple[int, ...], num_classes: int, rngs: nnx.Rngs, hidden: tuple[Count, ...] = (256, 128)
) -> nnx.Module:
    """Dense layers with ReLU between them.

    Args:
        hidden: The hidden layers' widths. With none, the model is a logistic regression.
    """
    return Perceptron(WeightSampler(rngs), math.prod(input_shape), *hidden, num_classes)


@model(kinds=["images"])
def lenet(input_shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """LeNet with 3×3 convolutions (Wan and Chen, 2021); smaller images are padded to 32×32."""
    return LeNet(WeightSampler(rngs), input_shape, num_classes)


@model(kinds=["images"], aliases=["simple_cnn"])
def cnn2(input_shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """Convolutions of 32 and 64 channels and a hidden layer of 128 units."""
    return PlainCnn(WeightSampler(rngs), input_shape, num_classes, (32, 64))


@model(kinds=["images"])
def cnn4(input_shape: Shape, num_classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """cnn2 with each convolution doubled."""
    return PlainCnn(WeightSampler(rngs), input_shape, num_classes, (32, 32, 64, 64))
