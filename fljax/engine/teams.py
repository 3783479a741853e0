"""Running the chain of stages for many cells at once.

A team is cells whose stages differ only in their leaves, such as a seed or a rate. Their arrays are stacked on a
leading axis, so that a program is one launch for all of them. Teams share the lanes on which clients train.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fljax.engine.chain import Chain, Program
from fljax.engine.local.jobs import Jobs, joined
from fljax.engine.local.loops import Lanes
from fljax.engine.packing import Packed
from fljax.engine.planning.plan import Cohort, Plan
from fljax.engine.round import TABLES, Round, Stage, State
from fljax.engine.stacking import over_rows
from fljax.engine.stages.server import RememberStep
from fljax.engine.stages.settle import Settle
from fljax.engine.stages.train import Training
from fljax.engine.task import Task
from fljax.tree import PyTree

Changes = dict[str, PyTree]
"""Fields of a `Round` with their new values. Of a dictionary, only the entries that are new."""


class Team(NamedTuple):
    chain: Chain
    state: State
    running: bool = True
    """One that has ended keeps its place on the lanes, so that nothing compiles again."""


def _changes(before: Round, after: Round) -> Changes:
    """A program returns these alone, since it would copy whatever else it handed back."""
    found: Changes = {}
    for name in Round._fields:
        old, new = getattr(before, name), getattr(after, name)
        if name not in TABLES:
            found |= {} if new is old else {name: new}
        elif entries := {key: value for key, value in new.items() if value is not old.get(key)}:
            found[name] = entries
    return found


def _changed(round: Round, changes: Changes) -> Round:
    new = {name: getattr(round, name) | x if name in TABLES else x for name, x in changes.items()}
    return round._replace(**new | {"logged": round.logged + changes.get("logged", ())})


def _seen_by(program: Program, round: Round) -> Round:
    return round.seen_by(*[name for stage in program for name in stage.sees])


def _step(stage: Stage, round: Round) -> Changes:
    state, after = stage.step(round.stages.get(stage.name), round)
    return _changes(round, after if state is None else after._replace(stages=after.stages | {stage.name: state}))


_traced_once = jax.jit(_step)


def stepped(stage: Stage, round: Round) -> Round:
    """One cell's round after a stage. JAX keeps the trace, which then serves every cell of the same structure."""
    return _changed(round, _traced_once(stage, _seen_by((stage,), round)))


def _run(task: Task, program: Program, round: Round) -> Changes:
    """A program for one cell."""
    before = round._replace(task=task)
    after = functools.reduce(lambda round, stage: stepped(stage, round), program, before)
    return _changes(before, after._replace(records={}, logged=(Packed.of(after.records),) if after.records else ()))


@functools.cache
def _compiled(first: type[Stage]) -> Callable[..., Changes]:
    """The program that begins with this stage, over a team. It has that stage's name in profiles and logs."""

    def run(task: Task, program: Program, round: Round, clients: PyTree) -> Changes:
        one, cells = functools.partial(_run, task), (program, round._replace(clients=clients))
        if first is Settle or len(jax.tree.leaves(cells)[0]) == 1:
            return over_rows(one, *cells)
        # In turn, since under `vmap` every branch of a rule or an attack would run, and its memory would grow.
        return jax.lax.map(lambda cell: one(*cell), cells)

    run.__name__ = re.sub("(?<=.)([A-Z])", r"_\1", first.__name__).lower()
    # The clients' store can hold a model for every client, so it is changed in place.
    return jax.jit(run, donate_argnums=3 if first is Settle else ())


def launch(task: Task, program: Program, round: Round) -> Round:
    """A team's round after a program."""
    if not program or (isinstance(program[0], Settle) and not round.to_keep):
        return round
    if isinstance(program[0], RememberStep):  # it computes nothing
        return _changed(round, _step(program[0], round))
    seen = _seen_by(program, round)
    compiled = _compiled(type(program[0]))  # type: ignore[arg-type]
    return _changed(round, compiled(task, program, seen._replace(clients={}), seen.clients))


