"""Expanding a study's matrix, candidates, overrides and exclusions into the plain settings of each cell."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fljax.errors import InputError, plain_name, suggest
from fljax.study.datasets import DatasetKeys
from fljax.study.entries import DEFAULT_NAMES, LISTS, NONE, Resolver, as_mapping, under
from fljax.study.flat import RESULT, TRIAL, Plain
from fljax.study.matrix import per_rule
from fljax.study.matrix.paths import SECTIONS, START, STUDY_KEYS, check_path, default, dotted, lookup, owner, with_value
from fljax.study.start import with_shared_prefix
from fljax.study.validation import unquoted

MAX_CELLS = 100_000
_LISTS = (
    *LISTS,
    "clients.private",
    "topology.edges",
    ".pre",
    "attack.of",
    ".attacks",
    "model.hidden",
    *(f"dataset.{key}" for key in ("image_shape", "drop", "keep", "categorical", "missing")),
)
"""The endings of the keys whose one value is a list."""
_THRESHOLD = "eval.lifespan_threshold"


class Point(NamedTuple):
    """One cell of the matrix."""

    settings: Plain
    place: Plain
    """Its value on every axis that applies to it, tuned keys included."""
    own: Plain
    """What its rule's entry sets for itself, by dotted path."""
    role: str | None = None


@dataclass(frozen=True)
class Matrix:
    """Settings, the axes that vary them, and overrides that hold in every cell."""

    settings: Plain
    axes: dict[str, list[object]]
    exclude: list[Plain]
    pinned: Plain
    tuned: tuple[str, ...] = ()
    """The axes that `tune:` gives."""
    trials: dict[str, list[object]] = field(default_factory=dict)
    """The attacks and seeds of `tune.under`."""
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
                    check_path(path)
        settings = {key: value for key, value in study.items() if key not in STUDY_KEYS}
        with under("tune"):
            tune, trials = per_rule.candidates(study.get("tune"), axes)
        if trials and (both := [path for item in exclude for path in item if path in tune]):
            raise InputError(f"exclude: with tune.under, it cannot name the tuned key {both[0]}. Remove either.")
        axes, trials = ({path: _values(value) for path, value in own.items()} for own in (axes | tune, trials))
        return cls(settings, axes, exclude, {}, tuple(tune), trials)

    @property
    def tuning(self) -> Plain:
        """The candidates of each tuned key, and the values of `under.attack` and `under.seed`."""
        return {path: self.axes[path] for path in self.tuned} | {f"under.{k}": own for k, own in self.trials.items()}

    def override(self, overrides: Mapping[str, object]) -> "Matrix":
        """A key that is an axis gets the given value or list, and any other key that is given a list becomes one."""
        axes, pinned = dict(self.axes), dict(self.pinned)
        for path, value in overrides.items():
            check_path(path)
            if path in axes or (isinstance(value, list | tuple | range) and not path.endswith(_LISTS)):
                axes[path] = _values(value)
            else:
                pinned[path] = value
        return replace(self, axes=axes, pinned=pinned, overridden=self.overridden | set(overrides))

    def expand(self, resolver: Resolver) -> Iterator[Point]:
        """With `tune.under`: every candidate's trials, and then the matrix at the first candidate, until one wins."""
        for path, values in (self.axes | {f"under: {path}": own for path, own in self.trials.items()}).items():
            if not values:
                raise InputError(
                    f"{'matrix' if path in self.axes.keys() - self.tuned else 'tune'}: {path} has no values."
                )
        unused_exclusions = set(range(len(self.exclude)))
        if not self.trials:
            yield from self._points(resolver, unused_exclusions)
            return
        pinned = {path: value for path, value in self.pinned.items() if path not in self.trials}
        tried = replace(self, axes=self.axes | self.trials, pinned=pinned)
        trials = tried._points(resolver, unused_exclusions, whole=False)
        yield from (point._replace(role=TRIAL) for point in trials if point.place.keys() & self.tuned)
        first = replace(self, axes=self.axes | {path: self.axes[path][:1] for path in self.tuned})
        yield from (point._replace(role=RESULT) for point in first._points(resolver, unused_exclusions))

    def retuned(self, resolver: Resolver, point: Point, winner: Point) -> Point:
        """A point of the matrix, with the candidate of another."""
        chosen = {path: winner.place[path] for path in self.tuned if path in winner.place}
        return Point(_Setter(resolver).set_all(point.settings, chosen)[0], point.place | chosen, point.own, RESULT)

    def _points(self, resolver: Resolver, unused_exclusions: set[int], whole: bool = True) -> Iterator[Point]:
        """Exclusions that match are struck off. After the `whole` matrix, every option and exclusion has had a use."""
        if len(self.axes.get(_THRESHOLD, ())) > 1:
            raise InputError(f"{_THRESHOLD} changes no cell, so it is no axis. Run again with each; nothing retrains.")
        size = math.prod(len(values) for values in self.axes.values())
        if size > MAX_CELLS:
            raise InputError(f"matrix: {size:,} cells are more than the limit of {MAX_CELLS:,}. Split the study.")
        setter = _Setter(resolver)
        for combination in itertools.product(*self.axes.values()):
            point = self._point(setter, dict(zip(self.axes, combination, strict=True)))
            final = self._without_idle_attack(resolver, point)
            forms = [point] if final is point else [point, final]
            matched = {
                number
                for number, partial in enumerate(self.exclude)
                if any(_matches(resolver, form.settings, partial) for form in forms)
            }
            unused_exclusions -= matched
            if not matched:
                yield final
        if not whole:
            return
        for path, options in setter.offered.items():
            if path not in setter.applied and (path in self.overridden or owner(path) not in self.overridden):
                unhelpful = {"name"} if owner(path) == "dataset" else {"name", "label"}
                hint = suggest(path.rpartition(".")[2], options - unhelpful)
                raise InputError(f"{path}: no {owner(path)} of this study has that option. {hint}")
        if unused_exclusions and not self.overridden:
            raise InputError(f"exclude: {self.exclude[min(unused_exclusions)]} matches no cell. Correct or remove it.")

    def _point(self, setter: "_Setter", place: Plain) -> Point:
        """A rule's own setting takes the place of an axis or of tuning, and gives way only to an override."""
        given = {"aggregator": self.settings.get("aggregator", DEFAULT_NAMES["aggregator"])} | place | self.pinned
        with under("aggregator"):
            entry, own = per_rule.split(setter.resolver, given["aggregator"])
        own = {path: value for path, value in own.items() if path not in self.pinned}
        options = per_rule.stated_options(entry, self.tuned)
        place = {path: value for path, value in place.items() if not per_rule.decides(own | options, path)}
        changes = place | own | self.pinned | {"aggregator": entry}
        settings, skipped = setter.set_all(self.settings, changes)
        if settings.get(START) and (own or self.tuned):
            shared = {path: value for path, value in given.items() if path not in self.tuned} | {"aggregator": entry}
            settings = with_shared_prefix(settings, setter.set_all(self.settings, shared)[0], [*own, *self.tuned])
        return Point(settings, {path: value for path, value in place.items() if path not in skipped}, own | options)

    def _without_idle_attack(self, resolver: Resolver, point: Point) -> Point:
        """At 0 on an axis of the attackers' number, every attack is the clean cell."""
        key = "attackers.fraction" if lookup(point.settings, "attackers.count") is None else "attackers.count"
        if unquoted(point.place.get(key)) != 0:
            return point
        with under("attack"):
            listed = [one for one in self.axes.get("attack", ()) if resolver.resolve("attack", one).name == NONE]
        place = {path: value for path, value in point.place.items() if owner(path) != "attack"}
        return Point(point.settings | {"attack": listed[0] if listed else NONE}, place, point.own)


