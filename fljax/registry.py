"""Components, which are plain functions with a name and options, and the registries that find them by name."""

import copy
import functools
import inspect
import typing
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fljax.errors import InputError, explain, plain_name, suggest
from fljax.options import Option
from fljax.tree import PyTree, Supplied

PLUGIN_PREFIX = "fljax_plugin_"
"""Start of a plugin file's module name. Its components belong to the study that names the file, not to the process."""
Function = Callable[..., PyTree]
"""A component's own function, whose signature says what it is given."""


class Component:
    """A function whose keyword parameters are either supplied by the engine, by name, or are options.

    Args:
        fn: The function.
        name: Its name in study files; the function's own by default.
        aliases: Other names for it.
        revision: Raised when a fix changes the function's results, so that stored cells are not reused.
        version: Identifies the code of a live function. Without one, its cells are never reused.
        exempt: Properties of `fljax check` that the function is not meant to have, each with the reason.
    """

    kind: ClassVar[str]
    positional: ClassVar[int] = 0
    """How many leading parameters are the data."""
    supplied: ClassVar[frozenset[str]] = frozenset()
    """Names that the engine always supplies."""
    supplied_if_required: ClassVar[frozenset[str]] = frozenset()
    """Names that are common as options too, such as a model's `vocab_size`. With a default, they are options."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        revision: int = 1,
        version: str | int | None = None,
        exempt: Mapping[str, str] | None = None,
        _stored_as: str | None = None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn = fn
        self.name: str = name or str(getattr(fn, "__name__", type(fn).__name__))
        self.aliases = tuple(aliases)
        self.revision = revision
        self.stored_as = _stored_as  # a built-in's former name, which its cells' names still hash
        self.version = version
        self.exempt = dict(exempt or {})
        self.module: str = getattr(fn, "__module__", None) or ""
        self.options: dict[str, Option] = {}
        self.needs: set[str] = set()
        self.required: set[str] = set()
        for parameter in list(inspect.signature(fn).parameters.values())[self.positional :]:
            self._declare(parameter)

    @classmethod
    def around(cls, live: Callable[..., Any], name: str) -> Self:
        """The component for an undecorated object that a study in Python names."""
        return cls(live, name=name)

    def _declare(self, parameter: inspect.Parameter) -> None:
        name, has_default = parameter.name, parameter.default is not parameter.empty
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            raise InputError(f"{self}: name each parameter instead of '{parameter}'; fljax reads the signature.")
        if name in self.supplied or (name in self.supplied_if_required and not has_default):
            self.needs.add(name)
            if not has_default:
                self.required.add(name)
        elif has_default:
            self.options[name] = Option(name, self._annotation(parameter), parameter.default)
        else:
            hint = suggest(name, self.supplied | self.supplied_if_required)
            raise InputError(f"{self}: fljax does not supply '{name}'. {hint} If it is an option, give it a default.")

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return type(parameter.default) if type(parameter.default) in (bool, int, float, str) else Any
        holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
        scope = getattr(inspect.unwrap(self.fn), "__globals__", {})
        try:
            return typing.get_type_hints(holder, scope, scope, include_extras=True)["value"]
        except NameError as error:
            raise InputError(f"{self}: cannot read the annotation of '{parameter.name}': {error}.") from None

    def __repr__(self) -> str:
        return f"{self.kind} '{self.name}'"

    @property
    def builtin(self) -> bool:
        return self.module.startswith("fljax.")

    @property
    def constants(self) -> Collection[str]:
        """Options that are read on the host, and so are never traced."""
        return ()

    @property
    def summary(self) -> str:
        """The docstring's first line."""
        return (inspect.getdoc(self.fn) or "").partition("\n")[0]

    def parse_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value: the given one, validated, or else the default."""
        for key in given:
            if key not in self.options:
                raise InputError(f"{self} has no option '{key}'. {suggest(key, self.options)}")
        try:
            return {
                key: option.parse(given[key]) if key in given else option.default
                for key, option in self.options.items()
            }
        except InputError as error:
            raise InputError(f"{self}, option {error}") from None

    def split(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A call's keywords as (supplied values, parsed options)."""
        names = (self.supplied | self.supplied_if_required) - self.options.keys()
        supplied = {key: value for key, value in given.items() if key in names}
        return supplied, self.parse_options({key: value for key, value in given.items() if key not in names})

    def asked_for(self, supplied: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the supplied values that the function's signature names."""
        if missing := sorted(self.required - supplied.keys()):
            raise TypeError(f"{self} needs {', '.join(f'{name}=' for name in missing)}")
        return {key: value for key, value in supplied.items() if key in self.needs}

    def __call__(self, *data: Any, **given: Any) -> Any:
        supplied, options = self.split(given)
        return self.fn(*data, **self.asked_for(supplied), **options)


class Drawn(Component):
    """A function that draws clients' numbers in Python. A cell calls it several times, and needs one answer."""

    def draw(self, *data: Any, **given: Any) -> np.ndarray:
        spare = None if self.builtin else copy.deepcopy((data, given))
        try:
            drawn = np.asarray(Component.__call__(self, *copy.deepcopy(data), **given))
        except InputError:
            raise
        except Exception as error:  # from a user's function
            raise InputError(f"{self} {explain(error)}") from error
        if spare and not np.array_equal(drawn, Component.__call__(self, *spare[0], **spare[1])):
            raise InputError(f"{self} gives another answer each time. Take `rng`, and draw all random numbers from it.")
        return drawn

    @staticmethod
    def not_clients(drawn: np.ndarray, count: int, num_clients: int) -> str | None:
        """What keeps an answer from being `count` clients' numbers, if anything does."""
        if drawn.shape != (count,):
            return f"an array of shape {drawn.shape}"
        if count and drawn.dtype.kind not in "iu":
            return f"values of type {drawn.dtype}, and not whole numbers"
        outside = drawn[(drawn < 0) | (drawn >= num_clients)]
        return f"client {outside[0]}, where clients run from 0 to {num_clients - 1}" if len(outside) else None


def same_shapes(source: str, new: PyTree, old: PyTree) -> PyTree:
    """What a user's function has made of `old`, in the same types. Refuses other shapes, which would broadcast."""
    if (got := jax.tree.map(jnp.shape, new)) != (wanted := jax.tree.map(jnp.shape, old)):
        raise ValueError(f"{source} must return the shapes it is given, {wanted}, not {got}")
    return jax.tree.map(lambda x, like: x if is_key(like) else jnp.asarray(x, jnp.result_type(like)), new, old)


def is_key(leaf: PyTree) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def asks_for(fn: Callable[..., Any], name: str) -> bool:
    """Whether `call_by_name` would pass this name."""
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in inspect.signature(fn).parameters.values())


