"""Running a study: what is missing is trained, what was cut off is resumed, and what is there is left alone.

A cell goes one way: it is planned (`work.py`), claimed (`session.py`), trained (`group.py`) and sealed (`outputs.py`).
"""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import jax

from fljax.backend import describe_devices
from fljax.errors import InputError
from fljax.results import plugin_files
from fljax.results.drive import open_store
from fljax.results.results import Results
from fljax.results.store import FLOORS, Store
from fljax.runner import floors
from fljax.runner.allocation import allocate, by_task, require_room
from fljax.runner.listing import at_chosen_settings, record_study
from fljax.runner.progress import quietly, say
from fljax.runner.reuse.prefix import prefixes
from fljax.runner.session import run_cells
from fljax.runner.watching import OnRound, Stopped, Watcher
from fljax.runner.work import unsettled, work_for
from fljax.study.cells import Cell
from fljax.study.checks import check_study
from fljax.study.flat import RESULT, TRIAL
from fljax.study.start import ModelFile
from fljax.study.study import Study, StudySource, load_study

Executor = Callable[[Study, Store, Sequence[Cell]], list[Cell]]
"""Brings cells to an end, and returns those that failed."""


def run(
    study: StudySource,
    out: str | os.PathLike[str] | None = None,
    *,
    on_round: OnRound | None = None,
    quiet: bool = False,
    **settings: object,
) -> Results:
    """Run a study's missing cells and return its results.

    Args:
        study: A study file, the name of a bundled one, or a dictionary of the same keys. In a dictionary or in
            `settings`, a component may be a live object: a function, a module or a `fljax.Dataset`.
        out: The result folder; `results/<study>` by default.
        on_round: Gets each new row of `Results.rounds` as a dictionary. If it raises, the cells are checkpointed and
            the run ends with that error.
        quiet: Whether to print no progress. Warnings remain.
        **settings: Overrides, such as `rounds=5`, `clients={"lr": 0.1}` or `**{"attack.scale": [1, 3]}`.

    Raises:
        InputError: For bad input, before anything trains. A cell that fails raises nothing: see `Results.cells`.
    """
    if not (on_round is None or callable(on_round)):
        raise InputError(f"on_round must be a function of one row, not {on_round!r}.")
    try:
        with quietly(quiet):
            return run_study(load_study(study, settings), out, on_round=on_round)[0]
    except Stopped as stopped:
        error = stopped.__cause__
    raise error  # type: ignore[misc]


def run_study(
    study: Study,
    out: str | os.PathLike[str] | None,
    part: tuple[int, int] = (0, 1),
    execute: Executor | None = None,
    on_round: OnRound | None = None,
) -> tuple[Results, list[Cell], list[Cell]]:
    """Refuse bad input, record the study, and bring one `shard` of it to an end, here or through `execute`.

    Returns:
        This study's results, whatever other run uses the folder; the shard's cells; and those of them that failed.
    """
    check_study(study, load=True)
    if any("unversioned" in str(cell.identity) for cell in study.cells):
        warnings.warn(
            "Cells of live functions and modules are trained again in each run, unless given a version=.", stacklevel=3
        )
    for cells in by_task(study.cells) if execute is None else ():
        require_room(cells)
        allocate(study.execution, cells)
    store = open_store(Path("results", re.sub(r"[^\w.+-]+|^\.", "_", study.name)) if out is None else out)
    store.make()
    _check_validation(store, study.cells)
    with _watching_plugins(store, study):
        return _run_checked(study, store, part, execute or functools.partial(_execute_here, store, on_round))


@contextlib.contextmanager
def _watching_plugins(store: Store, study: Study) -> Iterator[None]:
    """The checks have called each of the user's functions, so even a run that is killed has recorded what they read."""
    plugin_files.require_unchanged(store.root, study.plugins)
    options = set(jax.tree.leaves([cell.described for cell in study.cells] if study.plugins else []))
    plugin_files.record(store.root, study.plugins, options)
    try:
        yield
    finally:
        plugin_files.record(store.root, study.plugins, options)


