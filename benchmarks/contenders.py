"""Starting the contenders, each in a process and an environment of its own, and letting two of them take turns."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import work

ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
"""Lets the others keep freed memory, as fljax does. Its single heap does not speed PyTorch up."""
PAUSE_SECONDS = 0.25
"""Before each turn, so that the other contender's threads have stopped spinning."""
Result = dict[str, Any]


class Unavailable(Exception):
    """A contender cannot run here. The message says why."""


@dataclass(frozen=True)
class Contender:
    """A module of this package, with the Python and the variables that it runs under."""

    python: str
    module: str
    variables: dict[str, str] = field(default_factory=dict)

    def turns(self, workload: str, **settings: Any) -> Iterator[Result | None]:
        """Run a workload up to its next timed piece at each step. The last item is its result."""
        command = [self.python, "-m", f"benchmarks.{self.module}", workload, json.dumps(settings)]
        options: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        options |= dict(cwd=Path(__file__).parents[1], env={**os.environ, **self.variables, work.TAKING_TURNS: "1"})
        start, last = time.perf_counter(), ""
        with tempfile.TemporaryFile("w+") as errors:
            try:
                process = subprocess.Popen(command, stderr=errors, **options)
            except OSError as error:
                raise Unavailable(f"{self.python}: {error.strerror}") from None
            with process:
                assert process.stdin and process.stdout
                for last in process.stdout:
                    if last.strip() == work.TAKING_TURNS:
                        yield None
                        process.stdin.write("\n")
            errors.seek(0)
            if process.returncode and self.module in ("ours", "paper"):
                raise RuntimeError(errors.read())
            if process.returncode:
                raise Unavailable((errors.read().strip() or "it was killed").splitlines()[-1])
        yield {**json.loads(last), "process": time.perf_counter() - start}

    def __call__(self, workload: str, **settings: Any) -> Result:
        """A workload alone. `process` is its process's whole time."""
        return next(result for result in self.turns(workload, **settings) if result)


def alternate(runs: Sequence[Iterator[Result | None]]) -> list[Result]:
    """The runs' results, after they took turns, so that a machine whose pace drifts treats them alike.

    A run that is unavailable gives `{"missing": why}`.
    """
    results: list[Result | None] = [None] * len(runs)
    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.callback(run.close)  # type: ignore[attr-defined]
        while not all(results):
            for number, run in enumerate(runs):
                if not results[number]:
                    time.sleep(PAUSE_SECONDS)
                    try:
                        results[number] = next(run)
                    except Unavailable as error:
                        results[number] = {"missing": f"not run: {error}"}
    return [result for result in results if result]


def speed_ratio(ours: Result, theirs: Result) -> str:
    """The median over the turns of how many times as fast the first was, and its quartiles."""
    scale = ours["examples"] / theirs["examples"]
    ratios = [scale * other / own for own, other in zip(ours["turns"], theirs["turns"], strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f}× as fast ({low:.2f}–{high:.2f})"
