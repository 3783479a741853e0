"""The model component: a factory that returns a Flax module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen, nnx

from fljax.errors import InputError
from fljax.registry import Component, Registry

Shape = tuple[int, int, int]
"""Height, width and channels of an image."""


class Model(Component):
    """A function or class that returns a Flax NNX or Linen module.

    It asks by name for any of `input_shape`, `num_classes` and `rngs`; its other parameters are options.

    Args:
        fn: The function or class.
        version: Lets the cells of a live one be reused; by default its attribute `version`.
        **settings: Those of `Component`.
    """

    kind = "model"
    supplied = frozenset({"input_shape", "num_classes", "rngs"})

    def __init__(self, fn: Callable[..., object], *, version: str | int | None = None, **settings: Any) -> None:
        version = _version(fn) if version is None else version
        super().__init__(_class_factory(fn) if isinstance(fn, type) else fn, version=version, **settings)


MODELS: Registry[Model] = Registry("model")


def model(fn: Callable[..., object] | None = None, **settings: Any) -> Any:
    """Register a function or class that returns a Flax module.

    Args:
        fn: Asks by name for any of `input_shape`, `num_classes` and `rngs`; its other parameters are options.
        **settings: `name` and `aliases` in study files, and the `revision` and `version` that count in a cell's name.
    """
    return MODELS.decorator(Model, fn, **settings)


def as_model(source: object) -> Model:
    """A model from a `Model`, a factory, a module class or a live module. Nothing is registered.

    Args:
        source: What a study's `model` may be, other than a name.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, nnx.Module | linen.Module):
        return _from_instance(source)
    if not callable(source):
        raise InputError(
            f"a model must be a Flax NNX or Linen module, or a function that returns one, not {type(source).__name__}."
        )
    return Model(source, name=getattr(source.func, "__name__", None) if isinstance(source, functools.partial) else None)


def _version(source: object) -> str | int | None:
    version = getattr(source, "version", None)
    return version if isinstance(version, str | int) else None


def _class_factory(cls: type) -> Callable[..., object]:
    """A function with the constructor's parameters, less those that a study file cannot set."""

    def factory(**given: object) -> object:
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
    weights = jax.tree.leaves(nnx.state(module)) if isinstance(module, nnx.Module) else ()
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in weights):
        raise InputError(f"the {type(module).__name__} module is abstract and has no weights. Pass its class.")
    # A copy, so that a cell's name stays true when the caller goes on to train the original.
    kept = nnx.clone(module) if isinstance(module, nnx.Module) else module

    def factory() -> nnx.Module | linen.Module:
        return nnx.clone(kept) if isinstance(kept, nnx.Module) else kept

    factory.__module__ = ""  # a live object is never a built-in component, whatever its class
    return Model(factory, name=type(module).__name__, version=_version(module))
