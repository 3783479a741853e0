"""Numbers as the tables print them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from fljax.report.statistics.final import leaders
from fljax.report.statistics.intervals import ends
from fljax.report.statistics.pairing import measured

# A count of cells, its mark after a number, and the word for it.
MARKS = (("diverged", "†", "diverged"), ("failed", "!", "failed"), ("incomplete", "?", "missing"))
NOTHING = "–"
BEST = "best"
"""The key in a printed table's `attrs` of the entries that are bold."""
_ENDS = re.compile(r"\d \[[-+\d]")
UNEVEN = 1.15
"""Classes are uneven when the largest is this many times the mean class."""


def percent(mean: float, margin: float = float("nan"), *, signed: bool = False) -> str:
    """A rate, or if `signed` a difference of rates."""
    return estimate(100 * mean, 100 * margin, "+z.1f" if signed else "z.1f", -100 if signed else 0, 100)


def estimate(mean: float, margin: float, style: str, least: float, most: float) -> str:
    """A mean ± its margin. An interval that would leave the range is cut there, and given by its ends."""
    if pd.isna(mean):
        return NOTHING
    if pd.isna(margin):
        return f"{mean:{style}}"
    if least <= round(mean - margin, 9) and round(mean + margin, 9) <= most:
        return f"{mean:{style}} ± {margin:{style.removeprefix('+')}}"
    low, high = ends(mean, margin, least, most)
    return f"{mean:{style}} [{float(low):{style}}, {float(high):{style}}]"


def number(value: float, digits: int) -> str:
    return NOTHING if pd.isna(value) else f"{value:.{digits}f}"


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
    used += ["[a, b]: the ends of an interval that was cut to the possible range"] * bool(_ENDS.search(everything))
    return f" {'; '.join(used)}." if used else ""


def best(cells: pd.DataFrame, metric: str, column: Callable[[str], str] = str) -> set[tuple[str, str]]:
    """The rows and columns of the entries to print in bold. `column` names a condition's."""
    rules = rule_labels(cells)
    return {(rules[rule], column(attack)) for attack, own in leaders(cells, metric).items() for rule in own}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def unfinished(cells: pd.DataFrame) -> str:
    """A sentence if cells are missing, which goes wherever their figures do."""
    missing = cells["status"].eq("incomplete").sum()
    return f"Unfinished: no result yet for {missing:,} of {counted(len(cells), 'cell')}." if missing else ""


def privacy(cells: pd.DataFrame) -> str:
    """A sentence if cells are private, which goes wherever their figures do. ε is rounded up."""
    epsilons, done = measured(cells, "epsilon"), cells["status"].eq("done").to_numpy()
    if not len(spent := epsilons[~np.isnan(epsilons)]):
        return ""
    low, high = ("∞" if np.isinf(x) else f"{np.ceil(round(100 * x, 6)) / 100:g}" for x in (spent.min(), spent.max()))
    others = ", and some cells have no privacy" * bool(np.isnan(epsilons[done]).any())
    span = low if low == high else f"{low} to {high}"
    return f"Privacy spent: ε = {span} at δ = {np.nanmax(measured(cells, 'delta')):g}{others}."


def floor(cells: pd.DataFrame) -> float:
    """The macro-mean accuracy of always answering the largest class; NaN unless some task's classes are uneven."""
    share = pd.Series(measured(cells, "majority_share"))
    by_task = share.groupby([cells[key].to_numpy() for key in ("dataset", "model")]).mean()
    return by_task.mean(skipna=False) if (share * measured(cells, "num_classes") >= UNEVEN).any() else float("nan")


def floor_note(cells: pd.DataFrame) -> str:
    return "" if pd.isna(share := floor(cells)) else f"Always answering the largest class scores {percent(share)}%."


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
