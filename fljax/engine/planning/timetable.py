"""Packing jobs onto lanes. A job is one client's training, and a lane is one slot of the vmapped axis."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from numpy.typing import ArrayLike

IDLE = -1
BUSY = 0.92
"""The share of lane-steps that should work. Rounds differ, so this leaves room above nine in ten."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Timetable:
    """What each lane does at each step, as `(lanes, steps)` arrays. Steps after the last busy one are not run."""

    orders: np.ndarray
    """A row per batch: its examples' positions, how many of them are real, and two words of a random key."""
    order: np.ndarray
    """The row of `orders` to train on. An idle lane takes the first, and its model stays as it is."""
    job: np.ndarray
    """The job in training, or `IDLE`."""
    load: np.ndarray
    """Whether that job begins with this step."""
    store: np.ndarray
    """The slot that takes the lane's model after this step; `slots` if there is none.

    A finished lane waits until one on its device is loaded, so that a round without reloading stores only once.
    """
    slots: int = field(metadata={"static": True})
    """How many finished models a device can hold."""
    sharing: int = field(default=0, metadata={"static": True})
    """If every job is one step, so many lanes in a row take jobs of one cell and share its weights. Otherwise 0."""

    def first_steps(self, count: int) -> "Timetable":
        """A timetable of the same shape that stops early, for timing. Its models mean nothing."""
        job, store = self.job.copy(), self.store.copy()
        if not self.sharing and (job[:, count:] != IDLE).any():
            job[:, count:], store[:, count:] = IDLE, self.slots
            store[:, count - 1] = np.arange(len(store)) % self.slots  # a loop ends with its last store
        return replace(self, job=job, store=store)


def step_counts(sizes: ArrayLike, batch_size: int, epochs: ArrayLike) -> np.ndarray:
    """The steps of clients with these numbers of examples."""
    exact = np.ceil(np.divide(sizes, batch_size)) * epochs
    return np.ceil(exact * (1 - 1e-12)).astype(int)  # or 0.28 of 25 batches would be 8


def batch_orders(
    examples: np.ndarray, batch_size: int, epochs: float, rng: np.random.Generator, full: bool = False
) -> np.ndarray:
    """A client's steps: its examples, shuffled afresh for each epoch, with a count and a key for each batch.

    With `full`, an epoch's last batch goes on into its first. Batch statistics of two or three examples make gradients
    thousands of times too long.
    """
    starts = np.arange(0, len(examples), batch_size)
    counts = np.minimum(batch_size, len(examples) - starts * (not full))
    positions = (starts[:, None] + np.arange(batch_size) % counts[:, None]) % len(examples)
    orders = np.empty((math.ceil(epochs), len(starts), batch_size + 3), np.uint32)
    for epoch in orders:
        epoch[:, :-3] = rng.permutation(examples)[positions]
        epoch[:, -3] = counts
        epoch[:, -2:] = rng.integers(2**32, size=(len(starts), 2), dtype=np.uint32)
    return orders.reshape(-1, batch_size + 3)[: step_counts(len(examples), batch_size, epochs)]


def poisson_orders(
    examples: np.ndarray, batch_size: int, rows: int, steps: int, rng: np.random.Generator
) -> np.ndarray:
    """Steps in which each example is taken independently, so that a batch has `batch_size` of them on average."""
    orders = np.empty((steps, rows + 3), np.uint32)
    for order in orders:
        taken = rng.choice(examples, rng.binomial(len(examples), min(batch_size / len(examples), 1)), replace=False)
        order[:-3], order[-3], order[-2:] = examples[0], len(taken), rng.integers(2**32, size=2, dtype=np.uint32)
        order[:-3][: len(taken)] = taken
    return orders


def widened(orders: np.ndarray, rows: int) -> np.ndarray:
    """The same batches, with filler up to so many rows."""
    spare = rows + 3 - orders.shape[1]
    return np.hstack([orders[:, :-3], np.repeat(orders[:, :1], spare, axis=1), orders[:, -3:]]) if spare else orders


