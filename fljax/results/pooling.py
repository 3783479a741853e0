"""Every cell in a folder as one study, for `--all`."""

import contextlib
import os
import warnings
from collections import defaultdict

from fljax.columns import KEYS
from fljax.errors import Damaged
from fljax.files import fingerprint
from fljax.results import store
from fljax.results.store import Document, Store
from fljax.study.flat import Plain, column, flatten, scalar

_NO_AXES = ("plugins", "seed", "dataset.root", "eval.lifespan_threshold")
_SECTIONS = ("clients", "attackers", "server", "eval")
_MENDED = (("server", "root_steps"), ("clients", "noise"))
"""What tells a cell from an earlier release's that has the same settings and another result."""


def configs(folder: Store, warn: bool = True) -> list[Document]:
    """Every cell's config.json, oldest first."""
    found = []
    for path in sorted(folder.root.glob(f"cells/*/{store.CONFIG}"), key=os.path.getmtime):
        try:
            found.append(store.read_record(path) or {})
        except Damaged as error:
            if warn:
                warnings.warn(f"Cell {path.parent.name}: {error}, so it is left out.", stacklevel=2)
    return [config for config in found if config]


def _as_last_listed(folder: Store) -> list[Document]:
    """The configs, with the last study's word on which of its cells are candidates, and on their facts."""
    listed = {}
    with contextlib.suppress(Damaged):
        for entry in (folder.study() or {"cells": []})["cells"]:
            listed[entry["cell"] or entry["key"]] = {"facts": entry["facts"], "tuned": entry.get("tuned", {})}
    return [config | listed.get(config["cell"], listed.get(config["key"], {})) for config in configs(folder)]


def _settings(config: Document) -> Plain:
    """What may tell a cell from others, under dotted keys. Its tuned keys do not: they are chosen among."""
    if "hashed" not in config:
        return config["axes"]
    settings, hashed, tuned = config["settings"], config["hashed"], list(config.get("tuned", {}))
    start = settings.get("start_from")
    flat = flatten(settings) | {"start_from": start["rounds"] or None if isinstance(start, dict) else start}
    flat |= {f"{key}.hash": fingerprint(hashed[key], 8) for key in KEYS[1:5]} | {"engine": hashed["engine"]}
    if mended := [hashed[key][name] for key, name in _MENDED if name in hashed.get(key, {})]:
        flat["aggregator.hash"] = fingerprint([hashed["aggregator"], mended], 8)
    follows = ["server.lr"] * ("server.optimizer" in tuned) + [f"{key.partition('.')[0]}.hash" for key in tuned]
    left = tuple(f"{key}." for key in (*_NO_AXES, "start_from.rounds", *tuned, *follows))
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(left)}


def every_cell(folder: Store) -> tuple[list[str], list[Document]]:
    """The axes and the entries. Each setting in which cells differ is an axis, so that none is averaged away."""
    found = _as_last_listed(folder)
    flats = list(map(_settings, found))
    changed = {f"{key}.{name}" for own in found for key in _SECTIONS for name in own.get("hashed", {}).get(key, {})}
    by_label: dict[tuple[str, object], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for config, flat in zip(found, flats, strict=True):
        for key in changed if "hashed" in config else ():  # a setting may be later than the cell
            if key.partition(".")[2] not in config["settings"][key.partition(".")[0]]:
                flat[key] = "default"
        for key, value in flat.items():  # a component's options are compared among cells of its label
            head = key.partition(".")[0]
            by_label[head, config["labels"].get(head)][key].add(repr(value))
    varied = {place: [key for key, values in keys.items() if len(values) > 1] for place, keys in by_label.items()}
    varied = {place: [key for key in keys if not key.endswith(".hash")] or keys for place, keys in varied.items()}
    entries = []
    for config, flat in zip(found, flats, strict=True):
        own = [key for (head, name), keys in varied.items() if config["labels"].get(head) == name for key in keys]
        entries.append({**config, "axes": {column(key): scalar(flat[key]) for key in own if key in flat}})
    return list(dict.fromkeys(axis for entry in entries for axis in entry["axes"])), entries
