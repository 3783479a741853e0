"""What a reader must know before trusting a report's first table."""

import pandas as pd

from fljax.report.csv_text import plain
from fljax.report.faceting import Facet, shared_baselines, varied_axes, with_facts
from fljax.report.inputs import StudyData
from fljax.report.statistics.final import macro_means
from fljax.report.statistics.sweeps import ATTACKER_AXES, clean_fedavg
from fljax.report.tables.tuning import tuning_notes
from fljax.report.wording import counted, floor_note


def overview(cells: pd.DataFrame) -> str:
    sizes = [
        counted(len(cells[["dataset", "model"]].drop_duplicates()), "task"),
        counted(cells["aggregator"].nunique(), "rule"),
        counted(cells["attack"].nunique(), "condition"),
        counted(cells["seed"].nunique(), "seed"),
    ]
    status = cells["status"].replace("incomplete", "missing").value_counts()
    counts = ", ".join(
        f"{status[name]:,} {name}" for name in ("done", "diverged", "failed", "missing") if name in status
    )
    datasets, models = (", ".join(cells[key].unique()) for key in ("dataset", "model"))
    return f"{', '.join(sizes)}. {counted(len(cells), 'cell')}: {counts}. Data: {datasets}. Models: {models}."


def notes(data: StudyData, parts: list[Facet]) -> list[str]:
    cells = with_facts(data)
    found = [*_progress(cells), *_certainty(cells, parts), *tuning_notes(data, {}), floor_note(cells), *_axes(data)]
    return list(filter(None, found))


def _progress(cells: pd.DataFrame) -> list[str]:
    waiting = cells[cells["status"] == "incomplete"]
    if waiting.empty:
        return []
    begun = waiting["rounds"][waiting["rounds"] > 0]
    so_far = f" {len(begun):,} of them began, and the furthest reached round {begun.max():g}." if len(begun) else ""
    return [
        f"This study is unfinished: no result yet for {len(waiting):,} of {counted(len(cells), 'cell')}.{so_far} "
        "Means, ranks and figures use finished cells only, and will change."
    ]


def _certainty(cells: pd.DataFrame, parts: list[Facet]) -> list[str]:
    means = pd.concat([macro_means(facet.cells) for facet in parts])
    found = []
    if not cells["status"].isin(["done", "diverged"]).any():
        found.append("No cell has finished yet.")
    elif cells.groupby(["dataset", "model"])["seed"].nunique().max() == 1:
        found.append("With one seed this report is descriptive: it has no intervals, and a difference may be chance.")
    elif (means["mean"].notna() & means["margin"].isna()).any():
        found.append("A mean without an interval is descriptive: one of its tasks has only one seed to compare.")
    if means["dropped"].any():
        found.append(
            "Rules are compared on the tasks and seeds that all of them finished, which leaves out some finished "
            "cells. “Cells behind each mean” counts them, and “Accuracy on each task” includes them."
        )
    return found


def _axes(data: StudyData) -> list[str]:
    cells, axes = with_facts(data), varied_axes(data)
    found = [f"Results are given apart for each value of {' and '.join(axes)}."] if axes else []
    for axis, value in shared_baselines(cells, axes).items():
        found.append(f"Clean cells were run only at {axis} = {plain(value)}; they are the baseline at every value.")
    if any(axis in ATTACKER_AXES and clean_fedavg(cells, axis).empty for axis in axes):
        found.append("There are no breakdown points: they are measured from clean cells of a rule called fedavg.")
    if by_task := [axis for axis in data.axes if axis not in axes and cells[axis].nunique() > 1]:
        found.append(f"The tasks also differ in {' and '.join(by_task)}, of which each task has one value.")
    return found
