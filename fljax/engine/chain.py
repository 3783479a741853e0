"""The whole round. A cell's settings choose which of these stages it has."""

import jax
import numpy as np

from fljax.aggregators import Evidence
from fljax.engine.planning.plan import blank_cohort
from fljax.engine.round import Round, Setup, Stage, State
from fljax.engine.stages.attack import AttackUpdates
from fljax.engine.stages.delay import Delay
from fljax.engine.stages.ditto import TrainPersonal
from fljax.engine.stages.evaluate import Evaluate
from fljax.engine.stages.evaluate_clients import EvaluateClients
from fljax.engine.stages.evidence import GatherEvidence, ReportEvidence
from fljax.engine.stages.gossip import Gossip
from fljax.engine.stages.groups import by_group
from fljax.engine.stages.own_models import HidePrivate, KeepPrivate, OwnModels
from fljax.engine.stages.send import Conform, LocalNoise, Send
from fljax.engine.stages.server import Aggregation, Diagnose, RememberStep, ServerStep
from fljax.engine.stages.settle import Settle, SettleAlgorithm
from fljax.engine.stages.train import Train
from fljax.engine.stages.trigger import AdaptTrigger, ProjectAgain
from fljax.tree import PyTree

ROUND: tuple[tuple[type[Stage], ...], ...] = (
    (by_group(AdaptTrigger),),  # a data attack fits its trigger to the global model
    (TrainPersonal,),  # under Ditto, the clients train their personal models
    (Delay, OwnModels),  # late clients get an old model, and each has its own weights
    (Train, KeepPrivate),  # the clients train, and make their updates
    (ReportEvidence,),  # they report how their own models behave
    (by_group(ProjectAgain),),  # attackers shorten theirs to the honest updates' length
    (LocalNoise, Send),  # each client adds noise to its update, and compresses it
    (by_group(AttackUpdates), Conform, HidePrivate),  # attackers replace theirs, and must compress them too
    (GatherEvidence,),  # the server tries the models that it has received
    (Aggregation, Gossip, SettleAlgorithm, ServerStep, Diagnose),  # it or each node runs the rule, and steps
    (RememberStep,),  # attackers note that step
    (Settle,),  # the clients store what they keep
)
"""Each line is one compiled program."""

EVALUATION: tuple[type[Stage], ...] = (Evaluate, EvaluateClients)
"""One more program, after the rounds in which it is due."""

Program = tuple[Stage, ...]
Chain = tuple[Program, ...]
"""A cell's stages for each line of `ROUND`, and then for `EVALUATION`. A line that it does not need is empty."""


def chain_of(cell: Setup) -> Chain:
    return tuple(tuple(stage for kind in line if (stage := kind.of(cell))) for line in (*ROUND, EVALUATION))


def blank_round(cell: Setup) -> Round:
    """The shapes of all that a round of this cell gives before it aggregates."""
    settings, task = cell.settings, cell.task
    n, whole, size = settings.cohort_size, task.net.whole.size, task.net.shared(settings.server.buffers).size

    def shaped(*shape: int, dtype: type = np.float32) -> PyTree:
        return jax.ShapeDtypeStruct(shape, dtype)

    anchor = len(cell.splits.anchor)
    evidence = Evidence(shaped(n, anchor, task.num_classes), shaped(anchor, dtype=np.int32), shaped(n))
    return Round(
        task=task,
        model=cell.first_model,
        cohort=blank_cohort(n, settings.samples_attackers),
        start_models=shaped(n + 1, whole) if settings.starts_apart else None,
        local_models=shaped(n + settings.trains_root, whole),
        updates=shaped(n, size),
        statistics=shaped(n, whole - size),
        root_update=shaped(size) if settings.trains_root else None,
        client_lr=shaped(),
        reported_evidence=evidence,
        evidence=evidence,
    )


def _stages(cell: Setup) -> list[Stage]:
    return [stage for program in chain_of(cell) for stage in program]


def first_tables(cell: Setup) -> dict[str, PyTree]:
    """What the clients keep before the first round."""
    round = blank_round(cell)
    return {stage.name: table for stage in _stages(cell) if (table := stage.init_clients(round)) is not None}


def first_state(cell: Setup) -> State:
    round, stages = blank_round(cell), _stages(cell)
    names = {stage.name for stage in stages}
    states: dict[str, PyTree] = {}
    # An attack that probes the rule needs the shapes of the rule's state, so stages that read others' come last.
    for stage in sorted(stages, key=lambda stage: not names.isdisjoint(stage.needs())):
        if (state := stage.init(round._replace(stages=states).seen_by(*stage.needs()))) is not None:
            states = states | {stage.name: state}
    done: PyTree = np.int32(0)
    return State(done, cell.first_model, states, first_tables(cell))
