"""Choices that only the real device can settle: the way to convolve, and how much fits in its memory."""

import contextlib
import itertools
import math
import time
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fljax.engine.federation import federate
from fljax.engine.local.jobs import Jobs
from fljax.engine.local.loops import Lanes
from fljax.engine.planning.timetable import IDLE, Timetable
from fljax.engine.settings import Eval, Settings
from fljax.engine.task import Task
from fljax.errors import Damaged
from fljax.files import fingerprint, local_cache_dir
from fljax.memory_limits import out_of_memory
from fljax.models.tuned.strategies import ByLayer, Choice, Strategy, as_record
from fljax.results.store import read_record, write_record
from fljax.runner.allocation import Allocation, allocate, require_room, within_limit
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.progress import say
from fljax.study.cells import Cell
from fljax.study.execution import Execution

STRATEGIES: tuple[Strategy, ...] = typing.get_args(Strategy)
TIMED_STEPS, TIMING_SECONDS = 4, 0.5
"""How much of a round is timed, and for how long it is repeated after it has compiled."""
SEARCH_SHARE = 0.05
"""Kinds of layer are tried one by one until the trials have cost this share of the cells' projected training."""
MEASUREMENTS = 3
"""The most training programs that are compiled to learn how many lanes fit."""


def for_timing(settings: Settings) -> Settings:
    """A rule that must be prepared gives way to FedAvg, and evaluation is timed apart."""
    settings = settings.under() if settings.defence.rule.component.prepare else settings
    attackers = settings.attackers.model_copy(update={"start": 1, "stop": None})
    evaluation = Eval(every=3, ece_bins=settings.eval.ece_bins)
    return settings.model_copy(update={"attackers": attackers, "eval": evaluation})


def first_round(allocation: Allocation, cells: Sequence[Cell]) -> tuple[Lanes, Task, Jobs, Sequence[Timetable]]:
    """The first group's local training, so that what compiles for a measurement then serves the run."""
    task, lanes = allocation.place(cells[0])
    group = [
        federate(for_timing(cell.settings), cell.source.dataset, task, lanes) for cell in cells[: allocation.cells]
    ]
    return lanes, *Lockstep(lanes, [Trajectory(federation, rounds=1) for federation in group]).next_training()


def round_seconds(lanes: Lanes, task: Task, jobs: Jobs, timetable: Timetable) -> float:
    """The time that the lanes' own loop needs for a timetable, from its first steps; infinite if it does not fit."""
    short, seconds = timetable.first_steps(TIMED_STEPS), [math.inf]
    try:
        jax.block_until_ready(lanes.train(task, jobs, short))
        while sum(seconds[1:]) < TIMING_SECONDS and len(seconds) <= 10:
            began = time.perf_counter()
            jax.block_until_ready(lanes.train(task, jobs, short))
            seconds.append(time.perf_counter() - began)
    except jax.errors.JaxRuntimeError as error:
        if not out_of_memory(error):
            raise
    whole, timed = (int((table.job != IDLE).any(axis=0).sum()) for table in (timetable, short))
    return min(seconds) * whole / timed


def _layer_kinds(cell: Cell) -> list[str]:
    """The kinds of convolution that the cell's model has."""
    asked: dict[str, Strategy] = {}
    task = Task.abstract(cell.source.info, cell.network, None)
    task = replace(task, conv=typing.cast(Choice, lambda kind: asked.setdefault(kind, "grouped")))

    def forward(task: Task, model: jax.Array) -> object:
        buffers, params = task.split(model)
        return task.train_logits(params, buffers, task.stored(np.arange(2)), jnp.ones(2, bool), jax.random.key(0))

    jax.eval_shape(forward, task, jax.ShapeDtypeStruct((task.net.whole.size,), np.float32))
    return list(asked)


def _search(trial: Callable[[Choice], tuple[float, float]], kinds: Sequence[str], rounds: float) -> Choice:
    """The fastest strategy for all layers, then for a kind at a time. `trial` gives a round's time, and its cost."""
    tried: dict[Choice, tuple[float, float]] = {strategy: trial(strategy) for strategy in STRATEGIES}
    best = min(tried, key=tried.__getitem__)
    for kind, strategy in itertools.product(kinds, STRATEGIES):
        if sum(cost for _, cost in tried.values()) > SEARCH_SHARE * rounds * tried[best][0]:
            break
        layers = {own: best if isinstance(best, str) else best(own) for own in kinds} | {kind: strategy}
        if len(set(layers.values())) > 1 and (choice := ByLayer(**layers)) not in tried:
            tried[choice] = trial(choice)
            best = choice if tried[choice][0] < tried[best][0] else best
    return best


