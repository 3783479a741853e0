"""Networks as users write them, from Flax's own layers. `torch_loop` has their twins."""

import jax
from flax import linen, nnx

import fljax
from benchmarks import work
from fljax.models.layers import adaptive_average


class Cnn2(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.first, self.second = nnx.Conv(1, 32, (3, 3), rngs=rngs), nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.hidden, self.out = nnx.Linear(1024, 128, rngs=rngs), nnx.Linear(128, work.CLASSES, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in (self.first, self.second):
            x = nnx.max_pool(nnx.relu(layer(x)), (2, 2), (2, 2))
        return self.out(nnx.relu(self.hidden(adaptive_average(x, 4))))


class BucketingCnn(linen.Module):
    """The network of Karimireddy, He and Jaggi (ICLR 2022)."""

    @linen.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for width in (32, 64):
            x = linen.relu(linen.Conv(width, (3, 3), padding="VALID")(x))
        x = linen.Dropout(0.25, deterministic=not train)(linen.max_pool(x, (2, 2), (2, 2)))
        x = linen.relu(linen.Dense(128)(x.reshape(len(x), -1)))
        return linen.Dense(work.CLASSES)(linen.Dropout(0.5, deterministic=not train)(x))


class LeNet(linen.Module):
    """Unpadded 5×5 convolutions, and average pools."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in (20, 50):
            x = linen.avg_pool(linen.relu(linen.Conv(width, (5, 5), padding="VALID")(x)), (2, 2), (2, 2))
        return linen.Dense(work.CLASSES)(linen.relu(linen.Dense(500)(x.reshape(len(x), -1))))


class Strided(linen.Module):
    """Even kernels of stride 2, a 1×1 convolution, and an overlapping pool."""

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width, size, stride in ((32, 4, 2), (64, 4, 2), (64, 1, 1)):
            x = linen.relu(linen.Conv(width, (size, size), stride)(x))
        return linen.Dense(work.CLASSES)(linen.max_pool(x, (3, 3), (2, 2)).reshape(len(x), -1))


class NormedCnn(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List([nnx.Conv(*widths, (3, 3), rngs=rngs) for widths in ((3, 32), (32, 64))])
        self.norms = nnx.List([nnx.BatchNorm(width, rngs=rngs) for width in (32, 64)])
        self.out = nnx.Linear(64 * 8 * 8, work.CLASSES, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.max_pool(nnx.relu(norm(conv(x))), (2, 2), (2, 2))
        return self.out(x.reshape(len(x), -1))


MODELS = {
    "normed_cnn": NormedCnn,
    "stock_cnn2": fljax.model(Cnn2, version=1),
    "bucketing_cnn": BucketingCnn(),
    "stock_lenet": LeNet(),
    "stock_strided": Strided(),
}
