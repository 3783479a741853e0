"""The measured tables of the manual, as files in runs/shipped/measured that say how each was made."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parents[1] / "runs" / "shipped" / "measured"
KEEP_HELP = "also write the rows to runs/shipped/measured, from which `make docs` makes the manual's tables"
Row = dict[str, str]


def markdown_row(entries: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, entries))} |"


def keep(name: str, rows: Iterable[Row], command: str, device: str | None = None) -> None:
    """`device` is an accelerator's name."""
    from fljax.results.provenance import now, software  # a benchmark's own process otherwise needs no JAX

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    device = device or f"{software()['processor']}, {cores} core{'s' * (cores != 1)}"
    record = {"command": command, "device": device, "made": now(), "software": software(), "rows": list(rows)}
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def record(name: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def kept() -> dict[str, tuple[list[Row], str]]:
    """By name, the rows, and a line that says how they were made."""
    records = {path.stem: record(path.stem) for path in sorted(FOLDER.glob("*.json"))}
    return {
        name: (own["rows"], f"From `{own['command']}`, on {own['device']}, JAX {own['software']['libraries']['jax']}.")
        for name, own in records.items()
    }
