"""The network of Karimireddy, He and Jaggi, as their code runs it."""

import jax
import numpy as np
from flax import nnx
from papers_models import _conv, _dense, _pool

import fljax


def _dropout(x: jax.Array, rate: float) -> jax.Array:
    """Their simulator restores the random state after each worker, so that all drop the same units, step after step."""
    return x * ((np.random.default_rng(0).random(x.shape) >= rate) / np.float32(1 - rate))


@fljax.model(kinds=["images"])
class BucketingCnn(nnx.Module):
    """It has no ReLU after the second convolution."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = _conv(input_shape[-1], 32, 3, rngs), _conv(32, 64, 3, rngs)
        self.hidden, self.out = _dense(12 * 12 * 64, 128, rngs), _dense(128, num_classes, rngs)

    def __call__(self, images: jax.Array, *, train: bool = False) -> jax.Array:
        x = _pool(self.second(nnx.relu(self.first(images)))).reshape(len(images), -1)
        x = nnx.relu(self.hidden(_dropout(x, 0.25) if train else x))
        return self.out(_dropout(x, 0.5) if train else x)
