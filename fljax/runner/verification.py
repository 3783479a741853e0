"""Checking a result folder against its hashes."""

from dataclasses import dataclass, field

from fljax.errors import Damaged
from fljax.results.store import STUDY, Store
from fljax.runner.progress import Progress


@dataclass
class Verdict:
    intact: int = 0
    replayed: int = 0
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
        from fljax.runner.replay import replay as replay_cell

        with Progress(sum(trained.values())) as progress:
            for folder in trained:
                if problem := replay_cell(folder, progress):
                    verdict.problems.append(f"cell {folder.id}: {problem}")
                else:
                    verdict.replayed += 1
    return verdict
