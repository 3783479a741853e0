"""One round, as a few compiled stages: `train`, and then for each team `attack`, `defend` and `evaluate`.

A team is cells whose parties differ only in their leaves, stacked on a leading axis, so that a stage is one launch
for all of them. Each stage is given only what it depends on, so a study compiles a rule once and not once per attack.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks.base import DataAttack
from fljax.engine import adversary, evaluation, server
from fljax.engine.algorithms import Work, effective_steps
from fljax.engine.client import Starts, over_rows
from fljax.engine.evaluation import Measured
from fljax.engine.loops import Lanes
from fljax.engine.parties import LocalTraining, Parties, State
from fljax.engine.planning.plan import Cast, Plan
from fljax.engine.server import Diagnostics, Received
from fljax.engine.task import Task
from fljax.inputs import Input
from fljax.registry import Configured
from fljax.tree import PyTree

T = TypeVar("T")


def for_each_cell(stage: Callable[..., T]) -> Callable[..., T]:
    """`stage(task, ...)` as one program over stacked cells.

    They are taken in turn. Under `vmap` a rule's or an attack's branches would all be run, and its memory would grow.
    """

    @jax.jit
    @functools.wraps(stage)
    def mapped(task: Task, *cells: PyTree) -> T:
        if len(jax.tree.leaves(cells)[0]) == 1:
            return over_rows(functools.partial(stage, task), *cells)
        return jax.lax.map(lambda cell: stage(task, *cell), cells)

    return mapped


_attack_updates = for_each_cell(adversary.attack_updates)
_gradient_masks = for_each_cell(adversary.gradient_mask)
_evidence = for_each_cell(evaluation.evidence)
_serve = for_each_cell(server.serve)
_evaluate = for_each_cell(evaluation.evaluate)


class Trained(NamedTuple):
    """A team's round after local training."""

    received: Received
    work: Work
    kept: jax.Array | None
    """What the client algorithm needs in order to settle its state."""
    local_models: jax.Array | None
    """Only for a rule that asks for `reported_evidence`."""


class _Clients(NamedTuple):
    """What local training needs of a team."""

    training: LocalTraining
    model: jax.Array
    algorithm_state: PyTree


def _by_team(teams: Sequence[_Clients], cells: T) -> list[T]:
    ends = np.cumsum([0, *(len(team.model) for team in teams)])
    return [jax.tree.map(lambda leaf, i=i: leaf[ends[i] : ends[i + 1]], cells) for i in range(len(teams))]


def _joined(teams: Sequence[_Clients], parts: Sequence[jax.Array | None], fill: float) -> jax.Array | None:
    """The teams' arrays as one, filled in for those that have none. None if no team has one."""
    shape = next((part.shape[1:] for part in parts if part is not None), None)
    if shape is None:
        return None
    blanks = (jnp.full((len(team.model), *shape), fill, jnp.float32) for team in teams)
    return jnp.concatenate([blank if part is None else part for part, blank in zip(parts, blanks, strict=True)])


@jax.jit
def _starts(
    task: Task,
    teams: Sequence[_Clients],
    attacks: Sequence[Configured[DataAttack] | None],
    previous_updates: Sequence[jax.Array | None],
    cast: Cast,
) -> Starts:
    rates, proximal, corrections, masks = [], [], [], []
    for (training, model, state), attack, previous, own in zip(
        teams, attacks, previous_updates, _by_team(teams, cast), strict=True
    ):
        rates.append(jnp.stack([training.lr * own.lr_factor, training.momentum, training.weight_decay], axis=1))
        strength = training.algorithm().proximal
        proximal.append(None if strength is None else jnp.broadcast_to(strength, len(model))[:, None])
        correction = over_rows(lambda chosen, *own: chosen().corrections(*own), training.algorithm, state, own.clients)
        corrections.append(None if correction is None else jnp.pad(correction, [(0, 0), (0, 1), (0, 0)]))
        masked = attack and attack.component.gradient_mask
        masks.append(_gradient_masks(task, attack, own, model, previous) if masked else None)
    kinds = [attack and attack.without(attack.traced) for attack in attacks]
    distinct = list(dict.fromkeys(filter(None, kinds)))

    def options_of(kind: Configured[DataAttack]) -> Configured[DataAttack]:
        own = [attack.options if attack and other == kind else {} for attack, other in zip(attacks, kinds, strict=True)]
        names = attacks[kinds.index(kind)].traced  # type: ignore[union-attr]
        return kind.with_traced({name: _joined(teams, [options.get(name) for options in own], 1) for name in names})

    columns = jnp.concatenate(rates), _joined(teams, proximal, 0)
    return Starts(
        model=jnp.concatenate([team.model for team in teams]),
        rates=jnp.concatenate([column for column in columns if column is not None], axis=1),
        correction=_joined(teams, corrections, 0),
        mask=_joined(teams, masks, 1),
        round=jnp.asarray(cast.round),
        attacker=jnp.pad(cast.attacker, [(0, 0), (0, 1)], constant_values=-1),
        attack=jnp.asarray(
            np.repeat([distinct.index(kind) if kind else -1 for kind in kinds], [len(team.model) for team in teams])
        ),
        attacks=tuple(map(options_of, distinct)),
    )


