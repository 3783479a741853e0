"""The names of a study's cells in tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.options import to_json
from fljax.study.cells import MAIN, Cell
from fljax.study.entries import DEFAULT_NAMES, NONE, Entry
from fljax.study.flat import Plain, Scalar, column, compact, flatten, scalar
from fljax.study.matrix.expansion import Point
from fljax.study.matrix.paths import lookup, owner

NUMBER, TRAIT = "#", "@"
"""Marks on the keys of what a live object is told apart by, where its options do not differ."""
OWN = "!"
"""The mark on a setting that a rule's entry makes for itself."""


def _followers(entry: Entry) -> list[Entry]:
    return [entry.then, *_followers(entry.then)] if entry.then else []


def _visible(entry: Entry, varied: Sequence[str]) -> Plain:
    """An entry's options as dotted keys, without those that are axes and so have columns of their own."""
    options = {key: value for key, value in entry.described.items() if key not in ("pre", "then", "of")}
    flat = flatten(options) | {"pre": "+".join(map(_brief, entry.pre)) or None}
    if entry.groups:
        flat["of"] = "+".join(group.label or group.name for group in entry.groups)
        for group in entry.groups:
            flat |= flatten({group.name: _visible(group, varied)})
    if entry.then:
        flat |= {"then": "+".join(step.name for step in _followers(entry))}
        flat |= flatten({"then": {key: value for key, value in _visible(entry.then, []).items() if key != "then"}})
    flat |= {f"{TRAIT}{path}": text for path, text in entry.live.traits.items() if path not in flat}
    flat[NUMBER] = entry.live.number
    return {key: value for key, value in flat.items() if not any(f"{key}.".startswith(f"{axis}.") for axis in varied)}


def _brief(entry: Entry) -> str:
    options = ", ".join(f"{key}={compact(entry.described[key])}" for key in entry.options)
    return entry.label or (f"{entry.name}({options})" if options else entry.name) + entry.live.number


def _differing(group: Sequence[Plain]) -> list[str]:
    """The options in which entries differ, and as few of their live objects' traits as tell the rest apart.

    Pre-aggregators make another rule of a rule, so they are among these even where its entry is the only one.
    """
    keys = list(dict.fromkeys(key for options in group for key in options if not key.endswith(NUMBER)))
    optional = ["f", "feature_shift", "then", *(key for key in keys if key.startswith(OWN))]
    keys = [key for key in keys if len({repr(options[key]) for options in group if key in options}) > 1]
    chosen = [key for key in keys if TRAIT not in key]
    chosen += [key for key in optional if key not in chosen and len({key in options for options in group}) > 1]
    chosen += [key for key in ("pre", "of") if key not in chosen]

    def distinct(keys: list[str]) -> int:
        return len({repr([options.get(key) for key in keys]) for options in group})

    for key in sorted((key for key in keys if TRAIT in key), key=lambda key: key.count(".")):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    return chosen


def _names(key: str, entries: Sequence[Entry], owns: Sequence[Plain], varied: Sequence[str]) -> list[str]:
    """A name for each entry. Entries of one name are told apart by the options in which they differ."""
    shown = {id(entry): _visible(entry, varied) for entry in {id(entry): entry for entry in entries}.values()}
    hashes = {identity: fingerprint(options) for identity, options in shown.items()}
    marks = [f"{hashes[id(entry)]} {sorted(own.items())}" for entry, own in zip(entries, owns, strict=True)]
    groups: dict[str, dict[str, Plain]] = defaultdict(dict)
    for entry, mark, own in zip(entries, marks, owns, strict=True):
        groups[entry.label or entry.name][mark] = shown[id(entry)] | own
    for entry in entries:
        if entry.label and len(groups[entry.label]) > 1:
            raise InputError(f"{key}: two different entries are both called '{entry.label}'. Change one's label.")
    names, labelled = {}, {entry.label for entry in entries}
    for name, group in groups.items():
        differing = [] if name in labelled else _differing(list(group.values()))
        taken: list[str] = []
        for mark, options in group.items():
            present = [k for k in differing if options.get(k) is not None]
            said = ", ".join(f"{k.replace(TRAIT, '').removeprefix(OWN)}={compact(options[k])}" for k in present)
            taken.append(f"{name}({said})" if said else name)
            names[name, mark] = taken[-1] + (f" #{taken.count(taken[-1])}" if taken.count(taken[-1]) > 1 else "")
    return [names[entry.label or entry.name, mark] for entry, mark in zip(entries, marks, strict=True)]


def _own(cell: Cell, point: Point) -> Plain:
    return {OWN + path.removeprefix("aggregator."): _value(cell, path, point.own) for path in point.own}


def label(cells: Sequence[Cell], points: Sequence[Point], axes: Sequence[str], tuned: Sequence[str]) -> list[str]:
    """Give each cell its labels and its values on the other axes, and return those that are not tuned."""
    others = [axis for axis in axes if axis not in (*MAIN, "seed") and not axis.endswith((".name", ".label"))]
    names = {}
    for key in DEFAULT_NAMES:
        if key in MAIN or key in axes or f"{key}.name" in axes:
            varied = [axis[len(key) + 1 :] for axis in others if owner(axis) == key]
            owns = [_own(*pair) if key == "aggregator" else {} for pair in zip(cells, points, strict=True)]
            names[key] = _names(key, [cell.entries[key] for cell in cells], owns, varied)
    for number, (cell, (_, place, own, _)) in enumerate(zip(cells, points, strict=True)):
        cell.labels = {key: names[key][number] for key in MAIN} | {"seed": cell.settings.seed}
        cell.axes = {column(axis): _value(cell, axis, place) for axis in others}
        cell.axes |= {key: None if key in own else names[key][number] for key in names if key not in MAIN}
        cell.tuned = {key: value for key in tuned if (value := cell.axes.pop(key)) is not None}
        if cell.prefix:
            cell.prefix.labels = cell.labels | {key: DEFAULT_NAMES[key] for key in ("aggregator", "attack")}
    return list(cells[0].axes)


def _value(cell: Cell, axis: str, place: Mapping[str, object]) -> Scalar | None:
    if axis not in place:
        return None
    if axis == "aggregator.pre":
        return "+".join(map(_brief, cell.entries["aggregator"].pre)) or "none"
    if axis == "attack.then":
        return "+".join(map(_brief, _followers(cell.entries["attack"]))) or "none"
    if place[axis] is None and isinstance(lookup(cell.described, axis), Mapping):
        return NONE
    given, parsed = place[axis], lookup(cell.described, axis)
    as_written = isinstance(given, Mapping | str) and to_json(given) and not isinstance(parsed, int | float)
    return scalar(given if as_written else parsed)
