"""A task: its stored data, its objective, and its network as a function of one flat vector."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.data import Augmentation, Dataset, DatasetInfo
from fljax.data.features import features
from fljax.data.forms import Form
from fljax.engine.objectives import Objective, objective
from fljax.models import Network
from fljax.models.tuned.strategies import Choice, convolving
from fljax.tree import PyTree, Update

Part = Literal["train", "test", "val"]
FEW_TENSORS = 20
"""A network with more counts as deep."""
_ARRAYS = ("x_train", "y_train", "x_test", "y_test", "x_val", "y_val", "form")


def _joined(arrays: Sequence[jax.Array]) -> jax.Array:
    """As rows, a CPU copies them whole. As vectors, XLA would fuse them into a loop that branches on every element."""
    return jnp.concatenate([jnp.reshape(array, (1, -1)) for array in arrays], axis=1)[0]


def tensor_name(path: jax.tree_util.KeyPath) -> str:
    """Such as `params/hidden/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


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
        return _joined(jax.tree.leaves(arrays)) if self.size else jnp.zeros(0, jnp.float32)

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
        self.statistics = self.buffers.size > 0
        self.deep = len(jax.tree.leaves(params)) > FEW_TENSORS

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


def chunk_size(platform: str) -> int:
    """Examples that are inferred at once. A CPU does best with activations that fit its cache."""
    return 128 if platform == "cpu" else 1024


def chunked(positions: jax.Array | np.ndarray, size: int) -> jax.Array:
    """Rows of `size` positions. The last is filled with 0."""
    return jnp.pad(positions, (0, -len(positions) % size)).reshape(-1, size)


def _take(array: jax.Array, positions: jax.Array | np.ndarray) -> jax.Array:
    return jnp.asarray(array).at[positions].get(mode="promise_in_bounds")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Task:
    """A dataset and a network. The data and the frozen weights are leaves, so no compiled program holds them.

    An example is stored, then decoded into the input that attacks see, and then embedded: past the network's frozen
    body, if it has one.
    """

    x_train: jax.Array
    y_train: jax.Array
    x_test: jax.Array
    y_test: jax.Array
    form: Form
    net: FlatNetwork = field(metadata={"static": True})
    num_classes: int = field(metadata={"static": True})
    augmentation: Augmentation | None = field(default=None, metadata={"static": True})
    chunk: int = field(default=chunk_size("cpu"), metadata={"static": True})
    conv: Choice = field(default="grouped", metadata={"static": True})
    next_token: bool = field(default=False, metadata={"static": True})
    x_val: jax.Array | None = None
    y_val: jax.Array | None = None
    frozen: PyTree = None
    features: dict[Part, jax.Array] = field(default_factory=dict)
    """Every example, embedded by a frozen body. Those of a next-token task are too large to keep."""

    @classmethod
    def on(
        cls,
        device: jax.Device,
        data: Dataset,
        network: Network,
        augmentation: Augmentation | None,
        x_train: np.ndarray | None = None,
    ) -> "Task":
        """`x_train` takes the place of the dataset's own."""
        x_train = data.x_train if x_train is None else x_train
        arrays: PyTree = {name: getattr(data, name) for name in _ARRAYS} | {
            "frozen": network.frozen(),
            "x_train": x_train,
        }
        task = jax.device_put(cls._of(data.info, network, augmentation, device.platform, arrays), device)
        if not task._keeps_features:
            return task
        digest, fixed = f"{network.weights_digest} {data.form.notes()}", (task.form, task.frozen)
        compute = functools.partial(features, functools.partial(_embed_stored, network), fixed, digest)
        parts = {"train": x_train, "test": data.x_test, "val": data.x_val}
        kept = {part: compute(x, task.chunk, device) for part, x in parts.items() if x is not None}
        return replace(task, features=jax.device_put(kept, device))

    @classmethod
    def abstract(cls, info: DatasetInfo, network: Network, augmentation: Augmentation | None) -> "Task":
        """Shapes in place of the data, for tracing."""
        shaped: Callable[..., PyTree] = jax.ShapeDtypeStruct
        form, sizes = info.blank_form, {"train": info.num_train, "test": info.num_test}
        arrays = {
            "form": jax.tree.map(lambda leaf: shaped(leaf.shape, leaf.dtype), form),
            "frozen": network.frozen_shapes,
        }
        for part, size in sizes.items():
            arrays[f"x_{part}"] = shaped((size, *info.input_shape), form.dtype)
            arrays[f"y_{part}"] = shaped(
                (size, *info.input_shape) if info.next_token else (size,), np.float32 if info.regression else np.int32
            )
        task = cls._of(info, network, augmentation, "cpu", arrays)
        kept: PyTree = {part: shaped((size, *network.feature_shape), np.float32) for part, size in sizes.items()}
        return replace(task, features=kept) if task._keeps_features else task

    @classmethod
    def _of(
        cls, info: DatasetInfo, network: Network, augmentation: Augmentation | None, platform: str, arrays: PyTree
    ) -> "Task":
        size = chunk_size(platform) // (4 if network.weights_digest else 1)  # pretrained networks are large
        return cls(
            **arrays,
            net=flat_network(network),
            num_classes=info.num_classes,
            augmentation=augmentation,
            chunk=objective(info.num_classes, info.next_token).chunk(size, info.input_shape),
            next_token=info.next_token,
        )

    @property
    def objective(self) -> Objective:
        return objective(self.num_classes, self.next_token)

    @property
    def _keeps_features(self) -> bool:
        return self.net.network.embeds and not self.next_token

    def labels(self, part: Part) -> jax.Array:
        return getattr(self, f"y_{part}")

    def _inputs(self, positions: jax.Array | np.ndarray, part: Part) -> jax.Array:
        return self.form.decode(_take(getattr(self, f"x_{part}"), positions))

    def examples(self, positions: jax.Array | np.ndarray, test: bool = False) -> tuple[jax.Array, jax.Array]:
        """Inputs as attacks see them, and their labels."""
        part: Part = "test" if test else "train"
        return self._inputs(positions, part), _take(self.labels(part), positions)

    def batch(self, positions: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`examples` for a client's step, augmented."""
        inputs, labels = self.examples(positions)
        return self.form.augmented(inputs, key, self.augmentation), labels

    def embed(self, inputs: jax.Array) -> jax.Array:
        """Inputs as `train_logits` takes them. Features that are embedded already pass as they are."""
        network = self.net.network
        if not network.embeds or inputs.shape[1:] == network.feature_shape != self.x_test.shape[1:]:
            return inputs
        return network.embed(self.frozen, self.form.normalise(inputs))

    @property
    def cached(self) -> bool:
        """Whether `stored` has what `embed` makes of every training batch."""
        return bool(self.features) and not self.augmentation

    def stored(self, positions: jax.Array | np.ndarray, part: Part = "train") -> jax.Array:
        """`embed` of these examples. Where features are kept, the positions may have any shape."""
        return _take(self.features[part], positions) if self.features else self.embed(self._inputs(positions, part))

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Each example's loss."""
        return self.objective.losses(logits, labels)

    def batch_loss(self, logits: jax.Array, labels: jax.Array, real: jax.Array, size: jax.Array) -> jax.Array:
        """The mean loss of a batch's `size` real examples."""
        return self.objective.batch_loss(logits, labels, real, size)

    def split(self, model: jax.Array) -> tuple[jax.Array, Update]:
        """A model's batch-norm statistics as a vector, and its parameters as a pytree."""
        buffers, params = jnp.split(model, [self.net.buffers.size])
        return buffers, self.net.params.unflatten(params)

    def _apply(self, params: Update, buffers: jax.Array, embedded: jax.Array, **mode: PyTree) -> PyTree:
        network, statistics = self.net.network, self.net.buffers.unflatten(buffers)
        inputs = embedded if network.embeds else self.form.normalise(embedded)
        return network.apply(params, statistics, inputs, frozen=self.frozen, **mode)

    def train_logits(
        self, params: Update, buffers: jax.Array, inputs: jax.Array, real: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Logits of embedded inputs in training, and the new batch-norm statistics."""
        with convolving(self.conv):
            logits, statistics = self._apply(params, buffers, inputs, train=True, mask=real, key=key)
        return logits, self.net.buffers.ravel(statistics)

    def logits(self, params: Update, buffers: jax.Array, inputs: jax.Array) -> jax.Array:
        """In inference mode, of inputs as attacks see them: a row for each label."""
        return self._apply(params, buffers, self.embed(inputs), train=False)[0]

    def forward(self, model: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """A model's logits in inference mode, as a function of embedded inputs."""
        buffers, params = self.split(model)
        return lambda embedded: self._apply(params, buffers, embedded, train=False)[0]

    def mean_loss(self, model: jax.Array, positions: jax.Array) -> jax.Array:
        """A model's loss on these training examples, or on the first few if each has a vocabulary of logits."""
        positions = positions[: self.objective.chunk(len(positions), self.x_test.shape[1:])]
        return self.losses(self.forward(model)(self.stored(positions)), _take(self.y_train, positions)).mean()

    def questions(self, positions: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array]:
        """Training examples with one label each, as a rule gets the anchor set."""
        return self.objective.questions(*self.examples(positions), jnp.asarray(positions))

    def inference(self, model: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """A model's `(m, C)` logits, as a function of the inputs of m questions."""
        forward = self.forward(model)

        def infer(inputs: jax.Array) -> jax.Array:
            size = self.objective.chunk(len(inputs), inputs.shape[1:])
            if size == len(inputs):
                return self.objective.answers(forward(self.embed(inputs)), inputs)
            parts = inputs[chunked(np.arange(len(inputs)), size)]
            logits = jax.lax.map(lambda part: self.objective.answers(forward(self.embed(part)), part), parts)
            return logits.reshape(-1, self.num_classes)[: len(inputs)]

        return infer

    def answers(self, model: jax.Array, positions: jax.Array | np.ndarray) -> jax.Array:
        """A model's logits for the `questions` of these training examples, a chunk at a time."""
        forward = self.forward(model)

        def answer(chunk: jax.Array) -> jax.Array:
            inputs = self.questions(chunk)[0]
            return self.objective.answers(forward(self.stored(chunk) if self.features else self.embed(inputs)), inputs)

        logits = jax.lax.map(answer, chunked(positions, min(self.chunk, len(positions))))
        return logits.reshape(-1, self.num_classes)[: len(positions)]


def _embed_stored(network: Network, fixed: tuple[Form, PyTree], stored: jax.Array) -> jax.Array:
    form, frozen = fixed
    return network.embed(frozen, form.normalise(form.decode(stored)))
