"""A model fitted to one dataset's shapes, as pure functions over plain dictionaries of arrays."""

import functools
import hashlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr

from fljax.errors import InputError, brief, suggest
from fljax.files import fingerprint
from fljax.memory_limits import memory_limit, out_of_memory
from fljax.models.adapters import Adapter, Tree, Weights, adapt
from fljax.models.base import KINDS, MODELS, Model, open_files
from fljax.models.probing import ModeProbe, foresight, primitives, require_logits
from fljax.models.tuned.retuning import call_retuned
from fljax.registry import Configured
from fljax.tree import PyTree

if TYPE_CHECKING:
    from fljax.models.pytorch.adapter import TorchAdapter

Precision = Literal["float32", "bfloat16"]

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}
_RANKS = {"images": 3, "tables": 1, "text": 1}
_PROBE_BATCH = 3
_VIEWS = frozenset({"reshape", "squeeze", "slice", "split", "transpose", "broadcast_in_dim", "convert_element_type"})
"""Primitives whose results are not stored for the backward pass."""


class Problem(NamedTuple):
    """What a model is told of the data. The fields are the names that it asks by."""

    input_shape: tuple[int, ...]
    num_classes: int
    kind: str = "images"
    vocab_size: int | None = None
    next_token: bool = False

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_PROBE_BATCH, *self.input_shape), jnp.int32 if self.vocab_size else jnp.float32)

    def __str__(self) -> str:
        size = "×".join(map(str, self.input_shape))
        inputs = {
            "images": f"{size} images (height × width × channels)",
            "tables": f"rows of {size} features",
            "text": f"texts of {size} tokens",
        }
        return f"{inputs[self.kind]} with {self.num_classes} classes"


