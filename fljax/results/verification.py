"""Checking a result folder against its hashes."""

from collections import Counter
from dataclasses import dataclass, field

from fljax.errors import Damaged
from fljax.results.store import STUDY, CellFolder, Store


@dataclass
class Verdict:
    intact: int = 0
    replayed: Counter[str] = field(default_factory=Counter)
    """How many cells came back, by how closely they were compared."""
    unfinished: int = 0
    problems: list[str] = field(default_factory=list)
    trained: dict[CellFolder, int] = field(default_factory=dict)
    """The intact cells that were trained here, and so can be replayed, with their rounds."""


def verify(store: Store) -> Verdict:
    """Check every finished cell's files."""
    verdict = Verdict()
    try:
        if store.study() is None:
            verdict.problems.append(f"{STUDY} is missing")
    except Damaged as error:
        verdict.problems.append(str(error))
    for folder in map(store.cell, store.cell_ids()):
        if damage := folder.damage():
            verdict.problems += [f"cell {folder.id}: {problem}" for problem in damage]
        elif summary := folder.summary():
            verdict.intact += 1
            if summary["status"] != "failed" and summary["provenance"] != "summary_only":
                verdict.trained[folder] = summary["rounds"]
        else:
            verdict.unfinished += 1
    return verdict
