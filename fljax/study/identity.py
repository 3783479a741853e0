"""The fingerprint of a live object: its code and all that it holds or refers to, the same in every process.

Installed libraries count by name alone. Addresses, hash seeds, file names and line numbers do not count.
"""

import copyreg
import dataclasses
import dis
import functools
import hashlib
import inspect
import sys
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType

import jax
import numpy as np
from flax import linen, nnx
from pydantic import BaseModel

from fljax.data import Dataset
from fljax.files import fingerprint
from fljax.registry import Component
from fljax.study.flat import compact
from fljax.study.reads import is_installed
from fljax.tensors import from_tensor, is_tensor

Parts = Iterable[tuple[str, object]]
"""What an object is made of, each part under the name that a label would give it, or under none."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_BOOKKEEPING = ("_abc_", "_pytree__", "_object__", "_trace_state")
_DESCRIPTIVE = ("name", "aliases", "exempt", "module", "options", "version")
"""A component's attributes that change no result, or that are in a cell's name already."""
TRACED = "a traced value"


class Opaque(Exception):
    """An object holds something whose content cannot be read. The message says what."""


class Fingerprint:
    """A hash of a live object.

    Attributes:
        traits: Its numbers, texts and named functions by their dotted paths, such as `drop.rate`, for labels.
        opaque: What stopped the hash from being complete, if anything did.
    """

    def __init__(self, value: object) -> None:
        self.traits: dict[str, str] = {}
        self.opaque: str | None = None
        self._seen: dict[int, tuple[int, str, object]] = {}
        self._shared: list[int] = []
        """Which object was met again each time, since tied weights are not the same as equal ones."""
        try:
            self.digest = fingerprint([self._hash(value, ""), self._shared], 64)
        except Exception as error:  # a user's `__reduce__`, `__getattr__` or lazy import
            self.digest, self.opaque = "", str(error) if isinstance(error, Opaque) else f"an object ({error!r})"

    def _hash(self, value: object, path: str) -> str:
        if path and (type(value) in _PLAIN or isinstance(value, np.number) or _has_name(value)):
            self.traits.setdefault(path, describe(value))
        digest = hashlib.sha256(type(value).__name__.encode())
        if type(value) in _PLAIN:
            digest.update(repr(value).encode())
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            digest.update(self._array(value).encode())
        elif type(value) in (set, frozenset):
            digest.update(str(sorted(map(self._aside, value))).encode())  # type: ignore[call-overload]
        elif name := _library_name(value):
            digest.update(name.encode())
        elif id(value) in self._seen:
            self._shared.append(self._seen[id(value)][0])
            return self._seen[id(value)][1]
        else:
            number = len(self._seen)
            noted = {} if isinstance(value, tuple | CodeType) else self._seen  # Python shares equal ones as it likes
            noted[id(value)] = number, "cycle", value
            for name, part in _parts(value):
                digest.update(f"{name}={self._hash(part, f'{path}.{name}'.strip('.'))}".encode())
            noted[id(value)] = number, digest.hexdigest(), value
            if is_own(value):
                _forget_stale_traces(value, digest.hexdigest())
        return digest.hexdigest()

    def _aside(self, member: object) -> str:
        """A hash that leaves no trace on later ones, since a set's order differs from process to process."""
        before = self._seen, self._shared, self.traits
        self._seen, self._shared, self.traits = dict(self._seen), [], {}
        digest = self._hash(member, "")
        self._seen, self._shared, self.traits = before
        return digest

    def _array(self, value: np.ndarray | np.generic | jax.Array) -> str:
        if isinstance(value, jax.core.Tracer):
            raise Opaque(TRACED)
        if isinstance(value, np.ma.MaskedArray) or value.dtype == object:
            return self._aside(value.tolist())
        is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.ascontiguousarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
        return f"{value.dtype} {value.shape} {hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()}"


_LAST: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def _forget_stale_traces(function: object, digest: str) -> None:
    """`jit` and `scan` keep what they traced of a function, though a value that it refers to has since changed."""
    if _LAST.setdefault(function, digest) != digest:
        _LAST[function] = digest
        jax.clear_caches()


