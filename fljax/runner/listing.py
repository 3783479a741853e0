"""What the result folder records of a study and of each of its cells, so that they can be read without running it."""

import contextlib
from collections.abc import Sequence

import numpy as np

from fljax.errors import Damaged, InputError
from fljax.results.outcomes import timing
from fljax.results.store import MODEL_CODE, Store
from fljax.results.stored import StoredCell
from fljax.results.tuning import Trial, choose, contest
from fljax.runner.fitted.preparing import seen_in_fitting
from fljax.runner.lockstep import Record
from fljax.runner.reuse.predecessor import PREDECESSOR, predecessors
from fljax.study.cells import Cell
from fljax.study.flat import RESULT, TRIAL
from fljax.study.study import Study


def _majority_share(labels: np.ndarray) -> float:
    counts = np.bincount(labels[labels >= 0])
    return float(counts.max() / counts.sum())


def _entry(cell: Cell) -> Record:
    settings, loaded = cell.settings, cell.source.loaded
    facts = {
        "num_classes": cell.source.info.num_classes if loaded else None,
        "f": settings.assumed_f,
        "clean": settings.clean,
        "backdoor": settings.backdoor,
        "reference": settings.honest_only,
        "server_data": settings.uses_server_data,
        "seen_in_fitting": seen_in_fitting(cell),
        "majority_share": _majority_share(cell.source.dataset.y_test) if loaded else None,
        **timing(cell.described),
    }
    return {
        "cell": cell.id if loaded else None,
        "key": cell.key,
        "labels": cell.labels,
        "axes": cell.axes,
        "facts": facts,
    } | {name: value for name, value in (("tuned", cell.tuned), ("role", cell.role)) if value}


def configs_of(study: Study, store: Store, cells: Sequence[Cell]) -> dict[Cell, Record]:
    """Each cell's config.json. Its `settings` are a study of that one cell, and its name is the hash of `hashed`."""
    plugins, earlier = [str(plugin.path) for plugin in study.plugins], predecessors(store, cells)
    return {
        cell: {**_entry(cell), "settings": {**cell.described, "plugins": plugins}, "hashed": cell.hashed}
        | ({MODEL_CODE: code} if (code := cell.entries["model"].code) else {})
        | ({PREDECESSOR: earlier[cell]} if cell in earlier else {})
        for cell in cells
    }


def at_chosen_settings(store: Store, study: Study) -> Study:
    """With `tune.under`, the study in which each rule has the candidate that its stored trials favour."""
    if not study.retuned:
        return study
    trials = [cell for cell in study.cells if cell.tuned and cell.role != RESULT]
    rows = [StoredCell(_entry(cell), store.cell(cell.id)) for cell in trials]
    lost, _ = choose([Trial(row.entry, row.state, row.row().get("val_accuracy")) for row in rows], study.axes)
    best = {contest(cell.labels, cell.axes, study.axes): cell for cell in trials if cell.id not in lost}
    results = [cell for cell in study.cells if cell.tuned and cell.role != TRIAL]
    winners = {cell: best.get(contest(cell.labels, cell.axes, study.axes)) for cell in results}
    if untried := [cell for cell, winner in winners.items() if winner is None]:
        raise InputError(f"{study.origin}: tune: under: `exclude` leaves no trial for {untried[0]}. Add an attack.")
    changed = {cell: winner for cell, winner in winners.items() if winner and winner.tuned != cell.tuned}
    return study.retuned(changed) if changed else study


def _is_listed(cell: Cell, entry: Record) -> bool:
    same = entry["cell"] in (cell.id, None) and entry.get("tuned", {}) == cell.tuned
    return same and entry.get("role") in (cell.role, None)


def record_study(store: Store, study: Study) -> Record:
    """Make this the folder's study, unless it only selects cells of the study that is there. Returns its listing."""
    with contextlib.suppress(Damaged):
        listing = store.study() or {"cells": []}
        stored = {entry["key"]: entry for entry in listing["cells"]}
        if study.selects and all(cell.key in stored and _is_listed(cell, stored[cell.key]) for cell in study.cells):
            names = {cell.key: cell.id for cell in study.cells}
            threshold = {"lifespan_threshold": timing(study.cells[0].described)["lifespan_threshold"]}
            entries = [entry | {"facts": entry["facts"] | threshold} for entry in listing["cells"]]
            store.write_study(listing["name"], listing["axes"], entries)
            return listing | {"cells": [e | {"cell": names.get(e["key"], e["cell"])} for e in entries]}
    whole = study.whole or study
    entries = [_entry(cell) for cell in whole.cells]
    store.write_study(whole.name, whole.axes, entries)
    return {"name": whole.name, "axes": whole.axes, "cells": entries}
