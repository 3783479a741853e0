"""How a task's cells use the devices: how many train together, on how many lanes, and in which loop."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import jax

from fljax.data import Dataset
from fljax.engine.chain import first_tables
from fljax.engine.local.loops import Lanes, Loop
from fljax.engine.options import components
from fljax.engine.planning.draws import Draws
from fljax.engine.planning.occupancy import Occupancy
from fljax.engine.planning.population import Population, Splits
from fljax.engine.rehearsal import blank_setup
from fljax.engine.task import Task, chunk_size, flat_network
from fljax.errors import InputError
from fljax.inputs import Input
from fljax.memory_limits import memory_limit
from fljax.models import Network
from fljax.models.tuned.strategies import Choice, as_record
from fljax.study.cells import Cell
from fljax.study.data_checks import abstract_task, labelled
from fljax.study.execution import MAX_SHARED_CELLS, Execution

USABLE = 0.8
"""The share of a device's memory that a group may fill."""
PROCESS_BYTES = 450_000_000
"""Python, JAX and its compiler, which on a CPU share the memory of the arrays."""
ROUNDS_APART = 250
"""The rounds for each core from which cells train on a core each."""


def by_task(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Cells in the sets that share one compiled training step, and so can train together."""
    groups = defaultdict(list)
    for cell in cells:
        settings = cell.settings
        step = cell.network, cell.augmentation, settings.batch_rows, settings.clients.optimizer
        # Under a feature shift the stored examples depend on who holds them.
        shift = settings.partition.value("feature_shift") and Draws.key(settings)
        groups[
            cell.source, *step, settings.cohort_size, settings.privacy.level == "example", settings.ditto, shift
        ].append(cell)
    return list(groups.values())


@dataclass(frozen=True)
class Footprint:
    """Bytes on a group's first device, which holds the most."""

    fixed: int
    per_lane: int
    per_cell: int
    per_client: int
    """The part of `per_cell` that grows with `clients.total`."""

    @classmethod
    def estimate(cls, cells: Sequence[Cell], platform: str) -> "Footprint":
        """From shapes alone, for cells of one task."""
        network, info = cells[0].network, cells[0].source.info
        vector = 4 * flat_network(network).whole.size
        task, chunk, batch = (
            Task.abstract(info, network, None),
            chunk_size(platform),
            cells[0].settings.batch_rows,
        )
        data = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(task))
        held, remembered, working = map(max, zip(*(_vectors(cell) for cell in cells), strict=True))
        root_batch = max(cell.settings.server.root_batch_size or 1 for cell in cells)
        inferring = network.activation_bytes(max(task.objective.chunk(chunk, info.input_shape) // 4, root_batch))
        passing = max(vector * working, inferring + vector, network.embedding_bytes(chunk // 16))
        changed = any(cell.augmentation or any(attack.data for attack in cell.settings.attacks) for cell in cells)
        per_lane = 6 * vector + network.activation_bytes(batch) + changed * network.embedding_bytes(batch) // 4
        if cells[0].settings.privacy.level == "example":  # at worst, a gradient for each example
            per_lane += vector * batch
        return cls(data + passing, per_lane, vector * (held + remembered), vector * remembered)

    def bytes(self, lanes_per_device: int, cells: int) -> int:
        return self.fixed + lanes_per_device * self.per_lane + cells * self.per_cell


_KEPT: dict[Hashable, int] = {}


def _kept_by_clients(cell: Cell) -> int:
    """The size of the clients' store, in models. A study has many cells, and few kinds of store."""
    settings = cell.settings
    if (kind := (cell.network, settings.clients, settings.topology)) not in _KEPT:
        task = abstract_task(cell)
        tables = first_tables(blank_setup(task, settings, {}))
        _KEPT[kind] = -(-sum(leaf.size for leaf in jax.tree.leaves(tables)) // task.net.whole.size)
    return _KEPT[kind]


def _vectors(cell: Cell) -> tuple[int, int, int]:
    """Model-sized vectors that a cell holds through a round, keeps for its clients, and needs while it aggregates."""
    settings, clients = cell.settings, cell.settings.clients
    remembered = _kept_by_clients(cell)
    if settings.topology and Input.STATE in settings.defence.needs:
        rows = sum(own.members.size for own in Splits.blank(settings, 0).graph)
        remembered += 2 * (rows if Input.NUM_CLIENTS in settings.defence.needs else clients.total)
    elif settings.defence.needs >= {Input.STATE, Input.NUM_CLIENTS}:
        remembered += 2 * clients.total  # at worst, such a rule keeps a row for every client, before and after
    probing = 2 if Input.DEFENCE in settings.attack_needs else 1
    n = settings.cohort_size
    return (
        2 * n
        + 6
        + 2 * clients.delay.max
        + n * (settings.starts_apart + 2 * bool(settings.topology) + 2 * settings.ditto),
        remembered,
        4 * n * probing,
    )


@dataclass(frozen=True)
class Allocation:
    """Groups of `cells` cells, each on `lanes` lanes. There are as many at once as `places` has sets of devices."""

    places: tuple[tuple[jax.Device, ...], ...]
    lanes: int
    cells: int
    loop: Loop
    footprint: Footprint
    available: float
    """Bytes on each device."""
    conv: Choice = "grouped"

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        return self.places[0]

    @property
    def lanes_per_device(self) -> int:
        return self.lanes // len(self.devices)

    @property
    def bytes(self) -> int:
        """On one device."""
        return self.footprint.bytes(self.lanes_per_device, self.cells)

    @property
    def peak(self) -> int:
        """On an accelerator, or for a CPU, whose devices share one memory, in the whole process."""
        if self.devices[0].platform != "cpu":
            return self.bytes
        return PROCESS_BYTES + len(self.places) * self.footprint.bytes(self.lanes, self.cells)

    def smaller(self) -> "Allocation | None":
        """About half the lanes and cells, or None if there is nothing left to halve."""
        count, shared_memory = len(self.devices), self.devices[0].platform == "cpu"
        if self.lanes > count or self.cells > 1:
            return replace(self, lanes=-(-self.lanes // count // 2) * count, cells=-(-self.cells // 2))
        if shared_memory and len(self.places) > 1:
            return replace(self, places=self.places[: len(self.places) // 2])
        if shared_memory and count > 1:
            return replace(self, places=(self.devices[: count // 2],), lanes=count // 2)
        return None

    def place(self, cell: Cell, place: int = 0, dataset: Dataset | None = None) -> tuple[Task, Lanes]:
        """The cell's task and lanes in one of the places, with its own dataset unless another is given."""
        devices = self.places[place]
        data, shifted = dataset or cell.source.dataset, None
        if dataset is None and cell.settings.partition.value("feature_shift"):
            shifted = Population.draw(cell.settings, data).shifted(cell.settings, data)
        task = Task.on(devices[0], data, cell.network, cell.augmentation, shifted)
        return replace(task, conv=self.conv), Lanes(devices, self.lanes, self.loop)

    def record(self) -> dict[str, object]:
        sizes = {"devices": len(self.devices), "lanes": self.lanes, "cells": self.cells}
        return {**sizes, "loop": self.loop, "conv": as_record(self.conv)}


def _memory(device: jax.Device, count: int) -> float:
    if device.platform == "cpu":
        return memory_limit() / count
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def _loop_on_cpu(network: Network) -> Loop:
    """In a compiled loop, a stock convolution's gradient is slow. A deep network gains little, and delays Ctrl-C."""
    return "device" if not network.convolves or (network.tuned and not flat_network(network).deep) else "host"


def on_host(cell: Cell) -> bool:
    return any(getattr(part.component, "host", None) for part in components(cell.settings).values())


def _repays_a_core_each(cells: Sequence[Cell], cores: int) -> bool:
    """With a cell of its own, no core waits for the server's work. But each core compiles for itself."""
    rounds = sum(cell.settings.rounds for cell in cells)
    if any(on_host(cell) for cell in cells):  # JAX calls in them would wait for ever, with every thread taken
        return False
    return not cells[0].network.convolves and len(cells) >= 4 * cores and rounds >= ROUNDS_APART * cores


def occupancy(cells: Sequence[Cell], together: int, devices: int) -> Occupancy:
    settings, dataset = labelled(cells[0].source, [cell.settings for cell in cells])
    return Occupancy(settings, together, dataset, devices)


def allocate(execution: Execution, cells: Sequence[Cell], footprint: Footprint | None = None) -> Allocation:
    """The allocation for cells of one task, by an estimate of their memory unless a better `footprint` is known."""
    local, clients = jax.local_devices(), cells[0].settings.cohort_size
    on_cpu = local[0].platform == "cpu"
    if (execution.devices or 1) > len(local):
        raise InputError(f"execution.devices: {execution.devices} are asked for, but JAX has {len(local)}.")
    together = min(execution.cells or (1 if on_cpu else MAX_SHARED_CELLS), len(cells))
    count = execution.devices or min(len(local), clients * together)
    if isinstance(execution.lanes, int) and execution.lanes % count:
        if execution.devices:
            raise InputError(f"execution.lanes: {execution.lanes} lanes do not divide among {count} devices.")
        count = max(fewer for fewer in range(1, count) if execution.lanes % fewer == 0)
    footprint = footprint or Footprint.estimate(cells, local[0].platform)
    available = USABLE * (execution.memory_gb * 1e9 if execution.memory_gb else _memory(local[0], count))

    wanted = execution.lanes or (count if on_cpu else "busy")

    def lanes_for(together: int, limit: int) -> int:
        """On one device, and at most `limit`."""
        most = min(-(-clients * together // count), limit)
        if wanted == "busy":
            return occupancy(cells, together, count).most_lanes(most * count) // count
        return most if wanted == "all" else min(wanted // count, most)

    if not execution.cells:
        per_cell = lanes_for(together, clients * together) / together
        while together > 1 and footprint.bytes(math.ceil(per_cell * together), together) > available:
            together -= 1
        together = math.ceil(len(cells) / math.ceil(len(cells) / together))  # or the last group would leave lanes idle
    fitting = clients * together
    while wanted == "busy" and fitting > 1 and footprint.bytes(fitting, together) > available:
        fitting -= 1
    lanes = lanes_for(together, fitting)
    loop = execution.loop or (_loop_on_cpu(cells[0].network) if on_cpu else "device")
    conv = "grouped" if execution.conv == "auto" else execution.conv
    free = on_cpu and not (execution.devices or execution.lanes or execution.cells)
    apart = Allocation(tuple((device,) for device in local), 1, 1, loop, footprint, available, conv)
    if free and _repays_a_core_each(cells, len(local)) and apart.bytes <= available:
        return apart
    return Allocation((tuple(local[:count]),), lanes * count, together, loop, footprint, available, conv)


def within_limit(execution: Execution, allocation: Allocation) -> Allocation:
    """On fewer cores, if need be. A process beyond a container's or a job's memory gets no error, but is killed."""
    if allocation.devices[0].platform != "cpu" or execution.devices or execution.lanes or execution.cells:
        return allocation
    limit = memory_limit()
    while allocation.peak > limit and (smaller := allocation.smaller()):
        allocation = smaller
    return allocation


def require_room(cells: Sequence[Cell]) -> None:
    """Refuse a task of which not even one round's models fit, however few lanes train them."""
    cell, device = cells[0], jax.local_devices()[0]
    clients, size = cell.settings.cohort_size, flat_network(cell.network).whole.size
    needed, limit = 4 * size * (clients + 2), _memory(device, 1)
    if needed > limit:
        raise InputError(
            f"model: {cell.labels['model']} has {size:,} weights, so a round of {clients} clients needs more than "
            f"{needed / 1e9:,.1f} GB of memory, and there are {limit / 1e9:,.1f} GB. Choose a smaller model, or lower "
            "clients.per_round."
        )
