"""Running a study: what is missing is trained, what was cut off is resumed, and what is there is left alone."""

import contextlib
import os
import re
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from fljax.engine.lanes import Trainer
from fljax.engine.simulation import Simulation
from fljax.malloc import return_freed_memory
from fljax.results import provenance
from fljax.results.drive import open_store
from fljax.results.lease import LeaseLost
from fljax.results.results import Results
from fljax.results.store import LOG, Store
from fljax.runner import learned
from fljax.runner.attempt import Attempt
from fljax.runner.group import Group, OutOfMemory
from fljax.runner.listing import config_of, record_study
from fljax.runner.plan import by_task
from fljax.runner.progress import Progress, say
from fljax.study.cells import Cell, jax_settings
from fljax.study.checks import check_study
from fljax.study.execution import Allocation, Execution, allocate, describe_devices
from fljax.study.study import Study, StudySource, load_study

POLL_SECONDS = 1.0


def run(study: StudySource, out: str | os.PathLike[str] | None = None, **settings: Any) -> Results:
    """Run a study's missing cells and return its results.

    Args:
        study: A study file, the name of a bundled one, or a dictionary of the same keys. In a dictionary or in
            `settings`, a component may be a live object: a function, a Flax module or a `fljax.Dataset`.
        out: The result folder; `results/<study>` by default.
        **settings: Overrides, such as `rounds=5`, `clients={"lr": 0.1}` or `**{"attack.scale": [1, 3]}`.

    Raises:
        InputError: For bad input, before anything trains. A cell that fails raises nothing: see `Results.cells`.
    """
    loaded = load_study(study, settings)
    store = prepare(loaded, out)
    execute(loaded, store, loaded.cells)
    return Results(store.root)


def prepare(study: Study, out: str | os.PathLike[str] | None) -> Store:
    """Load the data, refuse bad input, and only then record the study in its result folder."""
    check_study(study, load=True)
    for cells in by_task(study.cells):
        allocate(study.execution, cells)
    store = open_store(Path("results", re.sub(r"[^\w.+-]+|^\.", "_", study.name)) if out is None else out)
    store.make()
    record_study(store, study)
    return store


def shard(cells: Sequence[Cell], number: int, count: int) -> list[Cell]:
    """Part `number` of `count`, from 0. Every part gets an even share of each task, and so about the same time."""
    return [cell for own in by_task(cells) for cell in own][number::count]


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


def execute(study: Study, store: Store, cells: Sequence[Cell]) -> list[Cell]:
    """Bring these cells to an end, and return those that failed."""
    todo = unsettled(store, cells)
    say(f"{study.name}: {len(todo)} of {len(cells)} cells to run on {describe_devices()}, in {store.root}")
    return run_cells(study.execution, store, {cell: config_of(study, cell) for cell in todo})


def run_cells(execution: Execution, store: Store, configs: Mapping[Cell, dict[str, Any]]) -> list[Cell]:
    """Train these cells, each stored with its config.json, and return those that failed."""
    with Progress(sum(_cost(cell) * cell.settings.rounds for cell in configs)) as progress, _noticing_ctrl_c() as stop:
        try:
            return _Runner(execution, store, progress, stop, configs).run()
        finally:
            store.flush()


def outcome(cell: Cell, summary: dict[str, Any], store: Store) -> str:
    """One line about a cell that has ended."""
    if summary["status"] == "done":
        return f"{cell}: accuracy {summary['metrics']['accuracy']:.3f}"
    log = f"; see {store.cell(cell.id).path / LOG}" if summary["status"] == "failed" else ""
    return f"{cell}: {summary['status']}: {summary['error']}{log}"


def _cost(cell: Cell) -> float:
    """A round's work, roughly, for the estimate of the time left."""
    clients = cell.settings.clients
    examples = cell.source.info.num_train * clients.per_round / clients.total * clients.epochs
    return examples * cell.network.activation_bytes(1)


