"""One process's work on a list of cells: tasks in turn, groups side by side, and what to do when one must stop."""

import contextlib
import functools
import signal
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from types import FrameType

import jax

from fljax import malloc
from fljax.backend import make_room_for_programs
from fljax.engine.federation import Federation, federate
from fljax.engine.local.loops import Lanes
from fljax.engine.rehearsal import rehearse
from fljax.engine.task import Task
from fljax.results import provenance
from fljax.results.attempt import Attempt
from fljax.results.history import Record
from fljax.results.lease import LeaseLost
from fljax.results.store import LOG, Document, Store
from fljax.runner.allocation import Allocation, by_task
from fljax.runner.calibration import calibrated
from fljax.runner.costs import cell_cost, round_cost
from fljax.runner.fitted.preparing import prepared
from fljax.runner.group import Group, Member, OutOfMemory, SharedFailure
from fljax.runner.lockstep import Lockstep
from fljax.runner.progress import Progress
from fljax.runner.reuse.predecessor import inherit
from fljax.runner.reuse.prefix import started
from fljax.runner.watching import Watcher
from fljax.runner.work import Work, recorded_conv
from fljax.study.cells import Cell, jax_settings
from fljax.study.execution import Execution
from fljax.study.flat import RESULT

POLL_SECONDS = 1.0
Rounds = Generator[Lockstep, None, None]


def run_cells(
    execution: Execution,
    store: Store,
    work: Mapping[Cell, Work],
    later: Sequence[Cell] = (),
    watcher: Watcher | None = None,
) -> list[Cell]:
    """Train these cells, and return those that failed.

    The estimate of the time left also covers the cells that will be trained `later`.
    """
    with Progress(sum(map(cell_cost, [*work, *later]))) as progress, _noticing_ctrl_c() as stop:
        try:
            return _Session(execution, store, progress, stop, work, watcher).run()
        finally:
            store.flush()


def outcome(cell: Cell, summary: Document, store: Store) -> str:
    """One line about a cell that has ended."""
    if summary["status"] == "done":
        metric = (
            cell.criterion.column
            if cell.tuned and cell.role != RESULT
            else "rmse"
            if cell.source.info.regression
            else "accuracy"
        )
        return f"{cell}: {metric} {summary['metrics'][metric]:.3f}"
    log = f"; see {store.cell(cell.id).path / LOG}" if summary["status"] == "failed" else ""
    return f"{cell}: {summary['status']}: {summary['error']}{log}"


