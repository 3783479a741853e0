"""The model component: a factory that returns a Flax or PyTorch module."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol

import jax
from flax import linen, nnx

from fljax.errors import InputError, suggest
from fljax.registry import Component, Registry, call_by_name
from fljax.tensors import is_module

Shape = tuple[int, int, int]
"""Height, width and channels of an image."""

KINDS = {"images": "images", "tables": "tables", "text": "text classification", "next_token": "next-token prediction"}
"""What a model may fit, and each in words."""

Location = Annotated[str, "location"]
"""An option that says where a model's files are. If it names a folder, a study looks for that beside its own file."""


@dataclass(frozen=True)
class Preprocessing:
    """What a pretrained model wants of the data.

    Args:
        kind: `images` or `text`.
        tokenizer: Its `tokenizer.json`. A text gets the special tokens that this adds, but not its padding.
        max_length: The most tokens of a text that it reads.
        mean, std: Of red, green and blue in [0, 1].
    """

    kind: str
    tokenizer: Path | None = None
    max_length: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


class Files(Protocol):
    """The files that a model starts from."""

    @property
    def digest(self) -> str: ...

    @property
    def preprocessing(self) -> Preprocessing: ...


class Model(Component):
    """A function or class that returns a Flax NNX, Flax Linen or PyTorch module.

    It asks by name for any of `input_shape`, `num_classes` and `rngs`, and by a parameter without a default for
    `kind`, `vocab_size` or `next_token`. Its other parameters are options.

    Args:
        fn: The function or class.
        kinds: Which of `images`, `tables`, `text` and `next_token` it fits. By default it is tried on any.
        files: Opens the files that it starts from, given the options that it asks for by name.
        version: Lets the cells of a live one be reused; by default its attribute `version`.
        **settings: Those of `Component`.
    """

    kind = "model"
    supplied = frozenset({"input_shape", "num_classes", "rngs"})
    supplied_if_required = frozenset({"kind", "vocab_size", "next_token"})

    def __init__(
        self,
        fn: Callable[..., object],
        *,
        kinds: Iterable[str] | None = None,
        files: Callable[..., Files] | None = None,
        version: str | int | None = None,
        **settings: Any,
    ) -> None:
        version = _version(fn) if version is None else version
        super().__init__(_class_factory(fn) if isinstance(fn, type) else fn, version=version, **settings)
        self.kinds = None if kinds is None else (kinds,) if isinstance(kinds, str) else tuple(kinds)
        self.files = files
        for unknown in (kind for kind in self.kinds or () if kind not in KINDS):
            raise InputError(f"{self}: unknown kind of data '{unknown}'. {suggest(unknown, KINDS)}")

    @property
    def locations(self) -> list[str]:
        """The options that say where its files are. What the files hold counts in a cell's name in their place."""
        return [name for name, option in self.options.items() if option.annotation == Location]


MODELS: Registry[Model] = Registry("model")


def model(fn: Callable[..., object] | None = None, **settings: Any) -> Any:
    """Register a function or class that returns a Flax or PyTorch module.

    Args:
        fn: Asks by name for any of `input_shape`, `num_classes` and `rngs`; its other parameters are options.
        **settings: The `kinds` of data that it fits, its `name` and `aliases` in study files, and the `revision` and
            `version` that count in a cell's name.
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
    if is_module(source):
        from fljax.models.pytorch.redrawing import redrawn

        return _live(redrawn(source), source)  # type: ignore[arg-type]
    if not callable(source):
        raise InputError(
            f"a model must be a Flax or PyTorch module, or a function that returns one, not {type(source).__name__}."
        )
    return Model(source, name=getattr(source.func, "__name__", None) if isinstance(source, functools.partial) else None)


def default_model(kind: str, next_token: bool = False) -> str:
    """The name of the model that a study gets if it names none.

    Args:
        kind: `images`, `tables` or `text`.
        next_token: Whether the task is next-token prediction.
    """
    return "gru" if next_token else "bag" if kind == "text" else "mlp"


def open_files(model: Model, options: Mapping[str, object]) -> Files | None:
    parsed = model.parse_options(options)
    try:
        return model.files and call_by_name(model.files, parsed)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None


def preprocessing(model: Model, options: Mapping[str, object]) -> Preprocessing | None:
    """What a pretrained model wants of the data, or None for a model that takes any. It may download the model.

    Args:
        model: From `MODELS.find` or `as_model`.
        options: Values for its options.
    """
    files = open_files(model, options)
    return files.preprocessing if files else None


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

    return _live(factory, module)


def _live(factory: Callable[[], object], module: object) -> Model:
    factory.__module__ = ""  # a live object is never a built-in component, whatever its class
    return Model(factory, name=type(module).__name__, version=_version(module))
