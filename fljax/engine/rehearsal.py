"""Tracing users' functions on shapes alone, to find their faults and which of their options can be data."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators import Aggregate
from fljax.engine.chain import blank_round, chain_of, first_state
from fljax.engine.local import client
from fljax.engine.local.jobs import STEP_HOOKS, joined
from fljax.engine.options import Options, components, float_options, with_options
from fljax.engine.planning.population import Splits
from fljax.engine.poisoning import triggered
from fljax.engine.round import Round, Setup, Stage
from fljax.engine.settings import Settings
from fljax.engine.stacking import as_one
from fljax.engine.stages.evaluate import Evaluate
from fljax.engine.stages.train import Training
from fljax.engine.task import Task
from fljax.engine.teams import stepped
from fljax.inputs import Input
from fljax.registry import Component, Configured
from fljax.tree import PyTree


def blank_setup(task: Task, settings: Settings, options: Options) -> Setup:
    """A cell with zeros for its draws and its model."""
    model: PyTree = np.zeros(task.net.whole.size, np.float32)
    return Setup(with_options(settings, options), options, task, Splits.blank(settings, task.y_train.shape[0]), model)


def _trace(stage: Stage, round: Round, batch: jax.Array) -> None:
    """As little as reaches all of a stage's components, since tracing a deep network takes seconds."""
    task, first = round.task, jnp.zeros(1, np.int32)
    if isinstance(stage, Training):
        jobs = joined([as_one(stage.jobs(round))])
        batches = client.batches(task, jobs, jnp.ones((1, len(batch) + 3), np.uint32), first)
        if any(modifier.hooks.has(*STEP_HOOKS) for modifier in jobs.modifiers.values()):
            client.step(task, client.fresh_lanes(task, jobs, first), batches, np.ones(1, bool))
    if isinstance(stage, Evaluate) and not stage.further:
        for backdoor, view in zip(stage.backdoors, round.by_group(len(stage.backdoors)), strict=True):
            if backdoor:
                triggered(task, backdoor, backdoor.poisoner.knowing(view).state, np.zeros(task.chunk, np.int32))
    else:
        stepped(stage, round)


def _doubtful(component: Component) -> bool:
    """A user's, or one that makes demands on the model."""
    return not component.builtin or Input.INSPECTOR in component.needs


def rehearse(task: Task, settings: Settings, options: Options, wanted: Callable[[Component], bool] = _doubtful) -> None:
    """Trace every stage that holds a `wanted` component, and raise whatever that does. Nothing is computed."""
    if not any(wanted(part.component) for part in (*components(settings).values(), *settings.metrics)):
        return
    cell = blank_setup(task, settings, options)
    state, round, n = first_state(cell), blank_round(cell), settings.cohort_size
    aggregate = Aggregate(jax.ShapeDtypeStruct(round.updates.shape[1:], np.float32))
    round = round._replace(stages=state.stages, clients=state.clients, aggregate=aggregate, accepted=np.ones(n, bool))  # type: ignore[arg-type]
    for stage in (stage for program in chain_of(cell) for stage in program):
        held = jax.tree.leaves(stage, is_leaf=lambda node: isinstance(node, Configured))
        if any(isinstance(part, Configured) and wanted(part.component) for part in held):
            seen = round.seen_by(stage.name, *stage.needs())
            jax.eval_shape(_trace, stage, seen, np.zeros(settings.batch_rows))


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
