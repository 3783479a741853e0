"""Initial weights of the built-in networks, drawn with NumPy so that nothing has to be compiled."""

import math
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

Initialiser = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
"""Draws an array of a shape. A kernel's last axis is its outputs, and the one before is its inputs."""


def uniform(bound: float) -> Initialiser:
    return lambda random, shape: (2 * random.random(shape, np.float32) - 1) * bound


def normal(deviation: float) -> Initialiser:
    return lambda random, shape: random.standard_normal(shape, np.float32) * deviation


def fan_in_uniform(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """PyTorch's default."""
    return uniform(1 / math.sqrt(math.prod(shape[:-1])))(random, shape)


def he_in(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return normal(math.sqrt(2 / math.prod(shape[:-1])))(random, shape)


def he_out(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """As in PyTorch, a depthwise kernel's fan-out counts all its channels."""
    return normal(math.sqrt(2 / (math.prod(shape[:-2]) * shape[-1])))(random, shape)


class WeightSampler:
    """Draws one network's initial weights. Each tensor has a stream of its own."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self._entropy = jax.random.key_data(rngs.params())
        self._count = 0

    def draw(self, initialiser: Initialiser, *shape: int) -> nnx.Param:
        self._count += 1
        index = self._count

        def on_host(entropy: jax.Array) -> np.ndarray:
            return initialiser(np.random.default_rng([*np.asarray(entropy).tolist(), index]), shape)

        if isinstance(self._entropy, jax.core.Tracer):
            like = jax.ShapeDtypeStruct(shape, np.float32)
            return nnx.Param(jax.pure_callback(on_host, like, self._entropy, vmap_method="sequential"))
        return nnx.Param(jax.device_put(on_host(self._entropy)))

    def bias(self, kernel: nnx.Param, zero: bool) -> nnx.Param:
        """Zeros, or else uniform within 1/√fan_in of the kernel."""
        *inputs, outputs = kernel.shape
        if zero:
            return nnx.Param(self.full(outputs, 0))
        return self.draw(uniform(1 / math.sqrt(math.prod(inputs))), outputs)

    def full(self, size: int, value: float) -> jax.Array | np.ndarray:
        array = np.broadcast_to(np.float32(value), size)  # which takes no memory while only shapes are wanted
        return array if isinstance(self._entropy, jax.core.Tracer) else jax.device_put(array.copy())
