"""Which examples a stored model has trained on, so that no cell starts from one that knows its answers."""

import numpy as np

from fljax.data.repeats import distinctive, row_hashes
from fljax.engine.planning.population import Population
from fljax.errors import InputError
from fljax.study.cells import Cell
from fljax.study.start import ModelFile

KEY = "trained_on"
SAMPLE = 1024
"""A model keeps so many of its examples' hashes, the least ones. They are a random sample that two models can join."""
FEW = 2


def _inherited(cell: Cell) -> np.ndarray:
    if isinstance(cell.start, Cell):
        return _sample(cell.start)
    stored = cell.start.notes.get(KEY, "") if cell.start else ""
    return np.frombuffer(bytes.fromhex(stored), "<u8")


def _sample(cell: Cell) -> np.ndarray:
    data = cell.source.dataset
    own = data.hashes[np.concatenate(Population.draw(cell.settings, data).train)]
    return np.union1d(own, _inherited(cell))[:SAMPLE]


def trained_on(cell: Cell) -> dict[str, str]:
    """The note that is stored with a cell's final model."""
    return {KEY: _sample(cell).astype("<u8").tobytes().hex()}


def may_have_trained_on(cell: Cell) -> bool:
    """Whether the cell's first model may know its training examples. Another program's is taken to be public."""
    if not isinstance(cell.start, ModelFile):
        return cell.start is not None
    if KEY not in cell.start.notes:
        return bool(cell.start.notes)
    return cell.source.loaded and bool(np.isin(_inherited(cell), cell.source.dataset.hashes).any())


def check_unseen(cell: Cell) -> None:
    """An example that the cell trains on too is the dataset's own repetition, and no fault of the start."""
    if not (isinstance(cell.start, ModelFile) and cell.source.loaded and len(seen := _inherited(cell))):
        return
    data = cell.source.dataset
    judged, own = {"test examples": data.x_test}, data.hashes
    if cell.tuned and data.x_val is not None:
        judged["validation examples that `tune` chooses by"] = data.x_val
    elif cell.tuned:
        population = Population.draw(cell.settings, data)
        judged["clients' evaluation examples that `tune` chooses by"] = data.x_train[
            np.concatenate(population.held_out)
        ]
        own = own[np.concatenate(population.train)]
    for name, examples in judged.items():
        hashes = row_hashes(examples)
        if distinctive(examples, hashes, np.isin(hashes, np.setdiff1d(seen, own))).sum() > FEW:
            raise InputError(
                f"{cell.start.path} was trained on inputs that, once encoded, are among this cell's {name}, so their "
                "figures would be too good. Start from a model of the same data, split and seed, or of other data, or "
                "use {rounds: N}."
            )