def describe(value: object) -> str:
    """A short text for a live value, without its address."""
    if type(value) in _PLAIN or isinstance(value, np.number):
        return compact(value.item() if isinstance(value, np.number) else value)[:40]
    if isinstance(value, jax.Array) and value.size == 1 and jax.numpy.issubdtype(value.dtype, np.number):
        return f"{value.item():g}"
    if isinstance(value, functools.partial):
        return describe(value.func)
    return str(value.__name__ if _has_name(value) else type(value).__name__)  # type: ignore[attr-defined]


def _has_name(value: object) -> bool:
    return callable(value) and isinstance(getattr(value, "__name__", None), str)


def is_own(function: object) -> bool:
    """Whether the user wrote this function, whatever module it claims to be from."""
    return isinstance(function, FunctionType) and not is_installed(function.__code__.co_filename)


def _is_library(module: ModuleType) -> bool:
    places = [vars(module)["__file__"]] if vars(module).get("__file__") else list(vars(module).get("__path__", ()))
    top = module.__name__.partition(".")[0]
    return all(map(is_installed, places)) if places else top in sys.stdlib_module_names


def _library_name(value: object) -> str | None:
    """The name under which an installed library offers this very object."""
    if isinstance(value, ModuleType):
        return value.__name__ if _is_library(value) else None
    if not _has_name(value) or is_own(value):
        return None
    home = sys.modules.get(str(getattr(value, "__module__", None)))
    if home is None or not _is_library(home):
        return None
    name = str(getattr(value, "__qualname__", describe(value)))
    offered: object = home
    for part in name.split("."):
        offered = getattr(offered, part, None)
    in_c = isinstance(value, type) and not any(isinstance(item, FunctionType) for item in vars(value).values())
    if offered is not value and not (in_c and home.__name__ == "builtins"):
        return None
    return f"{home.__name__}.{name} {value.revision if isinstance(value, Component) else ''}"


def _unnamed(*values: object) -> Parts:
    return [("", value) for value in values]


def _attributes(value: object) -> dict[str, object]:
    return {name: item for name, item in vars(value).items() if not name.startswith(("__", *_BOOKKEEPING))}


def _parts(value: object) -> Parts:
    match value:
        case tuple() | list() if type(value) in (tuple, list):
            return [(str(number) if len(value) > 1 else "", item) for number, item in enumerate(value)]
        case dict() | MappingProxyType() if type(value) in (dict, MappingProxyType):
            return [part for k, v in value.items() for part in ([(k, v)] if type(k) is str else _unnamed(k, v))]
        case FunctionType():
            return _function(value)
        case CodeType():
            signature = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_varnames
            steps = value.co_code, value.co_exceptiontable, value.co_names, value.co_freevars
            return [("", repr((signature, steps))), ("constant", value.co_consts)]
        case MethodType():
            return _unnamed(value.__self__, value.__func__)
        case functools.partial():
            return [*value.keywords.items(), ("args", value.args), ("", value.func)]
        case staticmethod() | classmethod():
            return _unnamed(value.__func__)
        case property():
            return _unnamed(value.fget, value.fset)
        case functools.cached_property():
            return _unnamed(value.func)
        case weakref.ref():
            return _unnamed(value())
        case type():
            methods = {name: item for name, item in vars(value).items() if isinstance(item, FunctionType)}
            fields = value.model_fields if issubclass(value, BaseModel) else {}
            defaults = {name: field.default_factory or field.default for name, field in fields.items()}
            return [
                ("", value.__name__),
                *(_attributes(value) | methods | defaults).items(),
                *_unnamed(*value.__bases__),
            ]
        case ModuleType():
            return _attributes(value).items()
        case Component():
            settings = {name: item for name, item in _attributes(value).items() if name not in _DESCRIPTIVE}
            return [("" if name == "fn" else name, item) for name, item in settings.items() if item is not None]
        case jax.tree_util.PyTreeDef():
            return _unnamed(value.node_data(), *value.children())
        case Dataset():
            return _unnamed(value.digest)
        case _ if is_tensor(value):
            return _unnamed(from_tensor(value), value.requires_grad)  # type: ignore[attr-defined]
        case linen.Module():
            names = [field.name for field in dataclasses.fields(value) if field.name != "parent"]
            bound = value.variables if value.scope else None
            return [*((name, getattr(value, name, None)) for name in names), *_unnamed(bound, type(value))]
        case nnx.Variable():
            return _unnamed(value.get_value(), value.get_metadata(), type(value))
        case nnx.Pytree():
            return [*_attributes(value).items(), ("", type(value))]
        case jax.stages.Wrapped() | functools._lru_cache_wrapper() if hasattr(value, "__wrapped__"):
            return _unnamed(value.__wrapped__)  # these change only the speed
    try:  # what pickle would store, and the attributes that a class may keep from it
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError:
        raise Opaque(f"a {type(value).__name__}") from None
    stored = [reduced] if isinstance(reduced, str) else [list(x) if isinstance(x, Iterator) else x for x in reduced]
    own = _attributes(value) if hasattr(value, "__dict__") and not _library_name(type(value)) else {}
    return [*own.items(), *_unnamed(*stored, type(value))]