def _submit(task: Task, clients: _Clients, cast: Cast, local: jax.Array) -> Trained:
    """A cell's honest updates, from its n local models and, after them, the root run's if there is one."""
    (training, model, state), n, rows = clients, len(cast.clients), len(local)
    apart, b = len(model) - training.layout.size, task.net.buffers.size
    work = Work(
        ids=jnp.append(cast.clients, training.total)[:rows],
        num_samples=jnp.append(cast.num_samples, 0)[:rows],
        effective_steps=effective_steps(cast.steps[:rows], training.momentum),
        lr=training.lr * cast.lr_factor,
    )
    updates, kept = training.algorithm().submit(state, local[:, b:] - model[b:], work)
    updates = jnp.concatenate([local[:, apart:b] - model[apart:b], updates], axis=1)
    received = Received(cast, updates[:n], local[:n, :apart], updates[n] if training.root else None)
    return Trained(received, work, kept, local[:n] if training.reports else None)


@jax.jit
def _collect(
    task: Task, teams: Sequence[_Clients], cast: Cast, slots: Sequence[jax.Array], places: jax.Array
) -> list[Trained]:
    models, n = jax.lax.optimization_barrier(jnp.concatenate(slots)), cast.clients.shape[1]
    return [
        over_rows(
            functools.partial(_submit, task),
            team,
            own,
            models.at[rows[:, : n + team.training.root]].get(mode="promise_in_bounds"),
        )
        for team, (own, rows) in zip(teams, _by_team(teams, (cast, places)), strict=True)
    ]


def _clients(teams: Sequence[Parties], states: Sequence[State]) -> list[_Clients]:
    return [_Clients(team.training, state.model, state.algorithm) for team, state in zip(teams, states, strict=True)]


def starts(task: Task, teams: Sequence[Parties], states: Sequence[State], plan: Plan) -> Starts:
    attacks, previous = [team.data_attack for team in teams], [state.previous_update for state in states]
    return _starts(task, _clients(teams, states), attacks, previous, plan.cast)


def train(lanes: Lanes, task: Task, teams: Sequence[Parties], states: Sequence[State], plan: Plan) -> list[Trained]:
    """Local training of every team's clients, on shared lanes. `task` is on all of their devices."""
    home = lanes.at_home(task)
    begun = lanes.everywhere(starts(home, teams, states, plan))
    slots = [models for timetable in plan.timetables for models in lanes.train(task, begun, timetable)]
    return _collect(home, _clients(teams, states), plan.cast, slots, plan.places)


def attack(task: Task, team: Parties, state: State, trained: Trained) -> tuple[State, Trained]:
    """The attackers' updates in place of their honest ones."""
    received = trained.received
    if trained.local_models is not None:
        reported = _evidence(task, team.evaluator.splits, trained.local_models, received.cast.clients)
        received = received._replace(reported_evidence=reported)
    if team.adversary:
        updates, attack_state = _attack_updates(task, team.adversary, team.knowledge(state, received))
        state, received = state._replace(attack=attack_state), received._replace(updates=updates)
    return state, trained._replace(received=received)


_submitted_models = jax.jit(functools.partial(over_rows, Received.models))


@functools.partial(jax.jit, donate_argnums=1)
def _settle(training: LocalTraining, state: PyTree, trained: Trained, heeded: jax.Array) -> PyTree:
    """The state can hold a vector for every client, so it is changed in place."""

    def settle(training: LocalTraining, state: PyTree, trained: Trained, heeded: jax.Array) -> PyTree:
        submitted = trained.received.updates[:, -jax.tree.leaves(state)[0].shape[-1] :]
        return training.algorithm().settle(state, trained.kept, submitted, heeded, trained.work)

    return over_rows(settle, training, state, trained, heeded)


def defend(task: Task, team: Parties, state: State, trained: Trained) -> tuple[State, Diagnostics]:
    """The server's step. Outside `jit`, this uses up the client algorithm's part of `state`."""
    received, algorithm = trained.received, state.algorithm
    if Input.EVIDENCE in team.server.defence.needs:
        models = _submitted_models(received, state.model)
        received = received._replace(evidence=_evidence(task, team.evaluator.splits, models, received.cast.clients))
    (model, optimizer, rule), step, heeded, diagnostics = _serve(task, team.server, state.server, received)
    if jax.tree.leaves(algorithm):
        algorithm = _settle(team.training, algorithm, trained, heeded)
    previous = None if state.previous_update is None else step
    return State(received.cast.round, model, previous, optimizer, algorithm, rule, state.attack), diagnostics


def evaluate(task: Task, team: Parties, state: State) -> Measured:
    return _evaluate(task, team.evaluator, state.model)
