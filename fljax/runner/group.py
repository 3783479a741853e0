"""Training claimed cells together. Each keeps its own result, checkpoints and failure."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax

from fljax.engine.federation import Federation, unstacked
from fljax.engine.local.loops import Lanes
from fljax.memory_limits import out_of_memory
from fljax.results.lease import LeaseLost
from fljax.runner.attempt import Attempt, Summary
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.study.cells import Cell


class OutOfMemory(Exception):
    """The group does not fit. Its cells are checkpointed, and can go on with fewer lanes."""


class SharedFailure(Exception):
    """Work that several cells share has failed. They are checkpointed, and go on alone to show whose fault it is."""


@dataclass(eq=False)
class _Member:
    attempt: Attempt
    trajectory: Trajectory | None = None
    writing: Future[None] | None = None


@dataclass
class Group:
    """Cells that share lanes, round by round.

    Attributes:
        federate: Makes a cell's federation, and raises if the cell's own functions do.
        can_shrink: Whether running out of memory is worth another try, and so is no cell's failure.
        on_resume: Told of the rounds that a cell has when it joins.
        on_round: Told of the rounds that all cells have done; it may raise `KeyboardInterrupt`.
        on_end: Told of each cell's summary, or None if another run took the cell.
    """

    lanes: Lanes
    federate: Callable[[Cell], Federation]
    checkpoint_seconds: float
    can_shrink: bool
    on_resume: Callable[[Cell, int], None]
    on_round: Callable[[dict[Cell, int]], None]
    on_end: Callable[[Cell, Summary | None], None]

    def rounds(self, attempts: Sequence[Attempt]) -> Iterator[Lockstep]:
        """Train the cells, pausing while the device has each round. Closing it early checkpoints them."""
        self._members = [_Member(attempt) for attempt in attempts]
        self._lockstep: Lockstep | None = None
        with ThreadPoolExecutor(1) as self._writer:
            try:
                yield from self._train()
            except (KeyboardInterrupt, GeneratorExit, OutOfMemory, SharedFailure) as stop:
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
                member.trajectory = trajectory = member.attempt.resume(self.federate(member.attempt.cell))
                self.on_resume(member.attempt.cell, len(trajectory.history))
                if trajectory.ended:  # its predecessor had all of its rounds
                    alone = Lockstep(self.lanes, [trajectory])
                    trajectory.final = unstacked(alone.evaluate()[0], 0)
                    self._finish(member, trajectory, alone)
        if not self._members:
            return
        self._together = list(self._members)
        with self._shared():
            self._lockstep = lockstep = Lockstep(self.lanes, [trajectory for _, trajectory in self._running()])
        saved = time.monotonic()
        while self._members:
            due = time.monotonic() - saved >= self.checkpoint_seconds
            with self._shared():
                lockstep.advance()
            yield lockstep
            if self._members:
                with self._shared():
                    lockstep.read(spare=0 if due else 1)
            self.on_round({member.attempt.cell: len(trajectory.history) for member, trajectory in self._running()})
            for member, trajectory in self._running():
                if trajectory.ended or due:
                    with self._isolated(member):
                        self._finish(member, trajectory, lockstep) if trajectory.ended else self._checkpoint(member)
            saved = time.monotonic() if due else saved

    def _running(self) -> list[tuple[_Member, Trajectory]]:
        return [(member, member.trajectory) for member in self._members if member.trajectory]

    def _finish(self, member: _Member, trajectory: Trajectory, lockstep: Lockstep) -> None:
        self._wait(member)
        self._leave(member, member.attempt.finish(trajectory, lockstep.state_of(trajectory)))

    def _checkpoint(self, member: _Member) -> None:
        """Hand the state to the writing thread. Training need not wait, unless it would change the state in place."""
        self._wait(member)
        if self._lockstep and (trajectory := member.trajectory):
            self._lockstep.read()
            if trajectory.history and not trajectory.ended:
                state = self._lockstep.state_of(trajectory)
                if state.round == len(trajectory.history):
                    member.writing = self._writer.submit(member.attempt.checkpoint, state, list(trajectory.history))
                if jax.tree.leaves(state.algorithm):
                    self._wait(member)

    def _wait(self, member: _Member) -> None:
        writing, member.writing = member.writing, None
        if writing:
            writing.result()

    def _leave(self, member: _Member, summary: Summary | None) -> None:
        self._members.remove(member)
        if member.trajectory:
            member.trajectory.abandoned = True
        member.attempt.release()
        self.on_end(member.attempt.cell, summary)

    def _fail(self, member: _Member, error: Exception) -> None:
        with contextlib.suppress(OSError, LeaseLost):
            self._wait(member)
        try:
            summary = member.attempt.fail(error, member.trajectory.history if member.trajectory else [])
        except LeaseLost:
            summary = None
        self._leave(member, summary)

    @contextlib.contextmanager
    def _isolated(self, member: _Member) -> Iterator[None]:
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
