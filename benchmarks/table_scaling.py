"""Time and memory of reading a CSV file of 50 columns, at one size and at ten times that. Linear cost gives 10 or less.

Each file is read in a fresh process. The libraries' imports count toward neither figure, so they flatter no ratio.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import psutil

from fljax.data.reading import Reading
from fljax.data.tables.reading import read_table

T = TypeVar("T")
BLOCK = 10_000


def write(path: Path, rows: int) -> None:
    """38 columns of numbers, of which 4 have gaps; 10 of 8 categories; 100 clients; and a label."""
    random = np.random.default_rng(0)
    for start in range(0, rows, BLOCK):
        size = min(BLOCK, rows - start)
        numbers = random.normal(size=(size, 38)).round(4)
        numbers[:, :4][random.random((size, 4)) < 0.05] = np.nan
        table = pd.DataFrame(numbers).add_prefix("number")
        table = table.assign(**{f"kind{n}": random.choice(list("abcdefgh"), size) for n in range(10)})
        table = table.assign(site=random.integers(0, 100, size), label=(numbers[:, -3:].sum(axis=1) > 0).astype(int))
        table.to_csv(path, mode="a", header=not start, index=False)


def measure(path: Path, warm_up: Path) -> tuple[float, float]:
    """Seconds, and the MiB by which the process has grown at its peak."""
    warnings.simplefilter("ignore")
    reading = Reading(label="label", client="site")
    read_table(warm_up, reading)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    _ = read_table(path, reading).digest
    return time.perf_counter() - start, (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20


def in_a_fresh_process(fn: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the larger table")
    most, costs = parser.parse_args().rows, []
    with tempfile.TemporaryDirectory() as folder:
        write(warm_up := Path(folder, "warm_up.csv"), 500)
        for rows in (most // 10, most):
            write(path := Path(folder, f"{rows}.csv"), rows)
            costs.append(in_a_fresh_process(measure, path, warm_up))
            print(f"{rows:>9,} rows: {costs[-1][0]:.1f} s, {costs[-1][1]:,.0f} MiB")
    seconds, memory = np.divide(costs[1], costs[0])
    print(f"ratios for 10 times the rows: {seconds:.1f} in time, {memory:.1f} in memory")


if __name__ == "__main__":
    main()
