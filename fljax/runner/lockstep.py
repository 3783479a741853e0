"""Cells that go through their rounds together on shared lanes: the loop around the engine's pure stages."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from fljax.engine import round as stages
from fljax.engine.evaluation import Measured
from fljax.engine.federation import Federation, stacked, unstacked
from fljax.engine.local.client import Starts
from fljax.engine.local.loops import Lanes
from fljax.engine.parties import Parties, State
from fljax.engine.planning.plan import Plan, Planner
from fljax.engine.planning.timetable import Timetable
from fljax.engine.server import Received
from fljax.engine.task import Task
from fljax.tree import PyTree

Record = dict[str, PyTree]
"""One round's numbers, as plain Python values. What was not measured is absent."""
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


def plain(array: np.ndarray) -> list:
    """Python values."""
    return _decimal(array).tolist()


@dataclass(eq=False)
class Trajectory:
    """One cell's course so far."""

    federation: Federation
    rounds: int
    history: list[Record] = field(default_factory=list)
    start: State | None = None
    """The state after `history`, if that is not empty. It is dropped once it is on the device."""
    divergence: str | None = None
    final: Measured | None = None
    abandoned: bool = False

    @property
    def ended(self) -> bool:
        return self.abandoned or self.divergence is not None or len(self.history) >= self.rounds


@dataclass(eq=False)
class _Team:
    """Cells that take each stage in one launch. One that has ended keeps its place, so that nothing compiles again."""

    members: list[Trajectory]
    parties: Parties
    state: State
    round: int
    unread: deque[tuple[stages.Logged, Measured | None]] = field(default_factory=deque)

    @property
    def running(self) -> bool:
        return self.round < self.members[0].rounds and not all(member.ended for member in self.members)

    def read(self) -> None:
        """Move the oldest unread round into the histories, waiting for the device if need be."""
        number = self.round - len(self.unread) + 1
        logged, measured = self.unread[0]
        diagnostics = jax.tree.map(_decimal, logged).diagnostics()
        if measured:
            diagnostics |= jax.tree.map(_decimal, measured.metrics | {"outputs_finite": measured.outputs_finite})
        columns = {name: column.tolist() for name, column in diagnostics.items()}
        for index, member in enumerate(self.members):
            if member.ended or len(member.history) >= number:
                continue
            record: Record = {"round": number, **{name: column[index] for name, column in columns.items()}}
            record |= {name: round(columns[name][index], 6) for name in SHARES if name in columns}
            if faults := [fault for check, fault in HEALTH.items() if not record.pop(check, True)]:
                member.divergence = f"{faults[0]} in round {number}"
                record = {name: value for name, value in record.items() if not measured or name not in measured.metrics}
            elif number == member.rounds:
                member.final = unstacked(measured, index)
            member.history.append(record)
        self.unread.popleft()


class Lockstep:
    """Cells of one task and one `clients.per_round`. Only `read` waits for the device."""

    def __init__(self, lanes: Lanes, trajectories: Sequence[Trajectory]) -> None:
        first = trajectories[0].federation
        self._lanes, self._task = lanes, lanes.everywhere(first.task)
        self._home = lanes.at_home(self._task)
        alike = defaultdict(list)
        for one in trajectories:
            cadence = len(one.history), one.rounds, one.federation.structure.eval.every
            alike[jax.tree.structure(one.federation.parties), _shapes(one.federation), cadence].append(one)
        self._teams = [self._team(members) for members in alike.values()]
        cells = [member.federation.settings for team in self._teams for member in team.members]
        self._planner = Planner(
            cells, first.planned.dataset, len(lanes.devices), lanes.count, first.task.net.statistics
        )

    def _team(self, members: list[Trajectory]) -> _Team:
        arrays = stacked([(one.federation.parties, one.start or one.federation.first_state()) for one in members])
        for member in members:
            member.start = None
        parties, state = jax.device_put(arrays, self._lanes.devices[0])
        return _Team(members, parties, state, len(members[0].history))

    @property
    def running(self) -> bool:
        return any(team.running for team in self._teams)

    @property
    def backlog(self) -> int:
        """How many rounds the device has been given and has not finished."""
        return max(sum(not jax.tree.leaves(logged)[0].is_ready() for logged, _ in t.unread) for t in self._teams)

    def _arguments(self) -> tuple[list[Parties], list[State], Plan]:
        rounds = [t.round + 1 if t.running and not one.ended else None for t in self._teams for one in t.members]
        return [team.parties for team in self._teams], [team.state for team in self._teams], self._planner.plan(rounds)

    def next_training(self) -> tuple[Task, Starts, tuple[Timetable, ...]]:
        """What the lanes would be given in the next round."""
        parties, states, plan = self._arguments()
        return self._task, self._lanes.everywhere(stages.starts(self._home, parties, states, plan)), plan.timetables

    def advance(self, observe: Callable[[Received], None] | None = None) -> None:
        """Give the device the next round of every running cell. `observe` sees what each team's server receives."""
        everyone = deque(stages.train(self._lanes, self._task, *self._arguments()))
        for team in self._teams:
            trained = everyone.popleft()  # so that each team's updates are freed after its own step
            if not team.running:
                continue
            state, trained = stages.attack(self._home, team.parties, team.state, trained)
            if observe:
                observe(trained.received)
            state, logged = stages.defend(self._home, team.parties, state, trained)
            number, first = team.round + 1, team.members[0]
            due = number % first.federation.structure.eval.every == 0 or number == first.rounds
            results = logged, stages.evaluate(self._home, team.parties, state) if due else None
            team.state, team.round, _ = state, number, team.unread.append(results)  # type: ignore[func-returns-value]

    def read(self, spare: int = 0) -> None:
        """Bring the histories up to date, but for `spare` rounds, which keep the device busy while the host waits."""
        for team in self._teams:
            while len(team.unread) > (spare if spare and team.running else 0):
                team.read()

    def rounds(self, observe: Callable[[Received], None] | None = None) -> Iterator[None]:
        """Go to the end, and pause after each round."""
        while self.running:
            self.advance(observe)
            self.read()
            yield

    def evaluate(self) -> list[Measured]:
        """Measure every team's models as they stand."""
        return [stages.evaluate(self._home, team.parties, team.state) for team in self._teams]

    def state_of(self, trajectory: Trajectory) -> State:
        """A cell's latest state, on the host."""
        team = next(team for team in self._teams if trajectory in team.members)
        return unstacked(team.state, team.members.index(trajectory))


def _shapes(federation: Federation) -> tuple[tuple[int, ...], ...]:
    return tuple(part.shape for part in federation.splits)
