"""Expanding a study's matrix, overrides and exclusions into the plain settings of each cell."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic import BaseModel

from fljax.engine.settings import Protocol
from fljax.errors import InputError, plain_name, suggest
from fljax.study.datasets import DatasetKeys
from fljax.study.entries import DEFAULT_NAMES, Resolver, as_mapping, under
from fljax.study.flat import Plain
from fljax.study.validation import dotted_keys, unknown_key, unquoted

MAX_CELLS = 100_000
SECTIONS = ("clients", "attackers", "server", "eval", "execution")
KEYS = list(dict.fromkeys([*DEFAULT_NAMES, *dotted_keys(Protocol)]))
STUDY_KEYS = ("matrix", "exclude", "plugins", "execution", "name", "version")
"""Keys of the whole study, not of a cell."""


def owner(path: str) -> str | None:
    """The component key of which this path names an option."""
    return next((key for key in DEFAULT_NAMES if path.startswith(f"{key}.")), None)


def lookup(settings: object, path: str, default: object = None) -> Any:
    for part in path.split("."):
        if not isinstance(settings, Mapping) or part not in settings:
            return default
        settings = settings[part]
    return settings


def with_value(settings: object, path: str, value: object, above: str = "") -> Plain:
    """A copy of nested settings with one value set."""
    if not isinstance(settings, Mapping | None):
        raise InputError(f"{above.rstrip('.')}: must hold settings as `key: value`, not {settings!r}.")
    first, _, rest = path.partition(".")
    inner = with_value((settings or {}).get(first), rest, value, f"{above}{first}.") if rest else value
    return {**(settings or {}), first: inner}


def dotted(values: Mapping[str, object]) -> Plain:
    """Settings with their sections, and their components that lack a name, spread into dotted keys."""
    flat: Plain = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and (key in SECTIONS or (key in DEFAULT_NAMES and "name" not in value)):
            flat |= dotted({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[str(key)] = value
    return flat


def _check_path(path: str) -> None:
    if path not in KEYS and not owner(path):
        raise unknown_key(path, [*KEYS, *STUDY_KEYS])


@dataclass(frozen=True)
class Matrix:
    """Settings, the axes that vary them, and overrides that hold in every cell."""

    settings: Plain
    axes: dict[str, list[object]]
    exclude: list[Plain]
    pinned: Plain
    overridden: frozenset[str] = frozenset()

    @classmethod
    def read(cls, study: Mapping[str, object]) -> "Matrix":
        axes, exclude = study.get("matrix") or {}, study.get("exclude") or []
        if not isinstance(axes, Mapping):
            raise InputError("matrix: must map settings to lists of values, as in `seed: [1, 2, 3]`.")
        if not isinstance(exclude, list) or not all(isinstance(item, Mapping) and item for item in exclude):
            raise InputError("exclude: must be a list of partial cells, as in `- {aggregator: krum, attack: none}`.")
        axes, exclude = dotted(axes), [dotted(item) for item in exclude]
        for place, paths in (("matrix", axes), ("exclude", [path for item in exclude for path in item])):
            with under(place):
                for path in paths:
                    _check_path(path)
        settings = {key: value for key, value in study.items() if key not in STUDY_KEYS}
        return cls(settings, {path: _values(value) for path, value in axes.items()}, exclude, {})

    def override(self, overrides: Mapping[str, object]) -> "Matrix":
        """A key that is an axis gets the given value or list, and any other key that is given a list becomes one."""
        axes, pinned = dict(self.axes), dict(self.pinned)
        for path, value in overrides.items():
            _check_path(path)
            if path in axes or (isinstance(value, list | tuple | range) and not path.endswith((".pre", ".attacks"))):
                axes[path] = _values(value)
            else:
                pinned[path] = value
        return replace(self, axes=axes, pinned=pinned, overridden=self.overridden | set(overrides))

    def expand(self, resolver: Resolver) -> Iterator[tuple[Plain, Plain]]:
        """Each cell's settings, and its value on every axis that applies to it."""
        for path, values in self.axes.items():
            if not values:
                raise InputError(f"matrix: {path} has no values.")
        size = math.prod(len(values) for values in self.axes.values())
        if size > MAX_CELLS:
            raise InputError(f"matrix: {size:,} cells are more than the limit of {MAX_CELLS:,}. Split the study.")
        setter = _Setter(resolver)
        unused_exclusions = set(range(len(self.exclude)))
        for combination in itertools.product(*self.axes.values()):
            place = dict(zip(self.axes, combination, strict=True))
            settings = self.settings
            for path, value in sorted([*place.items(), *self.pinned.items()], key=lambda item: item[0].count(".")):
                changed = setter.set(settings, path, value)
                if changed is None:
                    place.pop(path, None)
                settings = settings if changed is None else changed
            matched = {n for n, partial in enumerate(self.exclude) if _matches(resolver, settings, partial)}
            unused_exclusions -= matched
            if not matched:
                yield settings, place
        for path, options in setter.offered.items():
            if path not in setter.applied and (path in self.overridden or owner(path) not in self.overridden):
                hint = suggest(path.rpartition(".")[2], options - {"name", "label"})
                raise InputError(f"{path}: no {owner(path)} of this study has that option. {hint}")
        if unused_exclusions and not self.overridden:
            raise InputError(f"exclude: {self.exclude[min(unused_exclusions)]} matches no cell. Correct or remove it.")


