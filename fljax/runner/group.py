"""Training cells of one task together. Each keeps its own result, checkpoints and failure."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from fljax.engine.lanes import Job, Trainer
from fljax.engine.simulation import Simulation
from fljax.results.lease import LeaseLost
from fljax.runner.attempt import Attempt
from fljax.study.cells import Cell
from fljax.study.execution import out_of_memory


class OutOfMemory(Exception):
    """The group does not fit. Its cells are checkpointed, and can go on with fewer lanes."""


@dataclass(eq=False)
class Member:
    attempt: Attempt
    simulation: Simulation | None = None
    writing: Future[None] | None = None


@dataclass
class Group:
    """Cells that share a trainer's lanes, round by round.

    Attributes:
        make: Builds a cell's simulation.
        can_shrink: Whether running out of memory is worth another try, and so is no cell's failure.
        on_round: Told of each round done; it may raise `KeyboardInterrupt`.
        on_end: Told of each cell's summary, or None if another run took the cell.
    """

    trainer: Trainer
    make: Callable[[Cell], Simulation]
    checkpoint_seconds: float
    can_shrink: bool
    on_round: Callable[[Cell, int], None]
    on_end: Callable[[Cell, dict[str, Any] | None], None]

    def run(self, attempts: Sequence[Attempt]) -> None:
        self._members = [Member(attempt) for attempt in attempts]
        with ThreadPoolExecutor(1) as self._writer:
            try:
                self._train()
            except (KeyboardInterrupt, OutOfMemory) as stop:
                for member in [member for member in self._members if not member.attempt.sealed]:
                    with contextlib.suppress(Exception):  # the earlier checkpoint then stands
                        self._checkpoint(member)
                        self._wait(member)
                    with contextlib.suppress(LeaseLost):
                        member.attempt.end("out of memory" if isinstance(stop, OutOfMemory) else "interrupted")
                raise

    def _train(self) -> None:
        for member in list(self._members):
            with self._isolated(member):
                simulation = self.make(member.attempt.cell)
                member.attempt.restore(simulation)
                member.simulation = simulation
        saved = time.monotonic()
        while self._members:
            self._round()
            due = time.monotonic() - saved >= self.checkpoint_seconds
            for member, simulation in self._running():
                with self._isolated(member):
                    simulation.read(spare=0 if due or simulation.finished else 1)
                    if simulation.finished:
                        self._wait(member)
                        self._leave(member, member.attempt.finish(simulation))
                    elif due:
                        self._checkpoint(member)
            saved = time.monotonic() if due else saved

    def _running(self) -> list[tuple[Member, Simulation]]:
        return [(member, member.simulation) for member in self._members if member.simulation]

    def _round(self) -> None:
        jobs: dict[Member, list[Job]] = {}
        for member, simulation in self._running():
            with self._isolated(member):
                jobs[member] = simulation.jobs()
        with self._isolated(*jobs):
            trained = self.trainer.train([job for own in jobs.values() for job in own])
        for member, simulation in self._running():
            own, trained = trained[: len(jobs[member])], trained[len(jobs[member]) :]
            with self._isolated(member):
                simulation.finish_round(jobs[member], own)
            self.on_round(member.attempt.cell, simulation.state.round)

    def _checkpoint(self, member: Member) -> None:
        """Hand the state to the writing thread. Its arrays never change, so training need not wait."""
        self._wait(member)
        if simulation := member.simulation:
            simulation.read()
            if simulation.state.round and not simulation.finished:
                arguments = simulation.state, list(simulation.history)
                member.writing = self._writer.submit(member.attempt.checkpoint, *arguments)

    def _wait(self, member: Member) -> None:
        writing, member.writing = member.writing, None
        if writing:
            writing.result()

    def _leave(self, member: Member, summary: dict[str, Any] | None) -> None:
        self._members.remove(member)
        member.attempt.release()
        self.on_end(member.attempt.cell, summary)

    @contextlib.contextmanager
    def _isolated(self, *members: Member) -> Iterator[None]:
        """An error in the block fails these cells and no others. Trouble with the result folder stops the run."""
        try:
            yield
        except LeaseLost:
            for member in members:
                self._leave(member, None)
        except Exception as error:
            if isinstance(error, OSError) and any(str(m.attempt.folder.path) in str(error.filename) for m in members):
                raise
            if self.can_shrink and out_of_memory(error):
                raise OutOfMemory from error
            for member in members:
                with contextlib.suppress(Exception):
                    self._wait(member)
                try:
                    summary = member.attempt.fail(error, member.simulation.history if member.simulation else [])
                except LeaseLost:
                    summary = None
                self._leave(member, summary)
