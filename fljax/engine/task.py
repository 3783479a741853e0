"""A task on the devices: its data as uint8, and its network as a function of one flat vector."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fljax import tree
from fljax.data import Augmentation, Dataset
from fljax.models import Network

LANES = "lanes"
"""The mesh's one axis."""
SPLIT, WHOLE = PartitionSpec(LANES), PartitionSpec()


class Layout:
    """How a pytree of arrays lies in one vector. The engine keeps vectors, whose programs compile quickly."""

    def __init__(self, shapes: Any, trainable: Any = None) -> None:
        self.shapes = shapes
        self.size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))
        self.trainable = jax.tree.map(lambda _: True, shapes) if trainable is None else trainable
        self.unflatten = tree.unflattener(self.stacked(1)) if self.size else lambda _: shapes

    def stacked(self, n: int) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape), leaf.dtype), self.shapes)

    def trainable_mask(self) -> jax.Array:
        """`trainable` as a vector. Statistics come first."""
        sizes = jax.tree.map(lambda free, leaf: 0 if free else math.prod(leaf.shape), self.trainable, self.shapes)
        return jnp.arange(self.size) >= sum(jax.tree.leaves(sizes))

    def ravel(self, arrays: Any) -> jax.Array:
        return tree.ravel(arrays) if self.size else jnp.zeros(0)

    def ravel_on_host(self, arrays: Any, dtype: type = np.float32) -> np.ndarray:
        """Leaves may be scalars, which then fill their part of the vector."""
        parts = jax.tree.map(
            lambda x, leaf: np.broadcast_to(np.asarray(x, dtype), leaf.shape).ravel(), arrays, self.shapes
        )
        return np.concatenate([np.zeros(0, dtype), *jax.tree.leaves(parts)])

    def unflatten_on_host(self, vector: np.ndarray) -> Any:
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

    def logits(self, model: jax.Array, images: jax.Array) -> jax.Array:
        """Outputs for normalised images, in inference mode."""
        state = self.whole.unflatten(model)
        return self.network.apply(state["params"], state["buffers"], images, train=False)[0]


@functools.lru_cache(maxsize=32)
def flat_network(network: Network) -> FlatNetwork:
    """One object per network, since compiled programs are found by its identity."""
    return FlatNetwork(network)


class Pixels(NamedTuple):
    """The training set's channel statistics."""

    mean: Any
    std: Any

    def normalise(self, images: jax.Array) -> jax.Array:
        return (images - self.mean) * (1 / self.std)


def to_unit(images: jax.Array) -> jax.Array:
    return images.astype(jnp.float32) / 255


class Task:
    """A dataset and a network, placed on the devices. The server's own work runs on the first of them."""

    def __init__(
        self, dataset: Dataset, network: Network, augmentation: Augmentation | None, devices: Sequence[Any]
    ) -> None:
        self.dataset = dataset
        self.net = flat_network(network)
        self.augmentation = augmentation
        self.mesh = Mesh(np.array(devices), (LANES,))
        self.home = devices[0]
        self.x_train, self.y_train, self.x_test = self.everywhere((dataset.x_train, dataset.y_train, dataset.x_test))
        self.pixels: Pixels = self.everywhere(Pixels(dataset.mean, dataset.std))

    def everywhere(self, arrays: Any) -> Any:
        return jax.device_put(arrays, NamedSharding(self.mesh, WHOLE))

    def at_home(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self.home)
