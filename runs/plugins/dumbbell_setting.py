"""The network and the division of data in the dumbbell experiment of He, Karimireddy and Jaggi."""

import jax
import numpy as np
from flax import nnx
from papers_models import _conv, _dense, _pool

import fljax


@fljax.model(kinds=["images"])
class DumbbellCnn(nnx.Module):
    """It drops whole channels, and has no ReLU after the second convolution."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = _conv(input_shape[-1], 32, 3, rngs), _conv(32, 64, 3, rngs)
        self.hidden, self.out = _dense(12 * 12 * 64, 128, rngs), _dense(128, num_classes, rngs)
        self.drop_channels, self.drop = nnx.Dropout(0.25, broadcast_dims=(1, 2), rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.drop_channels(_pool(self.second(nnx.relu(self.first(images)))))
        return self.out(self.drop(nnx.relu(self.hidden(x.reshape(len(x), -1)))))


@fljax.partition
def two_halves(labels: np.ndarray, *, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """The first half of the clients shares the digits 0 to 4, and the second half the rest."""
    return rng.integers(num_clients // 2, size=len(labels)) + num_clients // 2 * (labels >= 5)
