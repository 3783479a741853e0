"""The network and the partition of He, Karimireddy and Jaggi's dumbbell experiment, as their code runs them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from papers_models import _conv, _dense, _pool

import fljax

BATCH_SIZE = 32


def _dropout(x: jax.Array, images: jax.Array, rate: float) -> jax.Array:
    """Drop the same channels whenever an image comes up.

    Their simulator has one mask for each place in a batch, and repeats its batches. Here an image's count of bright
    pixels stands for its place.
    """
    masks = (np.random.default_rng(0).random((BATCH_SIZE, x.shape[-1])) >= rate) / np.float32(1 - rate)
    places = (images > 0).sum(axis=(1, 2, 3)) % BATCH_SIZE
    return x * jnp.expand_dims(jnp.asarray(masks)[places], range(1, x.ndim - 1))


@fljax.model(kinds=["images"])
class DumbbellCnn(nnx.Module):
    """It has no ReLU after the second convolution."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = _conv(input_shape[-1], 32, 3, rngs), _conv(32, 64, 3, rngs)
        self.hidden, self.out = _dense(12 * 12 * 64, 128, rngs), _dense(128, num_classes, rngs)

    def __call__(self, images: jax.Array, *, train: bool = False) -> jax.Array:
        x = _pool(self.second(nnx.relu(self.first(images))))
        x = nnx.relu(self.hidden((_dropout(x, images, 0.25) if train else x).reshape(len(x), -1)))
        return self.out(_dropout(x, images, 0.5) if train else x)


@fljax.partition
def two_halves(labels: np.ndarray, *, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """The first half of the clients shares the digits 0 to 4, and the second half the rest."""
    return rng.integers(num_clients // 2, size=len(labels)) + num_clients // 2 * (labels >= 5)
