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
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fljax import tree
from fljax.engine.local import client
from fljax.engine.local.client import Batch, Lane, SingleSteps
from fljax.engine.local.jobs import Jobs
from fljax.engine.planning.timetable import IDLE, Timetable
from fljax.engine.stacking import as_one, only
from fljax.engine.task import Task
from fljax.tree import PyTree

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

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("lanes",))

    def everywhere(self, arrays: T) -> T:
        return arrays if len(self.devices) == 1 else jax.device_put(arrays, NamedSharding(self.mesh, WHOLE))

    def at_home(self, arrays: T) -> T:
        """The first device's copy of arrays that are everywhere. Under `jit`, each device works on its own copy."""
        return (
            arrays
            if len(self.devices) == 1 or _traced(arrays)
            else jax.tree.map(lambda leaf: leaf.addressable_data(0), arrays)
        )

    def on_each_device(self, fn: Callable[..., T], whole: tuple[object, ...], *split: object) -> T:
        """`fn(*whole, *split)`, where each device gets its own lanes' part of `split`."""
        if len(self.devices) > 1:
            specs = (*[WHOLE] * len(whole), *[SPLIT] * len(split))
            fn = jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)
        return fn(*whole, *split)

    def train(self, task: Task, jobs: Jobs, timetable: Timetable) -> list[jax.Array]:
        """Each device's slots of trained models, brought to the first device. Nothing here waits for a result."""
        if _traced(jobs):
            return [self.everywhere(_differentiable(self, task, jobs, timetable))]
        if self.loop == "device":
            parts = [device_loop(self, task, jobs, timetable)]
        else:
            parts = (_host_single_steps if timetable.sharing else _host_loop)(self, task, jobs, timetable)
        if len(self.devices) == 1:
            return parts
        shards = [part.addressable_data(device) for device in range(len(self.devices)) for part in parts]
        return jax.device_put(shards, self.devices[0])

    def lowered(self, task: Task, jobs: Jobs, timetable: Timetable) -> jax.stages.Lowered:
        """The program of `train` that holds the step."""
        if self.loop == "device":
            return device_loop.lower(self, task, jobs, timetable)
        orders, numbers = timetable.orders[timetable.order[:, 0]], timetable.job[:, 0]
        if timetable.sharing:
            steps = _single_steps.eval_shape(self, task, jobs, orders, numbers)
            return _step_once.lower(self, timetable.sharing, task, jobs.models, steps)
        state, _ = _begin.eval_shape(self, timetable.slots, task, jobs, numbers)
        batches = _batches.eval_shape(self, task, jobs, orders, numbers)
        return host_step.lower(self, task, state, batches, timetable.load[:, 0])

    def compiled_bytes(self, task: Task, jobs: Jobs, timetables: Sequence[Timetable]) -> int | None:
        """What the largest training program needs on a device beside its inputs; None if the compiler does not say."""
        needs = []
        for timetable in timetables:
            if (memory := self.lowered(task, jobs, timetable).compile().memory_analysis()) is None:
                return None
            needs.append(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        return max(needs)


def _traced(arrays: object) -> bool:
    return isinstance(jax.tree.leaves(arrays)[0], jax.core.Tracer)


def _empty(task: Task, jobs: Jobs, numbers: jax.Array, slots: int, flat: bool) -> tuple[Lane, jax.Array]:
    return client.fresh_lanes(task, jobs, numbers, flat), jnp.zeros((slots, task.net.whole.size), jnp.float32)


@functools.partial(jax.jit, static_argnums=0, static_argnames="fixed")
def device_loop(lanes: Lanes, task: Task, jobs: Jobs, timetable: Timetable, fixed: bool = False) -> jax.Array:
    """With `fixed`, the loop has a fixed length, which `jax.grad` needs, and skips its idle steps one by one."""

    def run(task: Task, jobs: Jobs, orders: jax.Array, *columns: jax.Array) -> jax.Array:
        order, job, load, store = columns
        stored = jnp.any(store < timetable.slots, axis=0)
        steps = jnp.arange(1, len(stored) + 1, dtype=jnp.int32)
        length, next_end = jnp.max(stored * steps), jax.lax.cummin(jnp.where(stored, steps, len(steps)), reverse=True)

        def step(now: jax.Array, state: Lane) -> Lane:
            batches = client.batches(task, jobs, orders[order[:, now]], job[:, now])
            return client.step(task, state, batches, job[:, now] != IDLE)

        def stretch(carry: Carry) -> Carry:
            """From the loading of some lanes to the next."""
            now, state, models = carry
            fresh = client.fresh_lanes(task, jobs, job[:, now], flat=False)
            if fixed:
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

        first = jnp.int32(0), *_empty(task, jobs, job[:, 0], timetable.slots, flat=False)
        if fixed:
            return jax.lax.fori_loop(0, len(steps), unless_done, first)[2]
        return jax.lax.while_loop(lambda carry: carry[0] < length, stretch, first)[2]

    def run_single_steps(task: Task, jobs: Jobs, orders: jax.Array, *columns: jax.Array) -> jax.Array:
        def step(order: jax.Array, numbers: jax.Array) -> jax.Array:
            steps = client.single_steps(task, jobs, orders[order], numbers)
            return client.step_once(timetable.sharing, task, jobs.models, steps)

        return jax.lax.map(lambda now: step(*now), (columns[0].T, columns[1].T)).reshape(timetable.slots, -1)

    columns = timetable.order, timetable.job, timetable.load, timetable.store
    loop = run_single_steps if timetable.sharing else run
    return lanes.on_each_device(loop, (task, jobs, timetable.orders), *columns)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(lanes: Lanes, task: Task, jobs: Jobs, timetable: Timetable) -> jax.Array:
    """`device_loop`, of which only a derivative pays for the loop of fixed length."""
    return device_loop(lanes, task, jobs, timetable)


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _derivative(lanes: Lanes, arguments: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    structure: PyTree
    leaves, structure = jax.tree.flatten(arguments)
    # Zeros for the rest would be as large as the dataset.
    moving = {n: x for n, x in enumerate(structure.flatten_up_to(tangents)) if not isinstance(x, SymbolicZero)}

    def loop(moved: dict[int, jax.Array]) -> jax.Array:
        return device_loop(lanes, *structure.unflatten(moved.get(*pair) for pair in enumerate(leaves)), fixed=True)

    return jax.jvp(loop, ({n: leaves[n] for n in moving},), (moving,))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _begin(lanes: Lanes, slots: int, task: Task, jobs: Jobs, numbers: jax.Array) -> tuple[Lane, jax.Array]:
    return lanes.on_each_device(functools.partial(_empty, slots=slots, flat=task.net.deep), (task, jobs), numbers)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _load(lanes: Lanes, task: Task, jobs: Jobs, state: Lane, numbers: jax.Array, load: jax.Array) -> Lane:
    def reload(task: Task, jobs: Jobs, state: Lane, numbers: jax.Array, load: jax.Array) -> Lane:
        return tree.where(load, client.fresh_lanes(task, jobs, numbers, task.net.deep), state)

    return lanes.on_each_device(reload, (task, jobs), state, numbers, load)


@functools.partial(jax.jit, static_argnums=0)
def _batches(lanes: Lanes, task: Task, jobs: Jobs, orders: jax.Array, numbers: jax.Array) -> Batch:
    return lanes.on_each_device(client.batches, (task, jobs), orders, numbers)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def host_step(lanes: Lanes, task: Task, state: Lane, batches: Batch, busy: jax.Array) -> Lane:
    return lanes.on_each_device(client.step, (task,), state, batches, busy)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _store(lanes: Lanes, task: Task, models: jax.Array, state: Lane, slots: jax.Array) -> jax.Array:
    return lanes.on_each_device(client.store, (task,), models, state, slots)


def _host_loop(lanes: Lanes, task: Task, jobs: Jobs, timetable: Timetable) -> list[jax.Array]:
    """Poisoning is a program of its own here, so the step compiles once for a task, whatever the attacks."""
    state, models = _begin(lanes, timetable.slots, task, jobs, timetable.job[:, 0])
    columns = timetable.order.T, timetable.job.T, timetable.load.T, timetable.store.T
    for now, (order, numbers, load, store) in enumerate(zip(*columns, strict=True)):
        if np.all(numbers == IDLE):
            break
        if now and load.any():
            state = _load(lanes, task, jobs, state, numbers, load)
        batches = _batches(lanes, task, jobs, timetable.orders[order], numbers)
        state = host_step(lanes, task, state, batches, numbers != IDLE)
        if np.any(store < timetable.slots):
            models = _store(lanes, task, models, state, store)
    return [models]


@functools.partial(jax.jit, static_argnums=0)
def _single_steps(lanes: Lanes, task: Task, jobs: Jobs, orders: jax.Array, numbers: jax.Array) -> SingleSteps:
    return lanes.on_each_device(client.single_steps, (task, jobs), orders, numbers)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step_once(lanes: Lanes, sharing: int, task: Task, models: jax.Array, steps: SingleSteps) -> jax.Array:
    return lanes.on_each_device(functools.partial(client.step_once, sharing), (task, models), steps)


def _host_single_steps(lanes: Lanes, task: Task, jobs: Jobs, timetable: Timetable) -> list[jax.Array]:
    columns = zip(timetable.orders[timetable.order.T], timetable.job.T, strict=True)
    waves = (_single_steps(lanes, task, jobs, orders, numbers) for orders, numbers in columns)
    return [_step_once(lanes, timetable.sharing, task, jobs.models, steps) for steps in waves]
