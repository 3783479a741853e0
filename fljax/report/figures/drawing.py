"""What the figures share: one style per rule, a grid of panels, and saving."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fljax.report import wording
from fljax.report.names import proper
from fljax.report.statistics.intervals import ends

DPI = 160
# Six of Okabe and Ito's colours and two of Paul Tol's; black is kept for reference lines.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#882255", "#999933")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", "--", ":", "-.")
AXIS_LABELS = {"accuracy": "accuracy (%)", "asr": "ASR (%)", "ttlr": "TTLR (%)"}
SLANTED: dict[str, Any] = dict(rotation=40, ha="right", rotation_mode="anchor")
_SETTINGS = {
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "figure.labelsize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
}

Styles = dict[str, dict[str, Any]]
"""Each rule's label, colour, marker and line style, as keywords of `Axes.plot`."""
Curves = dict[tuple[str, str], dict[str, pd.DataFrame]]
"""By attack and metric, each rule's `mean` and `margin` at each x. A column `ran` that is false hides the points."""


class _Displayed(Figure):
    """A notebook shows this although pyplot does not know it."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        with house_style():
            self.savefig(png, format="png")
        return png.getvalue()


@dataclass
class Picture:
    name: str
    png: bytes
    pdf: bytes
    width: int
    """In CSS pixels."""


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Matplotlib's defaults and ours, whatever the user's configuration says."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from", UserWarning)
        yield


def rule_styles(cells: pd.DataFrame) -> Styles:
    labels, references = wording.rule_labels(cells), list(cells["aggregator"][cells["reference"]].unique())
    styles = {}
    for index, (rule, label) in enumerate(labels.items()):
        # There are 7 markers and 4 dashes, so 28 rules differ without their colours.
        style = {
            key: own[index % len(own)] for key, own in (("color", COLOURS), ("marker", MARKERS), ("linestyle", DASHES))
        }
        if rule in references:
            style = dict(color="black", marker="*", linestyle=DASHES[(1 + references.index(rule)) % len(DASHES)])
        styles[rule] = dict(style, label=proper(label))
    return styles


def wrapped(text: str, width: int, lines: int = 3) -> str:
    return textwrap.fill(text, width, max_lines=lines, placeholder="…")


def whole_numbers(most: int) -> MaxNLocator:
    return MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])


def within_percent(limits: tuple[float, float]) -> tuple[float, float]:
    return max(limits[0], -2), min(limits[1], 102)


def new_figure(width: float, height: float, heading: str) -> Figure:
    figure = _Displayed(figsize=(width, height), layout="constrained")
    if heading:
        figure.suptitle(wrapped(heading, int(width * 10)))
    return figure


def add_remark(figure: Figure, remark: str) -> None:
    """A line under the heading, for which the figure grows."""
    figure.suptitle("\n".join(filter(None, [figure.get_suptitle(), remark])))
    figure.set_figheight(figure.get_figheight() + 0.2)


def panels(
    titles: list[str], heading: str, *, across: int = 3, size: tuple[float, float] = (3.1, 2.4)
) -> tuple[Figure, list[Axes]]:
    """A figure with a titled panel for each title."""
    columns = 2 if len(titles) == 4 and across == 3 else min(len(titles), across)
    rows = math.ceil(len(titles) / columns)
    figure = new_figure(max(size[0] * columns + 0.5, 5.5), size[1] * rows + 0.6, heading)
    grid = figure.add_gridspec(rows, columns)
    axes = [
        figure.add_subplot(grid[i], title=wrapped(proper(title), int(size[0] * 10))) for i, title in enumerate(titles)
    ]
    return figure, axes


def mark_floor(axes: Axes, cells: pd.DataFrame, *, upright: bool = False) -> None:
    """A line at the accuracy of always answering the largest class, where classes are uneven."""
    if pd.notna(share := wording.floor(cells)):
        line = (axes.axvline if upright else axes.axhline)(100 * share, color="grey", linestyle=":", lw=1)
        axes.annotate("largest class", (1, 1), (-2, 2), line, "offset points", ha="right", color="grey", size=7)


def line_panels(
    curves: Curves, cells: pd.DataFrame, heading: str, x_label: str, styles: Styles, *, bands: bool
) -> tuple[Figure, list[Axes]]:
    """A panel for each attack and metric, with a line for each rule."""
    titles = [attack if metric == "accuracy" else f"{attack}: {metric.upper()}" for attack, metric in curves]
    figure, all_axes = panels(titles, heading, across=3 if len(titles) < 10 else 4)
    for axes, ((_, metric), lines) in zip(all_axes, curves.items(), strict=True):
        for place, (rule, line) in enumerate(lines.items()):
            x, mean = line.index.to_numpy(float), 100 * line["mean"].to_numpy()
            low, high = ends(mean, 100 * line["margin"].to_numpy(), most=100)
            points = max(1, len(x) // 5) if bands else np.flatnonzero(line.get("ran", np.ones(len(x))))
            axes.plot(x, mean, markevery=points, **styles[rule])
            if bands:
                opacity = 0.15 if len(lines) <= 8 else 0.07
                axes.fill_between(x, low, high, color=styles[rule]["color"], alpha=opacity, lw=0)
            else:
                aside = (place - (len(lines) - 1) / 2) * np.ptp(x) * min(0.012, 0.05 / len(lines))  # bars hide none
                axes.vlines(x + aside, low, high, color=styles[rule]["color"], lw=1, alpha=0.6)
        if metric == "accuracy":
            mark_floor(axes, cells)
        axes.set(xlabel=wrapped(x_label, 34), ylabel=AXIS_LABELS[metric])
        axes.grid()
    for metric in {metric for _, metric in curves}:
        alike = [axes for axes, (_, shown) in zip(all_axes, curves, strict=True) if shown == metric]
        limits = np.array([axes.get_ylim() for axes in alike])
        for axes in alike:
            axes.set_ylim(within_percent((limits.min(), limits.max())))
    add_legend(figure, styles, {rule for lines in curves.values() for rule in lines})
    return figure, all_axes


def accuracy_grid(axes: Axes, values: np.ndarray, texts: np.ndarray, scale: pd.Series) -> AxesImage:
    """Accuracies as colours with a text on each. The colours span the accuracies of `scale`."""
    colours = matplotlib.colormaps["cividis"].with_extremes(bad="#eeeeee")
    low, high = 10 * np.floor(10 * scale.min() - 0.01), 10 * np.ceil(10 * scale.max())
    image = axes.imshow(100 * values, cmap=colours, vmin=max(low, 0), vmax=max(high, 10), aspect="auto")
    for (row, place), text in np.ndenumerate(texts):
        dark = 100 * values[row, place] < np.mean(image.get_clim())
        axes.text(place, row, text, ha="center", va="center", size=8, color="white" if dark else "black")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image


def add_legend(figure: Figure, styles: Styles, rules: set[str], *, lines: bool = True) -> None:
    """A legend under the panels, for which the figure grows."""
    shown = [style if lines else {**style, "linestyle": "none"} for rule, style in styles.items() if rule in rules]
    legend_below(figure, [Line2D([], [], **style) for style in shown], [wrapped(style["label"], 24) for style in shown])


def legend_below(figure: Figure, handles: Sequence[Any], labels: list[str]) -> None:
    longest = max(len(line) for label in labels for line in [*label.splitlines(), ""])
    columns = max(1, min(len(labels), int(figure.get_figwidth() / (0.075 * longest + 0.75))))
    legend = figure.legend(
        handles, ["-"] * len(labels), loc="outside lower center", ncols=columns, frameon=False, handlelength=3
    )
    # Matplotlib hides a label that begins with an underscore, unless it is set afterwards.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def saved(figure: Figure, name: str) -> Picture:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI)
    figure.set_layout_engine("none")
    figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    return Picture(name, png.getvalue(), pdf.getvalue(), round(figure.get_figwidth() * 100))
