"""One round, as a few compiled stages: `train`, and then for each team `attack`, `defend` and `evaluate`.

A team is cells whose parties differ only in their leaves, stacked on a leading axis, so that a stage is one launch
for all of them. Each stage is given only what it depends on, so a study compiles a rule once and not once per attack.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from fljax import recording
from fljax.engine import adversary, evaluation, poisoning, server
from fljax.engine.evaluation import Measured
from fljax.engine.local.algorithms import Work, effective_steps
from fljax.engine.local.client import Starts, over_rows
from fljax.engine.local.loops import Lanes
from fljax.engine.packing import Packed
from fljax.engine.parties import LocalTraining, Parties, State
from fljax.engine.planning.plan import KEYED, Cast, Plan
from fljax.engine.planning.streams import Stream
from fljax.engine.poisoning import Learned, Poisoner
from fljax.engine.server import Diagnostics, Received
from fljax.engine.task import Task
from fljax.inputs import Input
from fljax.recording import Records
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
_adapt = for_each_cell(poisoning.adapt)
_gradient_masks = for_each_cell(poisoning.gradient_mask)
_project_again = for_each_cell(poisoning.project_again)
_evidence = for_each_cell(evaluation.evidence)
_serve = for_each_cell(server.serve)
_evaluate = for_each_cell(evaluation.evaluate)


class Trained(NamedTuple):
    """A team's round after local training."""

    received: Received
    work: Work | None
    kept: jax.Array | None
    """These two are what the client algorithm needs in order to settle its state, if it has one."""
    local_models: jax.Array | None
    """Only for a rule that asks for `reported_evidence`."""
    learned: Learned | None = None
    records: Records | None = None
    """What the attacks have recorded."""


class Logged(NamedTuple):
    """What a team's round leaves for the record."""

    by_server: Packed
    by_attacks: Diagnostics

    def diagnostics(self) -> Diagnostics:
        return recording.merged(self.by_server.unpacked(), self.by_attacks)


class _Clients(NamedTuple):
    """What local training needs of a team."""

    training: LocalTraining
    model: jax.Array
    algorithm_state: PyTree


def _by_team(teams: Sequence[_Clients], cells: T) -> list[T]:
    ends = np.cumsum([0, *(len(team.model) for team in teams)])
    return [jax.tree.map(lambda leaf, i=i: leaf[ends[i] : ends[i + 1]], cells) for i in range(len(teams))]


def _joined(teams: Sequence[_Clients], parts: Sequence[T | None], fill: float | None) -> T | None:
    """The teams' pytrees as one, or None if no team has one. A team that has none gets `fill`, or another's values."""
    like = next((part for part in parts if part is not None), None)

    def filled(team: _Clients, leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(leaf[0] if fill is None else jnp.float32(fill), (len(team.model), *leaf.shape[1:]))

    blanks = (jax.tree.map(functools.partial(filled, team), like) for team in teams)
    whole = [blank if part is None else part for part, blank in zip(parts, blanks, strict=True)]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *whole)


def _kind(part: PyTree) -> Hashable:
    return jax.tree.structure(part), tuple(leaf.shape[1:] for leaf in jax.tree.leaves(part))


def _by_kind(teams: Sequence[_Clients], parts: Sequence[Sequence[T]], fill: float | None) -> dict[Hashable, T]:
    """The teams' parts, joined over all cells wherever they differ only in their leaves."""
    own = [{_kind(part): part for part in team} for team in parts]
    kinds = dict.fromkeys(kind for team in own for kind in team)
    return {kind: _joined(teams, [team.get(kind) for team in own], fill) for kind in kinds}  # type: ignore[misc]


def _rates(training: LocalTraining, cast: Cast) -> jax.Array:
    attacks = jnp.append(cast.malicious, False)
    lr = jnp.where(attacks, training.attacker_lr, training.lr) * cast.lr_factor
    lr = jnp.where(jnp.append(cast.num_samples < training.fewest, False), 0, lr)
    return jnp.stack(jnp.broadcast_arrays(lr, training.momentum, training.weight_decay), axis=1)


def _noise(cast: Cast) -> jax.Array:
    """`(cells, n + 1, 3)`: words that differ by seed, round and client. The root run is client -1."""
    clients = jnp.pad(cast.clients, [(0, 0), (0, 1)], constant_values=-1).astype(jnp.uint32)
    bits = jnp.broadcast_to(cast.keys[:, None, KEYED.index(Stream.OPTIMIZER)], (*clients.shape, 2))
    return jnp.concatenate([bits, clients[..., None]], axis=-1)


