"""Numbers as the tables print them."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

# A count of cells, its mark after a number, and the word for it.
MARKS = (("diverged", "†", "diverged"), ("failed", "!", "failed"), ("incomplete", "?", "missing"))
NOTHING = "–"


def percent(mean: float, margin: float = float("nan"), *, signed: bool = False) -> str:
    if pd.isna(mean):
        return NOTHING
    text = f"{100 * mean:+z.1f}" if signed else f"{100 * mean:z.1f}"
    return text if pd.isna(margin) else f"{text} ± {100 * margin:.1f}"


def marked(text: str, row: Any) -> str:
    """A number followed by the row's counts of diverged, failed and missing cells; words where there is no number."""
    counts = [(count, mark, word) for name, mark, word in MARKS if (count := getattr(row, name, 0))]
    if text != NOTHING and getattr(row, "done", None) != 0:
        return " ".join([text, *(f"{mark}{count}" for count, mark, _ in counts)])
    words = ", ".join(f"{count} {word}" for count, _, word in counts)
    return words or text


def legend(texts: Iterable[str]) -> str:
    """A sentence for the marks that occur in a table's entries."""
    everything = " ".join(texts)
    used = [f"{mark}n: n cells {word}" for _, mark, word in MARKS if f" {mark}" in everything]
    return f" {'; '.join(used)}." if used else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rule_labels(cells: pd.DataFrame) -> dict[str, str]:
    """Each rule's name in a table, in the study's order with reference rules last."""
    rules = cells.drop_duplicates("aggregator").sort_values("reference", kind="stable")
    return {r.aggregator: f"{r.aggregator} (reference)" if r.reference else r.aggregator for r in rules.itertuples()}


def grid(
    table: pd.DataFrame, rules: dict[str, str], entry: Callable[[Any], str], across: str = "attack"
) -> pd.DataFrame:
    """A row for each rule of the table and a column for each value of `across`, filled by `entry` of each row."""
    entries = {(row.aggregator, getattr(row, across)): entry(row) for row in table.itertuples()}
    present, columns = set(table["aggregator"]), table[across].unique().tolist()
    shown = [rule for rule in rules if rule in present]
    rows = [[entries.get((rule, column), NOTHING) for column in columns] for rule in shown]
    return pd.DataFrame(rows, pd.Index([rules[rule] for rule in shown], name="aggregator"), columns)