def call_by_name(fn: Callable[..., Any], available: Mapping[str, Any], *data: Any) -> Any:
    """Call `fn` with as many of `data` as it has other leading parameters, and with the available names it asks for."""
    parameters = inspect.signature(fn).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return fn(*data, **available)
    leading = [p for p in parameters.values() if p.name not in available and p.kind is not p.KEYWORD_ONLY]
    return fn(*data[: len(leading)], **{name: available[name] for name in parameters if name in available})


C = TypeVar("C", bound=Component)


def _same(a: object, b: object) -> bool:
    """Arrays are the same only if they are one object."""
    return a is b or (not hasattr(a, "shape") and not hasattr(b, "shape") and a == b)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Configured(Generic[C]):
    """A component with values for some of its options. Equal ones share compiled programs.

    As a pytree, its leaves are the options named in `traced`, so one program serves all their values.
    """

    component: C
    options: Mapping[str, Any] = field(default_factory=dict)
    traced: tuple[str, ...] = ()

    def __hash__(self) -> int:
        return hash(self.component)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Configured) or self.component is not other.component:
            return False
        if not (self.options or other.options):
            return True
        return self.options.keys() == other.options.keys() and all(
            _same(value, other.options[name]) for name, value in self.options.items()
        )

    def without(self, names: Collection[str]) -> "Configured[C]":
        return Configured(self.component, {name: value for name, value in self.options.items() if name not in names})

    def with_traced(self, values: Supplied) -> "Configured[C]":
        return Configured(self.component, {**self.options, **values}, tuple(values))

    @functools.cached_property
    def _fixed(self) -> tuple["Configured[C]", tuple[str, ...]]:
        """Kept, since every launch of a program flattens its arguments."""
        return self.without(self.traced), self.traced

    def tree_flatten(self) -> tuple[list[jax.Array], tuple["Configured[C]", tuple[str, ...]]]:
        return [self.options[name] for name in self.traced], self._fixed

    @classmethod
    def tree_unflatten(
        cls, fixed: tuple["Configured[C]", tuple[str, ...]], leaves: Iterable[object]
    ) -> "Configured[C]":
        return fixed[0].with_traced(dict(zip(fixed[1], leaves, strict=True)))

    def float_options(self) -> Supplied:
        """The options that can be traced. A user's function may tell types apart, so it must declare a plain float."""
        return {
            name: value
            for name, option in self.component.options.items()
            if isinstance(value := self.value(name), float | jax.core.Tracer)
            and not option.static
            and name not in self.component.constants
            and (self.component.builtin or option.plain_float)
        }

    def keywords(self, supplied: Mapping[str, Any]) -> dict[str, Any]:
        """A call's keywords. A supplied value never reaches an option that happens to have its name."""
        return {**{key: value for key, value in supplied.items() if key not in self.component.options}, **self.options}

    def __call__(self, *data: Any, **supplied: Any) -> Any:
        return self.component(*data, **self.keywords(supplied))

    @property
    def needs(self) -> set[str]:
        return self.component.needs

    def value(self, option: str) -> Any:
        """An option's value, given or default; None if the component has no such option."""
        declared = self.component.options.get(option)
        return self.options.get(option, declared.default if declared else None)


