"""Taking results that were made elsewhere into a result folder."""

from collections.abc import Sequence
from typing import Any

from fljax.errors import Damaged, InputError
from fljax.files import fingerprint, write_atomically
from fljax.interop.foreign import ForeignCell
from fljax.results import history, provenance, store
from fljax.results.store import Store

_FIRST_COLUMNS = {"accuracy", "loss", "ece", "worst_client_accuracy", "asr", "ttlr"}
_FIRST_COLUMNS |= {"attackers", "attacker_weight", "invalid_rows", "weight_entropy"}


def _hashed(numbers: dict[str, float | None]) -> dict[str, float | None]:
    """A later column counts only where it was measured, so that adding one renames no imported cell."""
    return {name: value for name, value in numbers.items() if value is not None or name in _FIRST_COLUMNS}


def _place(entry: dict[str, Any]) -> str:
    return fingerprint([entry["labels"], {axis: value for axis, value in entry["axes"].items() if value is not None}])


def import_cells(cells: Sequence[ForeignCell], folder: Store, name: str) -> None:
    """Add the cells to the folder's study as `summary_only`. A result that is already there is never replaced."""
    try:
        study = folder.study() or {"name": name, "axes": [], "cells": []}
    except Damaged as error:
        raise InputError(f"{folder.root}: {error}. Import into another folder.") from None
    entries = {_place(entry): entry for entry in study["cells"]}
    new = []
    for cell in cells:
        numbers = [cell.status, cell.rounds, _hashed(cell.metrics), list(map(_hashed, cell.history))]
        identity = fingerprint(["imported", cell.labels, cell.axes, numbers])
        entry: dict[str, Any] = {
            "cell": identity,
            "key": identity,
            "labels": cell.labels,
            "axes": cell.axes,
            "facts": cell.facts,
        }
        there = entries.get(_place(entry), entry)
        if there["cell"] not in (identity, None) and folder.cell(there["cell"]).path.exists():
            names = ", ".join(map(str, cell.labels.values()))
            raise InputError(f"{folder.root} already has another result for {names}. Import into another folder.")
        entries[_place(entry)] = entry
        new.append((cell, entry))
    folder.make()
    for cell, entry in new:
        target = folder.cell(entry["cell"])
        if cell.status == "incomplete" or target.settled():
            continue
        target.path.mkdir(exist_ok=True)
        store.write_record(target.path / store.CONFIG, entry)
        origin = {"class": "summary_only", "imported": provenance.now(), "source": cell.source}
        store.write_record(target.path / store.PROVENANCE, origin)
        if cell.history:
            write_atomically(target.path / store.ROUNDS, history.rounds_csv(cell.history))
        summary = {"status": cell.status, "rounds": cell.rounds, "metrics": cell.metrics}
        target.seal({**summary, "provenance": "summary_only", "error": cell.facts.get("error"), "environment": None})
    axes = list(dict.fromkeys([*study["axes"], *(axis for cell in cells for axis in cell.axes)]))
    folder.write_study(study["name"], axes, list(entries.values()))
