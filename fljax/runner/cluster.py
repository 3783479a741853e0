"""Running a study's cells on a Ray cluster whose machines all see the result folder."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from fljax.backend import start_jax
from fljax.data import Dataset
from fljax.errors import InputError
from fljax.results.store import STUDY, Store
from fljax.runner.allocation import by_task
from fljax.runner.progress import Progress, say
from fljax.runner.session import outcome, run_cells
from fljax.runner.work import Work, unsettled, work_for
from fljax.study.cells import JAX_DEFAULTS, Cell, make_cell
from fljax.study.datasets import StudyDatasets
from fljax.study.entries import Resolver
from fljax.study.execution import MAX_SHARED_CELLS, Execution
from fljax.study.flat import Plain
from fljax.study.plugins import Imports, run_plugin
from fljax.study.study import Study

RETRIES = 5
"""How often a group is handed to another worker after losing one."""


@dataclass(frozen=True)
class Order:
    """All that a worker needs for one group of cells, but for the data."""

    root: Path
    plugins: dict[Path, Imports]
    execution: Execution
    work: list[Work]
    accelerator: str | None
    """`GPU` or `TPU`, if the worker is given one."""


def keep_driver_on_cpu() -> None:
    """Call this before JAX computes anything: a TPU belongs to one process, and the workers need it.

    Unlike `JAX_PLATFORMS`, this setting does not pass to the workers of a cluster that the driver starts.
    """
    jax.config.update("jax_platforms", "cpu")


def _work(order: Order, dataset: Dataset) -> None:
    """On a worker: rebuild the cells from their settings, and run or resume them."""
    if not (order.root / STUDY).exists():
        raise InputError(f"a worker cannot see {order.root}. Put --out on a file system that every machine shares.")
    start_jax()
    for name, value in (JAX_DEFAULTS | order.work[0].config["hashed"].get("jax", {})).items():
        if getattr(jax.config, name, value) != value:
            jax.config.update(name, value)
    if order.accelerator and jax.default_backend() == "cpu":
        extra = "cuda" if order.accelerator == "GPU" else "tpu"
        raise InputError(
            f"a worker on {platform.node()} was given a {order.accelerator}, but its JAX has only the CPU. Install "
            f"fljax's `{extra}` extra there, and check that JAX_PLATFORMS does not hide the {order.accelerator}."
        )
    resolver = Resolver(order.root, [run_plugin(path, imports) for path, imports in order.plugins.items()])
    datasets, todo = StudyDatasets(resolver), {}
    for work in order.work:
        config = work.config
        settings = {key: value for key, value in config["settings"].items() if key != "plugins"}
        settings["dataset"] = {"name": dataset, "augment": config["hashed"]["dataset"]["augment"] or False}
        cell = make_cell(settings, resolver, datasets)
        if cell.id != config["cell"]:
            raise InputError("a worker has another version of fljax, or of an option's file. Install the same on all.")
        cell.labels, cell.axes, cell.tuned = config["labels"], config["axes"], config.get("tuned", {})
        todo[cell] = work
    run_cells(order.execution, Store(order.root), todo)


def _resources(ray: ModuleType) -> tuple[str | None, Plain]:
    """A group's kind of accelerator, and what it asks for. Without `max_calls`, idle workers keep their chips."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if any("GPU" in node for node in nodes):
        return "GPU", {"num_gpus": 1, "max_calls": 1}
    if chips := [node["TPU"] for node in nodes if "TPU" in node]:
        return "TPU", {"resources": {"TPU": min(chips)}, "max_calls": 1}
    return None, {"num_cpus": 1, "runtime_env": {"env_vars": {"JAX_NUM_CPU_DEVICES": "1", "PJRT_NPROC": "1"}}}


def execute_on_ray(address: str, study: Study, store: Store, cells: Sequence[Cell]) -> list[Cell]:
    """Bring these cells to an end on the cluster, a group to an accelerator, and return those that failed."""
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs fljax's `ray` extra, here and on every worker.") from None
    todo = unsettled(store, cells)
    planned = work_for(study, store, todo)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"--ray: no cluster answers at {address}: {str(error).splitlines()[0]}") from None
    try:
        accelerator, resources = _resources(ray)
        work = ray.remote(max_retries=RETRIES, **resources)(_work)
        size = study.execution.cells or (MAX_SHARED_CELLS if accelerator else 1)
        plugins, pending = {plugin.path: plugin.imports for plugin in study.plugins}, {}
        data = {source: ray.put(source.dataset) for source in {cell.source for cell in todo}}
        for own in by_task(todo):
            for group in (own[start : start + size] for start in range(0, len(own), size)):
                order = Order(store.root.resolve(), plugins, study.execution, [planned[c] for c in group], accelerator)
                pending[work.remote(order, data[group[0].source])] = group
        say(f"{study.name}: {len(todo)} of {len(cells)} cells to run on the Ray cluster at {address}, in {store.root}")
        _gather(ray, pending, store)
    finally:
        ray.shutdown()
    return unsettled(store, todo)


def _gather(ray: ModuleType, pending: dict[Any, list[Cell]], store: Store) -> None:
    with Progress(sum(map(len, pending.values()))) as progress:
        while pending:
            [ready], _ = ray.wait(list(pending))
            group = pending.pop(ready)
            try:
                ray.get(ready)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), InputError | OSError):
                    raise cause from None
                progress.note(f"{len(group)} cells were lost with their workers: {error}", always=True)
            for cell in group:
                progress.advance(1, "cells")
                if summary := store.cell(cell.id).summary():
                    progress.note(outcome(cell, summary, store), always=summary["status"] == "failed")