def _by_team(rounds: Sequence[Round], cells: PyTree) -> list[PyTree]:
    ends = np.cumsum([0, *(len(round.model) for round in rounds)])
    leaves, structure = jax.tree.flatten(cells)
    return [jax.tree.unflatten(structure, [leaf[a:b] for leaf in leaves]) for a, b in itertools.pairwise(ends.tolist())]


@jax.jit
def _jobs(task: Task, programs: Sequence[Program], rounds: Sequence[Round], cohort: Cohort) -> Jobs:
    def of_cell(stage: Training, round: Round, cohort: Cohort) -> Jobs:
        return stage.jobs(round._replace(task=task, cohort=cohort))

    teams = zip(programs, rounds, _by_team(rounds, cohort), strict=True)
    return joined([over_rows(of_cell, program[0], round, cohort) for program, round, cohort in teams])


@jax.jit
def _collect(
    task: Task, programs: Sequence[Program], rounds: Sequence[Round], plan: Plan, slots: Sequence[jax.Array]
) -> list[Changes]:
    """Each cell's stage takes its own jobs' models. The cohort comes back too, so that later programs find it there."""
    models = jax.lax.optimization_barrier(jax.numpy.concatenate(slots))

    def of_cell(program: Program, round: Round, cohort: Cohort, local: jax.Array) -> Changes:
        given: Changes = {"cohort": cohort, "local_models": local}
        return given | _run(task, program, round._replace(**given))

    found = []
    for program, round, (cohort, places) in zip(
        programs, rounds, _by_team(rounds, (plan.cohort, plan.places)), strict=True
    ):
        assert isinstance(program[0], Training)
        local = models.at[places[:, : cohort.clients.shape[1] + program[0].root]].get(mode="promise_in_bounds")
        found.append(over_rows(of_cell, program, round, cohort, local))
    return found


def _for_training(programs: Sequence[Program], rounds: Sequence[Round]) -> list[Round]:
    return [_seen_by(*pair)._replace(cohort=None) for pair in zip(programs, rounds, strict=True)]  # type: ignore[arg-type]


def _train(lanes: Lanes, task: Task, programs: Sequence[Program], rounds: Sequence[Round], plan: Plan) -> list[Round]:
    """Run every team's jobs on the shared lanes. `task` is on all of their devices."""
    home, seen = lanes.at_home(task), _for_training(programs, rounds)
    jobs = lanes.everywhere(_jobs(home, programs, seen, plan.cohort))
    slots = [models for timetable in plan.timetables for models in lanes.train(task, jobs, timetable)]
    return list(map(_changed, rounds, _collect(home, programs, seen, plan._replace(timetables=()), slots)))


def _begun(teams: Sequence[Team], plan: Plan) -> list[Round]:
    rounds = [Round(model=team.state.model, stages=team.state.stages, clients=team.state.clients) for team in teams]
    return [round._replace(cohort=cohort) for round, cohort in zip(rounds, _by_team(rounds, plan.cohort), strict=True)]


def first_jobs(task: Task, teams: Sequence[Team], plan: Plan) -> Jobs:
    """What the lanes would be given in this round, for timing them."""
    programs = [next(own for own in team.chain if own and isinstance(own[0], Training)) for team in teams]
    return _jobs(task, programs, _for_training(programs, _begun(teams, plan)), plan.cohort)


def one_round(lanes: Lanes, task: Task, teams: Sequence[Team], plan: Plan) -> list[Round]:
    """Every team's round, to its end. Outside `jit`, this uses up `State.clients`. Nothing waits for the device."""
    home, rounds = lanes.at_home(task), _begun(teams, plan)
    for programs in zip(*(team.chain[:-1] for team in teams), strict=True):
        if programs[0] and isinstance(programs[0][0], Training):
            rounds = _train(lanes, task, programs, rounds, plan)
            continue
        for number, (team, program) in enumerate(zip(teams, programs, strict=True)):
            rounds[number] = launch(home, program if team.running else (), rounds[number])
    return rounds


def state_after(round: Round) -> State:
    return State(round.cohort.round, round.model, round.stages, round.clients)


def evaluate(task: Task, team: Team) -> Round:
    """A round that has only measured the team's models as they stand."""
    return launch(
        task, team.chain[-1], Round(model=team.state.model, stages=team.state.stages, clients=team.state.clients)
    )
