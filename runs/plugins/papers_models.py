"""The networks of the studies `published_*`. They start from PyTorch's default weights, as their authors' do."""

import jax
from flax import nnx

import fljax


def _as_pytorch(fan_in: int) -> dict[str, nnx.Initializer]:
    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: type = float) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) / fan_in**0.5

    return {"kernel_init": uniform, "bias_init": uniform}


def _conv(inputs: int, outputs: int, side: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(inputs, outputs, (side, side), padding="VALID", rngs=rngs, **_as_pytorch(inputs * side**2))


def _dense(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, rngs=rngs, **_as_pytorch(inputs))


def _pool(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (2, 2), (2, 2))


@fljax.model(kinds=["images"])
class DropoutCnn(nnx.Module):
    """Two 3×3 convolutions, a pool and a dense layer, for 28×28 images."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, rngs: nnx.Rngs, dropout: float = 0.25) -> None:
        self.first, self.second = _conv(input_shape[-1], 32, 3, rngs), _conv(32, 64, 3, rngs)
        self.hidden, self.out = _dense(12 * 12 * 64, 128, rngs), _dense(128, num_classes, rngs)
        self.drop_features, self.drop_hidden = nnx.Dropout(dropout, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(_pool(self.second(nnx.relu(self.first(images)))))
        x = nnx.relu(self.hidden(self.drop_features(x.reshape(len(x), -1))))
        return self.out(self.drop_hidden(x))


@fljax.model(kinds=["images"])
class CaffeLenet(nnx.Module):
    """Two pooled 5×5 convolutions and a dense layer, for 28×28 images."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, rngs: nnx.Rngs) -> None:
        self.first, self.second = _conv(input_shape[-1], 20, 5, rngs), _conv(20, 50, 5, rngs)
        self.hidden, self.out = _dense(4 * 4 * 50, 500, rngs), _dense(500, num_classes, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(_pool(self.second(nnx.relu(_pool(self.first(images))))))
        return self.out(nnx.relu(self.hidden(x.reshape(len(x), -1))))