def _run_checked(
    study: Study, store: Store, part: tuple[int, int], execute: Executor
) -> tuple[Results, list[Cell], list[Cell]]:
    study = at_chosen_settings(store, study)
    listing, failed = record_study(store, study), []
    if study.retuned and (trials := unsettled(store, [cell for cell in study.cells if cell.role != RESULT])):
        later = unsettled(store, shard([cell for cell in study.cells if cell.role == RESULT], *part))
        failed = _after_prefixes(execute, replace(study, name=f"{study.name}, tuning", later=later), store, trials)
        study = at_chosen_settings(store, study)
        listing = record_study(store, study)
    cells = shard([cell for cell in study.cells if cell.role != TRIAL], *part)
    lost = {cell.id for cell in failed}
    failed += _after_prefixes(execute, study, store, [cell for cell in cells if cell.id not in lost])
    _measure_floors(execute, study, store, cells)
    return Results(store.root, listing=listing), cells, failed


def _after_prefixes(execute: Executor, study: Study, store: Store, cells: Sequence[Cell]) -> list[Cell]:
    if needed := prefixes(cell for cell in cells if cell.prefix and not store.cell(cell.id).settled()):
        execute(replace(study, name=f"{study.name}, clean prefixes"), store, needed)
    return execute(study, store, cells)


def _measure_floors(execute: Executor, study: Study, store: Store, cells: Sequence[Cell]) -> None:
    """Clean runs that are made only for this are kept in a result folder of their own, inside the study's."""
    models, apart = floors.unpoisoned(study, store), open_store(store.root / FLOORS)
    if needed := floors.extra_runs(study, models, [cell for cell in cells if store.cell(cell.id).settled()]):
        own = replace(study, name=f"{study.name}, floors", cells=needed, axes=[], whole=None, selects=False)
        apart.make()
        record_study(apart, own)
        if unsettled(apart, needed):
            execute(own, apart, needed)
    extra = set(floors.extra_runs(study, models, study.cells))
    places = {
        cell: model if isinstance(model, ModelFile) else (apart if model in extra else store).cell(model.id)
        for cell, model in models.items()
    }
    floors.measure(study, store, places)


def _check_validation(store: Store, cells: Sequence[Cell]) -> None:
    """A validation set is no part of a cell's name, so a done cell may have been measured on another, or on none."""
    for cell in cells:
        folder, digest = store.cell(cell.id), cell.source.dataset.val_digest
        summary = (cell.tuned or digest) and folder.settled() and folder.summary()
        if not summary or summary["status"] != "done" or summary.get("validation", "none") == digest:
            continue
        problem = f"{store.root} holds cells whose val_accuracy was not measured on this validation data"
        if cell.tuned:
            raise InputError(f"tune: {problem}, such as {cell.id}, so they cannot be candidates. Choose another --out.")
        if "validation" in summary:
            warnings.warn(f"{problem}. To measure it again, choose another --out.", stacklevel=4)


def shard(cells: Sequence[Cell], number: int, count: int) -> list[Cell]:
    """Part `number` of `count`, from 0. Every part gets an even share of each task, and so about the same time."""
    return [cell for own in by_task(cells) for cell in own][number::count]


def _execute_here(
    own: Store, on_round: OnRound | None, study: Study, store: Store, cells: Sequence[Cell]
) -> list[Cell]:
    """Bring these cells to an end, and return those that failed."""
    todo, more = unsettled(store, cells), f"; {len(study.later)} more follow" if study.later else ""
    say(f"{study.name}: {len(todo)} of {len(cells)} cells to run on {describe_devices()}, in {store.root}{more}")
    watcher = Watcher(on_round, study.cells) if on_round and store is own else None
    return run_cells(study.execution, store, work_for(study, store, todo), study.later, watcher)
