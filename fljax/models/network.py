"""A model fitted to one dataset's shapes, as pure functions over plain dictionaries of arrays."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import subjaxprs

from fljax.errors import InputError, suggest
from fljax.models.adapters import Tree, adapt
from fljax.models.base import Model, Shape
from fljax.models.tuned.retuning import call_retuned
from fljax.registry import Configured

Precision = Literal["float32", "bfloat16"]

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}
_PROBE_BATCH = 3
_VIEWS = frozenset({"reshape", "squeeze", "slice", "split", "transpose", "broadcast_in_dim", "convert_element_type"})
"""Primitives whose results are not stored for the backward pass."""


class Network:
    """Made by `build_network`, which computes no weights.

    Attributes:
        shapes: (params, buffers) as trees of `jax.ShapeDtypeStruct`.
        variances: A tree like the buffers, True where the leaf is a running variance.
        convolves: Whether it holds a convolution.
    """

    def __init__(self, model: Configured[Model], input_shape: Shape, num_classes: int, precision: Precision) -> None:
        def create(key: jax.Array) -> Any:
            return model(input_shape=input_shape, num_classes=num_classes, rngs=nnx.Rngs(key))

        self._dtype = _DTYPES[precision]
        self._num_classes = num_classes
        self._tuned = model.component.builtin
        images = jax.ShapeDtypeStruct((_PROBE_BATCH, *input_shape), jnp.float32)
        self._adapter = adapt(create, images)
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
        self.convolves = _convolves(traced.jaxpr)

    def init(self, seed: int) -> tuple[Tree, Tree]:
        """Fresh (params, buffers): nested dictionaries of float32 arrays that depend on the seed alone."""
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
        logits, buffers = call_retuned(forward) if train and not self._tuned else forward()
        wanted = (images.shape[0], self._num_classes)
        if getattr(logits, "shape", None) != wanted:
            found = f"shape {logits.shape}" if hasattr(logits, "shape") else f"a {type(logits).__name__}"
            raise InputError(f"it must return logits of shape (batch, num_classes) = {wanted}, but returns {found}.")
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (logits, buffers))

    def activation_bytes(self, batch_size: int) -> int:
        """An estimate of what one training step stores for its backward pass: every layer's output."""
        return math.ceil(self._example_bytes * batch_size)


def _convolves(jaxpr: Any) -> bool:
    own = any(equation.primitive is jax.lax.conv_general_dilated_p for equation in jaxpr.eqns)
    return own or any(map(_convolves, subjaxprs(jaxpr)))


def _bytes_from_first_input(traced: Any) -> int:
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
    options: Mapping[str, Any],
    *,
    input_shape: Shape,
    num_classes: int,
    precision: Precision = "float32",
) -> Network:
    """The network of a model for images of `input_shape`. Equal arguments give the same object."""
    if precision not in _DTYPES:
        raise InputError(f"unknown precision '{precision}'. {suggest(precision, _DTYPES)}")
    configured = Configured(model, model.parse_options(options))
    height, width, channels = map(int, input_shape)
    try:
        return _network(configured, (height, width, channels), int(num_classes), precision)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None
    except Exception as error:
        if model.builtin:
            raise
        raise InputError(
            f"{model} fails on {height}×{width}×{channels} images (height × width × channels) with {num_classes} "
            f"classes. {type(error).__name__}: {error}"
        ) from error
