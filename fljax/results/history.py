"""A cell's rounds as CSV files."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fljax.results.columns import HISTORY_COLUMNS


def number_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """CSV of numbers. What was not measured is empty."""
    lines = [",".join("" if value is None or math.isnan(value) else repr(value) for value in row) for row in rows]
    return "\n".join([",".join(header), *lines, ""])


def rounds_csv(history: Sequence[Mapping[str, Any]]) -> str:
    return number_table(HISTORY_COLUMNS, ([record.get(column) for column in HISTORY_COLUMNS] for record in history))


def weights_csv(history: Sequence[Mapping[str, Any]]) -> str:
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
