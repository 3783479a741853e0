"""A cell's rounds as CSV files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from fljax.results.columns import HISTORY_COLUMNS

History = Sequence[Mapping[str, Any]]
"""A record of each round: its metrics and diagnostics, and lists with an entry per client."""


def number_table(header: Iterable[str], rows: Iterable[Sequence[float | None]]) -> str:
    """CSV of numbers, in which whole ones stay whole. What was not measured is empty."""
    return pd.DataFrame(list(rows), columns=list(header), dtype=object).to_csv(index=False, lineterminator="\n")


def rounds_csv(history: History) -> str:
    return number_table(HISTORY_COLUMNS, ([record.get(column) for column in HISTORY_COLUMNS] for record in history))


def weights_csv(history: History) -> str:
    rows = (
        (
            record["round"],
            client,
            int(record["malicious"][row]),
            record["weights"][row] if "weights" in record else None,
        )
        for record in history
        for row, client in enumerate(record["clients"])
    )
    return number_table(("round", "client", "malicious", "weight"), rows)
