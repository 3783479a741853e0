"""Training claimed cells together. Each keeps its own result, checkpoints and failure."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from fljax.engine.checkpoint import from_arrays, to_arrays
from fljax.engine.federation import Federation
from fljax.engine.local.loops import Lanes
from fljax.memory_limits import out_of_memory
from fljax.results.attempt import Attempt, Checkpoint
from fljax.results.history import Record
from fljax.results.lease import LeaseLost
from fljax.results.store import CLIENTS, Document
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.outputs import clients_table, final_files, with_spending
from fljax.runner.watching import Stopped
from fljax.study.cells import Cell
from fljax.study.execution import Execution


class OutOfMemory(Exception):
    """The group does not fit. Its cells are checkpointed, and can go on with fewer lanes."""


class SharedFailure(Exception):
    """Work that several cells share has failed. They are checkpointed, and go on alone to show whose fault it is."""


@dataclass(eq=False)
class Member:
    """A claimed cell."""

    cell: Cell
    attempt: Attempt
    start: Checkpoint | None
    trajectory: Trajectory | None = None
    writing: Future[None] | None = None


@dataclass
class Group:
    """Cells that share lanes, round by round.

    Attributes:
        federate: Makes a cell's federation, and raises if the cell's own functions do.
        can_shrink: Whether running out of memory is worth another try, and so is no cell's failure.
        on_resume: Told of the rounds that a cell has when it joins.
        on_round: Told of all cells' histories so far. It may raise `KeyboardInterrupt` or `Stopped`.
        on_end: Told of each cell's summary, or None if another run took the cell.
    """

    lanes: Lanes
    federate: Callable[[Cell], Federation]
    execution: Execution
    can_shrink: bool
    on_resume: Callable[[Cell, int], None]
    on_round: Callable[[dict[Cell, list[Record]]], None]
    on_end: Callable[[Cell, Document | None], None]

    def rounds(self, members: Sequence[Member]) -> Iterator[Lockstep]:
        """Train the cells, pausing while the device has each round. Closing it early checkpoints them."""
        self._members = list(members)
        self._lockstep: Lockstep | None = None
        with ThreadPoolExecutor(1) as self._writer:
            try:
                yield from self._train()
            except (KeyboardInterrupt, GeneratorExit, OutOfMemory, SharedFailure, Stopped) as stop:
                for member in [member for member in self._members if not member.attempt.sealed]:
                    with contextlib.suppress(OSError, MemoryError, RuntimeError, ValueError, LeaseLost):
                        self._checkpoint(member)  # if the state or the disk is spoilt, the earlier one stands
                        self._wait(member)
                    with contextlib.suppress(LeaseLost):
                        member.attempt.end("out of memory" if isinstance(stop, OutOfMemory) else "interrupted")
                raise

    def _train(self) -> Iterator[Lockstep]:
        for member in list(self._members):
            with self._isolated(member):
                member.trajectory = trajectory = self._resumed(member)
                self.on_resume(member.cell, len(trajectory.history))
                if trajectory.ended:  # its predecessor had all of its rounds
                    alone = Lockstep(self.lanes, [trajectory])
                    [trajectory.final] = alone.evaluate()
                    self._finish(member, trajectory, alone)
        if not self._members:
            return
        self._together = list(self._members)
        with self._shared():
            self._lockstep = lockstep = Lockstep(self.lanes, [trajectory for _, trajectory in self._running()])
        saved = time.monotonic()
        while self._members:
            due = time.monotonic() - saved >= self.execution.checkpoint_seconds
            with self._shared():
                lockstep.advance()
            yield lockstep
            if self._members:
                with self._shared():
                    lockstep.read(spare=0 if due else 1)
            self.on_round({member.cell: trajectory.history for member, trajectory in self._running()})
            for member, trajectory in self._running():
                if trajectory.ended or due:
                    with self._isolated(member):
                        self._finish(member, trajectory, lockstep) if trajectory.ended else self._checkpoint(member)
            saved = time.monotonic() if due else saved

    def _resumed(self, member: Member) -> Trajectory:
        """The cell's course from where its checkpoint left it."""
        trajectory = Trajectory(self.federate(member.cell), member.cell.settings.rounds)
        if start := member.start:
            trajectory.start = from_arrays(start.arrays, trajectory.federation.first_state())
            trajectory.history, member.start = start.history, None
        member.attempt.write(CLIENTS, clients_table(member.cell))
        return trajectory

    def _running(self) -> list[tuple[Member, Trajectory]]:
        return [(member, member.trajectory) for member in self._members if member.trajectory]

    def _finish(self, member: Member, trajectory: Trajectory, lockstep: Lockstep) -> None:
        self._wait(member)
        if trajectory.divergence:
            return self._leave(member, member.attempt.diverge(trajectory.history, trajectory.divergence))
        files = final_files(member.cell, trajectory, lockstep.state_of(trajectory), self.execution)
        self._leave(member, member.attempt.finish(with_spending(member.cell, trajectory.history), files))

    def _checkpoint(self, member: Member) -> None:
        """Hand the state to the writing thread. Training need not wait, unless it would change the state in place."""
        self._wait(member)
        if self._lockstep and (trajectory := member.trajectory):
            self._lockstep.read()
            if trajectory.history and not trajectory.ended:
                state = self._lockstep.state_of(trajectory)
                if state.round == len(trajectory.history):
                    saved = to_arrays(state), list(trajectory.history)
                    member.writing = self._writer.submit(member.attempt.checkpoint, *saved)
                if state.clients:
                    self._wait(member)

    def _wait(self, member: Member) -> None:
        writing, member.writing = member.writing, None
        if writing:
            writing.result()

    def _leave(self, member: Member, summary: Document | None) -> None:
        self._members.remove(member)
        if member.trajectory:
            member.trajectory.abandoned = True
        member.attempt.release()
        self.on_end(member.cell, summary)

    def _fail(self, member: Member, error: Exception) -> None:
        with contextlib.suppress(OSError, LeaseLost):
            self._wait(member)
        try:
            summary = member.attempt.fail(error, member.trajectory.history if member.trajectory else [])
        except LeaseLost:
            summary = None
        self._leave(member, summary)

    @contextlib.contextmanager
    def _isolated(self, member: Member) -> Iterator[None]:
        """An error in the block fails this cell and no other. Trouble with the result folder stops the run."""
        try:
            yield
        except LeaseLost:
            self._leave(member, None)
        except Exception as error:  # from the cell's rule, attack or model, which may be a user's
            if isinstance(error, OSError) and str(member.attempt.folder.path) in str(error.filename):
                raise
            if self.can_shrink and out_of_memory(error):
                raise OutOfMemory from error
            self._fail(member, error)

    @contextlib.contextmanager
    def _shared(self) -> Iterator[None]:
        """A program that fails spoils all that follows it on the device, so only a lone cell can be blamed."""
        if len(self._together) == 1:
            with self._isolated(*self._together):
                yield
            return
        try:
            yield
        except Exception as error:  # from any cell's rule, attack or model, which may be a user's
            raise (OutOfMemory if out_of_memory(error) else SharedFailure) from error
