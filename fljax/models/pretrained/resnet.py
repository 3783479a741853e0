"""timm's ResNets (He et al., 2016), up to the global average."""

import functools

import jax
import numpy as np
from flax import nnx
from jax import Array

from fljax.models.blocks import Chain
from fljax.models.layers import BatchNorm, Mode, conv, max_pool
from fljax.models.pretrained.configs import RESNETS, ResNetConfig
from fljax.models.pretrained.loading import Loader

EPS, MOMENTUM = 1e-5, 0.1


class Unit(nnx.Module):
    """A convolution, batch norm, and perhaps ReLU. A frozen batch norm is folded into the kernel and a bias."""

    def __init__(self, load: Loader, names: tuple[str, str], inputs: int, size: int, stride: int, relu: bool) -> None:
        kernel = load.tensor(f"{names[0]}.weight", None, inputs, size, size).transpose(2, 3, 1, 0)
        self.outputs, self.relu = kernel.shape[-1], relu
        parts = ("weight", "bias", "running_mean", "running_var")
        scale, bias, mean, var = (load.tensor(f"{names[1]}.{part}", self.outputs) for part in parts)
        product = functools.partial(conv, stride=stride)
        if load.lora:
            factor = scale / np.sqrt(var + EPS)
            self.conv = load.linear(kernel * factor, bias - mean * factor, size == 3, product)
            self.norm = None
        else:
            self.conv = load.linear(kernel, None, False, product)
            self.norm = norm = BatchNorm(load.weights, self.outputs, EPS, MOMENTUM)
            norm.scale, norm.bias = nnx.Param(scale), nnx.Param(bias)
            norm.mean, norm.var = nnx.BatchStat(mean), nnx.BatchStat(var)

    def __call__(self, x: Array, mode: Mode) -> Array:
        x = self.conv(x) if self.norm is None else self.norm(self.conv(x), mode)
        return jax.nn.relu(x) if self.relu else x


class Residual(nnx.Module):
    def __init__(self, load: Loader, name: str, inputs: int, stride: int, bottleneck: bool) -> None:
        layout = ((1, 1), (3, stride), (1, 1)) if bottleneck else ((3, stride), (3, 1))
        units, width = [], inputs
        for number, (size, step) in enumerate(layout, 1):
            names = f"{name}.conv{number}", f"{name}.bn{number}"
            units.append(Unit(load, names, width, size, step, relu=number < len(layout)))
            width = units[-1].outputs
        self.branch, self.outputs = Chain(*units), width
        names = f"{name}.downsample.0", f"{name}.downsample.1"
        self.shortcut = Chain() if (stride, inputs) == (1, width) else Unit(load, names, inputs, 1, stride, relu=False)

    def __call__(self, x: Array, mode: Mode) -> Array:
        return jax.nn.relu(self.branch(x, mode) + self.shortcut(x, mode))


class ResNet(nnx.Module):
    """It resizes normalised RGB images itself, so that a trigger is stamped at the data's own size."""

    def __init__(self, load: Loader, config: ResNetConfig, image_size: int | None) -> None:
        self.size = (image_size, image_size) if image_size else config.pretrained_cfg.input_size[1:]
        self.stem = Unit(load, ("conv1", "bn1"), 3, 7, 2, relu=True)
        depths, bottleneck = RESNETS[config.architecture]
        depths = (config.model_args and config.model_args.layers) or depths
        blocks, width = [], self.stem.outputs
        for stage, depth in enumerate(depths, 1):
            for index in range(depth):
                stride = 2 if stage > 1 and index == 0 else 1
                blocks.append(Residual(load, f"layer{stage}.{index}", width, stride, bottleneck))
                width = blocks[-1].outputs
        self.blocks, self.width = Chain(*blocks), width

    def __call__(self, x: Array, *, train: bool = False, mask: Array | None = None) -> Array:
        mode, x = Mode(train, mask), jax.image.resize(x, (len(x), *self.size, 3), "bicubic")
        return self.blocks(max_pool(self.stem(x, mode), 3), mode).mean((1, 2))
