"""fljax's side of each comparison. Every workload runs in a process of its own."""

import functools
import importlib
import itertools
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import fljax
from benchmarks import stock_models, work
from fljax.backend import describe_devices, start_jax
from fljax.data import load_dataset
from fljax.data.text.tokens import Tokens
from fljax.data.text.vocabulary import Vocabulary
from fljax.engine.federation import federate
from fljax.runner.allocation import Allocation, allocate
from fljax.runner.calibration import calibrated
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.study.cells import Cell
from fljax.study.study import load_study


def _peak() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def _locksteps(allocation: Allocation, cells: list[Cell]) -> list[Lockstep]:
    """A group of the cells in each of the allocation's places."""
    groups = []
    for place in range(len(allocation.places)):
        task, lanes = allocation.place(cells[0], place)
        own = cells[place * allocation.cells : (place + 1) * allocation.cells]
        federations = [federate(cell.settings, cell.source.dataset, task, lanes) for cell in own]
        groups.append(Lockstep(lanes, [Trajectory(one, one.structure.rounds) for one in federations]))
    return groups


def _dataset(model: str, count: int) -> fljax.Dataset:
    if model == "transformer":
        x, y = work.texts(count)
        tokens = [chr(ord("0") + token) for token in range(work.VOCABULARY)]
        form = Tokens(Vocabulary.learn(tokens, work.VOCABULARY, characters=True), work.LENGTH, next_token=True)
        return fljax.Dataset.encoded(form, x, y, x[:10], y[:10], class_names=tokens)
    if model == "table_mlp":
        x, y = work.rows(count)
        table = pd.DataFrame(x).add_prefix("x").assign(y=y)
        with tempfile.TemporaryDirectory() as folder:
            table.to_csv(Path(folder, "train.csv"), index=False)
            table[:10].to_csv(Path(folder, "test.csv"), index=False)
            return load_dataset("train.csv", base=Path(folder), label="y", test="test.csv")
    x, y = work.images_for(model, count)
    return fljax.Dataset(x, y, x[:10], y[:10], published=True)


def _scanned(federation: fljax.Federation, repeats: int) -> dict[str, Any]:
    """As for the runner, a round's time includes its planning."""
    scan = jax.jit(lambda federation, state, plans: jax.lax.scan(federation.round, state, plans)[0])
    state, numbers = federation.init(), itertools.count(1)

    def round() -> None:
        nonlocal state
        number = next(numbers)
        state = jax.block_until_ready(scan(federation, state, federation.plans(number, number)))

    return work.timed(round, repeats)