@jax.jit
def _starts(
    task: Task,
    teams: Sequence[_Clients],
    poisoners: Sequence[Poisoner | None],
    previous_updates: Sequence[jax.Array | None],
    cast: Cast,
) -> Starts:
    rates, terms, masks = [], [], []
    for (training, model, state), poisoner, previous, own in zip(
        teams, poisoners, previous_updates, _by_team(teams, cast), strict=True
    ):
        rates.append(over_rows(_rates, training, own))
        terms.append(over_rows(lambda chosen, *own: chosen().terms(*own), training.algorithm, state, own.clients))
        masked = poisoner and poisoner.has("gradient_mask")
        masks.append(_gradient_masks(task, poisoner, own, model, previous) if masked else None)
    attacks = _by_kind(teams, [[poisoner] if poisoner else [] for poisoner in poisoners], None)
    numbers = [list(attacks).index(_kind(poisoner)) if poisoner else -1 for poisoner in poisoners]
    return Starts(
        model=jnp.concatenate([team.model for team in teams]),
        optimizer=teams[0].training.optimizer,
        rates=jnp.concatenate(rates),
        terms=tuple(_by_kind(teams, terms, 0).values()),
        mask=_joined(teams, masks, 1),
        round=jnp.asarray(cast.round),
        steps=jnp.asarray(cast.steps),
        attacker=jnp.pad(cast.attacker, [(0, 0), (0, 1)], constant_values=-1),
        attack=jnp.asarray(np.repeat(numbers, [len(team.model) for team in teams])),
        attacks=tuple(attacks.values()),
        noise=None if teams[0].training.optimizer.component.builtin else _noise(cast),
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
    received = Received(cast, updates[:n], local[:n, :apart], updates[n] if training.root else None, client_lr=work.lr)
    return Trained(received, work if jax.tree.leaves(state) else None, kept, local[:n] if training.reports else None)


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


def _poisoner(team: Parties, state: State) -> Poisoner | None:
    """With what it knows in this round."""
    learned = state.learned and state.learned.state
    return team.poisoner and team.poisoner._replace(state=learned, honest_length=state.honest_length)


def starts(task: Task, teams: Sequence[Parties], states: Sequence[State], plan: Plan) -> Starts:
    poisoners = list(map(_poisoner, teams, states))
    return _starts(task, _clients(teams, states), poisoners, [state.previous_update for state in states], plan.cast)


def train(lanes: Lanes, task: Task, teams: Sequence[Parties], states: Sequence[State], plan: Plan) -> list[Trained]:
    """Local training of every team's clients, on shared lanes. `task` is on all of their devices."""
    home, clients, states = lanes.at_home(task), _clients(teams, states), list(states)
    adapted: dict[int, Records] = {}
    for number, (team, state) in enumerate(zip(teams, states, strict=True)):
        if state.learned:
            cast = _by_team(clients, plan.cast)[number]
            learned, adapted[number] = _adapt(home, team.poisoner, cast, state.model, state.learned)
            states[number] = state._replace(learned=learned)
    begun = lanes.everywhere(starts(home, teams, states, plan))
    slots = [models for timetable in plan.timetables for models in lanes.train(task, begun, timetable)]
    trained = _collect(home, clients, plan.cast, slots, plan.places)
    return [own._replace(learned=states[i].learned, records=adapted.get(i)) for i, own in enumerate(trained)]


def attack(task: Task, team: Parties, state: State, trained: Trained) -> tuple[State, Trained]:
    """The attackers' updates in place of their honest ones."""
    received, records, state = trained.received, trained.records or {}, state._replace(learned=trained.learned)
    if trained.local_models is not None:
        reported = _evidence(task, team.evaluator.splits, trained.local_models, received.cast.clients)
        received = received._replace(reported_evidence=reported)
    if state.honest_length is not None:
        updates, length = _project_again(task, _poisoner(team, state), received.cast, state.model, received.updates)
        state, received = state._replace(honest_length=length), received._replace(updates=updates)
    if team.adversary:
        (updates, attack_state), own = _attack_updates(task, team.adversary, team.knowledge(state, received))
        state, received = state._replace(attack=attack_state), received._replace(updates=updates)
        records = recording.merged(records, own)
    return state, trained._replace(received=received, learned=None, records=records)


_submitted_models = jax.jit(functools.partial(over_rows, Received.models))


@functools.partial(jax.jit, donate_argnums=1)
def _settle(training: LocalTraining, state: PyTree, trained: Trained, heeded: jax.Array) -> PyTree:
    """The state can hold a vector for every client, so it is changed in place."""

    def settle(training: LocalTraining, state: PyTree, trained: Trained, heeded: jax.Array) -> PyTree:
        submitted = trained.received.updates[:, -jax.tree.leaves(state)[0].shape[-1] :]
        assert trained.work
        return training.algorithm().settle(state, trained.kept, submitted, heeded, trained.work)

    return over_rows(settle, training, state, trained, heeded)


def defend(task: Task, team: Parties, state: State, trained: Trained) -> tuple[State, Logged]:
    """The server's step. Outside `jit`, this uses up the client algorithm's part of `state`."""
    received, algorithm = trained.received, state.algorithm
    if Input.EVIDENCE in team.server.defence.needs:
        models = _submitted_models(received, state.model)
        received = received._replace(evidence=_evidence(task, team.evaluator.splits, models, received.cast.clients))
    (model, optimizer, rule, _), step, heeded, diagnostics = _serve(task, team.server, state.server, received)
    if trained.work:
        algorithm = _settle(team.training, algorithm, trained, heeded)
    previous = None if state.previous_update is None else step
    ended = state._replace(round=received.cast.round, model=model, previous_update=previous)
    ended = ended._replace(optimizer=optimizer, algorithm=algorithm, rule=rule)
    return ended, Logged(diagnostics, server.as_diagnostics(trained.records or {}, verdict=False))


def evaluate(task: Task, team: Parties, state: State) -> Measured:
    return _evaluate(task, team.evaluator, state.model, state.learned)
