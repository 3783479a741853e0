"""The tables that run along numeric axes."""

import functools
from typing import Any

import pandas as pd

from fljax.report.csv_text import plain
from fljax.report.faceting import facets, numeric_pairs, varied_axes
from fljax.report.inputs import StudyData
from fljax.report.statistics import sweeps
from fljax.report.tables.final import Parts, as_grid, faceted
from fljax.report.tables.formats import Table
from fljax.report.tables.summary import mean_entry


def sweep_tables(data: StudyData) -> list[Table]:
    shares = [axis for axis in varied_axes(data) if axis in sweeps.ATTACKER_AXES]
    pairs = numeric_pairs(data)
    names = [f"worst_by_axes_{place + 1}" if len(pairs) > 1 else "worst_by_axes" for place in range(len(pairs))]
    return [*(_breakdown(data, axis) for axis in shares[:1]), *map(functools.partial(_worst, data), pairs, names)]


def _listed(values: list[float]) -> str:
    return ", ".join(map(plain, values))


def _breakdown_entry(row: Any) -> str:
    if row.unjudged == row.tried:
        return "unfinished"
    remarks = [
        f"{words} {values}" for words, values in [("not at", row.not_at), ("no result at", row.unjudged)] if values
    ]
    return (plain(row.value) or "none") + (f" ({'; '.join(remarks)})" if remarks else "")


def _breakdown(data: StudyData, axis: str) -> Table:
    def statistic(cells: pd.DataFrame) -> pd.DataFrame:
        if sweeps.clean_fedavg(cells, axis).empty:
            return pd.DataFrame()
        table = sweeps.breakdown_points(cells, axis)
        return table.assign(**{name: table[name].map(_listed) for name in ("tried", "not_at", "unjudged")})

    caption = (
        f"The largest tried {axis} ({_listed(sweeps.values_of(data.cells, axis))}) at which a rule's mean accuracy is "
        f"within {100 * sweeps.TOLERANCE:g} points of clean FedAvg's, on the same tasks and seeds. It compares means, "
        "so a rule near that line may cross it with other seeds."
    )
    return faceted(facets(data, [axis]), "breakdown", "Breakdown points", statistic, as_grid(_breakdown_entry), caption)


def _worst(data: StudyData, axes: tuple[str, str], name: str) -> Table:
    across, down = axes

    def layout(table: pd.DataFrame, cells: pd.DataFrame) -> Parts:
        table = table.assign(
            column=[f"{across} = {plain(value)}" for value in table[across]],
            part=[f"{down} = {plain(value)}" for value in table[down]],
        )
        return as_grid(mean_entry, "column", ["part"])(table, cells)

    return faceted(
        facets(data, axes),
        name,
        f"Worst case by {across} and {down}",
        functools.partial(sweeps.worst_along, axes=axes),
        layout,
        "Accuracy in percent under the attack that hurts each rule most on each task; without attackers, the clean "
        "accuracy.",
    )