def fastest_conv(allocation: Allocation, cells: Sequence[Cell]) -> Choice:
    """The way to convolve that is fastest in the loop that these cells will run. Each trial is kept in the cache."""
    cell, count = cells[0], allocation.lanes_per_device
    if count == 1 or not cell.network.convolves or not (kinds := _layer_kinds(cell)):
        return "grouped"
    lanes, task, jobs, (timetable, *_) = first_round(allocation, cells)
    model = cell.identity["model"], cell.settings.precision, cell.source.info.input_shape
    loop = cell.settings.clients.batch_size, timetable.job.shape, timetable.sharing, len(lanes.devices), lanes.loop

    def trial(conv: Choice) -> tuple[float, float]:
        """A kept trial counts at its first cost, so that a second run makes the same choice."""
        name = fingerprint([model, loop, as_record(conv), lanes.devices[0].device_kind, jax.__version__])
        path = local_cache_dir() / "convolutions" / f"{name}.json"
        with contextlib.suppress(Damaged):
            if record := read_record(path):
                return float(record["seconds"]), record["cost"]
        if conv == STRATEGIES[0]:
            say(
                f"Timing {cell.labels['model']}'s convolutions on {count} lanes. `execution.conv` would choose at once."
            )
        began = time.perf_counter()
        seconds, cost = round_seconds(lanes, replace(task, conv=conv), jobs, timetable), time.perf_counter() - began
        with contextlib.suppress(OSError):  # `start_jax` has said that the cache cannot be written
            path.parent.mkdir(parents=True, exist_ok=True)
            write_record(path, {"conv": as_record(conv), "seconds": str(seconds), "cost": cost})
        return seconds, cost

    return _search(trial, kinds, sum(cell.settings.rounds for cell in cells) / allocation.cells)


def _training_bytes(allocation: Allocation, cells: Sequence[Cell]) -> int | None:
    try:
        lanes, task, jobs, timetables = first_round(allocation, cells)
        return lanes.compiled_bytes(task, jobs, timetables)
    except Exception as error:  # from a user's attack or model, whose own cells will report it
        say(f"The compiler cannot tell the memory ({type(error).__name__}), so the estimate stands.")
        return None


def _fitted(execution: Execution, cells: Sequence[Cell], conv: Choice) -> Allocation:
    """The allocation under a way to convolve, with the compiler's memory wherever that could change it."""
    execution = execution.model_copy(update={"conv": conv})
    allocation = allocate(execution, cells)
    nothing = replace(allocation.footprint, fixed=0, per_lane=0, per_cell=0)
    most = allocate(execution, cells, nothing)
    least = allocate(execution, cells, replace(nothing, fixed=2**62))
    for _ in range(MEASUREMENTS if (most.lanes, most.cells) != (least.lanes, least.cells) else 0):
        if (needed := _training_bytes(allocation, cells)) is None:
            break
        footprint = replace(allocation.footprint, per_lane=needed // allocation.lanes_per_device)
        before, allocation = allocation, allocate(execution, cells, footprint)
        if (before.lanes, before.cells) == (allocation.lanes, allocation.cells):
            break
    return within_limit(execution, allocation)


def calibrated(execution: Execution, cells: Sequence[Cell], conv: Choice | None = None) -> Allocation:
    """The allocation for cells of one task on this device. `conv` is a choice that they have already trained under."""
    require_room(cells)
    conv = conv or (None if execution.conv == "auto" else execution.conv)
    allocation = _fitted(execution, cells, conv or "grouped")
    try:
        conv = conv or fastest_conv(allocation, cells)
    except Exception as error:  # from a user's attack or model, whose own cells will report it
        say(f"The convolutions cannot be timed ({type(error).__name__}), so they are grouped.")
        return allocation
    return allocation if conv == allocation.conv else _fitted(execution, cells, conv)
