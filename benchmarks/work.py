"""The work that every contender does, and how a contender reports. It imports neither JAX nor PyTorch."""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

TAKING_TURNS = "BENCHMARK_TURN"
"""The variable that makes a contender wait before each timed piece, and the line by which it says that it does."""
BATCH, CLIENTS, CLASSES = 64, 10, 10
SGD = {"lr": 0.003, "momentum": 0.9, "weight_decay": 5e-4}
PRIVACY = {"level": "example", "clip": 1.0, "noise": 1.0}
BETA = 0.9
"""The clients' momentum in one-step rounds."""
SMALL = (
    "mlp",
    "lenet",
    "cnn2",
    "cnn4",
    "stock_cnn2",
    "bucketing_cnn",
    "stock_lenet",
    "stock_strided",
    "table_mlp",
    "transformer",
)
DEEP = ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2", "densenet121")
PAPER = ("cnn2", "cnn4", "resnet18", "mobilenet_v2", "densenet121")
"""The models of runs/paper.yaml, those that compile soonest first."""
FEATURES, LENGTH, VOCABULARY = 108, 64, 65
"""`table_mlp` reads rows as wide as Adult's, and `transformer` predicts characters, as many as tiny Shakespeare has."""
ROWS = (10, 4_000_000)
"""The matrix that aggregators are timed on."""
BUNDLED = Path(__file__).parents[1] / "fljax/data/bundled/fashion_mnist_small.npz"
STUDY_STEPS = 4
STUDY: dict[str, Any] = {
    "dataset": {"name": "fashion_mnist_small", "train_size": CLIENTS * STUDY_STEPS * BATCH * 5 // 4},
    "rounds": 30,
    "partition": "iid",
    "clients": {"total": CLIENTS, "per_round": CLIENTS},
    "attackers": {"count": 2},
    "server": {"root_size": 0, "anchor_size": 0},
    "eval": {"every": 30},
    "matrix": {
        "aggregator": [
            "fedavg",
            "trimmed_mean",
            "median",
            "krum",
            {"name": "geometric_median", "start": "zero", "iterations": 3, "nu": 0.1},
        ],
        "attack": ["none", "ipm", "alie", {"name": "mimic", "index": 0}],
    },
}
"""Twenty cells of rules and attacks that ByzFL has too, at its settings."""


def images_for(model: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random uint8 images and labels: 28 × 28 grey for the small networks, and 32 × 32 colour for the deep ones."""
    rng = np.random.default_rng(0)
    shape = (28, 28, 1) if model in SMALL else (32, 32, 3)
    return rng.integers(0, 256, (count, *shape), np.uint8), np.arange(count) % CLASSES


def rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random rows of a table, and two classes."""
    return np.random.default_rng(0).standard_normal((count, FEATURES), np.float32), np.arange(count) % 2


def texts(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random tokens without padding, and the token after each."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(count, LENGTH + 1))
    return tokens[:, :-1], tokens[:, 1:]


def await_turn() -> None:
    """Let the other contender run, if there is one."""
    if TAKING_TURNS in os.environ:
        print(TAKING_TURNS, file=sys.__stdout__, flush=True)
        sys.stdin.readline()


def summary(seconds: list[float]) -> dict[str, Any]:
    """The warm `turns`, their median `seconds`, and how much longer the `first` call took."""
    median = statistics.median(seconds[1:])
    return {"turns": seconds[1:], "seconds": median, "first": max(seconds[0] - median, 0)}


def timed(work: Callable[[], object], repeats: int) -> dict[str, Any]:
    """The `summary` of calls of `work`, which must wait for its result."""
    seconds = []
    for _ in range(repeats + 1):
        await_turn()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return summary(seconds)


def serve(*workloads: Callable[..., dict[str, Any]]) -> None:
    """Run the workload that the command line names, with its JSON arguments, and print its result as JSON."""
    result = {workload.__name__: workload for workload in workloads}[sys.argv[1]](**json.loads(sys.argv[2]))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({**result, "peak": result.get("peak") or resident}))