def training(
    model: str,
    clients: int,
    steps: int,
    repeats: int,
    cells: int = 1,
    precision: str = "float32",
    batch: int = work.BATCH,
    momenta: bool = False,
    private: bool = False,
    scanned: bool = False,
    from_pytorch: bool = False,
    topology: str | None = None,
) -> dict[str, Any]:
    """Rounds of FedAvg in which every client of every cell takes `steps` full batches.

    With `momenta`, each client keeps a momentum from round to round, and takes one step. `private` steps are
    DP-SGD's. `scanned` rounds are those of `fljax.federation`, and not the runner's. A model
    `from_pytorch` is a `torch.nn.Module`.
    """
    models = importlib.import_module("benchmarks.torch_models").MODELS if from_pytorch else stock_models.MODELS
    algorithm = {"name": "client_momentum", "beta": work.BETA} if momenta else "sgd"
    settings = {
        "dataset": _dataset(model, clients * steps * batch * 5 // 4),
        "model": models.get(model, model.removeprefix("table_")),
        "precision": precision,
        "rounds": repeats + 2,
        "partition": "iid",
        "topology": topology,
        "clients": {
            "total": clients,
            "per_round": clients,
            "batch_size": batch,
            "algorithm": algorithm,
            **work.SGD,
        },
        "server": {"root_size": 0, "anchor_size": 0},
        "privacy": work.PRIVACY if private else None,
        "eval": {"every": repeats + 2},
        "matrix": {"seed": list(range(cells))},
    }
    if scanned:
        return {**_scanned(fljax.federation(settings), repeats), "examples": clients * steps * batch, "peak": _peak()}
    study = load_study(settings)
    allocation = calibrated(study.execution, study.cells)
    locksteps = _locksteps(allocation, study.cells)

    def round() -> None:
        for action in (Lockstep.advance, Lockstep.read):
            for lockstep in locksteps:
                action(lockstep)

    examples = len(locksteps) * allocation.cells * clients * steps * batch
    return {**work.timed(round, repeats), "examples": examples, "peak": _peak()}


def launches(seeds: int, clients: int, lanes: int) -> dict[str, Any]:
    """The quick start's 20 cells for each seed, trained together as on an accelerator: what a round costs the host."""
    execution = {"loop": "device", "lanes": lanes, "cells": 20 * seeds, "devices": 1}
    crowd = {"total": 2 * clients, "per_round": clients}
    study = load_study("quickstart", {"seed": list(range(seeds)), "clients": crowd, "execution": execution})
    [lockstep], rounds = (
        _locksteps(allocate(study.execution, study.cells), study.cells),
        study.cells[0].settings.eval.every,
    )

    def cycle() -> float:
        """The host's own time for a round, over the rounds from one evaluation to the next."""
        seconds = 0.0
        for action in [lockstep.advance, lockstep.read] * rounds:
            began = time.thread_time()
            action()
            seconds += time.thread_time() - began
            jax.block_until_ready(jax.live_arrays())
        return seconds / rounds

    cycle()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            cycle()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [event.name for plane in profile.planes for line in plane.lines for event in line.events]
    if not (count := sum("Executable::ExecuteHelper" in name for name in events)):
        raise RuntimeError("this JAX's profiler has another name for a launch")
    return {"launches": count / rounds, "seconds": statistics.median(cycle() for _ in range(3))}


def machine() -> dict[str, Any]:
    return {"device": describe_devices(), "jax": jax.__version__}


def matrix_product(side: int) -> dict[str, Any]:
    """Every device multiplies matrices at once, at JAX's default precision. The best turn is the rate."""
    matrices = [jax.device_put(np.ones((side, side), np.float32), device) for device in jax.local_devices()]
    product = jax.jit(lambda a: a @ a)
    timing = work.timed(lambda: jax.block_until_ready([product(a) for a in matrices]), 50)
    return {"rate": 2 * side**3 * len(matrices) / min(timing["turns"]), **machine()}


def aggregation(repeats: int) -> dict[str, Any]:
    x = jax.device_put(np.random.default_rng(0).standard_normal(work.ROWS, np.float32))
    rules = {
        name: functools.partial(getattr(fljax.aggregators, name), f=2) for name in ("trimmed_mean", "median", "krum")
    }
    means = {"mean": lambda x: x.mean(axis=0), "mean of rows": lambda x: sum(x[i] for i in range(len(x))) / len(x)}
    programs = {name: jax.jit(rule) for name, rule in (means | rules).items()}
    turns = [
        {name: work.timed(lambda p=p: jax.block_until_ready(p(x)), 3)["seconds"] for name, p in programs.items()}
        for _ in range(repeats)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in programs}


def study(settings: dict[str, Any], examples: int | None = None) -> dict[str, Any]:
    """A whole study, stored as usual. With `examples`, on that many random images."""
    if examples:
        x, y = work.images_for("mlp", examples)
        settings = {**settings, "dataset": fljax.Dataset(x, y, x[:1000], y[:1000], published=True)}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        cells = fljax.run(settings, folder).cells
        seconds = time.perf_counter() - start
    if not cells["status"].isin(["done", "diverged"]).all():
        raise RuntimeError("a cell failed")
    return {"seconds": seconds, "peak": _peak(), "accuracy": cells["accuracy"].iloc[0]}


if __name__ == "__main__":
    start_jax()
    work.serve(training, launches, machine, matrix_product, aggregation, study)
