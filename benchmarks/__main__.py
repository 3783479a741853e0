"""Runs the comparisons on whatever device is present, and prints one Markdown table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import work

HEADER = ("work", "fljax", "compared with", "its figure", "ratio", "compiling", "peak memory", "of matmul rate")
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
"""What fljax asks of glibc for itself. The others get it too."""
Row = tuple[str, ...]


class Unavailable(Exception):
    """A contender cannot run here. The message says why."""


class Bench:
    def __init__(self, arguments: argparse.Namespace, cache: str) -> None:
        self.arguments, self.cache = arguments, cache
        self.machine = self.call("ours", "matrix_product", side=1024)
        self.on_cpu = "cpu" in self.machine["device"]
        if not self.on_cpu:
            self.machine = self.call("ours", "matrix_product", side=8192)

    def call(self, module: str, workload: str, **settings: Any) -> dict[str, Any]:
        """One workload in a new process. `process` is that process's whole time."""
        python = {"ours": sys.executable, "torch_loop": self.arguments.torch, "peers": self.arguments.peers}[module]
        environment = {**os.environ, "FLJAX_CACHE_DIR": self.cache, **({} if module == "ours" else ALLOCATOR)}
        command = [python, "-m", f"benchmarks.{module}", workload, json.dumps(settings)]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[1])
        if done.returncode and module == "ours":
            raise RuntimeError(done.stderr)
        if done.returncode:
            raise Unavailable((done.stderr.strip() or "it was killed").splitlines()[-1])
        return {**json.loads(done.stdout.splitlines()[-1]), "process": time.perf_counter() - start}

    def _size(self, model: str) -> dict[str, Any]:
        if not self.on_cpu:
            return {"model": model, "clients": work.CLIENTS, "steps": 32 if model in work.SMALL else 8, "repeats": 3}
        if model in work.DEEP:
            return {"model": model, "clients": 2, "steps": 1 if model == "resnet18" else 3, "repeats": 3}
        return {"model": model, "clients": work.CLIENTS, "steps": 32 if model == "mlp" else 4, "repeats": 5}

    def _speeds(self, model: str, rival: tuple[str, str], **settings: Any) -> Row:
        """The two take turns, so that a machine whose pace drifts treats them alike."""
        size, name = self._size(model) | settings, {"torch_loop": "PyTorch", "peers": "pfl", "ours": "cnn2"}[rival[0]]
        cells = 1 if self.on_cpu else 20 if model in work.SMALL else 4
        ours, theirs, missing = [], [], ""
        for _ in range(3 if self.on_cpu and model in work.SMALL and not self.arguments.quick else 1):
            ours.append(self.call("ours", "training", cells=cells, **size))
            try:
                theirs.append(self.call(*rival, **size | ({"model": "cnn2", "cells": cells} if name == "cnn2" else {})))
            except Unavailable as error:
                missing = f"not run: {error}"
        mine, other = (
            statistics.median([r["examples"] / r["seconds"] for r in runs] or [0]) for runs in (ours, theirs)
        )
        compiling = " then ".join(f"{run['first']:.0f} s" for run in ours[:2])
        share = f"{mine * theirs[0]['flops'] / self.machine['rate']:.0%}" if theirs and "flops" in theirs[0] else ""
        title = f"training {model}" + "".join(f", {value}" for value in settings.values())
        against = (missing, "") if missing else (f"{other:,.0f} /s", f"{mine / other:.2f}× as fast")
        return title, f"{mine:,.0f} /s", name, *against, compiling, f"{ours[0]['peak'] / 1e9:.1f} GB", share

    def small(self) -> Iterator[Row]:
        yield from (self._speeds(model, ("torch_loop", "training")) for model in ("mlp", "cnn2"))
        yield self._speeds("stock_cnn2", ("ours", "training"))

    def deep(self) -> Iterator[Row]:
        for model in ("resnet18",) if self.arguments.quick else work.DEEP:
            yield self._speeds(model, ("torch_loop", "training"))
        if not self.on_cpu:
            yield self._speeds("resnet18", ("torch_loop", "training"), precision="bfloat16")
        if not self.arguments.quick:
            again = self.call(
                "ours", "training", **self._size("densenet121") | {"repeats": 1}, cells=1 if self.on_cpu else 4
            )
            yield "densenet121 again, warm cache", "", "", "", "", f"{again['first']:.0f} s", "", ""

    def aggregation(self) -> Iterator[Row]:
        ours = self.call("ours", "aggregation", repeats=15)
        rivals: dict[str, Any] = {"a plain mean": dict.fromkeys(ours, min(ours["mean"], ours["mean of rows"]))}
        try:
            rivals["ByzFL"] = self.call("peers", "byzfl_aggregation", repeats=3)
        except Unavailable as error:
            yield "aggregation", "", "ByzFL", f"not run: {error}", "", "", "", ""
        for rule in ("trimmed_mean", "median", "krum"):
            for name, seconds in rivals.items():
                ratio = ours[rule] / seconds[rule]
                shown = f"{ratio:.1f}× its time" if ratio > 1 else f"{1 / ratio:.1f}× as fast"
                yield (
                    f"{rule}, 10 × 4M",
                    f"{ours[rule] * 1e3:.1f} ms",
                    name,
                    f"{seconds[rule] * 1e3:.1f} ms",
                    shown,
                    "",
                    "",
                    "",
                )

    def peers(self) -> Iterator[Row]:
        yield from (self._speeds(model, ("peers", "pfl_training")) for model in ("mlp", "cnn2"))
        ours = self.call("ours", "study", settings=work.STUDY)
        try:
            theirs = self.call("peers", "byzfl_study", rounds=work.STUDY["rounds"])
            against = f"{theirs['process']:.0f} s", f"{theirs['process'] / ours['process']:.2f}× as fast"
        except Unavailable as error:
            against = f"not run: {error}", ""
        yield (
            "20 mlp cells, whole process",
            f"{ours['process']:.0f} s",
            "ByzFL",
            *against,
            "included",
            f"{ours['peak'] / 1e9:.1f} GB",
            "",
        )

    def scaling(self) -> Iterator[Row]:
        def study(examples: int = 6000, cells: int = 1, rounds: int = 20, **settings: Any) -> dict[str, Any]:
            settings |= {"rounds": rounds, "aggregator": "trimmed_mean", "matrix": {"seed": list(range(cells))}}
            return self.call("ours", "study", settings=settings, examples=examples)

        def compared(title: str, large: dict[str, Any], name: str, small: dict[str, Any]) -> Row:
            memory = f"{large['peak'] / 1e9:.2f} GB against {small['peak'] / 1e9:.2f}"
            ratio = f"{large['seconds'] / small['seconds']:.1f}× its time"
            return title, f"{large['seconds']:.1f} s", name, f"{small['seconds']:.1f} s", ratio, "", memory, ""

        study()  # fills the cache
        base = study()
        for name, value in (("rounds", 200), ("cells", 10), ("examples", 60_000)):
            yield compared(f"10× the {name}", study(**{name: value}), "the base study", base)
        crowds = [
            study(60_000, rounds=3, clients={"total": n, "per_round": 100}, partition="iid")
            for n in (1000, 1000, 10_000)
        ]
        yield compared("100 of 10,000 clients", crowds[2], "100 of 1,000", crowds[1])


def main() -> None:
    parts = ("small", "deep", "aggregation", "peers", "scaling")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, help="run these parts only")
    parser.add_argument("--quick", action="store_true", help="mlp, cnn2, resnet18 and the aggregators, once each")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has torch and torchvision")
    parser.add_argument("--peers", default=sys.executable, help="a Python that has byzfl and pfl")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        bench = Bench(arguments, cache)
        machine = bench.machine
        print(f"{machine['device']}, JAX {machine['jax']}, {machine['rate'] / 1e9:,.0f} GFLOP/s in matrix products\n")
        print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
        for part in arguments.only or (parts[:3] if arguments.quick else parts):
            for row in getattr(bench, part)():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