@contextlib.contextmanager
def _noticing_ctrl_c() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into `KeyboardInterrupt`, and also set a flag, since a finaliser may swallow it."""
    stopped = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        stopped.set()
        raise KeyboardInterrupt

    main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in ((signal.SIGINT, signal.SIGTERM) if main else ())}
    try:
        yield stopped
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _side_by_side(places: Sequence[Rounds]) -> None:
    """Resume only those whose devices need more work, so that the host never waits for one while another idles."""
    with contextlib.ExitStack() as stack:
        paused: dict[Rounds, Lockstep | None] = {stack.enter_context(contextlib.closing(one)): None for one in places}
        while paused:
            ready = [
                one for one, lockstep in paused.items() if len(paused) == 1 or not lockstep or lockstep.backlog < 2
            ]
            if not ready:
                time.sleep(0.002)
            for one in ready:
                paused[one] = next(one, None)
                if paused[one] is None:
                    del paused[one]


class _Session:
    def __init__(
        self,
        execution: Execution,
        store: Store,
        progress: Progress,
        stopped: threading.Event,
        work: Mapping[Cell, Work],
        watcher: Watcher | None,
    ) -> None:
        self.watcher = watcher
        self.execution, self.store, self.progress, self.stopped = execution, store, progress, stopped
        self.work, self.costs = work, {cell: round_cost(cell) for cell in work}
        self.open = dict.fromkeys(work, 0)
        """Cells that have not ended, each with the rounds of it that the progress bar has counted."""
        self.alone: set[Cell] = set()
        """Cells whose group has failed."""
        self.failed: list[Cell] = []

    def run(self) -> list[Cell]:
        while self.open:
            tasks = by_task(self.open)
            for cells in tasks:
                by_conv = defaultdict(list)
                for cell in cells:
                    by_conv[recorded_conv(self.store, cell, self.work[cell])].append(cell)
                for conv, own in by_conv.items():
                    self._run_task(own, calibrated(self.execution, own, conv))
                if len(tasks) > 2:
                    jax.clear_caches()  # or memory would grow with every task's compiled programs
                malloc.return_freed_memory()
            if self.open:
                self.progress.note(f"Waiting for {len(self.open)} cells that another run holds.", always=True)
            while self.open and all(self.store.cell(cell.id).running for cell in self.open):
                time.sleep(POLL_SECONDS)
        return self.failed

    def _run_task(self, cells: list[Cell], allocation: Allocation) -> None:
        while queue := [cell for cell in cells if cell in self.open]:
            try:
                return _side_by_side([self._groups(queue, allocation, n) for n in range(len(allocation.places))])
            except OutOfMemory:
                smaller = allocation.smaller()
            assert smaller is not None
            self.progress.note(
                f"Out of memory with {allocation.lanes * len(allocation.places)} lanes and {allocation.cells} cells in "
                f"a group; going on with {smaller.lanes * len(smaller.places)} lanes and {smaller.cells}.",
                always=True,
            )
            allocation = smaller

    def _groups(self, queue: list[Cell], allocation: Allocation, place: int) -> Rounds:
        """Train groups from the queue in one of the allocation's places, until it is empty."""
        if not queue:
            return
        task, lanes = allocation.place(queue[0], place)
        environment = {
            **provenance.software(),
            "jax_settings": jax_settings(),
            "device": lanes.devices[0].device_kind,
            "execution": allocation.record(),
        }
        can_shrink = allocation.smaller() is not None
        make = functools.partial(self._federate, allocation, task, lanes)
        while queue:
            make_room_for_programs()
            try:
                with contextlib.ExitStack() as claims:
                    members = self._claim(queue, allocation.cells, environment, claims)
                    told = self._resumed, self._advanced, self._ended
                    yield from Group(lanes, make, self.execution, can_shrink, *told).rounds(members)
            except SharedFailure as failure:
                suspects = [member.cell for member in members if member.cell in self.open]
                self.alone.update(suspects)
                queue[:0] = suspects
                cause = type(failure.__cause__).__name__
                self.progress.note(f"{cause} in a group of {len(suspects)} cells; each goes on alone.", always=True)

    def _claim(self, queue: list[Cell], most: int, environment: Document, claims: contextlib.ExitStack) -> list[Member]:
        """Take as many cells from the queue as train together, and begin them. Another run may have taken one."""
        members: list[Member] = []
        while queue and len(members) < most and not (members and self.alone & {members[0].cell, queue[0]}):
            cell = queue.pop(0)
            if (claim := self.store.cell(cell.id).claim()) is None:
                continue
            claims.callback(claim.release)
            if claim.folder.settled():
                self._ended(cell, claim.folder.summary())
                claim.release()
                continue
            attempt = Attempt(claim, cell.source.dataset.digest, cell.source.dataset.val_digest)
            config, earlier = self.work[cell]
            with contextlib.suppress(LeaseLost):
                start = attempt.recover() or (inherit(cell, self.store.cell(earlier)) if earlier else None)
                attempt.begin(config, environment, start, str(cell))
                members.append(Member(cell, attempt, start))
        return members

    def _federate(self, allocation: Allocation, task: Task, lanes: Lanes, cell: Cell) -> Federation:
        settings = prepared(cell, allocation, self.store.root, self.progress)
        federation = federate(settings, cell.source.dataset, task, lanes)
        rehearse(task, federation.structure, federation.options)
        return started(federation, cell, self.store, self.execution, self.progress)

    def _counted(self, cell: Cell, round: int) -> float:
        """The work of the cell's rounds up to this one that the progress bar has not counted yet."""
        before, self.open[cell] = self.open[cell], max(round, self.open[cell])
        return self.costs[cell] * (self.open[cell] - before)

    def _resumed(self, cell: Cell, round: int) -> None:
        self.progress.skip(self._counted(cell, round))

    def _advanced(self, histories: Mapping[Cell, list[Record]]) -> None:
        """A group's cells count at once, or the first would seem to have taken the time of all."""
        if self.stopped.is_set():
            raise KeyboardInterrupt
        rounds = {cell: len(history) for cell, history in histories.items()}
        if self.watcher:
            for cell, history in histories.items():
                self.watcher.report(cell, history[self.open[cell] :])
        if work := sum(self._counted(cell, round) for cell, round in rounds.items()):
            (cell, round), total = next(iter(rounds.items())), len(self.work)
            self.progress.advance(
                work, f"cell {total - len(self.open) + 1}/{total}, round {round}/{cell.settings.rounds}"
            )

    def _ended(self, cell: Cell, summary: Document | None) -> None:
        if summary is None:
            warnings.warn(f"Another run took over cell {cell.id}.", stacklevel=2)
            return
        self.progress.skip(self.costs[cell] * (cell.settings.rounds - self.open.pop(cell)))
        if failed := summary["status"] == "failed":
            self.failed.append(cell)
        total = len(self.work)
        self.progress.note(f"[{total - len(self.open)}/{total}] {outcome(cell, summary, self.store)}", failed)