class Network:
    """Made by `build_network`, which computes no weights.

    Args:
        model: The model, with its options.
        input_shape, num_classes, precision, kind, vocab_size, next_token: As for `build_network`.
        digest: A hash of the files that the model starts from.

    Attributes:
        shapes: (params, buffers) as trees of `jax.ShapeDtypeStruct`.
        frozen_shapes: The frozen weights likewise; empty for most models.
        embeds: Whether `apply` takes the features that `embed` gives, in place of the inputs.
        feature_shape: The shape of one example as `apply` takes it.
        variances: A tree like the buffers, True where the leaf is a running variance.
        convolves: Whether `apply` holds a convolution.
        tuned: Whether all its layers are fljax's own.
        corrections: The mode flags that probing found, as `name=value in training`. They count in a cell's name, since
            a cell that was trained without them was trained in the wrong mode.
        notes: What probing found that the user should know.
    """

    def __init__(
        self,
        model: Configured[Model],
        input_shape: tuple[int, ...],
        num_classes: int,
        precision: Precision,
        kind: str = "images",
        vocab_size: int | None = None,
        next_token: bool = False,
        digest: str | None = None,
    ) -> None:
        problem = Problem(input_shape, num_classes, kind, vocab_size, next_token)

        def create(key: jax.Array) -> PyTree:
            return model(**problem._asdict(), rngs=nnx.Rngs(key))

        self._dtype, self._problem, self._digest = _DTYPES[precision], problem, digest
        self.tuned = model.component.builtin
        self._body: Adapter | None = None
        self._body_bytes = 0.0
        example = problem.example
        adapter = adapt(create, example)
        if adapter is None:
            self._body = self._probed(adapt(lambda key: create(key).body, example), example)[0]
            traced = jax.make_jaxpr(self._features)(example, self._body.shapes)
            self._body_bytes = _bytes_from_first_input(traced) / _PROBE_BATCH
            example = jax.ShapeDtypeStruct(traced.out_avals[0].shape, jnp.float32)
            adapter = adapt(lambda key: create(key).head, example)
        self._adapter, probe = self._probed(adapter, example)
        self.embeds, self.feature_shape = self._body is not None, example.shape[1:]
        flags = probe.flags if probe else {}
        self.corrections = tuple(sorted(f"{flag.name}={in_training}" for flag, (_, in_training) in flags.items()))
        self.shapes: tuple[Tree, Tree] = self._adapter.shapes[:2]
        self.frozen_shapes = self._frozen(lambda adapter: adapter.shapes)
        if not self.shapes[0]:
            raise InputError("it has no trainable weights.")
        count = sum(leaf.size for leaf in jax.tree.leaves((self.shapes, self.frozen_shapes)))
        if 4 * count > (limit := memory_limit()):
            raise InputError(
                f"its {count:,} weights take {4 * count / 1e9:,.1f} GB, and this process may use {limit / 1e9:,.1f} GB "
                "of memory. Choose a smaller model."
            )
        self.variances: Tree = jax.tree.map_with_path(
            lambda path, _: path[-1].key.endswith(("var", "variance")), self.shapes[1]
        )

        def forward(inputs: jax.Array, frozen: Tree, params: Tree, buffers: Tree) -> jax.Array:
            mask, key = jnp.ones(_PROBE_BATCH, bool), jax.random.key(0)
            return self.apply(params, buffers, inputs, train=False, mask=mask, key=key, frozen={"head": frozen})[0]

        traced = jax.make_jaxpr(forward)(example, self._adapter.shapes.frozen, *self.shapes)
        self._example_bytes = _bytes_from_first_input(traced) / _PROBE_BATCH
        self.convolves = jax.lax.conv_general_dilated_p in primitives(traced.jaxpr)
        variances = jax.tree.leaves(self.variances)
        self.notes: tuple[str, ...] = ()
        if probe:
            require_logits(traced, len(variances))
            self.notes = (*probe.notes, *probe.unswitched(variances))
            if next_token and not self.embeds:
                self.notes += tuple(foresight(traced, len(variances)))

    def _probed(self, adapter: Adapter | None, example: jax.ShapeDtypeStruct) -> tuple[Adapter, ModeProbe | None]:
        if adapter is None:
            raise InputError("the body and the head of a FrozenBody must be Flax NNX or Linen modules.")
        probe = None if self.tuned else ModeProbe(adapter, example)
        return adapter.driving(probe.flags) if probe and probe.flags else adapter, probe

    def init(self, seed: int) -> tuple[Tree, Tree]:
        """Fresh (params, buffers): nested dictionaries of float32 arrays that depend on the seed alone.

        Args:
            seed: Decides the weights, unless the model is a live NNX module, which brings its own.
        """
        trees = self._adapter.init(jax.random.key(seed))[:2]
        return jax.device_put(jax.tree.map(lambda leaf: np.array(leaf, np.float32), trees))

    def _frozen(self, weights: Callable[[Adapter], Weights]) -> Tree:
        """What `embed` reads under `body`, and what `apply` reads under `head`."""
        body = {"body": weights(self._body)._asdict()} if self._body else {}
        return body | ({"head": weights(self._adapter).frozen} if self._adapter.shapes.frozen else {})

    def frozen(self) -> Tree:
        """The weights that are not trained, as float32 NumPy arrays that are the same for every seed."""
        trees = self._frozen(lambda adapter: adapter.init(jax.random.key(0)))
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), trees)

    @functools.cached_property
    def weights_digest(self) -> str | None:
        """A hash of the files that the model starts from, or else of its frozen weights; None if it has neither."""
        if self._digest or not self.frozen_shapes:
            return self._digest
        return fingerprint([hashlib.sha256(leaf.tobytes()).hexdigest() for leaf in jax.tree.leaves(self.frozen())], 64)

    @property
    def pytorch(self) -> "TorchAdapter | None":
        """What turns its weights into a state dict and back, if it is a PyTorch module."""
        return self._adapter if hasattr(self._adapter, "state_dict") else None  # type: ignore[return-value]

    def _cast(self, inputs: jax.Array, tokens: bool) -> jax.Array:
        return jnp.asarray(inputs, jnp.int32 if tokens else self._dtype)

    def _features(self, inputs: jax.Array, weights: Weights) -> jax.Array:
        assert self._body is not None
        inputs = self._cast(inputs, self._problem.kind == "text")
        features = self._body.apply(weights, inputs, False, None, None, self._dtype)[0]
        if getattr(features, "shape", ())[:1] != inputs.shape[:1]:
            raise InputError("its body must return one array of features, with a row for each example.")
        return features.astype(jnp.float32)

    def embed(self, frozen: Tree, inputs: jax.Array) -> jax.Array:
        """What `apply` takes: the float32 features of a frozen body, or else the inputs as they are.

        Args:
            frozen: From `frozen()`.
            inputs: A batch of normalised images, rows of a table, or token ids that are padded on the right with -1.
        """
        return self._features(inputs, Weights(**frozen["body"])) if self.embeds else inputs

    def apply(
        self,
        params: Tree,
        buffers: Tree,
        images: jax.Array,
        *,
        train: bool,
        mask: jax.Array | None = None,
        key: jax.Array | None = None,
        frozen: Tree | None = None,
    ) -> tuple[jax.Array, Tree]:
        """Float32 logits and the new buffers. Next-token logits have a row for each position.

        Args:
            params: The trainable weights.
            buffers: The running statistics; returned as they are unless `train`.
            images: A batch of any kind of data, as `embed` returns it.
            train: Whether to use batch statistics and dropout.
            mask: (batch,) booleans, False for filler examples, whose logits mean nothing.
            key: Feeds dropout and stochastic depth.
            frozen: From `frozen()`, if the model has any.
        """
        weights = Weights(params, buffers, (frozen or {}).get("head", {}))
        if self._adapter.shapes.frozen and not weights.frozen:
            raise InputError("this model has frozen weights. Pass frozen=network.frozen().")
        inputs = self._cast(images, self._problem.kind == "text" and not self.embeds)
        forward = functools.partial(self._adapter.apply, weights, inputs, train, mask, key, self._dtype)
        # Tuned layers have no forward-mode derivative, which a user's attack may take of their model's inference.
        logits, buffers = call_retuned(forward) if train and not self.tuned else forward()
        axes = ("batch", "length") if self._problem.next_token else ("batch",)
        wanted = (*inputs.shape[: len(axes)], self._problem.num_classes)
        if getattr(logits, "shape", None) != wanted:
            found = f"shape {logits.shape}" if hasattr(logits, "shape") else f"a {type(logits).__name__}"
            raise InputError(
                f"it must return logits of shape ({', '.join(axes)}, num_classes) = {wanted}, but returns {found}."
            )
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (logits, buffers))

    def activation_bytes(self, batch_size: int) -> int:
        """An estimate of what one training step stores for its backward pass: every layer's output.

        Args:
            batch_size: The examples in a step.
        """
        return math.ceil(self._example_bytes * batch_size)

    def embedding_bytes(self, batch_size: int) -> int:
        """The same sum for `embed`, which keeps no layer's output for long and so needs less.

        Args:
            batch_size: The examples that are embedded at once.
        """
        return math.ceil(self._body_bytes * batch_size)


