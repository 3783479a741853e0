"""The model component: a factory that returns a Flax module."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from fljax.errors import InputError
from fljax.registry import Component, Registry

Shape = tuple[int, int, int]
"""Height, width and channels of an image."""


class Model(Component):
    """A function or class that returns a Flax NNX or Linen module.

    It asks by name for any of `input_shape`, `num_classes` and `rngs`; its other parameters are options.
    """

    kind = "model"
    supplied = frozenset({"input_shape", "num_classes", "rngs"})
    digest: str | None = None
    """A hash of the weights that a live NNX module brings; None where the seed decides them."""

    def __init__(self, fn: Callable[..., Any], *, version: str | int | None = None, **settings: Any) -> None:
        version = _version(fn) if version is None else version
        super().__init__(_class_factory(fn) if isinstance(fn, type) else fn, version=version, **settings)


MODELS: Registry[Model] = Registry("model")


def model(fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Register a function or class that returns a Flax module. Takes `name`, `aliases`, `revision` and `version`."""
    return MODELS.decorator(Model, fn, **settings)


def as_model(source: Any) -> Model:
    """A model from a `Model`, a factory, a module class or a live module. Nothing is registered."""
    if isinstance(source, Model):
        return source
    if isinstance(source, nnx.Module | linen.Module):
        return _from_instance(source)
    if not callable(source):
        raise InputError(
            f"a model must be a Flax NNX or Linen module, or a function that returns one, not {type(source).__name__}."
        )
    return Model(source)


def _version(source: object) -> str | int | None:
    version = getattr(source, "version", None)
    return version if isinstance(version, str | int) else None


def _class_factory(cls: type) -> Callable[..., Any]:
    """A function with the constructor's parameters, less those that a study file cannot set."""

    def factory(**given: Any) -> Any:
        return cls(**given)

    def settable(parameter: inspect.Parameter) -> bool:
        if issubclass(cls, linen.Module) and parameter.name in ("parent", "name"):
            return False
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        return not variadic and (parameter.default is parameter.empty or not callable(parameter.default))

    constructor = cls.__init__  # type: ignore[misc]
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    vars(factory).update(__signature__=inspect.Signature(list(filter(settable, parameters))), __wrapped__=constructor)
    factory.__name__, factory.__qualname__ = cls.__name__, cls.__qualname__
    factory.__module__, factory.__doc__ = cls.__module__, cls.__doc__
    return factory


def _from_instance(module: nnx.Module | linen.Module) -> Model:
    # A copy, so that the digest stays true when the caller goes on to train the original.
    kept: Any = nnx.clone(module) if isinstance(module, nnx.Module) else module

    def factory() -> Any:
        return nnx.clone(kept) if isinstance(kept, nnx.Module) else kept

    factory.__module__ = ""  # a live object is never a built-in component, whatever its class
    live = Model(factory, name=type(module).__name__, version=_version(module))
    if isinstance(kept, nnx.Module):
        live.digest = _digest(kept)
    return live


def _digest(module: nnx.Module) -> str:
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(nnx.state(module, nnx.Not(nnx.RngState))):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise InputError(f"the {type(module).__name__} module is abstract and has no weights. Pass its class.")
        array = np.asarray(leaf)
        digest.update(f"{jax.tree_util.keystr(path)} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
