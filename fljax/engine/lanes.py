"""Local training of many clients at once. A lane is one slot of the vmapped axis, and takes clients in turn."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from fljax.attacks.base import DataAttack
from fljax.engine import step
from fljax.engine.pools import Looping, Stepwise
from fljax.engine.task import Task
from fljax.registry import Configured

STRIDE, STRIDE_PIXELS = 32, 2**21
"""The most steps, and values in their images, that one call takes where a loop is safe and pays."""


class Poison(NamedTuple):
    attack: Configured[DataAttack]
    round: int
    attacker_index: int


@dataclass(frozen=True)
class Job:
    """One client's training in one round. Its arrays are on every device."""

    model: jax.Array
    orders: np.ndarray
    """A row per step, as `step.gather` takes it."""
    rates: np.ndarray
    extras: step.Extras = step.Extras()  # noqa: RUF009
    poison: Poison | None = None


def batch_orders(examples: np.ndarray, batch_size: int, epochs: int, rng: np.random.Generator) -> np.ndarray:
    """A client's steps: its examples, shuffled afresh for each epoch, with a count and a key for each batch."""
    starts = np.arange(0, len(examples), batch_size)
    counts = np.minimum(batch_size, len(examples) - starts)
    positions = starts[:, None] + np.arange(batch_size) % counts[:, None]
    orders = np.empty((epochs, len(starts), batch_size + 3), np.uint32)
    for epoch in orders:
        epoch[:, :-3] = rng.permutation(examples)[positions]
        epoch[:, -3] = counts
        epoch[:, -2:] = rng.integers(2**32, size=(len(starts), 2), dtype=np.uint32)
    return orders.reshape(-1, batch_size + 3)


def pack(lengths: Sequence[int], lanes: int) -> list[tuple[int, int]]:
    """Each job's lane and first step: longest first, onto the lane that is free soonest."""
    free = [(0, lane) for lane in range(lanes)]
    places = [(0, 0)] * len(lengths)
    for job in sorted(range(len(lengths)), key=lambda job: -lengths[job]):
        start, lane = free[0]
        heapq.heapreplace(free, (start + lengths[job], lane))
        places[job] = lane, start
    return places


class Trainer:
    """Trains jobs of one task, from any number of cells. Nothing here waits for the device."""

    def __init__(self, task: Task, lanes: int, batch_size: int) -> None:
        self.task = task
        self.lanes = lanes
        self.batch_size = batch_size
        looped = task.home.platform == "cpu" and lanes == task.mesh.size and not task.net.network.convolves
        fitting = STRIDE_PIXELS // (batch_size * math.prod(task.dataset.image_shape))
        self.stride = min(max(fitting, 2), STRIDE) if looped else 1
        self._pools: dict[Any, Stepwise | Looping] = {}

    def train(self, jobs: Sequence[Job]) -> list[jax.Array]:
        """Each job's local model, on the home device."""
        kinds = defaultdict(list)
        for number, job in enumerate(jobs):
            kinds[job.orders.shape[1] - 3, *(extra is None for extra in job.extras)].append(number)
        models: dict[int, jax.Array] = {}
        for kind, numbers in kinds.items():
            models.update(zip(numbers, self._run(kind, [jobs[number] for number in numbers]), strict=True))
        return [models[number] for number in range(len(jobs))]

    def _run(self, kind: tuple[Any, ...], jobs: list[Job]) -> list[jax.Array]:
        task = self.task
        width = self.lanes if kind[0] == self.batch_size else task.mesh.size  # only root runs have another batch size
        orders, controls, starting, ending = _timetable(jobs, width, self.stride)
        starts = [step.Start(job.model, job.rates, job.extras) for job in jobs]
        lanes = self._pools.pop(kind, None) or (Looping if self.stride > 1 else Stepwise)(task, width, starts[0])
        models = {}
        for now, until in itertools.pairwise(sorted({*range(0, max(ending), self.stride), *ending})):
            for lane, number in starting[now]:
                lanes.load(lane, starts[number])
            if now % self.stride == 0:
                batches = self._batches(orders, controls, slice(now, now + self.stride))
            lanes.train(batches, now % self.stride, until - now)
            for lane, number in ending.get(until, ()):
                models[number] = task.at_home(lanes.unload(lane))
        self._pools[kind] = lanes
        return [models[number] for number in range(len(jobs))]

    def _batches(self, orders: np.ndarray, controls: dict[Any, np.ndarray], steps: slice) -> step.Batch:
        task = self.task
        batches = step.gather(task.mesh, task.augmentation, task.x_train, task.y_train, orders[:, steps])
        for attack, control in controls.items():
            if control[:, steps, 0].any():
                batches = step.poison(
                    task.mesh, attack, task.dataset.num_classes, task.pixels, batches, control[:, steps]
                )
        return batches


Events = dict[int, list[tuple[int, int]]]


def _timetable(jobs: list[Job], width: int, stride: int) -> tuple[np.ndarray, dict[Any, np.ndarray], Events, Events]:
    """Orders and attacks' controls by lane and step, and the (lane, job) pairs that start and end before a step."""
    places = pack([len(job.orders) for job in jobs], width)
    length = max(start + len(job.orders) for job, (_, start) in zip(jobs, places, strict=True))
    length += -length % stride
    orders = np.zeros((width, length, jobs[0].orders.shape[1]), np.uint32)
    orders[:, :, -3] = 1  # an idle lane steps on one example, and nobody reads its result
    controls: dict[Any, np.ndarray] = defaultdict(lambda: np.zeros((width, length, 3), np.int32))
    starting: Events = defaultdict(list)
    ending: Events = defaultdict(list)
    for number, (job, (lane, start)) in enumerate(zip(jobs, places, strict=True)):
        end = start + len(job.orders)
        orders[lane, start:end] = job.orders
        if job.poison:
            controls[job.poison.attack][lane, start:end] = 1, job.poison.round, job.poison.attacker_index
        starting[start].append((lane, number))
        ending[end].append((lane, number))
    return orders, controls, starting, ending
