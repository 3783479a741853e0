"""Choices that only the real device can settle: the way to convolve, and how much fits in its memory."""

import contextlib
import functools
import math
import time
import typing
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from fljax.engine.federation import federate
from fljax.engine.local.client import Batch, Lane
from fljax.engine.local.loops import Lanes, host_step
from fljax.engine.task import Task
from fljax.errors import Damaged
from fljax.files import fingerprint, local_cache_dir
from fljax.models.tuned.strategies import Strategy
from fljax.results.store import read_record, write_record
from fljax.runner.allocation import Allocation, allocate, out_of_memory
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.progress import say
from fljax.study.cells import Cell
from fljax.study.execution import Execution

TIMING_SECONDS = 0.5
"""For each strategy, after it has compiled."""
MEASUREMENTS = 3
"""The most training programs that are compiled to learn how many lanes fit."""


def step_seconds(task: Task, device: jax.Device, count: int, batch_size: int) -> float:
    """The best time of one step on so many lanes; infinite if they do not fit."""
    lanes, net, seconds = Lanes((device,), count), task.net, [math.inf]
    busy = np.ones(count, bool)
    try:
        with jax.default_device(device):
            buffers, params = jnp.split(jnp.tile(net.init(0), (count, 1)), [net.buffers.size], axis=1)
            state = jax.vmap(functools.partial(Lane.begin, net.params))(buffers, params, jnp.zeros((count, 3)))
            images = jax.random.uniform(jax.random.key(0), (count, batch_size, *task.x_train.shape[1:]))
            labels, bits = jnp.zeros((count, batch_size), jnp.int32), jnp.zeros((count, 2), jnp.uint32)
            batches = Batch(images, labels, jnp.full(count, batch_size, jnp.int32), bits)
            state, batches = jax.device_put((state, batches), device)
        state = jax.block_until_ready(host_step(lanes, task, state, batches, busy))
        while sum(seconds[1:]) < TIMING_SECONDS and len(seconds) <= 10:
            began = time.perf_counter()
            state = jax.block_until_ready(host_step(lanes, task, state, batches, busy))
            seconds.append(time.perf_counter() - began)
    except jax.errors.JaxRuntimeError as error:
        if not out_of_memory(error):
            raise
    return min(seconds)


def fastest_conv(allocation: Allocation, cell: Cell) -> Strategy:
    """The strategy that is fastest for the cell's step on the allocation's lanes. It is timed once, and then cached."""
    device, count, batch_size = allocation.devices[0], allocation.lanes_per_device, cell.settings.clients.batch_size
    if count == 1 or not cell.network.convolves:
        return "grouped"
    program = cell.identity["model"], cell.settings.precision, cell.source.info.image_shape, batch_size, count
    path = local_cache_dir() / "convolutions" / f"{fingerprint([program, device.device_kind, jax.__version__])}.json"
    with contextlib.suppress(Damaged):
        if record := read_record(path):
            return record["conv"]
    say(f"Timing {cell.labels['model']}'s convolutions on {count} lanes. `execution.conv` would choose without timing.")
    task = allocation.place(cell)[0]
    seconds = {
        conv: step_seconds(replace(task, conv=conv), device, count, batch_size) for conv in typing.get_args(Strategy)
    }
    fastest = min(seconds, key=seconds.__getitem__)
    with contextlib.suppress(OSError):  # `start_jax` has said that the cache cannot be written
        path.parent.mkdir(parents=True, exist_ok=True)
        write_record(path, {"conv": fastest, "seconds": {conv: str(value) for conv, value in seconds.items()}})
    return fastest


def _training_bytes(allocation: Allocation, cells: Sequence[Cell]) -> int | None:
    task, lanes = allocation.place(cells[0])
    try:
        federations = [federate(cell.settings, cell.source.dataset, task, lanes) for cell in cells[: allocation.cells]]
        return Lockstep(lanes, [Trajectory(federation, rounds=1) for federation in federations]).training_bytes()
    except Exception as error:  # from a user's attack or model, whose own cells will report it
        say(f"The compiler cannot tell the memory ({type(error).__name__}), so the estimate stands.")
        return None


def calibrated(execution: Execution, cells: Sequence[Cell], conv: Strategy | None = None) -> Allocation:
    """The allocation for cells of one task, with the compiler's memory wherever that could change it.

    `conv` is a strategy that the cells have already trained under.
    """
    allocation = allocate(execution, cells)
    if conv is None:
        conv = fastest_conv(allocation, cells[0]) if execution.conv == "auto" else execution.conv
    nothing = replace(allocation.footprint, fixed=0, per_lane=0, per_cell=0)
    most = allocate(execution, cells, nothing)
    least = allocate(execution, cells, replace(nothing, fixed=2**62))
    for _ in range(MEASUREMENTS if (most.lanes, most.cells) != (least.lanes, least.cells) else 0):
        if (needed := _training_bytes(replace(allocation, conv=conv), cells)) is None:
            break
        footprint = replace(allocation.footprint, per_lane=needed // allocation.lanes_per_device)
        before, allocation = allocation, allocate(execution, cells, footprint)
        if (before.lanes, before.cells) == (allocation.lanes, allocation.cells):
            break
    return replace(allocation, conv=conv)
