"""Checking a result folder against its hashes."""

from collections import Counter
from dataclasses import dataclass, field

from fljax.errors import Damaged
from fljax.results.store import STUDY, Store
from fljax.runner.progress import Progress


@dataclass
class Verdict:
    intact: int = 0
    replayed: Counter[str] = field(default_factory=Counter)
    """How many cells came back, by how closely they were compared."""
    unfinished: int = 0
    problems: list[str] = field(default_factory=list)


def verify(store: Store, replay: bool = False) -> Verdict:
    """Check every finished cell's files and, with `replay`, train those that were trained here again."""
    verdict, trained = Verdict(), {}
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
                trained[folder] = summary["rounds"]
        else:
            verdict.unfinished += 1
    if replay:
        from fljax.runner import replay as replays

        verdict.replayed[replays.EXACTLY] = 0
        with Progress(sum(trained.values())) as progress:
            for folder in trained:
                try:
                    verdict.replayed[replays.replay(folder, progress)] += 1
                except replays.Differs as problem:
                    verdict.problems.append(f"cell {folder.id}: {problem}")
    return verdict
