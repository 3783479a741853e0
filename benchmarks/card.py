"""The check of a card: are its results right and repeatable, and how long would the paper's matrix take?"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import work
from benchmarks.contenders import ALLOCATOR, Contender, Result, Unavailable
from benchmarks.records import Row, markdown_row

PRECISIONS = ("float32", "bfloat16")
TOLERANCE = 0.02
"""As for `fljax verify --replay` on an accelerator."""
COMPILING_SHARE = 0.6
"""Of the time allowed. The rest is for timing both sides."""
OUT_OF_TIME = "not run: raise --minutes"


def checks() -> dict[str, bool]:
    """Each finding, and whether it is good."""
    ours, cpu = Contender(sys.executable, "paper"), Contender(sys.executable, "paper", {"JAX_PLATFORMS": "cpu"})
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        reference = pool.submit(cpu, "on_cpu", folder=folder)
        first, second, want = ours("first_run", folder=folder), ours("second_run", folder=folder), reference.result()
    rates = np.abs(np.subtract(first["rates"], want["rates"])).max()
    sizes = np.abs(np.divide(first["sizes"], want["sizes"]) - 1).max()
    return {
        f"Accuracy and ASR agree with the CPU's (off by {rates:.1e})": bool(rates < TOLERANCE),
        f"Losses and updates' norms agree with the CPU's (off by {sizes:.1e} of their size)": bool(sizes < TOLERANCE),
        "A repeat gives the same bits": second["repeated"]["bits"] == first["bits"],
        "A resumed run gives the same bits": second["resumed"]["bits"] == first["bits"],
    }


def _pytorch(python: str, names: list[str], graph: bool, deadline: float) -> Result:
    try:
        seconds = deadline - time.monotonic()
        return Contender(python, "torch_loop", ALLOCATOR)("rates", names=names, graph=graph, seconds=seconds)
    except Unavailable as error:
        return dict.fromkeys(names, f"not run: {error}")


def _row(name: str, ours: Result, rivals: dict[str, Result]) -> Row:
    row = dict(zip(("model", "precision"), name.split(), strict=True))
    row |= dict.fromkeys(("cells", "lanes", "fljax", *rivals, "repeats its bits", "projected hours"), "")
    if "rate" not in ours:
        return row | {"fljax": ours.get("missing", OUT_OF_TIME)}
    for title, rates in rivals.items():
        theirs = rates.get(name, OUT_OF_TIME)
        row[title] = theirs if isinstance(theirs, str) else f"{theirs:,.0f} /s ({ours['rate'] / theirs:.1f}×)"
    row |= {"cells": str(ours["cells"]), "lanes": str(ours["lanes"]), "fljax": f"{ours['rate']:,.0f} /s"}
    hours = ours["examples"] / ours["rate"] / 3600
    return row | {"repeats its bits": "yes" if ours["same"] else "no", "projected hours": f"{hours:,.1f}"}


def run(models: list[str], examples: int, torch: str, minutes: float) -> tuple[list[Row], bool]:
    """Print the findings and the table. Returns its rows, and whether every check passed."""
    began = time.monotonic()
    found = checks()
    print(*(f"- {finding}: {'yes' if good else 'NO'}" for finding, good in found.items()), sep="\n", flush=True)
    seconds = began + 60 * minutes * COMPILING_SHARE - time.monotonic()
    ours = Contender(sys.executable, "paper")(
        "rates", models=models, precisions=PRECISIONS, examples=examples, seconds=seconds
    )
    names = [f"{model} {precision}" for model in models for precision in PRECISIONS]
    timed = [name for name in names if "rate" in ours.get(name, ())]
    forms = {"eager PyTorch": False, "as a CUDA graph": True}
    rivals = {title: _pytorch(torch, timed, graph, began + 60 * minutes) for title, graph in forms.items()}
    rows = [_row(name, ours.get(name, {}), rivals) for name in names]
    print("", *map(markdown_row, [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]), "", sep="\n")
    for precision in PRECISIONS:
        own = [ours[name] for name in timed if name.endswith(f" {precision}")]
        hours, cells = sum(one["examples"] / one["rate"] for one in own) / 3600, 500 * len(own) // len(work.PAPER)
        print(f"Projected in {precision}: {hours:,.1f} hours for {cells} of the paper's 500 cells.")
    if not (repeatable := all(ours[name]["same"] for name in timed)) or not all(list(found.values())[2:]):
        print("Some bits differed. XLA_FLAGS=--xla_gpu_deterministic_ops=true may mend that, at a cost in speed.")
    print(f"This took {time.monotonic() - began:.0f} s.")
    return rows, repeatable and all(found.values())
