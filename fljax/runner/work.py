"""The plan of a run: what is left to do for each cell. From here on, data flows only towards the result folder."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from fljax.errors import Damaged
from fljax.models.tuned.strategies import Choice, from_record
from fljax.results.attempt import attempts_of
from fljax.results.store import STATE, Document, Store
from fljax.runner.listing import config_of
from fljax.runner.reuse.predecessor import predecessors
from fljax.study.cells import Cell
from fljax.study.study import Study


class Work(NamedTuple):
    """What a process needs beside a cell in order to train it. It is plain data, and travels to a cluster's workers."""

    config: Document
    predecessor: str | None
    """A stored cell of fewer rounds to go on from."""


def unsettled(store: Store, cells: Sequence[Cell]) -> list[Cell]:
    """The cells that are missing, cut off, failed or damaged."""
    todo = []
    for cell in cells:
        folder = store.cell(cell.id)
        if folder.settled():
            folder.tidy()
        else:
            todo.append(cell)
    return todo


def work_for(study: Study, store: Store, cells: Sequence[Cell]) -> dict[Cell, Work]:
    earlier = predecessors(store, cells)
    return {cell: Work(config_of(study, cell), earlier.get(cell)) for cell in cells}


def recorded_conv(store: Store, cell: Cell, work: Work) -> Choice | None:
    """The convolution strategy that a cell has trained under, which whatever goes on from its state keeps."""
    folder = store.cell(work.predecessor or cell.id)
    resumable = any(folder.path.glob("checkpoint*")) or (folder.path / STATE).exists()
    with contextlib.suppress(Damaged):
        if resumable and (attempts := attempts_of(folder)):
            return from_record(attempts[-1]["execution"].get("conv", "grouped"))
    return None
