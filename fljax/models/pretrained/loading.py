"""Layers that hold a pretrained model's weights, trained or else frozen beside low-rank changes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flax import nnx
from jax import Array

from fljax.errors import InputError
from fljax.models.adapters import Frozen
from fljax.models.initialisers import WeightSampler, fan_in_uniform
from fljax.models.layers import project
from fljax.models.pretrained.source import CONFIG, WEIGHTS, Source, tensors
from fljax.models.sequences import Embedding, LayerNorm

Product = Callable[[Array, Array], Array]
"""Applies a kernel to inputs."""


class LowRank(nnx.Module):
    """LoRA's change to a kernel (Hu et al., 2022). It is never added to the kernel, which all lanes then share."""

    def __init__(self, weights: WeightSampler, shape: tuple[int, ...], rank: int, alpha: float) -> None:
        self.down = weights.draw(fan_in_uniform, *shape[:-1], rank)
        self.up: nnx.Param = nnx.Param(np.zeros((rank, shape[-1]), np.float32))
        self.scale = alpha / rank

    def __call__(self, x: Array, product: Product) -> Array:
        return project(self.scale * product(x, self.down.get_value()), self.up.get_value())


class Linear(nnx.Module):
    """A dense layer or a convolution, by its `product`."""

    def __init__(
        self, kernel: nnx.Variable, bias: nnx.Variable | None, lora: LowRank | None = None, product: Product = project
    ) -> None:
        self.kernel, self.bias, self.lora, self.product = kernel, bias, lora, product

    def __call__(self, x: Array) -> Array:
        y = self.product(x, self.kernel.get_value())
        y = y if self.bias is None else y + self.bias.get_value().astype(y.dtype)
        return y if self.lora is None else y + self.lora(x, self.product)


@dataclass(frozen=True)
class Loader:
    """Makes layers of a source's tensors. With `lora`, a rank and an alpha, it freezes them."""

    source: Source
    weights: WeightSampler
    lora: tuple[int, float] | None

    def has(self, name: str) -> bool:
        return name in tensors(self.source)

    def tensor(self, name: str, *shape: int | None) -> np.ndarray:
        """A size of None stands for any."""
        found = tensors(self.source).get(name)
        sizes = () if found is None else found.shape
        if len(sizes) != len(shape) or any(want not in (None, size) for want, size in zip(shape, sizes, strict=True)):
            wanted = "×".join(str(size or "n") for size in shape)
            raise InputError(
                f"the {CONFIG} of {self.source.name} calls for {name} of shape {wanted}, but its {WEIGHTS} has "
                f"{'×'.join(map(str, sizes)) or 'none'}."
            )
        return np.asarray(found, np.float32)

    def variable(self, value: np.ndarray) -> nnx.Variable:
        return Frozen(value) if self.lora else nnx.Param(value)

    def linear(self, kernel: np.ndarray, bias: np.ndarray | None, adapted: bool, product: Product = project) -> Linear:
        lora = LowRank(self.weights, kernel.shape, *self.lora) if self.lora and adapted else None
        return Linear(self.variable(kernel), None if bias is None else self.variable(bias), lora, product)

    def embedding(self, name: str, rows: int | None, width: int) -> Embedding:
        return Embedding(self.variable(self.tensor(f"{name}.weight", rows, width)))

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        scale, bias = (self.variable(self.tensor(f"{name}.{part}", width)) for part in ("weight", "bias"))
        return LayerNorm(scale, bias, eps)