def _values(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


class _Setter:
    """Sets dotted paths, and remembers which options found an entry that has them."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.applied: set[str] = set()
        self.offered: dict[str, set[str]] = {}

    def set(self, settings: Plain, path: str, value: object) -> Plain | None:
        """The changed settings, or None if the path is an option that this cell's entry lacks."""
        key = owner(path)
        if path in SECTIONS and isinstance(value, Mapping):
            for name, item in value.items():
                settings = with_value(settings, f"{path}.{name}", item)
            return settings
        if key is None:
            return with_value(settings, path, value)
        with under(key):
            entry = self._option(key, lookup(settings, key, DEFAULT_NAMES[key]), path[len(key) + 1 :], value, path)
        return None if entry is None else with_value(settings, key, entry)

    def _option(self, key: str, current: object, option: str, value: object, path: str) -> Plain | None:
        entry = as_mapping(key, current)
        first, _, rest = option.partition(".")
        known = {"label", *DatasetKeys.model_fields} if key == "dataset" else self.resolver.keys(key, entry["name"])
        if first == "then" and rest:
            inner = self._option(key, entry["then"], rest, value, path) if entry.get("then") else None
            self.offered.setdefault(path, set())
            return None if inner is None else {**entry, "then": inner}
        self.offered.setdefault(path, set()).update(known)
        if first not in known:
            return None
        self.applied.add(path)
        return with_value(entry, option, value)


def _default(path: str, schema: type[BaseModel] = Protocol) -> object:
    first, _, rest = path.partition(".")
    declared = schema.model_fields[first]
    return _default(rest, cast(type[BaseModel], declared.annotation)) if rest else declared.default


def _matches(resolver: Resolver, settings: Plain, partial: Plain) -> bool:
    """Whether a cell has all of an exclusion's values. A list means any of its values."""
    return all(any(_has(resolver, settings, path, v) for v in _values(value)) for path, value in partial.items())


def _has(resolver: Resolver, settings: Plain, path: str, wanted: object) -> bool:
    key = path if path in DEFAULT_NAMES else owner(path)
    if key is None:
        return unquoted(lookup(settings, path, _default(path))) == unquoted(wanted)
    with under(key):
        entry = as_mapping(key, lookup(settings, key, DEFAULT_NAMES[key]))
        defaults = {"augment": False} if key == "dataset" else resolver.resolve(key, entry).described
    if key != path:
        return unquoted(lookup({**defaults, **entry}, path[len(key) + 1 :])) == unquoted(wanted)
    options = as_mapping(key, wanted)
    name = options.pop("name")
    names = {plain_name(str(known)) for known in (entry["name"], defaults.get("name"), entry.get("label")) if known}
    same = name is entry["name"] or plain_name(str(name)) in names
    return same and unquoted({option: (defaults | entry).get(option) for option in options}) == unquoted(options)