@contextlib.contextmanager
def _noticing_ctrl_c() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into `KeyboardInterrupt`, and also set a flag, since a finaliser may swallow it."""
    stopped = threading.Event()

    def handle(number: int, frame: Any) -> None:
        stopped.set()
        raise KeyboardInterrupt

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in ((signal.SIGINT, signal.SIGTERM) if main else ())}
    try:
        yield stopped
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


class _Runner:
    def __init__(
        self,
        execution: Execution,
        store: Store,
        progress: Progress,
        stopped: threading.Event,
        configs: Mapping[Cell, dict[str, Any]],
    ) -> None:
        self.execution, self.store, self.progress, self.stopped = execution, store, progress, stopped
        self.configs, self.total = configs, len(configs)
        self.open = dict.fromkeys(configs, 0)
        """Cells that have not ended, each with the rounds of it that the progress bar has counted."""
        self.failed: list[Cell] = []

    def run(self) -> list[Cell]:
        while self.open:
            tasks = by_task(self.open)
            for cells in tasks:
                self._run_task(cells)
                if len(tasks) > 2:
                    jax.clear_caches()  # or memory would grow with every task's compiled programs
                return_freed_memory()
            if self.open:
                self.progress.note(f"Waiting for {len(self.open)} cells that another run holds.", always=True)
            while self.open and all(self.store.cell(cell.id).running for cell in self.open):
                time.sleep(POLL_SECONDS)
        return self.failed

    def _run_task(self, cells: list[Cell]) -> None:
        queue, allocation = list(cells), allocate(self.execution, cells)
        while queue:
            trainer = allocation.trainer(cells[0])
            try:
                while queue:
                    self._run_group(queue, trainer, allocation)
            except OutOfMemory:
                smaller = allocation.smaller()
                assert smaller is not None
                self.progress.note(
                    f"Out of memory with {allocation.lanes} lanes and {allocation.cells} cells at once; "
                    f"going on with {smaller.lanes} lanes and {smaller.cells}.",
                    always=True,
                )
                allocation, queue = smaller, [cell for cell in cells if cell in self.open]
            del trainer

    def _run_group(self, queue: list[Cell], trainer: Trainer, allocation: Allocation) -> None:
        """Take as many cells from the queue as train together, and train them."""
        environment = {
            **provenance.software(),
            "device": trainer.task.home.device_kind,
            "execution": allocation.record(),
            "jax_settings": jax_settings(),
        }
        attempts: list[Attempt] = []
        with contextlib.ExitStack() as claims:
            while queue and len(attempts) < allocation.cells:
                cell = queue.pop(0)
                attempt = Attempt.claim(cell, self.store.cell(cell.id))
                if attempt is None:
                    continue
                claims.callback(attempt.release)
                if attempt.folder.settled():
                    self._ended(cell, attempt.folder.summary())
                    attempt.release()
                    continue
                with contextlib.suppress(LeaseLost):
                    attempt.begin(self.configs[cell], environment)
                    attempts.append(attempt)

            def make(cell: Cell) -> Simulation:
                return Simulation(learned.equipped(cell, allocation, self.store.root, self.progress), trainer.task)

            seconds, can_shrink = self.execution.checkpoint_seconds, allocation.smaller() is not None
            Group(trainer, make, seconds, can_shrink, self._advanced, self._ended).run(attempts)

    def _advanced(self, cell: Cell, round: int) -> None:
        if self.stopped.is_set():
            raise KeyboardInterrupt
        if cell in self.open:
            self.progress.skip(_cost(cell) * (round - self.open[cell] - 1))
            self.open[cell] = round
            doing = f"cell {self.total - len(self.open) + 1}/{self.total}, round {round}/{cell.settings.rounds}"
            self.progress.advance(_cost(cell), doing)

    def _ended(self, cell: Cell, summary: dict[str, Any] | None) -> None:
        if summary is None:
            warnings.warn(f"Another run took over cell {cell.id}.", stacklevel=2)
            return
        self.progress.skip(_cost(cell) * (cell.settings.rounds - self.open.pop(cell)))
        if failed := summary["status"] == "failed":
            self.failed.append(cell)
        self.progress.note(f"[{self.total - len(self.open)}/{self.total}] {outcome(cell, summary, self.store)}", failed)
