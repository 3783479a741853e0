"""The figures that compare rules. Each function gives None where it would have nothing to draw."""

import numbers
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fljax.report import wording
from fljax.report.csv_text import plain
from fljax.report.faceting import Facet
from fljax.report.figures.drawing import Styles, add_legend, panels, wrapped
from fljax.report.statistics import final as statistics
from fljax.report.statistics.curves import learning_curves
from fljax.report.statistics.pairing import pair

_AXIS_LABELS = {"accuracy": "accuracy (%)", "asr": "ASR (%)", "ttlr": "TTLR (%)"}
_SLANTED: dict[str, Any] = dict(rotation=40, ha="right", rotation_mode="anchor")


def _rule_rows(labels: list[str], width: float, extra_height: float, heading: str) -> tuple[Figure, Axes]:
    """One panel with a labelled row for each rule, the first on top."""
    labels = [wrapped(label, 32) for label in labels]
    margin = 0.085 * max(len(line) for label in labels for line in [*label.splitlines(), ""])
    row = 0.32 + 0.1 * max(label.count("\n") for label in labels)
    figure, (axes,) = panels([""], heading, size=(width + margin, max(row * len(labels), 1.2) + extra_height))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure, axes


def heat_map(facet: Facet) -> Figure | None:
    table, rules = statistics.macro_means(facet.cells), wording.rule_labels(facet.cells)
    if table["mean"].isna().all():
        return None
    attacks = table["attack"].unique().tolist()
    values = 100 * table.pivot(index="aggregator", columns="attack", values="mean").loc[list(rules), attacks].to_numpy()
    texts = wording.grid(table, rules, lambda row: wording.marked(wording.percent(row.mean), row)).to_numpy()
    texts = np.vectorize(lambda text: wrapped(text, 10), otypes=[str])(texts)
    names = [wrapped(attack, 24) for attack in attacks]
    longest, column = max(map(len, attacks)), 1.0 if len(attacks) < 7 else 0.75
    slanted = longest * 0.08 > column
    height = 0.06 * min(longest, 24) * slanted + 0.1 * len(rules) * max(text.count("\n") for text in texts.ravel())
    figure, axes = _rule_rows(list(rules.values()), column * len(attacks) + 0.8, height, facet.name)
    colours = matplotlib.colormaps["cividis"].with_extremes(bad="#eeeeee")
    low, high = 10 * np.floor(np.nanmin(values) / 10 - 0.01), 10 * np.ceil(np.nanmax(values) / 10)
    image = axes.imshow(values, cmap=colours, vmin=max(low, 0), vmax=max(high, 10), aspect="auto")
    for (row, place), text in np.ndenumerate(texts):
        dark = values[row, place] < np.mean(image.get_clim())
        axes.text(place, row, text, ha="center", va="center", size=8, color="white" if dark else "black")
    slant = _SLANTED if slanted else {}
    axes.set_xticks(range(len(attacks)), names, **slant)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(image, label=_AXIS_LABELS["accuracy"], aspect=max(12, 2 * len(rules)), pad=0.02)
    return figure


def worst_case(facet: Facet, styles: Styles) -> Figure | None:
    table = statistics.worst_case(facet.cells)
    if len(table) < 2:
        return None
    references = set(facet.cells["aggregator"][facet.cells["reference"]])
    labels = [wording.marked(styles[row.aggregator]["label"], row) for row in table.itertuples()]
    for place in np.flatnonzero(table["attacks"] < table["attacks"].max()).tolist():
        labels[place] += " (not ranked)"
    figure, axes = _rule_rows(labels, 4.5, 0.2, facet.name)
    for place, row in enumerate(table.itertuples()):
        margin = None if pd.isna(row.margin) else 100 * row.margin
        axes.errorbar(100 * row.mean, place, xerr=margin, **styles[row.aggregator])
        if row.aggregator in references:
            axes.axvline(100 * row.mean, color="black", linestyle=styles[row.aggregator]["linestyle"], lw=0.8)
    axes.set_xlabel("accuracy under the worst attack (%)")
    axes.set_xlim(_within_percent(axes.get_xlim()))
    axes.grid()
    return figure


def _within_percent(limits: tuple[float, float]) -> tuple[float, float]:
    return max(limits[0], -2), min(limits[1], 102)


