"""What the result folder records of a study and of each of its cells, so that they can be read without running it."""

import contextlib
from typing import Any

from fljax.errors import Damaged
from fljax.results.store import Store
from fljax.runner import learned
from fljax.study.cells import Cell
from fljax.study.study import Study


def _entry(cell: Cell) -> dict[str, Any]:
    settings, loaded = cell.settings, cell.source.loaded
    facts = {
        "num_classes": cell.source.info.num_classes if loaded else None,
        "f": settings.assumed_f,
        "clean": settings.clean,
        "backdoor": settings.backdoor,
        "reference": settings.honest_only,
        "seen_in_fitting": learned.seen_in_fitting(cell),
    }
    return {
        "cell": cell.id if loaded else None,
        "key": cell.key,
        "labels": cell.labels,
        "axes": cell.axes,
        "facts": facts,
    }


def config_of(study: Study, cell: Cell) -> dict[str, Any]:
    """A cell's config.json. Its `settings` are a study of that one cell, and its name is the hash of `hashed`."""
    plugins = [str(plugin.path) for plugin in study.plugins]
    return {**_entry(cell), "settings": {**cell.described, "plugins": plugins}, "hashed": cell.hashed}


def record_study(store: Store, study: Study) -> None:
    """Make this the folder's study, unless it only selects cells of the study that is there."""
    with contextlib.suppress(Damaged):
        stored = {entry["key"]: entry["cell"] for entry in (store.study() or {"cells": []})["cells"]}
        if study.selects and all(stored.get(cell.key, "") in (cell.id, None) for cell in study.cells):
            return
    whole = study.whole or study
    store.write_study(whole.name, whole.axes, [_entry(cell) for cell in whole.cells])
