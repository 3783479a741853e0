"""fljax's side of the check of a card: small studies to compare, and the paper's cells to time."""

import contextlib
import hashlib
import math
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import fljax
from benchmarks import work
from fljax.backend import start_jax
from fljax.engine.planning.timetable import IDLE
from fljax.inputs import Input
from fljax.results import store
from fljax.runner.allocation import Allocation, allocate
from fljax.runner.calibration import first_round, round_seconds
from fljax.runner.lockstep import Lockstep
from fljax.study.cells import Cell
from fljax.study.study import load_study

STUDY = {
    "dataset": {"name": "fashion_mnist_small", "train_size": 1200, "test_size": 500, "augment": True},
    "model": "cnn2",
    "rounds": 3,
    "clients": {"total": 8, "per_round": 5, "batch_size": 32, "lr": 0.01},
    "server": {"root_size": 0, "anchor_size": 0},
    "eval": {"every": 3},
    "aggregator": "trimmed_mean",
    "attack": "badnets",
    "matrix": {"seed": [1, 2]},
}
CARDS_LAYOUT = {"loop": "device", "cells": 2, "lanes": "busy", "conv": "grouped", "devices": 1}
COMPILING = 8
"""About how many times as long as its tracing a step takes to compile."""


def _outcome(folder: Path, execution: dict[str, Any]) -> dict[str, Any]:
    results = fljax.run(STUDY, folder, execution=execution)
    if set(results.cells["status"]) != {"done"}:
        raise RuntimeError(f"a cell did not end well: {results.errors()}")
    files = sorted(
        path for name in (store.ROUNDS, store.WEIGHTS, store.MODEL) for path in folder.glob(f"cells/*/{name}")
    )
    return {
        "bits": hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest(),
        "rates": results.cells[["accuracy", "asr"]].to_numpy().ravel().tolist(),
        "sizes": [*results.cells["loss"], *results.clients["update_norm"]],
    }


def on_cpu(folder: str) -> dict[str, Any]:
    """The study under the CPU's own layout."""
    return _outcome(Path(folder, "cpu"), {})


def first_run(folder: str) -> dict[str, Any]:
    """The study under a card's layout, and then once more until Ctrl-C comes in its second round."""
    outcome, advance, rounds = _outcome(Path(folder, "first"), CARDS_LAYOUT), Lockstep.advance, iter(range(1, 4))

    def interrupted(lockstep: Lockstep) -> None:
        if next(rounds) == 2:
            signal.raise_signal(signal.SIGINT)
        advance(lockstep)

    with mock.patch.object(Lockstep, "advance", interrupted), contextlib.suppress(KeyboardInterrupt):
        fljax.run(STUDY, Path(folder, "resumed"), execution=CARDS_LAYOUT)
    if not list(Path(folder, "resumed").glob(f"cells/*/{store.CHECKPOINT}")):
        raise RuntimeError("the interrupted run left no checkpoint")
    return outcome


def second_run(folder: str) -> dict[str, Any]:
    """In another process: the study again, and the interrupted one to its end."""
    return {name: _outcome(Path(folder, name), CARDS_LAYOUT) for name in ("repeated", "resumed")}


def _work(cell: Cell) -> float:
    """A cell's pixels in training, with three in inference counted as one."""
    settings, info = cell.settings, cell.source.info
    pool, clients = info.num_train - settings.server.anchor_size - settings.server.root_size, settings.clients
    trained = (1 - clients.holdout) * pool * clients.epochs * clients.per_round / clients.total
    inferred = ((1 + settings.backdoor + settings.clean) * info.num_test + clients.holdout * pool) / settings.eval.every
    if settings.defence.needs & {Input.EVIDENCE, Input.REPORTED_EVIDENCE}:
        inferred += clients.per_round * (settings.server.anchor_size + clients.holdout * pool / clients.total)
    return settings.rounds * (trained + inferred / 3) * math.prod(info.input_shape[:2])


def _timed(allocation: Allocation | None, cells: list[Cell]) -> dict[str, Any]:
    """The real examples a second, on fewer lanes if these do not fit."""
    while allocation:
        lanes, task, jobs, (timetable, *_) = first_round(allocation, cells)
        if math.isfinite(seconds := round_seconds(lanes, task, jobs, timetable)):
            examples = int(timetable.orders[timetable.order[timetable.job != IDLE], -3].sum())
            short = timetable.first_steps(2)
            first, again = (jax.device_get(lanes.train(task, jobs, short)) for _ in range(2))
            same = all(a.tobytes() == b.tobytes() for a, b in zip(first, again, strict=True))
            return {"rate": examples / seconds, "cells": allocation.cells, "lanes": allocation.lanes, "same": same}
        allocation = allocation.smaller()
    return {"missing": "not run: out of memory"}


def rates(models: list[str], precisions: list[str], examples: int, seconds: float) -> dict[str, Any]:
    """For each model and precision, the speed of local training in the paper's 20 cells, on random images.

    The steps compile side by side, and one that would not be ready within so many seconds is left out.
    """
    deadline, matrix, data, tasks, compiling = time.monotonic() + seconds, load_study("paper").cells, {}, {}, {}

    def compile(lowered: jax.stages.Lowered, needs: float) -> bool:
        return time.monotonic() + needs < deadline and bool(lowered.compile())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for model in models:
            if (kind := model in work.SMALL) not in data:
                x, y = work.images_for(model, examples)
                data[kind] = {"name": fljax.Dataset(x, y, x[:10], y[:10], published=True), "augment": True}
            for precision in precisions if time.monotonic() < deadline else ():
                study = load_study("paper", {"dataset": data[kind], "model": model, "precision": precision})
                tasks[model, precision] = allocation, cells = allocate(study.execution, study.cells), study.cells
                lanes, task, jobs, (timetable, *_) = first_round(allocation, cells)
                began, lowered = time.monotonic(), lanes.lowered(task, jobs, timetable)
                compiling[model, precision] = pool.submit(compile, lowered, COMPILING * (time.monotonic() - began))
                del task, jobs
    found = {}
    for (model, precision), ready in compiling.items():
        if ready.result():
            found[f"{model} {precision}"] = own = _timed(*tasks[model, precision])
            pixels = math.prod(tasks[model, precision][1][0].source.info.input_shape[:2])
            own["examples"] = sum(_work(cell) for cell in matrix if cell.labels["model"] == model) / pixels
    return found


if __name__ == "__main__":
    start_jax()
    warnings.simplefilter("ignore")
    work.serve(on_cpu, first_run, second_run, rates)
