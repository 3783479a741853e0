"""A task: its data as uint8, and its network as a function of one flat vector."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fljax import tree
from fljax.data import Augmentation, Dataset, DatasetInfo, augment
from fljax.data.forms import Pixels
from fljax.models import Network
from fljax.models.tuned.strategies import Strategy, convolving
from fljax.tree import PyTree, Update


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
    form: Pixels
    net: FlatNetwork = field(metadata={"static": True})
    num_classes: int = field(metadata={"static": True})
    augmentation: Augmentation | None = field(default=None, metadata={"static": True})
    chunk: int = field(default=chunk_size("cpu"), metadata={"static": True})
    conv: Strategy = field(default="grouped", metadata={"static": True})

    @classmethod
    def on(cls, device: jax.Device, data: Dataset, network: Network, augmentation: Augmentation | None) -> "Task":
        arrays = data.x_train, data.y_train, data.x_test, data.y_test, data.form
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

    def examples(self, positions: jax.Array | np.ndarray, test: bool = False) -> tuple[jax.Array, jax.Array]:
        """Inputs as attacks see them, and their labels."""
        arrays = (self.x_test, self.y_test) if test else (self.x_train, self.y_train)
        stored, labels = (jnp.asarray(array).at[positions].get(mode="promise_in_bounds") for array in arrays)
        return self.form.decode(stored), labels

    def batch(self, positions: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`examples` for a client's step, augmented."""
        inputs, labels = self.examples(positions)
        # The minimum keeps the scaling from fusing with the normalisation, which would round apart from attacked cells.
        inputs = jnp.minimum(inputs, 1)
        return (augment(inputs, key, self.augmentation) if self.augmentation else inputs), labels

    def embed(self, inputs: jax.Array) -> jax.Array:
        """Inputs as `train_logits` takes them."""
        return inputs

    @property
    def cached(self) -> bool:
        """Whether `stored` has what `embed` makes of every training batch."""
        return False

    def stored(self, positions: jax.Array) -> jax.Array:
        """`embed` of these training examples, for positions of any shape."""
        return self.embed(self.examples(positions)[0])

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Each example's loss."""
        return cross_entropy(logits, labels)

    def batch_loss(self, logits: jax.Array, labels: jax.Array, real: jax.Array, size: jax.Array) -> jax.Array:
        """The mean loss of a batch's `size` real examples."""
        return jnp.sum(jnp.where(real, self.losses(logits, labels), 0)) / size

    def split(self, model: jax.Array) -> tuple[jax.Array, Update]:
        """A model's batch-norm statistics as a vector, and its parameters as a pytree."""
        buffers, params = jnp.split(model, [self.net.buffers.size])
        return buffers, self.net.params.unflatten(params)

    def logits(self, params: Update, buffers: jax.Array, inputs: jax.Array) -> jax.Array:
        """In inference mode, of inputs as attacks see them."""
        statistics = self.net.buffers.unflatten(buffers)
        return self.net.network.apply(params, statistics, self.form.normalise(inputs), train=False)[0]

    def inference(self, model: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """A model's `logits`, as a function of the inputs."""
        buffers, params = self.split(model)
        return functools.partial(self.logits, params, buffers)

    def train_logits(
        self, params: Update, buffers: jax.Array, inputs: jax.Array, real: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Logits of embedded inputs in training, and the new batch-norm statistics."""
        statistics, inputs = self.net.buffers.unflatten(buffers), self.form.normalise(inputs)
        with convolving(self.conv):
            logits, statistics = self.net.network.apply(params, statistics, inputs, train=True, mask=real, key=key)
        return logits, self.net.buffers.ravel(statistics)
