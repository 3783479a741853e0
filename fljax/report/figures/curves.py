"""The figures by round: learning, the success of attacks, and the cells that are still training."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fljax.report.faceting import Facet
from fljax.report.figures.drawing import Curves, Styles, add_legend, line_panels, panels, whole_numbers
from fljax.report.statistics.curves import learning_curves
from fljax.report.statistics.final import measures
from fljax.report.statistics.pairing import measured, pair

History = dict[str, pd.DataFrame]
"""For each metric, a row per cell and a column per round."""
MOST_PANELS = 16


def _shared(cells: pd.DataFrame, fact: str, default: float | None = None) -> float | None:
    """The fact's value, if the cells agree on it."""
    values = pd.Series(measured(cells, fact)).unique()
    return None if len(values) != 1 else default if pd.isna(values[0]) else values[0]


def _shade_attack(axes: Axes, cells: pd.DataFrame, *, always: bool) -> None:
    """Shade the rounds of attack. Round r leads from r - 1 to r on the axis."""
    left, right = axes.get_xlim()
    last = cells["rounds"].max()
    start, stop = _shared(cells, "attack_start"), _shared(cells, "attack_stop", last)
    if start is None or stop is None or cells["clean"].any() or not (always or start > 1 or stop < last):
        return
    window = axes.axvspan(start - 1, min(stop, last), facecolor="#ececec", edgecolor="#555555", lw=0.6, zorder=0)
    axes.annotate("attack", (0, 1), (2, 2), window, "offset points", color="#555555", size=7, annotation_clip=False)
    axes.set_xlim(min(left, start - 1), right)
    if (every := _shared(cells, "attack_every", 1) or 1) > 1:
        axes.set_xlabel(f"round (one in {every:g} is attacked)")


def by_round(
    cells: pd.DataFrame, heading: str, history: History, styles: Styles, metrics: tuple[str, ...]
) -> Figure | None:
    """A panel for each condition and each of these metrics that it has."""
    curves: Curves = {
        (attack, metric): lines
        for metric, part in measures(cells)
        if metric in metrics
        for attack, paired in pair(part, metric).items()
        if (lines := learning_curves(part, attack, paired, history[metric]))
    }
    if not curves:
        return None
    figure, all_axes = line_panels(curves, cells, heading, "round", styles, bands=True)
    for axes, (attack, metric) in zip(all_axes, curves, strict=True):
        own = cells[cells["attack"] == attack]
        axes.xaxis.set_major_locator(whole_numbers(5))
        axes.set_title(axes.get_title(), pad=12)
        _shade_attack(axes, own, always=metric != "accuracy")
        if metric != "accuracy":
            axes.set_ylim(-2, 102)
        threshold = _shared(own, "lifespan_threshold")
        if metric == "asr" and threshold and pd.notna(measured(own, "lifespan")).any():
            axes.axhline(100 * threshold, color="grey", linestyle=":", lw=1)
    return figure


def unfinished(facet: Facet, history: History, styles: Styles) -> Figure | None:
    """Accuracy so far, with a line for each cell that has begun and has no result yet."""
    accuracy = history["accuracy"]
    begun = facet.cells[(facet.cells["status"] == "incomplete") & facet.cells["cell"].isin(accuracy.index)]
    groups = list(begun.groupby(["dataset", "model", "attack"], sort=False))[:MOST_PANELS]
    if not groups:
        return None
    figure, all_axes = panels([f"{attack}; {model} on {dataset}" for (dataset, model, attack), _ in groups], facet.name)
    for axes, (_, cells) in zip(all_axes, groups, strict=True):
        for cell in cells.itertuples():
            axes.plot(100 * accuracy.loc[cell.cell].dropna(), markevery=[-1], **styles[cell.aggregator])
        axes.set(xlabel="round", ylabel="accuracy so far (%)", ylim=(-2, 102), xlim=(0, None))
        axes.xaxis.set_major_locator(whole_numbers(5))
        axes.grid()
    add_legend(figure, styles, {rule for _, cells in groups for rule in cells["aggregator"]})
    return figure
