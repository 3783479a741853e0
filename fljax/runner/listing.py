"""What the result folder records of a study and of each of its cells, so that they can be read without running it."""

import contextlib

import numpy as np

from fljax.engine.planning.accounting import Ledger
from fljax.engine.task import flat_network
from fljax.errors import Damaged, InputError
from fljax.results.outcomes import timing
from fljax.results.store import MODEL_CODE, Document, Store
from fljax.results.stored import StoredCell
from fljax.results.tuning import Trial, choose, contest
from fljax.runner.fitted.preparing import seen_in_fitting
from fljax.study.cells import Cell
from fljax.study.flat import RESULT, TRIAL, Criterion
from fljax.study.study import Study


def _majority_share(labels: np.ndarray) -> float:
    counts = np.bincount(labels[labels >= 0])
    return float(counts.max() / counts.sum())


def _entry(cell: Cell) -> Document:
    settings, loaded = cell.settings, cell.source.loaded
    facts = {
        "num_classes": cell.source.info.num_classes if loaded else None,
        "f": settings.assumed_f,
        "clean": settings.clean,
        "backdoor": settings.backdoor,
        "reference": settings.honest_only,
        "server_data": settings.uses_server_data,
        "seen_in_fitting": seen_in_fitting(cell),
        "majority_share": _majority_share(cell.source.dataset.y_test)
        if loaded and not cell.source.info.regression
        else None,
        **timing(cell.described),
    }
    by = list(cell.criterion) if cell.tuned and cell.criterion != Criterion() else None
    return {
        "cell": cell.id if loaded else None,
        "key": cell.key,
        "labels": cell.labels,
        "axes": cell.axes,
        "facts": facts,
    } | {name: value for name, value in (("tuned", cell.tuned), ("role", cell.role), ("by", by)) if value}


def config_of(study: Study, cell: Cell) -> Document:
    """A cell's config.json. Its `settings` are a study of that one cell, and its name is the hash of `hashed`."""
    settings = {**cell.described, "plugins": [str(plugin.path) for plugin in study.plugins]}
    code = {MODEL_CODE: cell.entries["model"].code} if cell.entries["model"].code else {}
    return {**_entry(cell), "settings": settings, "hashed": cell.hashed} | code


def at_chosen_settings(store: Store, study: Study) -> Study:
    """With `tune.under`, the study in which each rule has the candidate that its stored trials favour."""
    if not study.retuned:
        return study
    trials = [cell for cell in study.cells if cell.tuned and cell.role != RESULT]
    rows = [StoredCell(_entry(cell), store.cell(cell.id)) for cell in trials]
    lost, _ = choose([Trial(row.entry, row.row()) for row in rows], study.axes)
    best = {contest(cell.labels, cell.axes, study.axes): cell for cell in trials if cell.id not in lost}
    results = [cell for cell in study.cells if cell.tuned and cell.role != TRIAL]
    winners = {cell: best.get(contest(cell.labels, cell.axes, study.axes)) for cell in results}
    if untried := [cell for cell, winner in winners.items() if winner is None]:
        raise InputError(f"{study.origin}: tune: under: `exclude` leaves no trial for {untried[0]}. Add an attack.")
    changed = {cell: winner for cell, winner in winners.items() if winner and winner.tuned != cell.tuned}
    return study.retuned(changed) if changed else study


def _is_listed(cell: Cell, entry: Document) -> bool:
    same = entry["cell"] in (cell.id, None) and entry.get("tuned", {}) == cell.tuned
    same = same and (not cell.tuned or Criterion(*entry.get("by", ())) == cell.criterion)
    return same and entry.get("role") in (cell.role, None)


def record_study(store: Store, study: Study) -> Document:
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
    for cell, entry in (
        zip(whole.cells, entries, strict=True) if any(c.settings.clients.send for c in whole.cells) else ()
    ):
        if not cell.settings.clients.send and cell.source.loaded:  # what compression is measured against
            ledger = Ledger(cell.settings, cell.source.dataset)
            entry["figures"] = {"bytes_sent": ledger.bytes_sent([cell.settings.rounds], flat_network(cell.network))[0]}
    store.write_study(whole.name, whole.axes, entries)
    return {"name": whole.name, "axes": whole.axes, "cells": entries}
