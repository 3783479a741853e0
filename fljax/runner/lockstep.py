"""Cells that go through their rounds together on shared lanes, with the host a round ahead of the device."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from fljax.engine import teams
from fljax.engine.federation import Federation, planner_of
from fljax.engine.local.jobs import Jobs
from fljax.engine.local.loops import Lanes
from fljax.engine.planning.plan import Plan
from fljax.engine.planning.timetable import Timetable
from fljax.engine.round import Round, State
from fljax.engine.stacking import stacked, unstacked
from fljax.engine.stages.evaluate import DETAILS
from fljax.engine.task import Task
from fljax.results.history import Record
from fljax.tree import PyTree

SHARES = ("accuracy", "worst_client_accuracy", "asr", "ttlr", "asr_unattacked", "val_accuracy")
"""Ratios of counts. Six decimals hold them, and drop the error of a float32 division."""
HEALTH = {
    "model_finite": "the model is not finite",
    "variances_positive": "a batch-norm variance is negative",
    "honest_alive": "every honest update is invalid",
    "outputs_finite": "the test outputs are not finite",
}


def _decimal(array: PyTree) -> np.ndarray:
    """A float32 becomes the shortest decimal that identifies it: 0.784, not 0.7839999794960022."""
    array = np.asarray(array)
    return array.astype(str).astype(float) if array.dtype == np.float32 else array


def records_of(ended: Round) -> list[Record]:
    """What a team's round has recorded, as Python values for each cell. This waits for the device."""
    columns = Round(logged=jax.tree.map(np.asarray, ended.logged)).diagnostics()
    values = {name: _decimal(column).tolist() for name, column in columns.items()}
    rounded = {name: [round(share, 6) for share in values[name]] for name in SHARES if name in values}
    return [dict(zip(values, cell, strict=True)) for cell in zip(*(values | rounded).values(), strict=True)]


@dataclass(eq=False)
class Trajectory:
    """One cell's course so far."""

    federation: Federation
    rounds: int
    history: list[Record] = field(default_factory=list)
    start: State | None = None
    """The state after `history`, if that is not empty. It is dropped once it is on the device."""
    divergence: str | None = None
    final: Record | None = None
    """All of the last evaluation, once the cell is done."""
    abandoned: bool = False

    @property
    def ended(self) -> bool:
        return self.abandoned or self.divergence is not None or len(self.history) >= self.rounds

    def add(self, diagnostics: Record, measured: Record) -> None:
        """The next round. A cell that has diverged keeps no metric of it."""
        number, found = len(self.history) + 1, diagnostics | measured
        if faults := [fault for check, fault in HEALTH.items() if not found.get(check, True)]:
            self.divergence, found = f"{faults[0]} in round {number}", diagnostics
        elif number == self.rounds:
            self.final = measured
        self.history.append(
            {"round": number} | {k: v for k, v in found.items() if k not in HEALTH and k not in DETAILS}
        )


@dataclass(eq=False)
class _Members:
    """A team's cells, and its rounds that the host has not read yet."""

    cells: list[Trajectory]
    team: teams.Team
    round: int
    unread: deque[tuple[Round, Round]] = field(default_factory=deque)

    @property
    def running(self) -> bool:
        return self.round < self.cells[0].rounds and not all(cell.ended for cell in self.cells)

    def read(self) -> None:
        """Move the oldest unread round into the histories."""
        number = self.round - len(self.unread) + 1
        diagnostics, measured = map(records_of, self.unread[0])
        for index, cell in enumerate(self.cells):
            if not cell.ended and len(cell.history) < number:
                cell.add(diagnostics[index], measured[index] if measured else {})
        self.unread.popleft()


class Lockstep:
    """Cells of one task, whose rounds have the same number of clients. Only `read` waits for the device."""

    def __init__(self, lanes: Lanes, trajectories: Sequence[Trajectory]) -> None:
        self._lanes, self._task = lanes, lanes.everywhere(trajectories[0].federation.task)
        self._home = lanes.at_home(self._task)
        alike = defaultdict(list)
        for one in trajectories:
            arrays = one.federation.chain, one.start or one.federation.first_state()
            (leaves, structure), one.start = jax.tree.flatten(arrays), None
            cadence = len(one.history), one.rounds, one.federation.structure.eval.every
            alike[structure, tuple(map(np.shape, leaves)), cadence].append((one, arrays))
        self._teams = []
        for pairs in alike.values():
            cells = [cell for cell, _ in pairs]
            team = teams.Team(*jax.device_put(stacked([arrays for _, arrays in pairs]), lanes.devices[0]))
            self._teams.append(_Members(cells, team, len(cells[0].history)))
        self._planner = planner_of([cell.federation for members in self._teams for cell in members.cells], lanes)

    @property
    def running(self) -> bool:
        return any(members.running for members in self._teams)

    @property
    def backlog(self) -> int:
        """How many rounds the device has been given and has not finished."""
        return max(sum(not jax.tree.leaves(round)[-1].is_ready() for round, _ in team.unread) for team in self._teams)

    def _next(self) -> tuple[list[teams.Team], Plan]:
        rounds = [m.round + 1 if m.running and not cell.ended else None for m in self._teams for cell in m.cells]
        return [members.team._replace(running=members.running) for members in self._teams], self._planner.plan(rounds)

    def next_training(self) -> tuple[Task, Jobs, tuple[Timetable, ...]]:
        """What the lanes would be given in the next round."""
        everyone, plan = self._next()
        return self._task, self._lanes.everywhere(teams.first_jobs(self._home, everyone, plan)), plan.timetables

    def advance(self) -> list[Round]:
        """Give the device the next round of every running cell, and return each team's."""
        rounds = teams.one_round(self._lanes, self._task, *self._next())
        for members, round in zip(self._teams, rounds, strict=True):
            if members.running:
                number, first = members.round + 1, members.cells[0]
                team = members.team._replace(state=teams.state_after(round))
                due = number % first.federation.structure.eval.every == 0 or number == first.rounds
                logged = (
                    Round(logged=round.logged),
                    Round(logged=teams.evaluate(self._home, team).logged if due else ()),
                )
                # In one statement, since Ctrl-C between these would leave a state without its round.
                members.team, members.round, _ = team, number, members.unread.append(logged)  # type: ignore[func-returns-value]
        return rounds

    def read(self, spare: int = 0) -> None:
        """Bring the histories up to date, but for `spare` rounds, which keep the device busy while the host waits."""
        for members in self._teams:
            while len(members.unread) > (spare if spare and members.running else 0):
                members.read()

    def rounds(self) -> Iterator[None]:
        """Go to the end, and pause after each round."""
        while self.running:
            self.advance()
            self.read()
            yield

    def evaluate(self) -> list[Record]:
        """Measure every cell's model as it stands."""
        return [record for members in self._teams for record in records_of(teams.evaluate(self._home, members.team))]

    def state_of(self, trajectory: Trajectory) -> State:
        """A cell's latest state, on the host."""
        members = next(members for members in self._teams if trajectory in members.cells)
        return unstacked(members.team.state, members.cells.index(trajectory))