def _values(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


class _Setter:
    """Sets dotted paths, and remembers which options found an entry that has them."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.applied: set[str] = set()
        self.offered: dict[str, set[str]] = {}

    def set_all(self, settings: Plain, changes: Plain) -> tuple[Plain, list[str]]:
        """The changed settings, and the paths that did not apply. An entry is set before its options."""
        skipped = []
        for path in sorted(changes, key=lambda path: path.count(".")):
            changed = self.set(settings, path, changes[path])
            skipped += [path] if changed is None else []
            settings = settings if changed is None else changed
        return settings, skipped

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
        known = set(DatasetKeys.model_fields) if key == "dataset" else self.resolver.keys(key, entry["name"])
        if "of" in known and first not in known and isinstance(groups := entry.get("of"), list):
            changed = [self._option(key, group, option, value, path) for group in groups]
            return (
                entry | {"of": [new or old for new, old in zip(changed, groups, strict=True)]} if any(changed) else None
            )
        further_on = key in LISTS and first not in known  # in a list, an option goes to the first entry that has it
        if further_on or (first == "then" and rest):
            wanted = option if further_on else rest
            inner = self._option(key, entry["then"], wanted, value, path) if entry.get("then") else None
            self.offered.setdefault(path, set()).update(known if further_on else ())
            return None if inner is None else {**entry, "then": inner}
        self.offered.setdefault(path, set()).update(known)
        if first not in known:
            return None
        self.applied.add(path)
        return with_value(entry, option, value)


def _matches(resolver: Resolver, settings: Plain, partial: Plain) -> bool:
    """Whether a cell has all of an exclusion's values. A list means any of its values."""
    return all(any(_has(resolver, settings, path, v) for v in _values(value)) for path, value in partial.items())


def _has(resolver: Resolver, settings: Plain, path: str, wanted: object) -> bool:
    key = path if path in DEFAULT_NAMES else owner(path)
    if key is None:
        return unquoted(lookup(settings, path, default(path))) == unquoted(wanted)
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
