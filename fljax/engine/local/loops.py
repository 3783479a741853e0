"""The two ways through a timetable. Both load, step and store with the functions of `client`.

`device` is one compiled loop, in which the lanes reload themselves. Under `host`, Python launches each step, since
on a CPU a stock convolution's gradient runs about 30 times slower inside a compiled loop. Where every job is one step,
both skip loading and storing: a step reads the cell's model, and gives the clients'.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fljax import tree
from fljax.engine.local import client
from fljax.engine.local.client import Batch, Lane, SingleSteps, Starts, as_one, only
from fljax.engine.planning.timetable import IDLE, Timetable
from fljax.engine.task import Task

Loop = Literal["device", "host"]
T = TypeVar("T")
Carry = tuple[jax.Array, Lane, jax.Array]
"""The next step's number, the lanes, and the slots of finished models."""
SPLIT, WHOLE = PartitionSpec("lanes"), PartitionSpec()


@dataclass(frozen=True)
class Lanes:
    """Where clients train. The server's work runs on the first device."""

    devices: tuple[jax.Device, ...]
    count: int
    loop: Loop = "device"
    differentiable: bool = False
    """Whether the compiled loop has a fixed length, which `jax.grad` needs, and skips its idle steps one by one."""

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("lanes",))

    def everywhere(self, arrays: T) -> T:
        return arrays if len(self.devices) == 1 else jax.device_put(arrays, NamedSharding(self.mesh, WHOLE))

    def at_home(self, arrays: T) -> T:
        """The first device's copy of arrays that are everywhere."""
        return arrays if len(self.devices) == 1 else jax.tree.map(lambda leaf: leaf.addressable_data(0), arrays)

    def on_each_device(self, fn: Callable[..., T], whole: tuple[object, ...], *split: object) -> T:
        """`fn(*whole, *split)`, where each device gets its own lanes' part of `split`."""
        if len(self.devices) > 1:
            specs = (*[WHOLE] * len(whole), *[SPLIT] * len(split))
            fn = jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)
        return fn(*whole, *split)

    def train(self, task: Task, starts: Starts, timetable: Timetable) -> list[jax.Array]:
        """Each device's slots of trained models, brought to the first device. Nothing here waits for a result."""
        if self.loop == "device":
            parts = [device_loop(self, task, starts, timetable)]
        else:
            parts = (_host_single_steps if timetable.sharing else _host_loop)(self, task, starts, timetable)
        if len(self.devices) == 1:
            return parts
        shards = [part.addressable_data(device) for device in range(len(self.devices)) for part in parts]
        return jax.device_put(shards, self.devices[0])

    def lowered(self, task: Task, starts: Starts, timetable: Timetable) -> jax.stages.Lowered:
        """The program of `train` that holds the step."""
        if self.loop == "device":
            return device_loop.lower(self, task, starts, timetable)
        orders, jobs = timetable.orders[timetable.order[:, 0]], timetable.job[:, 0]
        if timetable.sharing:
            steps = _single_steps.eval_shape(self, task, starts, orders, jobs)
            return _step_once.lower(self, timetable.sharing, task, starts.model, steps)
        state, _ = _begin.eval_shape(self, timetable.slots, task, starts, jobs)
        batches = _batches.eval_shape(self, task, starts, orders, jobs)
        return host_step.lower(self, task, state, batches, timetable.load[:, 0])

    def compiled_bytes(self, task: Task, starts: Starts, timetables: Sequence[Timetable]) -> int | None:
        """What the largest training program needs on a device beside its inputs; None if the compiler does not say."""
        needs = []
        for timetable in timetables:
            if (memory := self.lowered(task, starts, timetable).compile().memory_analysis()) is None:
                return None
            needs.append(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        return max(needs)


def _empty(task: Task, starts: Starts, jobs: jax.Array, slots: int, flat: bool) -> tuple[Lane, jax.Array]:
    return client.fresh_lanes(task, starts, jobs, flat), jnp.zeros((slots, task.net.whole.size), jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def device_loop(lanes: Lanes, task: Task, starts: Starts, timetable: Timetable) -> jax.Array:
    def run(task: Task, starts: Starts, orders: jax.Array, *columns: jax.Array) -> jax.Array:
        order, job, load, store = columns
        stored = jnp.any(store < timetable.slots, axis=0)
        steps = jnp.arange(1, len(stored) + 1, dtype=jnp.int32)
        length, next_end = jnp.max(stored * steps), jax.lax.cummin(jnp.where(stored, steps, len(steps)), reverse=True)

        def step(now: jax.Array, state: Lane) -> Lane:
            batches = client.batches(task, starts, orders[order[:, now]], job[:, now])
            return client.step(task, state, batches, job[:, now] != IDLE)

        def stretch(carry: Carry) -> Carry:
            """From the loading of some lanes to the next."""
            now, state, models = carry
            fresh = client.fresh_lanes(task, starts, job[:, now], flat=False)
            if lanes.differentiable:
                end, state = now + 1, step(now, tree.where(load[:, now], fresh, state))
            elif len(job) > 1:
                end = next_end[now]
                state = jax.lax.fori_loop(now, end, step, tree.where(load[:, now], fresh, state))
            else:  # with its axis of length 1, a lane's weights would be copied at every step
                end = next_end[now]
                lane = jax.lax.fori_loop(now, end, lambda t, lane: only(step(t, as_one(lane))), only(fresh))
                state = as_one(lane)
            return end, state, client.store(task, models, state, store[:, end - 1])

        def unless_done(_: jax.Array, carry: Carry) -> Carry:
            return jax.lax.cond(carry[0] < length, stretch, lambda carry: carry, carry)

        first = jnp.int32(0), *_empty(task, starts, job[:, 0], timetable.slots, flat=False)
        if lanes.differentiable:
            return jax.lax.fori_loop(0, len(steps), unless_done, first)[2]
        return jax.lax.while_loop(lambda carry: carry[0] < length, stretch, first)[2]

    def run_single_steps(task: Task, starts: Starts, orders: jax.Array, *columns: jax.Array) -> jax.Array:
        def step(order: jax.Array, jobs: jax.Array) -> jax.Array:
            steps = client.single_steps(task, starts, orders[order], jobs)
            return client.step_once(timetable.sharing, task, starts.model, steps)

        return jax.lax.map(lambda now: step(*now), (columns[0].T, columns[1].T)).reshape(timetable.slots, -1)

    columns = timetable.order, timetable.job, timetable.load, timetable.store
    loop = run_single_steps if timetable.sharing else run
    return lanes.on_each_device(loop, (task, starts, timetable.orders), *columns)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _begin(lanes: Lanes, slots: int, task: Task, starts: Starts, jobs: jax.Array) -> tuple[Lane, jax.Array]:
    return lanes.on_each_device(functools.partial(_empty, slots=slots, flat=task.net.deep), (task, starts), jobs)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _load(lanes: Lanes, task: Task, starts: Starts, state: Lane, jobs: jax.Array, load: jax.Array) -> Lane:
    def reload(task: Task, starts: Starts, state: Lane, jobs: jax.Array, load: jax.Array) -> Lane:
        return tree.where(load, client.fresh_lanes(task, starts, jobs, task.net.deep), state)

    return lanes.on_each_device(reload, (task, starts), state, jobs, load)


@functools.partial(jax.jit, static_argnums=0)
def _batches(lanes: Lanes, task: Task, starts: Starts, orders: jax.Array, jobs: jax.Array) -> Batch:
    return lanes.on_each_device(client.batches, (task, starts), orders, jobs)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def host_step(lanes: Lanes, task: Task, state: Lane, batches: Batch, busy: jax.Array) -> Lane:
    return lanes.on_each_device(client.step, (task,), state, batches, busy)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _store(lanes: Lanes, task: Task, models: jax.Array, state: Lane, slots: jax.Array) -> jax.Array:
    return lanes.on_each_device(client.store, (task,), models, state, slots)


def _host_loop(lanes: Lanes, task: Task, starts: Starts, timetable: Timetable) -> list[jax.Array]:
    """Poisoning is a program of its own here, so the step compiles once for a task, whatever the attacks."""
    state, models = _begin(lanes, timetable.slots, task, starts, timetable.job[:, 0])
    columns = timetable.order.T, timetable.job.T, timetable.load.T, timetable.store.T
    for now, (order, jobs, load, store) in enumerate(zip(*columns, strict=True)):
        if np.all(jobs == IDLE):
            break
        if now and load.any():
            state = _load(lanes, task, starts, state, jobs, load)
        batches = _batches(lanes, task, starts, timetable.orders[order], jobs)
        state = host_step(lanes, task, state, batches, jobs != IDLE)
        if np.any(store < timetable.slots):
            models = _store(lanes, task, models, state, store)
    return [models]


@functools.partial(jax.jit, static_argnums=0)
def _single_steps(lanes: Lanes, task: Task, starts: Starts, orders: jax.Array, jobs: jax.Array) -> SingleSteps:
    return lanes.on_each_device(client.single_steps, (task, starts), orders, jobs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step_once(lanes: Lanes, sharing: int, task: Task, models: jax.Array, steps: SingleSteps) -> jax.Array:
    return lanes.on_each_device(functools.partial(client.step_once, sharing), (task, models), steps)


def _host_single_steps(lanes: Lanes, task: Task, starts: Starts, timetable: Timetable) -> list[jax.Array]:
    columns = zip(timetable.orders[timetable.order.T], timetable.job.T, strict=True)
    waves = (_single_steps(lanes, task, starts, orders, jobs) for orders, jobs in columns)
    return [_step_once(lanes, timetable.sharing, task, starts.model, steps) for steps in waves]
