"""Learning curves as TensorBoard event files."""

import re
from pathlib import Path

import pandas as pd

from fljax.columns import CHOSEN, DIAGNOSTICS, KEYS, METRICS, ROUND_COLUMNS
from fljax.errors import InputError
from fljax.results.results import Results


def write_tensorboard(results: Results, folder: Path) -> int:
    """Write a run for each cell that has rounds, in place of an earlier export's. Returns how many."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise InputError("TensorBoard export needs fljax's `tensorboard` extra, which installs tensorboardX.") from None
    cells = results.rounds.groupby("cell", sort=False)
    settings = results.rounds.columns.difference([*ROUND_COLUMNS, *results.metrics, CHOSEN], sort=False)
    for cell, rounds in cells:
        first = rounds.iloc[0]
        parts = [*first[list(KEYS[1:5])], *(f"{a}={first[a]}" for a in settings if pd.notna(first[a]))]
        names = [re.sub(r"[^\w=+.,()-]+|^\.", "_", str(part))[:80] for part in parts]
        run = folder.joinpath(*names, f"seed{first['seed']}-{cell}")
        for earlier in run.glob("events.out.tfevents.*"):
            earlier.unlink()
        with SummaryWriter(str(run)) as writer:
            for name in (*METRICS, *results.metrics, *DIAGNOSTICS):
                for round, value in rounds[["round", name]].dropna().itertuples(index=False):
                    writer.add_scalar(name, value, round)
    return len(cells)