def _roomy(count: int) -> int:
    """The next power of four, so that few seeds and partitions need a program of their own."""
    return 4 ** max(((int(count) - 1).bit_length() + 1) // 2, 2)


@dataclass(frozen=True)
class Capacity:
    """The shape of a group's timetables, which is the same in every round."""

    devices: int
    lanes: int
    slots: int
    steps: int
    orders: int
    sharing: int = 0

    @classmethod
    def of(cls, longest: Sequence[int], orders: int, devices: int, lanes: int) -> "Capacity":
        """For jobs of at most these lengths, which draw on at most this many orders."""
        share = -(-len(longest) // devices)
        per_device = lanes // devices
        slots = share if per_device >= share else min(share + share // 3, len(longest))
        steps = sum(sorted(longest)[-slots:]) // per_device + max(longest)
        return cls(devices, lanes, slots, _roomy(steps), _roomy(orders))

    @classmethod
    def of_single_steps(
        cls, jobs: Sequence[int], orders: int, devices: int, lanes: int, alike: bool = True
    ) -> "Capacity":
        """For cells with so many jobs of one step. If a cell's start `alike`, as many lanes share weights as
        leaves few of them idle."""

        def shared_by(sharing: int) -> Capacity:
            runs = sum(-(-count // sharing) for count in jobs)
            steps = -(-runs // (lanes // devices // sharing * devices))
            per_device = -(-runs // (steps * devices)) * sharing
            return cls(devices, per_device * devices, per_device * steps, steps, _roomy(orders), sharing)

        candidates = [shared_by(sharing) for sharing in range(min(lanes // devices, max(jobs)) if alike else 1, 0, -1)]
        return next(own for own in candidates if BUSY * own.slots <= candidates[-1].slots)

    def _pack_single_steps(self, cells: np.ndarray) -> np.ndarray:
        """As `pack`, for jobs in the order of their cells."""
        _, firsts, which, counts = np.unique(cells, return_index=True, return_inverse=True, return_counts=True)
        taken = -(-counts // self.sharing) * self.sharing
        step, lane = np.divmod((np.cumsum(taken) - taken - firsts)[which] + np.arange(len(cells)), self.lanes)
        per_device = self.lanes // self.devices
        return np.array([lane, step, step * per_device + lane % per_device])

    def pack(self, lengths: Sequence[int]) -> np.ndarray:
        """Each job's lane, first step and slot: longest first, onto the lane that is free soonest."""
        per_device = self.lanes // self.devices
        free = sorted((0, *divmod(lane, per_device)[::-1]) for lane in range(self.lanes))
        taken, places = [0] * self.devices, [(0, 0, 0)] * len(lengths)
        for job in sorted(range(len(lengths)), key=lambda job: -lengths[job]):
            while taken[free[0][2]] == self.slots:
                heapq.heappop(free)
            start, lane, device = free[0]
            heapq.heapreplace(free, (start + lengths[job], lane, device))
            places[job] = device * per_device + lane, start, taken[device]
            taken[device] += 1
        return np.array(places, int).reshape(-1, 3).T

    def place(self, lengths: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Each job's lane, first step and slot."""
        return self._pack_single_steps(cells) if self.sharing else self.pack(lengths.tolist())

    def timetable(self, orders: np.ndarray, jobs: np.ndarray) -> tuple[Timetable, np.ndarray]:
        """The timetable of `jobs` (rows of number, first order, length, cell), and each one's place among the slots."""
        number, first, length, cell = jobs.T
        lane, start, slot = self.place(length, cell)
        order, job, store = (np.full((self.lanes, self.steps), fill, np.int32) for fill in (0, IDLE, self.slots))
        load = np.zeros(job.shape, bool)
        own = np.repeat(np.arange(len(jobs)), length)
        step = np.arange(len(own)) - (np.cumsum(length) - length)[own]
        order[lane[own], start[own] + step] = first[own] + step
        job[lane[own], start[own] + step] = number[own]
        load[lane, start] = True
        device, end = lane // (self.lanes // self.devices), start + length
        for own in (device == number for number in np.unique(device)):
            pauses = np.unique(np.append(start[own], end[own].max()))
            store[lane[own], pauses[np.searchsorted(pauses, end[own])] - 1] = slot[own]
        padded = np.zeros((self.orders, orders.shape[1]), np.uint32)
        padded[: len(orders)] = orders
        return Timetable(padded, order, job, load, store, self.slots, self.sharing), device * self.slots + slot
