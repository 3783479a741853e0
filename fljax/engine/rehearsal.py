"""Tracing users' functions on shapes alone, to find their faults and which of their options can be data."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators import fedavg
from fljax.aggregators.defence import Defence
from fljax.engine import adversary, poisoning, server
from fljax.engine import round as stages
from fljax.engine.evaluation import Splits
from fljax.engine.local import client
from fljax.engine.parties import Options, Parties, State, float_options
from fljax.engine.planning.plan import Cast, Plan
from fljax.engine.settings import Settings
from fljax.engine.task import Task
from fljax.inputs import Input
from fljax.registry import Configured
from fljax.tree import PyTree


def rehearse_poisoning(task: Task, parties: Parties, settings: Settings) -> None:
    """Trace all that an attack does to local training, and its trigger."""
    if not parties.poisoner:
        return
    n, size = settings.clients.per_round, settings.clients.batch_size
    zero: PyTree = np.zeros(1, np.int32)
    alone = parties._replace(adversary=None, server=replace(parties.server, defence=Defence(Configured(fedavg))))
    model: PyTree = jax.ShapeDtypeStruct((task.net.whole.size,), np.float32)

    def first_step(task: Task, team: Parties, state: State, cast: Cast) -> None:
        if team.poisoner and state.learned:
            poisoning.adapt(task, team.poisoner, cast, state.model, state.learned)
        if team.evaluator.backdoor:
            poisoning.triggered(task, team.evaluator.backdoor, state.learned, np.zeros(task.chunk, np.int32))
        team, state, cast = client.as_one((team, state, cast))
        starts = stages.starts(task, [team], [state], Plan(cast, (), zero))
        batches = client.batches(task, starts, jnp.ones((1, size + 3), np.uint32), zero)
        if team.poisoner and team.poisoner.has("loss", "project"):
            client.step(task, client.fresh_lanes(task, starts, zero), batches, np.ones(1, bool))

    jax.eval_shape(first_step, task, alone, alone.first_state(task, n, model), alone.blank_round(task, n).cast)


def rehearse(task: Task, settings: Settings, options: Options) -> None:
    """Trace every stage that calls a user's function, and raise whatever that does. Nothing is computed."""
    parties = Parties.of(settings, options, task, Splits.blank(settings, task.y_train.shape[0]))
    poisoner = parties.poisoner
    if poisoner and any(attack and not attack.component.builtin for attack in (poisoner.attack, *poisoner.training)):
        rehearse_poisoning(task, parties, settings)
    own_attack = settings.update_attack and not settings.update_attack.component.builtin
    own_defence = not settings.defence.builtin or Input.INSPECTOR in settings.defence.needs
    if own_attack or own_defence:
        model: PyTree = jax.ShapeDtypeStruct((task.net.whole.size,), np.float32)
        n = settings.clients.per_round
        state, received = parties.first_state(task, n, model), parties.blank_round(task, n)
        if own_attack:
            known = parties.knowledge(state, received._replace(evidence=None))
            jax.eval_shape(adversary.attack_updates, task, parties.adversary, known)
        if own_defence:
            jax.eval_shape(server.serve, task, parties.server, state.server, received)


def traceable_options(task: Task, settings: Settings) -> Options:
    """The float options that are data. One that a user's function needs as a Python number stays a constant."""
    options, users = float_options(settings)

    def traces(chosen: Options) -> bool:
        try:
            rehearse(task, settings, chosen)
        except Exception:  # from a user's rule or attack; a fault that constants do not mend shows again with them
            return False
        return True

    if not users or traces(options):
        return options
    chosen = {key: value for key, value in options.items() if key not in users}
    for key in users:
        if traces(chosen | {key: options[key]}):
            chosen[key] = options[key]
    return chosen
