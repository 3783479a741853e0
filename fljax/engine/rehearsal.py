"""Tracing users' functions on shapes alone, to find their faults and which of their options can be data."""

import jax
import numpy as np

from fljax.engine import adversary, client, evaluation, server
from fljax.engine.evaluation import Splits
from fljax.engine.parties import Options, Parties, float_options
from fljax.engine.settings import Settings
from fljax.engine.task import Task
from fljax.tree import PyTree


def rehearse_poisoning(task: Task, parties: Parties, settings: Settings) -> None:
    """Trace the data attack, with its trigger and its mask."""
    if not (attack := parties.data_attack):
        return
    size, zero = settings.clients.batch_size, np.int32(0)
    arrays: PyTree = np.zeros((size, *task.x_train.shape[1:]), "f4"), np.zeros(size, "i4"), zero, np.zeros(2, "u4")
    jax.eval_shape(client.poison, task, attack, client.Batch(*arrays), zero, zero)
    if attack.component.trigger:
        jax.eval_shape(evaluation.triggered, task, attack, np.zeros(task.chunk, np.int32))
    if attack.component.gradient_mask:
        cast = parties.blank_round(task, settings.clients.per_round).cast
        vectors = (jax.ShapeDtypeStruct((part.size,), np.float32) for part in (task.net.whole, parties.server.layout))
        jax.eval_shape(adversary.gradient_mask, task, attack, cast, *vectors)


def rehearse(task: Task, settings: Settings, options: Options) -> None:
    """Trace every stage that calls a user's function, and raise whatever that does. Nothing is computed."""
    parties = Parties.of(settings, options, task, Splits.blank(settings, task.y_train.shape[0]))
    if settings.data_attack and not settings.data_attack.component.builtin:
        rehearse_poisoning(task, parties, settings)
    own_attack = settings.update_attack and not settings.update_attack.component.builtin
    own_defence = not settings.defence.builtin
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
