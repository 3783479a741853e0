"""A cell's rounds as CSV files."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fljax.columns import CLIENT_COLUMNS, HISTORY_COLUMNS, RECORDED

Record = dict[str, Any]
"""One round's metrics and diagnostics, and lists with an entry for each client. What was not measured is absent."""
History = Sequence[Mapping[str, Any]]
_COUNTED = re.compile(r"round|client|label|malicious|class_\d+")
"""The stored columns of whole numbers."""


def number_table(header: Iterable[str], rows: Iterable[Sequence[float | None]]) -> str:
    """CSV of numbers, in which whole ones stay whole. What was not measured is empty."""
    return pd.DataFrame(list(rows), columns=list(header), dtype=object).to_csv(index=False, lineterminator="\n")


def further_metrics(history: History) -> list[str]:
    """The columns that only some cells have, such as those of the key `metrics`."""
    numbers = (name for record in history for name, value in record.items() if not isinstance(value, list))
    return sorted({name for name in numbers if name not in HISTORY_COLUMNS and not name.startswith(RECORDED)})


def rounds_csv(history: History) -> str:
    columns = (*HISTORY_COLUMNS, *further_metrics(history))
    return number_table(columns, ([record.get(column) for column in columns] for record in history))


def weights_csv(history: History) -> str:
    """A row per round and client. A recorded scalar stands in each of its round's rows."""
    recorded = sorted({name for record in history for name in record if name.startswith(RECORDED)})
    names = "round", "clients", "malicious", "weights", "rejected", "update_norm", *recorded

    def entry(value: float | list[float] | None, row: int) -> float | None:
        value = value[row] if isinstance(value, list) else value
        return int(value) if isinstance(value, bool) else value

    present = ((record, row) for record in history for row, client in enumerate(record["clients"]) if client >= 0)
    rows = ([entry(record.get(name), row) for name in names] for record, row in present)
    return number_table((*CLIENT_COLUMNS, *recorded), rows)


def read_table(content: bytes) -> pd.DataFrame:
    """What `number_table` wrote, with the same bits."""
    rows = list(csv.reader(io.StringIO(content.decode(), newline="")))
    numbers = np.array([[float(text or "nan") for text in row] for row in rows[1:]]).reshape(-1, len(rows[0]))
    columns = zip(rows[0], numbers.T, strict=True)
    return pd.DataFrame({name: own.astype(int) if _COUNTED.fullmatch(name) else own for name, own in columns})
