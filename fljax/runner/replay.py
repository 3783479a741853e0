"""Training a stored cell again, to see whether its numbers come back."""

import csv
import io

import numpy as np

from fljax.arrays import read_arrays
from fljax.engine.simulation import Simulation
from fljax.errors import InputError
from fljax.results import history, provenance, store
from fljax.runner import learned
from fljax.runner.attempt import model_arrays
from fljax.runner.progress import Progress
from fljax.study.execution import allocate
from fljax.study.study import load_study


def _rows(text: str) -> dict[int, list[dict[str, str]]]:
    by_round: dict[int, list[dict[str, str]]] = {}
    for row in csv.DictReader(io.StringIO(text)):
        by_round.setdefault(int(row["round"]), []).append(row)
    return by_round


def _difference(stored: list[dict[str, str]], replayed: list[dict[str, str]]) -> str | None:
    if len(stored) != len(replayed):
        return "it is not among the stored rounds"
    for old, new in zip(stored, replayed, strict=True):
        for column in old:
            if old[column] != new[column]:
                return f"{column} was {old[column] or 'empty'} and is now {new[column] or 'empty'}"
    return None


def replay(folder: store.CellFolder, progress: Progress) -> str | None:
    """What differs first when an intact cell is trained again with its own execution settings; None if nothing does."""
    config, record = (store.read_record(folder.path / name) or {} for name in (store.CONFIG, store.PROVENANCE))
    attempt = record["attempts"][-1]
    try:
        study = load_study(config["settings"], {"execution": {"lanes": attempt["execution"]["lanes"]}})
        [cell] = study.cells
        changed = [
            key for key in {**cell.hashed, **config["hashed"]} if cell.hashed.get(key) != config["hashed"].get(key)
        ]
    except InputError as error:
        return f"cannot be replayed: {error}"
    if cell.id != folder.id:
        return f"cannot be replayed: the code or data of its {' and '.join(changed)} has changed, or was a live object"
    allocation = allocate(study.execution, [cell])
    trainer = allocation.trainer(cell)
    simulation = Simulation(learned.equipped(cell, allocation, folder.path.parents[1], progress), trainer.task)
    now = provenance.in_one_line({**provenance.software(), "device": trainer.task.home.device_kind})
    elsewhere = (
        "" if now == provenance.in_one_line(attempt) else f" (stored: {provenance.in_one_line(attempt)}; now: {now})"
    )
    writers = {store.ROUNDS: history.rounds_csv, store.WEIGHTS: history.weights_csv}
    stored = {name: _rows((folder.path / name).read_text()) for name in writers}
    while not simulation.finished:
        simulation.run_round(trainer)
        simulation.read()
        round = simulation.state.round
        progress.advance(1, f"replaying {folder.id}, round {round}")
        for name, write in writers.items():
            if found := _difference(stored[name].get(round, []), _rows(write(simulation.history[-1:]))[round]):
                return f"round {round} is the first that differs: {found}{elsewhere}"
    if len(simulation.history) != len(stored[store.ROUNDS]):
        return f"round {len(simulation.history)} is the first that differs: {simulation.divergence}{elsewhere}"
    if (folder.path / store.MODEL).exists():
        old, new = read_arrays(folder.path / store.MODEL)[0], model_arrays(simulation)
        if old.keys() != new.keys() or not all(np.array_equal(old[name], new[name]) for name in old):
            return f"every round's numbers agree, but the final model differs{elsewhere}"
    return None
