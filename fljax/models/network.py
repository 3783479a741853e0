"""A model fitted to one dataset's shapes, as pure functions over plain dictionaries of arrays."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr

from fljax.errors import InputError, suggest
from fljax.models.adapters import Module, Tree, adapt
from fljax.models.base import Model, Shape
from fljax.models.probing import ModeProbe, primitives, squashed_outputs
from fljax.models.tuned.retuning import call_retuned
from fljax.registry import Configured

Precision = Literal["float32", "bfloat16"]

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}
_PROBE_BATCH = 3
_VIEWS = frozenset({"reshape", "squeeze", "slice", "split", "transpose", "broadcast_in_dim", "convert_element_type"})
"""Primitives whose results are not stored for the backward pass."""


class Network:
    """Made by `build_network`, which computes no weights.

    Args:
        model: The model, with its options.
        input_shape: Height, width and channels of an image.
        num_classes: How many logits it must return.
        precision: The type of its arithmetic.

    Attributes:
        shapes: (params, buffers) as trees of `jax.ShapeDtypeStruct`.
        variances: A tree like the buffers, True where the leaf is a running variance.
        convolves: Whether it holds a convolution.
        tuned: Whether all its layers are fljax's own.
        corrections: The mode flags that probing found, as `name=value in training`. They count in a cell's name, since
            a cell that was trained without them was trained in the wrong mode.
        notes: What probing found that the user should know.
    """

    def __init__(self, model: Configured[Model], input_shape: Shape, num_classes: int, precision: Precision) -> None:
        def create(key: jax.Array) -> Module:
            return model(input_shape=input_shape, num_classes=num_classes, rngs=nnx.Rngs(key))

        self._dtype = _DTYPES[precision]
        self._num_classes = num_classes
        self.tuned = model.component.builtin
        images = jax.ShapeDtypeStruct((_PROBE_BATCH, *input_shape), jnp.float32)
        self._adapter = adapt(create, images)
        probe = None if model.component.builtin else ModeProbe(self._adapter, images)
        flags = probe.flags if probe else {}
        self._adapter = self._adapter.driving(flags) if flags else self._adapter
        self.corrections = tuple(sorted(f"{flag.name}={in_training}" for flag, (_, in_training) in flags.items()))
        self.shapes: tuple[Tree, Tree] = self._adapter.shapes
        if not self.shapes[0]:
            raise InputError("it has no trainable weights.")
        self.variances: Tree = jax.tree.map_with_path(
            lambda path, _: path[-1].key.endswith(("var", "variance")), self.shapes[1]
        )

        def forward(images: jax.Array, params: Tree, buffers: Tree) -> jax.Array:
            mask = jnp.ones(_PROBE_BATCH, bool)
            return self.apply(params, buffers, images, train=False, mask=mask, key=jax.random.key(0))[0]

        traced = jax.make_jaxpr(forward)(images, *self.shapes)
        self._example_bytes = _bytes_from_first_input(traced) / _PROBE_BATCH
        self.convolves = jax.lax.conv_general_dilated_p in primitives(traced.jaxpr)
        variances = jax.tree.leaves(self.variances)
        self.notes = (
            (*probe.notes, *probe.unswitched(variances), *squashed_outputs(traced, len(variances))) if probe else ()
        )

    def init(self, seed: int) -> tuple[Tree, Tree]:
        """Fresh (params, buffers): nested dictionaries of float32 arrays that depend on the seed alone.

        Args:
            seed: Decides the weights, unless the model is a live NNX module, which brings its own.
        """
        trees = self._adapter.init(jax.random.key(seed))
        return jax.device_put(jax.tree.map(lambda leaf: np.array(leaf, np.float32), trees))

    def apply(
        self,
        params: Tree,
        buffers: Tree,
        images: jax.Array,
        *,
        train: bool,
        mask: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Tree]:
        """Float32 logits and the new buffers.

        Args:
            params: The trainable weights.
            buffers: The running statistics; returned as they are unless `train`.
            images: Normalised images, (batch, height, width, channels).
            train: Whether to use batch statistics and dropout.
            mask: (batch,) booleans, False for filler examples, whose logits mean nothing.
            key: Feeds dropout and stochastic depth.
        """
        images = jnp.asarray(images, self._dtype)
        forward = functools.partial(self._adapter.apply, params, buffers, images, train, mask, key)
        # Tuned layers have no forward-mode derivative, which a user's attack may take of their model's inference.
        logits, buffers = call_retuned(forward) if train and not self.tuned else forward()
        wanted = (images.shape[0], self._num_classes)
        if getattr(logits, "shape", None) != wanted:
            found = f"shape {logits.shape}" if hasattr(logits, "shape") else f"a {type(logits).__name__}"
            raise InputError(f"it must return logits of shape (batch, num_classes) = {wanted}, but returns {found}.")
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (logits, buffers))

    def activation_bytes(self, batch_size: int) -> int:
        """An estimate of what one training step stores for its backward pass: every layer's output.

        Args:
            batch_size: The examples in a step.
        """
        return math.ceil(self._example_bytes * batch_size)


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


def build_network(
    model: Model,
    options: Mapping[str, object],
    *,
    input_shape: Shape,
    num_classes: int,
    precision: Precision = "float32",
) -> Network:
    """The network of a model for one dataset's shapes. Equal arguments give the same object.

    Args:
        model: From `MODELS.find` or `as_model`. A user's own is probed, and what is found comes as warnings.
        options: Values for the model's options.
        input_shape: Height, width and channels of an image.
        num_classes: How many logits it must return.
        precision: The type of its arithmetic. Weights stay in float32.
    """
    if precision not in _DTYPES:
        raise InputError(f"unknown precision '{precision}'. {suggest(precision, _DTYPES)}")
    configured = Configured(model, model.parse_options(options))
    height, width, channels = map(int, input_shape)
    try:
        network = _network(configured, (height, width, channels), int(num_classes), precision)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None
    except Exception as error:  # guards the user's model
        if model.builtin:
            raise
        raise InputError(
            f"{model} fails on {height}×{width}×{channels} images (height × width × channels) with {num_classes} "
            f"classes. {type(error).__name__}: {error}"
        ) from error
    for note in network.notes:
        warnings.warn(f"{model}: {note}", stacklevel=2)
    return network