class Registry(Generic[C]):
    """The components of one kind. A user's component hides a built-in one of its name, now or in a later release."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._builtin: dict[str, C] = {}
        self._user: dict[str, C] = {}

    def add(self, component: C) -> C:
        if not component.module.startswith(PLUGIN_PREFIX):
            (self._builtin if component.builtin else self._user)[component.name] = component
        return component

    def decorator(self, cls: Callable[..., C], fn: Callable[..., Any] | None, **settings: Any) -> Any:
        """The body of a decorator that works both bare and with arguments."""
        classes = [base for base in inspect.getmro(cls) if "__init__" in vars(base)]  # type: ignore[arg-type]
        parameters = [p for base in classes for p in inspect.signature(vars(base)["__init__"]).parameters.values()]
        known = sorted({p.name for p in parameters if p.kind is p.KEYWORD_ONLY})
        for unknown in settings.keys() - known:
            listed = ", ".join(name for name in known if not name.startswith("_"))
            raise InputError(f"the {self.kind}'s decorator has no keyword '{unknown}'. It takes: {listed}.")

        def register(fn: Callable[..., Any]) -> C:
            return self.add(cls(fn, **settings))

        return register if fn is None else register(fn)

    def __iter__(self) -> Iterator[C]:
        """The built-in components."""
        return iter(self._builtin.values())

    def find(self, name: str, plugins: Iterable[C] = (), also: Iterable[str] = ()) -> C:
        """The component of this name, in any case and punctuation. `also` adds names to suggest."""
        candidates = [*plugins, *self._user.values(), *self._builtin.values()]
        wanted = plain_name(name)
        found = [c for c in candidates if c.name == name]
        found = found or [c for c in candidates if wanted in map(plain_name, (c.name, *c.aliases))]
        if not found:
            known = [*(known for c in candidates for known in (c.name, *c.aliases)), *also]
            raise InputError(f"unknown {self.kind} '{name}'. {suggest(name, known)}")
        if found[-1].builtin and not found[0].builtin:
            warnings.warn(f"Your {found[0]} is used in place of the built-in one of that name.", stacklevel=2)
        return found[0]