def _line_panels(
    curves: dict[tuple[str, str], dict[str, pd.DataFrame]], heading: str, x_label: str, styles: Styles, *, bands: bool
) -> tuple[Figure, list[Axes]]:
    """A panel for each attack and metric, with a line through each rule's `mean` and `margin`."""
    titles = [attack if metric == "accuracy" else f"{attack}: {metric.upper()}" for attack, metric in curves]
    figure, all_axes = panels(titles, heading, across=3 if len(titles) < 10 else 4)
    for axes, ((_, metric), lines) in zip(all_axes, curves.items(), strict=True):
        for rule, line in lines.items():
            x, mean, margin = line.index.to_numpy(float), 100 * line["mean"].to_numpy(), 100 * line["margin"].to_numpy()
            axes.plot(x, mean, markevery=max(1, len(x) // 5) if bands else 1, **styles[rule])
            if bands:
                opacity = 0.15 if len(lines) <= 8 else 0.07
                axes.fill_between(x, mean - margin, mean + margin, color=styles[rule]["color"], alpha=opacity, lw=0)
            else:
                axes.vlines(x, mean - margin, mean + margin, color=styles[rule]["color"], lw=1)
        axes.set(xlabel=wrapped(x_label, 34), ylabel=_AXIS_LABELS[metric])
        axes.grid()
    for metric in {metric for _, metric in curves}:
        alike = [axes for axes, (_, shown) in zip(all_axes, curves, strict=True) if shown == metric]
        limits = np.array([axes.get_ylim() for axes in alike])
        for axes in alike:
            axes.set_ylim(_within_percent((limits.min(), limits.max())))
    add_legend(figure, styles, {rule for lines in curves.values() for rule in lines})
    return figure, all_axes


def _measures(cells: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Accuracy of all cells, and the success rate of each attack that has one."""
    return [("accuracy", cells), *statistics.success_cells(cells)]


def learning(cells: pd.DataFrame, heading: str, history: dict[str, pd.DataFrame], styles: Styles) -> Figure | None:
    curves = {
        (attack, metric): lines
        for metric, measured in _measures(cells)
        for attack, paired in pair(measured, metric).items()
        if (lines := learning_curves(measured, attack, paired, history[metric]))
    }
    if not curves:
        return None
    figure, all_axes = _line_panels(curves, heading, "round", styles, bands=True)
    for axes in all_axes:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return figure


def along_axis(axis: str, facets: list[Facet], heading: str, styles: Styles) -> Figure | None:
    """Final results against an axis, from facets that differ in that axis alone."""
    if all(isinstance(facet.settings[axis], numbers.Real) for facet in facets):
        facets = sorted(facets, key=lambda facet: facet.settings[axis])
    points: dict[tuple[str, str], dict[str, dict[int, tuple[float, float]]]] = {}
    for place, facet in enumerate(facets):
        for metric, measured in _measures(facet.cells):
            for row in statistics.macro_means(measured, metric).dropna(subset="mean").itertuples():
                points.setdefault((row.attack, metric), {}).setdefault(row.aggregator, {})[place] = row.mean, row.margin
    if not points:
        return None
    curves = {
        panel: {
            rule: pd.DataFrame.from_dict(line, "index", columns=["mean", "margin"]).reindex(range(len(facets)))
            for rule, line in lines.items()
        }
        for panel, lines in points.items()
    }
    figure, all_axes = _line_panels(curves, heading, axis, styles, bands=False)
    labels = [wrapped(plain(facet.settings[axis]), 18, 1) for facet in facets]
    step = 1 + len(labels) // 13
    slant = _SLANTED if max(map(len, labels)) * len(labels) > 26 else {}
    for axes in all_axes:
        axes.set_xticks(range(0, len(labels), step), labels[::step], **slant)
        axes.set_xlim(-0.4, len(labels) - 0.6)
    return figure


def backdoor_scatter(facet: Facet, styles: Styles) -> Figure | None:
    cells = facet.cells[facet.cells["attack"].isin(statistics.success_metrics(facet.cells))]
    by_task = cells[cells["status"] == "done"].groupby(
        ["attack", "aggregator", "dataset", "model"], sort=False, as_index=False
    )
    means = by_task[["accuracy", "asr", "ttlr"]].mean()
    points = {
        (attack, metric): rows
        for attack, rows in means.groupby("attack", sort=False)
        for metric in ("asr", "ttlr")
        if rows[metric].notna().any()
    }
    if not points:
        return None
    figure, all_axes = panels([attack for attack, _ in points], facet.name, across=2, size=(3.6, 2.7))
    for axes, ((_, metric), rows) in zip(all_axes, points.items(), strict=True):
        for rule, tasks in rows.groupby("aggregator", sort=False):
            style = {**styles[rule], "linestyle": "none", "markersize": 6, "alpha": 0.8}
            axes.plot(100 * tasks["accuracy"], 100 * tasks[metric], **style)
        axes.set(xlabel=_AXIS_LABELS["accuracy"], ylabel=_AXIS_LABELS[metric], ylim=(-4, 104))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid()
    diverged = cells["aggregator"][cells["status"] == "diverged"].value_counts()
    noted = {rule: {**styles[rule], "label": f"{styles[rule]['label']} ({n} diverged)"} for rule, n in diverged.items()}
    add_legend(figure, styles | noted, {*means["aggregator"], *noted}, lines=False)
    return figure
