"""The figures along axes: curves along one, and heat maps over two. Nothing is drawn where no cell ran."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fljax.report import wording
from fljax.report.csv_text import plain
from fljax.report.faceting import Facet
from fljax.report.figures.drawing import (
    AXIS_LABELS,
    SLANTED,
    Curves,
    Styles,
    accuracy_grid,
    line_panels,
    panels,
    wrapped,
)
from fljax.report.statistics import sweeps
from fljax.report.statistics.final import measures

MOST_TICKS = 12


def _positions(values: list[Any]) -> tuple[np.ndarray, str]:
    """Where an axis's values stand: to scale, unless their labels would then collide. Also a word for the scale."""
    if not sweeps.is_numeric(pd.Series(values, dtype=object)):
        return np.arange(len(values), dtype=float), ""
    scales = {"": np.array(values, float)} | ({" (log scale)": np.log(values)} if values[0] > 0 else {})
    for scale, places in scales.items():
        if np.diff(places).min() * min(len(values) + 4, MOST_TICKS) >= np.ptp(places):
            return places, scale
    return np.arange(len(values), dtype=float), " (evenly spaced)"


def _ticks(places: np.ndarray, values: list[Any]) -> dict[str, Any]:
    step = 1 + (len(values) - 1) // MOST_TICKS
    labels = [wrapped(plain(value), 18, 1) for value in values[::step]]
    return dict(ticks=places[::step], labels=labels, **(SLANTED if max(map(len, labels)) * len(labels) > 24 else {}))


def along_axis(axis: str, facet: Facet, styles: Styles) -> Figure | None:
    """Final results against an axis. A rule to which it does not apply is a level line without points."""
    values = sweeps.values_of(facet.cells, axis)
    places, scale = _positions(values)
    curves: Curves = {}
    for metric, cells in measures(facet.cells):
        for (attack, rule), line in sweeps.means_along(cells, axis, metric).groupby(
            ["attack", "aggregator"], sort=False
        ):
            level = line["value"].isna().all()
            points = (
                line.iloc[[0] * len(values)]
                if level
                else line.dropna(subset="value").set_index("value").reindex(values)
            )
            points = points[["mean", "margin"]].set_axis(places)
            curves.setdefault((attack, metric), {})[rule] = points.assign(margin=np.nan, ran=False) if level else points
    if not curves:
        return None
    figure, all_axes = line_panels(curves, facet.cells, facet.name, axis + scale, styles, bands=False)
    for axes in all_axes:
        axes.set_xticks(**_ticks(places, values))
        axes.set_xlim(places[0] - 0.07 * np.ptp(places), places[-1] + 0.07 * np.ptp(places))
    return figure


def worst_by_axes(pair: tuple[str, str], facet: Facet) -> Figure | None:
    """A panel for each rule, with its worst accuracy over the attacks at each pair of values."""
    table, (across, down) = sweeps.worst_along(facet.cells, pair), pair
    if table["mean"].isna().all():
        return None
    columns, rows = (sweeps.values_of(facet.cells, axis) for axis in pair)
    rules = {rule: name for rule, name in wording.rule_labels(facet.cells).items() if rule in set(table["aggregator"])}
    table = table.assign(
        text=[wrapped(wording.marked(wording.percent(row.mean), row), 8) for row in table.itertuples()]
    )
    size = (max(0.62 * len(columns) + 0.7, 2.4), max(0.42 * len(rows) + 0.9, 1.8))
    figure, all_axes = panels(list(rules.values()), facet.name, across=max(1, int(11 / size[0])), size=size)
    for axes, rule in zip(all_axes, rules, strict=True):
        own = table[table["aggregator"] == rule]
        means, texts = (
            own.pivot(index=down, columns=across, values=name).reindex(rows[::-1]).reindex(columns=columns)
            for name in ("mean", "text")
        )
        image = accuracy_grid(axes, means.to_numpy(float), texts.fillna("").to_numpy(), table["mean"])
        axes.set_xticks(range(len(columns)), [f"{value:.4g}" for value in columns], size=8)
        axes.set_yticks(range(len(rows)), [f"{value:.4g}" for value in rows[::-1]], size=8)
        axes.set(xlabel=wrapped(across, 28, 2), ylabel=wrapped(down, 18, 2))
    figure.colorbar(image, ax=all_axes, label=f"worst {AXIS_LABELS['accuracy']}", pad=0.02)
    return figure
