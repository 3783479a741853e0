"""What the result folder records of a study and of each of its cells, so that they can be read without running it."""

import contextlib
from collections.abc import Sequence

import numpy as np

from fljax.errors import Damaged
from fljax.results.outcomes import timing
from fljax.results.store import Store
from fljax.runner.lockstep import Record
from fljax.runner.preparing import seen_in_fitting
from fljax.runner.reuse.predecessor import PREDECESSOR, predecessors
from fljax.study.cells import Cell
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
    } | ({"tuned": cell.tuned} if cell.tuned else {})


def configs_of(study: Study, store: Store, cells: Sequence[Cell]) -> dict[Cell, Record]:
    """Each cell's config.json. Its `settings` are a study of that one cell, and its name is the hash of `hashed`."""
    plugins, earlier = [str(plugin.path) for plugin in study.plugins], predecessors(store, cells)
    return {
        cell: {**_entry(cell), "settings": {**cell.described, "plugins": plugins}, "hashed": cell.hashed}
        | ({PREDECESSOR: earlier[cell]} if cell in earlier else {})
        for cell in cells
    }


def record_study(store: Store, study: Study) -> Record:
    """Make this the folder's study, unless it only selects cells of the study that is there. Returns its listing."""
    with contextlib.suppress(Damaged):
        listing = store.study() or {"cells": []}
        stored = {entry["key"]: (entry["cell"], entry.get("tuned", {})) for entry in listing["cells"]}
        if study.selects and all(stored.get(c.key) in ((c.id, c.tuned), (None, c.tuned)) for c in study.cells):
            names = {cell.key: cell.id for cell in study.cells}
            threshold = {"lifespan_threshold": timing(study.cells[0].described)["lifespan_threshold"]}
            entries = [entry | {"facts": entry["facts"] | threshold} for entry in listing["cells"]]
            store.write_study(listing["name"], listing["axes"], entries)
            return listing | {"cells": [e | {"cell": names.get(e["key"], e["cell"])} for e in entries]}
    whole = study.whole or study
    entries = [_entry(cell) for cell in whole.cells]
    store.write_study(whole.name, whole.axes, entries)
    return {"name": whole.name, "axes": whole.axes, "cells": entries}