def _function(function: FunctionType) -> Parts:
    code, closure = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            closure[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    defaults = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))  # noqa: B905
    defaults |= function.__kwdefaults__ or {}
    if not is_own(function):  # made by a library, around what it was given
        held = _unnamed(*closure.values()) if len(closure) == 1 else closure.items()
        return [*held, *defaults.items(), ("", f"{function.__globals__.get('__name__')} {code.co_qualname}")]
    steps = [step for inner in _nested(code) for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
    scope = {**function.__globals__, **closure}
    read = dict.fromkeys(
        step.argval
        for n, step in enumerate(steps)
        if step.opname in _LOADS and not _only_counts(step.argval, scope.get(step.argval), steps[n + 1 : n + 4])
    )
    names = {name for inner in _nested(code) for name in inner.co_names}
    if dynamic := (read.keys() - scope.keys()) & {"globals", "eval", "exec", "__import__"} | names & {"import_module"}:
        raise Opaque(f"a call of {min(dynamic)}")
    referred = {name: scope[name] for name in read if name in scope} | dict(_imports(function, steps))
    if read.keys().isdisjoint({"getattr", "vars"}):
        referred = _used(referred, names, ())
    return [*defaults.items(), *referred.items(), *_attributes(function).items(), ("", code)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def _only_counts(name: str, value: object, following: list[dis.Instruction]) -> bool:
    """Whether a use of an outer name is `calls.append(x)`, `calls += 1` or `calls[0] += 1`, which reads nothing out."""
    match [(step.opname, step.argval) for step in following]:
        case [("LOAD_METHOD" | "LOAD_ATTR", "append" | "extend" | "add"), *_]:
            return type(value) in (list, set, deque)
        case [_, ("BINARY_OP", _), ("STORE_GLOBAL" | "STORE_DEREF", target)]:
            return type(value) is int and target == name
        case [_, ("COPY", 2), ("COPY", 2)]:
            return type(value) in (list, dict, defaultdict, Counter)
    return False


def _imports(function: FunctionType, steps: list[dis.Instruction]) -> Iterator[tuple[str, ModuleType]]:
    """What the function's own import statements give it."""
    for number, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[number - 2].argval, steps[number - 1].argval
            try:
                yield (
                    f"import {step.argval}",
                    function.__builtins__["__import__"](step.argval, function.__globals__, None, members, level),  # type: ignore[attr-defined]
                )
            except ImportError:
                continue


def _used(values: Mapping[str, object], names: set[str], above: tuple[object, ...]) -> dict[str, object]:
    """The values, with each of the user's modules narrowed to the attributes that a function names, if it names any."""
    narrowed = dict(values)
    for key, value in values.items():
        if isinstance(value, ModuleType) and not _is_library(value):
            named = {name: vars(value)[name] for name in sorted(names & vars(value).keys())}
            if named:
                narrowed[key] = None if value in above else _used(named, names, (*above, value))
    return narrowed
