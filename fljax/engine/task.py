"""A task: its data as uint8, and its network as a function of one flat vector."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fljax import tree
from fljax.data import Augmentation, Dataset, DatasetInfo
from fljax.models import Network
from fljax.models.tuned.strategies import Strategy, convolving
from fljax.tree import PyTree


class Layout:
    """How a pytree of arrays lies in one vector. The engine keeps vectors, whose programs compile quickly."""

    def __init__(self, shapes: PyTree, trainable: PyTree = None) -> None:
        self.shapes = shapes
        self.size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
        self.trainable = jax.tree.map(lambda _: True, shapes) if trainable is None else trainable
        self.unflatten = tree.unflattener(self.stacked(1)) if self.size else lambda _: shapes

    def stacked(self, n: int) -> PyTree:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape), leaf.dtype), self.shapes)

    def view(self, flat: bool) -> Callable[[jax.Array], PyTree]:
        """What turns the engine's vectors into the form that a component takes."""
        return (lambda vector: vector) if flat else self.unflatten

    def trainable_mask(self) -> jax.Array:
        """`trainable` as a vector. Statistics come first."""
        sizes = jax.tree.map(lambda free, leaf: 0 if free else math.prod(leaf.shape), self.trainable, self.shapes)
        return jnp.arange(self.size) >= sum(jax.tree.leaves(sizes))

    def ravel(self, arrays: PyTree) -> jax.Array:
        return tree.ravel(arrays) if self.size else jnp.zeros(0, jnp.float32)

    def ravel_on_host(self, arrays: PyTree, dtype: type = np.float32) -> np.ndarray:
        """Leaves may be scalars, which then fill their part of the vector."""
        parts = jax.tree.map(
            lambda x, leaf: np.broadcast_to(np.asarray(x, dtype), leaf.shape).ravel(), arrays, self.shapes
        )
        return np.concatenate([np.zeros(0, dtype), *jax.tree.leaves(parts)])

    def unflatten_on_host(self, vector: np.ndarray) -> PyTree:
        leaves, structure = jax.tree.flatten(self.shapes)
        parts = np.split(vector, np.cumsum([math.prod(leaf.shape) for leaf in leaves]))[:-1]
        return jax.tree.unflatten(
            structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        )


class FlatNetwork:
    """A network whose whole state is one vector: the batch-norm statistics, and then the parameters."""

    def __init__(self, network: Network) -> None:
        self.network = network
        params, buffers = network.shapes
        self.params, self.buffers = Layout(params), Layout(buffers)
        trainable = {"buffers": jax.tree.map(lambda _: False, buffers), "params": self.params.trainable}
        self.whole = Layout({"buffers": buffers, "params": params}, trainable)

    def shared(self, buffers: str) -> Layout:
        """The tail of the vector that attacks and rules see, under a `server.buffers` policy."""
        return self.whole if buffers == "joint" and self.buffers.size else self.params

    def init(self, seed: int) -> np.ndarray:
        params, buffers = self.network.init(seed)
        return self.whole.ravel_on_host({"buffers": buffers, "params": params})


@functools.lru_cache(maxsize=32)
def flat_network(network: Network) -> FlatNetwork:
    """One object per network, since compiled programs are found by its identity."""
    return FlatNetwork(network)


class Pixels(NamedTuple):
    """The training set's channel statistics."""

    mean: ArrayLike
    std: ArrayLike

    def normalise(self, images: jax.Array) -> jax.Array:
        return (images - self.mean) * (1 / self.std)


def to_unit(images: jax.Array) -> jax.Array:
    return images.astype(jnp.float32) / 255


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each example's loss: what clients lower, attackers raise and evaluation reports."""
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype))


def chunk_size(platform: str) -> int:
    """Examples that are inferred at once. A CPU does best with activations that fit its cache."""
    return 128 if platform == "cpu" else 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """A dataset and a network. The data are leaves, so no compiled program holds them."""

    x_train: jax.Array
    y_train: jax.Array
    x_test: jax.Array
    y_test: jax.Array
    pixels: Pixels
    net: FlatNetwork = field(metadata={"static": True})
    num_classes: int = field(metadata={"static": True})
    augmentation: Augmentation | None = field(default=None, metadata={"static": True})
    chunk: int = field(default=chunk_size("cpu"), metadata={"static": True})
    conv: Strategy = field(default="grouped", metadata={"static": True})

    @classmethod
    def on(cls, device: jax.Device, data: Dataset, network: Network, augmentation: Augmentation | None) -> "Task":
        arrays = data.x_train, data.y_train, data.x_test, data.y_test, Pixels(data.mean, data.std)
        x_train, y_train, x_test, y_test, pixels = jax.device_put(arrays, device)
        net, chunk = flat_network(network), chunk_size(device.platform)
        return cls(x_train, y_train, x_test, y_test, pixels, net, data.num_classes, augmentation, chunk)

    @classmethod
    def abstract(cls, info: DatasetInfo, network: Network, augmentation: Augmentation | None) -> "Task":
        """Shapes in place of the data, for tracing."""
        shaped: Callable[..., PyTree] = jax.ShapeDtypeStruct
        x_train, x_test = (shaped((size, *info.image_shape), np.uint8) for size in (info.num_train, info.num_test))
        y_train, y_test = (shaped((size,), np.int32) for size in (info.num_train, info.num_test))
        pixels = Pixels(*[shaped(info.image_shape[2:], np.float32)] * 2)
        return cls(x_train, y_train, x_test, y_test, pixels, flat_network(network), info.num_classes, augmentation)

    def inference(self, model: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """A model's logits, as a function of images in [0, 1]."""
        state = self.net.whole.unflatten(model)
        apply = functools.partial(self.net.network.apply, state["params"], state["buffers"], train=False)
        return lambda images: apply(self.pixels.normalise(images))[0]

    def train_logits(
        self, params: PyTree, buffers: jax.Array, images: jax.Array, real: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Logits of normalised images in training, and the new batch-norm statistics."""
        statistics = self.net.buffers.unflatten(buffers)
        with convolving(self.conv):
            logits, statistics = self.net.network.apply(params, statistics, images, train=True, mask=real, key=key)
        return logits, self.net.buffers.ravel(statistics)
