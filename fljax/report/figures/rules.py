"""The figures that compare rules. Each function gives None where it would have nothing to draw."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fljax.report import wording
from fljax.report.faceting import Facet
from fljax.report.figures.drawing import (
    AXIS_LABELS,
    SLANTED,
    Styles,
    accuracy_grid,
    add_legend,
    mark_floor,
    panels,
    within_percent,
    wrapped,
)
from fljax.report.names import proper
from fljax.report.statistics import final as statistics
from fljax.report.statistics.intervals import ends


def _rule_rows(labels: list[str], width: float, extra_height: float, heading: str) -> tuple[Figure, Axes]:
    """One panel with a labelled row for each rule, the first on top."""
    labels = [wrapped(proper(label), 32) for label in labels]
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
    values = table.pivot(index="aggregator", columns="attack", values="mean").loc[list(rules), attacks].to_numpy()
    texts = wording.grid(table, rules, lambda row: wording.marked(wording.percent(row.mean), row)).to_numpy()
    texts = np.vectorize(lambda text: wrapped(text, 10), otypes=[str])(texts)
    names = [wrapped(proper(attack), 24) for attack in attacks]
    longest, column = max(len(proper(attack)) for attack in attacks), 1.0 if len(attacks) < 7 else 0.75
    slanted = longest * 0.08 > column
    height = 0.06 * min(longest, 24) * slanted + 0.1 * len(rules) * max(text.count("\n") for text in texts.ravel())
    figure, axes = _rule_rows(list(rules.values()), column * len(attacks) + 0.8, height, facet.name)
    image = accuracy_grid(axes, values, texts, table["mean"])
    axes.set_xticks(range(len(attacks)), names, **(SLANTED if slanted else {}))
    figure.colorbar(image, label=AXIS_LABELS["accuracy"], aspect=max(12, 2 * len(rules)), pad=0.02)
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
        axes.plot(100 * row.mean, place, **styles[row.aggregator])
        axes.hlines(place, *ends(100 * row.mean, 100 * row.margin, most=100), color=styles[row.aggregator]["color"])
        if row.aggregator in references:
            axes.axvline(100 * row.mean, color="black", linestyle=styles[row.aggregator]["linestyle"], lw=0.8)
    axes.set_xlabel("accuracy under the worst attack (%)")
    mark_floor(axes, facet.cells, upright=True)
    axes.set_xlim(within_percent(axes.get_xlim()))
    axes.grid()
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
        axes.set(xlabel=AXIS_LABELS["accuracy"], ylabel=AXIS_LABELS[metric], ylim=(-4, 104))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid()
    diverged = cells["aggregator"][cells["status"] == "diverged"].value_counts()
    noted = {rule: {**styles[rule], "label": f"{styles[rule]['label']} ({n} diverged)"} for rule, n in diverged.items()}
    add_legend(figure, styles | noted, {*means["aggregator"], *noted}, lines=False)
    return figure
