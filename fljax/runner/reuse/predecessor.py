"""Going on from a finished cell that differs only in `rounds` or `eval.every`, to a fresh run's result."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

from fljax.arrays import read_arrays
from fljax.columns import METRICS
from fljax.engine import checkpoint
from fljax.engine.task import flat_network
from fljax.errors import Damaged, InputError
from fljax.files import fingerprint
from fljax.inputs import Input
from fljax.results import pooling, store
from fljax.results.attempt import Checkpoint, attempts_of
from fljax.results.history import further_metrics
from fljax.results.store import CellFolder, Document, Store
from fljax.runner.progress import say
from fljax.study.cells import Cell
from fljax.study.execution import KEPT_MB
from fljax.study.start import model_vector


def _lineage(hashed: Document) -> str:
    evaluation = {key: value for key, value in hashed.get("eval", {}).items() if key != "every"}
    return fingerprint({**hashed, "rounds": None, "eval": evaluation})


def _obstacle(cell: Cell, folder: CellFolder, settings: Document) -> str | None:
    """Why the cell cannot go on from the finished one that has these settings."""
    wanted, rounds, every = cell.settings, settings["rounds"], settings["eval"]["every"]
    summary = folder.summary() or {}
    if summary.get("status") != "done":
        return "it diverged"
    if summary.get("validation") != cell.source.dataset.val_digest:
        return "it was not measured on this validation set"
    if rounds != wanted.rounds and "rounds" in wanted.clients.schedule.needs:
        return f"the {wanted.clients.schedule.component} gives each round a rate that depends on `rounds`"
    if rounds != wanted.rounds and Input.NUM_ROUNDS in wanted.defence.needs | wanted.attack_needs:
        return "its rule or attack is timed by `rounds`"
    if rounds != wanted.rounds and wanted.privacy.epsilon:
        return "the noise that meets privacy.epsilon depends on `rounds`"
    if any(number % every for number in range(wanted.eval.every, rounds, wanted.eval.every)):
        return f"it was evaluated every {every} rounds, and the models in between were not kept"
    if not (folder.path / store.STATE).exists():
        return f"its state was pruned or not kept (execution.keep_state keeps up to {KEPT_MB} MB by default)"
    return None


def predecessors(results: Store, cells: Sequence[Cell]) -> dict[Cell, str]:
    """For each cell that can, the longest stored cell to go on from. This says what it found, and why others cannot."""
    fresh = [cell for cell in cells if not any(results.cell(cell.id).path.glob("checkpoint*"))]
    stored = defaultdict(list)
    for config in pooling.configs(results, warn=False) if fresh else ():
        if "hashed" in config:
            stored[_lineage(config["hashed"])].append((results.cell(config["cell"]), config["settings"]))
    found, notes = {}, Counter[str]()
    for cell in fresh:
        kin = [(f, s) for f, s in stored[_lineage(cell.hashed)] if s["rounds"] <= cell.settings.rounds and f.settled()]
        verdicts = [(_obstacle(cell, folder, settings), settings["rounds"], folder.id) for folder, settings in kin]
        if not verdicts:
            continue
        obstacle, rounds, name = max(verdicts, key=lambda verdict: (verdict[0] is None, verdict[1]))
        if obstacle:
            notes[f"Training from round 1, and not from the stored cell of {rounds} rounds, since {obstacle}"] += 1
        else:
            found[cell] = name
            notes[f"Going on after round {rounds} of a stored cell, with {cell.settings.rounds - rounds} to train"] += 1
    for note, count in notes.items():
        say(f"{note}: {count} of {len(cells)} cells.")
    return found


def inherit(cell: Cell, folder: CellFolder) -> Checkpoint | None:
    """The checkpoint that the cell would have written after the finished one's last round."""
    try:
        attempts = [{"cell": folder.id, **attempt} for attempt in attempts_of(folder)]
        arrays, history = read_arrays(folder.path / store.STATE)
        arrays[checkpoint.MODEL] = model_vector(folder.path / store.MODEL, flat_network(cell.network).whole)
    except (Damaged, InputError, FileNotFoundError) as error:
        warnings.warn(f"Cell {cell.id} trains from round 1, not from {folder.id}: {error}.", stacklevel=2)
        return None
    measured = (*METRICS, *further_metrics(history))
    for record in history:
        if record["round"] % cell.settings.eval.every and record["round"] != cell.settings.rounds:
            for name in measured:
                record.pop(name, None)
    return Checkpoint(arrays, history, attempts)
