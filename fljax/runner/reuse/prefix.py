"""Giving a cell the model that it starts from. A prefix is a cell like any other, which is run before its users."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fljax.engine.federation import Federation, federate
from fljax.engine.task import Layout
from fljax.errors import InputError
from fljax.results.store import MODEL, Store
from fljax.runner.calibration import calibrated
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.progress import Progress
from fljax.study.cells import Cell
from fljax.study.execution import Execution
from fljax.study.start import ModelFile, model_vector
from fljax.tree import PyTree


def prefixes(cells: Iterable[Cell]) -> list[Cell]:
    """The distinct clean runs that these cells start from."""
    return list({cell.prefix.key: cell.prefix for cell in cells if cell.prefix}.values())


def started(
    federation: Federation, cell: Cell, store: Store | None, execution: Execution, progress: Progress
) -> Federation:
    """The cell's federation with its first model. A prefix that `store` lacks is trained here, and not kept."""
    layout, start = federation.task.net.whole, cell.start
    if start is None:
        return federation
    model: PyTree = (
        start.vector(cell.network) if isinstance(start, ModelFile) else store and _stored(start, store, layout)
    )
    if isinstance(start, Cell) and model is None:
        model = _trained(start, execution, progress)
    return replace(federation, first_model=model)


def _unusable(prefix: Cell, outcome: str) -> InputError:
    return InputError(
        f"start_from: the clean prefix of {prefix.settings.rounds} rounds {outcome}. It can have settings of its own, "
        f"as in {{rounds: {prefix.settings.rounds}, clients.lr: 0.01}}."
    )


def _stored(prefix: Cell, store: Store, layout: Layout) -> np.ndarray | None:
    folder = store.cell(prefix.id)
    if folder.damage() or not (summary := folder.summary()):
        return None
    if summary["status"] != "done":
        raise _unusable(prefix, f"(cell {prefix.id}) {summary['status']}: {summary['error']}")
    return model_vector(folder.path / MODEL, layout)


def _trained(prefix: Cell, execution: Execution, progress: Progress) -> np.ndarray:
    task, lanes = calibrated(execution, [prefix]).place(prefix)
    trajectory = Trajectory(federate(prefix.settings, prefix.source.dataset, task, lanes), prefix.settings.rounds)
    lockstep = Lockstep(lanes, [trajectory])
    with progress.side_task("clean prefix", trajectory.rounds) as advance:
        for _ in lockstep.rounds():
            advance(1)
    if trajectory.divergence:
        raise _unusable(prefix, f"diverged: {trajectory.divergence}")
    return np.asarray(lockstep.state_of(trajectory).model)