def _bytes_from_first_input(traced: ClosedJaxpr) -> int:
    """The size of a traced function's first input, and of the intermediate results that depend on it."""
    first = traced.jaxpr.invars[0]
    reached, stored = {id(first)}, [first.aval]
    for equation in traced.jaxpr.eqns:
        if any(id(variable) in reached for variable in equation.invars):
            reached.update(map(id, equation.outvars))
            if equation.primitive.name not in _VIEWS:
                stored += [variable.aval for variable in equation.outvars]
    return sum(value.size * value.dtype.itemsize for value in stored)


_network = functools.lru_cache(maxsize=64)(Network)


def _require_fit(model: Model, kind: str) -> None:
    if model.kinds is not None and kind not in model.kinds:
        fitting = sorted(other.name for other in MODELS if other.kinds is None or kind in other.kinds)
        raise InputError(
            f"{model} is for {' and '.join(KINDS[own] for own in model.kinds)}, not for {KINDS[kind]}. "
            f"Choose from: {', '.join(fitting)}."
        )


def build_network(
    model: Model,
    options: Mapping[str, object],
    *,
    input_shape: tuple[int, ...],
    num_classes: int,
    precision: Precision = "float32",
    kind: str = "images",
    vocab_size: int | None = None,
    next_token: bool = False,
) -> Network:
    """The network of a model for one dataset's shapes. Equal arguments give the same object.

    Args:
        model: From `MODELS.find` or `as_model`. A user's own is probed, and what is found comes as warnings.
        options: Values for the model's options.
        input_shape: (height, width, channels) of an image, (features,) of a row, or (length,) of a text.
        num_classes: How many logits it must return.
        precision: The type of its arithmetic. Weights stay in float32.
        kind: `images`, `tables` or `text`.
        vocab_size: How many different tokens a text may have.
        next_token: Whether it must return logits at each position of a text, for the token after it.
    """
    for name, value, known in (("precision", precision, _DTYPES), ("kind of data", kind, _RANKS)):
        if value not in known:
            raise InputError(f"unknown {name} '{value}'. {suggest(value, known)}")
    if len(input_shape) != _RANKS[kind]:
        raise InputError(f"the input_shape of {kind} has length {_RANKS[kind]}, so it cannot be {input_shape}.")
    if (kind == "text") != bool(vocab_size) or (next_token and kind != "text"):
        raise InputError("text needs a vocab_size, and only text may have one, or next_token.")
    _require_fit(model, "next_token" if next_token else kind)
    configured, files = Configured(model, model.parse_options(options)), open_files(model, options)
    problem = Problem(tuple(map(int, input_shape)), int(num_classes), kind, vocab_size and int(vocab_size), next_token)
    try:
        network = _network(configured, *problem[:2], precision, *problem[2:], files.digest if files else None)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None
    except Exception as error:  # guards the user's model
        if out_of_memory(error):
            raise InputError(f"{model} does not fit in memory ({brief(error)}). Choose a smaller model.") from None
        if model.builtin:
            raise
        raise InputError(f"{model} fails on {problem}. {type(error).__name__}: {error}") from error
    for note in network.notes:
        warnings.warn(f"{model}: {note}", stacklevel=2)
    return network
