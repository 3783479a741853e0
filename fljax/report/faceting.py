"""Splits a study along its other axes, so that none of them is averaged away."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from fljax.columns import FACT_COLUMNS
from fljax.report.csv_text import plain
from fljax.report.inputs import Shown, StudyData
from fljax.report.statistics.pairing import IDENTITY, flag
from fljax.report.statistics.sweeps import is_numeric

VARIANT = "variant no."


class Facet(NamedTuple):
    """The cells of one combination of the other axes, with their facts as further columns."""

    settings: dict[str, Any]
    cells: pd.DataFrame

    @property
    def name(self) -> str:
        return ", ".join(f"{axis} = {plain(value)}" for axis, value in self.settings.items())


class Triggered(NamedTuple):
    """A row of the cells, and some test inputs without and with its trigger."""

    cell: Any
    clean: Shown
    stamped: Shown


def with_facts(data: StudyData) -> pd.DataFrame:
    facts = data.facts.reindex(index=data.cells["cell"], columns=list(FACT_COLUMNS)).reset_index(drop=True)
    cells = pd.concat([data.cells.reset_index(drop=True), facts], axis=1)
    return cells.assign(**{name: flag(cells, name) for name in ("clean", "backdoor", "reference")})


def varied_axes(data: StudyData) -> list[str]:
    """The axes that vary within a task. One that has a single value in each task is a part of what the task is."""
    by_task = data.cells.groupby(["dataset", "model"], sort=False)
    return [axis for axis in data.axes if (by_task[axis].nunique() > 1).any()]


def numeric_pairs(data: StudyData) -> list[tuple[str, str]]:
    """Each two numeric axes that some cell has both of."""
    axes = [axis for axis in varied_axes(data) if is_numeric(data.cells[axis])]
    return [(a, b) for a, b in itertools.combinations(axes, 2) if data.cells[[a, b]].notna().all(axis=1).any()]


def first_triggers(data: StudyData) -> list[Triggered]:
    """For each dataset and backdoor, the first finished cell that kept its trigger."""
    cells = with_facts(data)
    found: list[Triggered] = []
    for _, alike in cells[cells["backdoor"] & (cells["status"] == "done")].groupby(["dataset", "attack"], sort=False):
        kept = (Triggered(cell, *shown) for cell in alike.itertuples() if (shown := data.trigger(cell.cell)))
        found += itertools.islice(kept, 1)
    return found


def shared_baselines(cells: pd.DataFrame, axes: list[str]) -> dict[str, Any]:
    """The axes about attackers at which clean cells were run at one value only, and that value."""
    clean = cells[cells["clean"]]
    about_attackers = [axis for axis in axes if axis.startswith(("attackers.", "attack."))]
    return {axis: clean[axis].dropna().iloc[0] for axis in about_attackers if clean[axis].nunique() == 1}


def facets(data: StudyData, keep: Sequence[str] = ()) -> list[Facet]:
    """A facet for each combination of the other axes; one facet for a study that has none.

    A cell to which an axis does not apply is in every facet of that axis. So are clean cells that were run at only
    one value of an `attackers.*` or `attack.*` axis. Cells that nothing else tells apart are numbered as variants.

    Args:
        data: From `Results.data`.
        keep: Axes that are not split, for a statistic that runs along them.
    """
    cells, axes = with_facts(data), [axis for axis in varied_axes(data) if axis not in keep]
    for axis in shared_baselines(cells, axes):
        cells[axis] = cells[axis].astype(object).mask(cells["clean"])
    found = []
    for part in _split(cells, axes):
        alike = part.groupby([*IDENTITY, *keep], sort=False, dropna=False)
        part = part.assign(**{VARIANT: (alike.cumcount() + 1).where(alike["cell"].transform("size") > 1)})
        for piece in _split(part, [VARIANT]):
            values = {axis: piece[axis].dropna() for axis in [*axes, VARIANT]}
            found.append(Facet({axis: held.tolist()[0] for axis, held in values.items() if len(held)}, piece))
    distinct = {frozenset(facet.settings.items()): facet for facet in found}
    return [facet for key, facet in distinct.items() if not any(key < other for other in distinct)]


def _split(cells: pd.DataFrame, axes: list[str]) -> Iterator[pd.DataFrame]:
    if not axes:
        yield cells
        return
    column = cells[axes[0]]
    for part in [cells[column.isna() | (column == value)] for value in column.dropna().unique()] or [cells]:
        yield from _split(part, axes[1:])
