"""Execution settings, which change how fast a study runs and not what it computes: devices, lanes and memory."""

import contextlib
import math
import os
import subprocess
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import jax
import psutil
from pydantic import Field

from fljax.data import Dataset
from fljax.engine.evaluation import chunk_size
from fljax.engine.lanes import Trainer
from fljax.engine.settings import Section
from fljax.engine.task import Task, flat_network
from fljax.errors import InputError
from fljax.files import cache_dir
from fljax.malloc import keep_freed_memory
from fljax.study.cells import Cell

Several = Annotated[int, Field(ge=1)]

USABLE = 0.8
"""The share of a device's memory that an estimate may fill."""
MAX_CPU_DEVICES = 8
MAX_SHARED_CELLS = 32
"""More cells than this gain nothing by training together, and each finishes later."""


class Execution(Section):
    lanes: Several | Literal["all"] | None = None
    """Clients trained at once; by default one per CPU device, or on an accelerator all that fit."""
    cells: Several | None = None
    """Cells of one task that train together; by default one on a CPU, or on an accelerator all that fit, up to 32."""
    devices: Several | None = None
    """Local devices that the lanes are spread over; by default all. Each CPU core, up to 8, is a device."""
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    """A device's memory; by default what the device reports."""
    checkpoint_seconds: float = Field(default=60, ge=0)
    """Time between checkpoints; 0 writes one after every round."""


def start_jax() -> None:
    """Turn on the compilation cache and make each core a device, unless the user or an earlier use has decided."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_dir() / "compiled"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        except OSError as error:
            warnings.warn(f"Compiled programs are not kept: {error}. Set FLJAX_CACHE_DIR.", stacklevel=2)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    keep_freed_memory(cores)
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # JAX has already made its devices
            jax.config.update("jax_num_cpu_devices", min(cores, MAX_CPU_DEVICES))


def _has_nvidia_gpu() -> bool:
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return False
    return listed.returncode == 0 and b"GPU" in listed.stdout


def describe_devices() -> str:
    """The devices in use, with a warning if the machine has a GPU that JAX does not see."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu" and _has_nvidia_gpu():
        warnings.warn(
            "This machine has an NVIDIA GPU, but JAX runs on the CPU. Install fljax's `cuda` extra, "
            "and check that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES do not hide the GPU.",
            stacklevel=2,
        )
    return f"{len(devices)} × {devices[0].device_kind}"


@dataclass(frozen=True)
class Footprint:
    """Estimated bytes on the first device, which holds the most."""

    fixed: int
    per_lane: int
    per_cell: int

    @classmethod
    def estimate(cls, cells: Sequence[Cell], kind: str) -> "Footprint":
        """For cells of one task and batch size."""
        network, info = cells[0].network, cells[0].source.info
        vector = 4 * flat_network(network).whole.size
        data = (info.num_train + info.num_test) * math.prod(info.image_shape)
        held, working = zip(*(_vectors(cell) for cell in cells), strict=True)
        root_batch = max(cell.settings.server.root_batch_size or 0 for cell in cells)
        passing = max(vector * max(working), network.activation_bytes(max(chunk_size(kind) // 4, root_batch)) + vector)
        per_lane = 6 * vector + network.activation_bytes(cells[0].settings.clients.batch_size)
        return cls(data + passing, per_lane, vector * max(held))

    def bytes(self, lanes_per_device: int, cells: int) -> int:
        return self.fixed + lanes_per_device * self.per_lane + cells * self.per_cell


def _vectors(cell: Cell) -> tuple[int, int]:
    """Model-sized vectors that a cell holds through a round, and that its aggregation needs for a moment."""
    settings = cell.settings
    clients, attack = settings.clients, settings.update_attack
    state = jax.eval_shape(lambda: clients.algorithm().init(clients.total, 1))
    remembered = 2 * sum(leaf.size for leaf in jax.tree.leaves(state))
    if settings.defence.needs >= {"state", "num_clients"}:
        remembered += 2 * clients.total  # at worst, such a rule keeps a row for every client
    probing = 2 if attack and "defence" in attack.needs else 1
    return clients.per_round + 6 + remembered, 4 * clients.per_round * probing


@dataclass(frozen=True)
class Allocation:
    """How one task's cells use the devices."""

    devices: tuple[Any, ...]
    lanes: int
    cells: int
    footprint: Footprint
    available: float

    @property
    def bytes(self) -> int:
        return self.footprint.bytes(self.lanes // len(self.devices), self.cells)

    def smaller(self) -> "Allocation | None":
        """About half the lanes and cells, or None if there is nothing left to halve."""
        count = len(self.devices)
        if self.lanes > count or self.cells > 1:
            return replace(self, lanes=-(-self.lanes // count // 2) * count, cells=-(-self.cells // 2))
        if count > 1 and self.devices[0].platform == "cpu":  # these devices share one memory
            return replace(self, devices=self.devices[: count // 2], lanes=count // 2)
        return None

    def trainer(self, cell: Cell, dataset: Dataset | None = None) -> Trainer:
        """The cell's task on the devices, with its own dataset unless another is given."""
        task = Task(dataset or cell.source.dataset, cell.network, cell.augmentation, self.devices)
        return Trainer(task, self.lanes, cell.settings.clients.batch_size)

    def record(self) -> dict[str, int]:
        return {"devices": len(self.devices), "lanes": self.lanes, "cells": self.cells}


def _memory(device: Any, count: int) -> float:
    if device.platform == "cpu":
        return psutil.virtual_memory().total / count
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def allocate(execution: Execution, cells: Sequence[Cell]) -> Allocation:
    """Devices, lanes and the number of cells that train together, for cells of one task and batch size."""
    local, clients = jax.local_devices(), max(cell.settings.clients.per_round for cell in cells)
    on_cpu = local[0].platform == "cpu"
    if (execution.devices or 1) > len(local):
        raise InputError(f"execution.devices: {execution.devices} are asked for, but JAX has {len(local)}.")
    together = min(execution.cells or (1 if on_cpu else MAX_SHARED_CELLS), len(cells))
    count = execution.devices or min(len(local), clients * together)
    if isinstance(execution.lanes, int) and execution.lanes % count:
        if execution.devices:
            raise InputError(f"execution.lanes: {execution.lanes} lanes do not divide among {count} devices.")
        count = max(fewer for fewer in range(1, count) if execution.lanes % fewer == 0)
    footprint = Footprint.estimate(cells, local[0].platform)
    available = USABLE * (execution.memory_gb * 1e9 if execution.memory_gb else _memory(local[0], count))

    def lanes_for(together: int) -> int:
        """On one device."""
        every = -(-clients * together // count)
        if isinstance(execution.lanes, int):
            return min(execution.lanes // count, every)
        return 1 if on_cpu and execution.lanes is None else every

    while not execution.cells and together > 1 and footprint.bytes(lanes_for(together), together) > available:
        together -= 1
    if not execution.cells:  # groups of even size leave no lanes idle in the last one
        together = math.ceil(len(cells) / math.ceil(len(cells) / together))
    lanes = lanes_for(together)
    while execution.lanes is None and lanes > 1 and footprint.bytes(lanes, together) > available:
        lanes -= 1
    return Allocation(tuple(local[:count]), lanes * count, together, footprint, available)


def out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text
