"""What the figures share: one style per rule, a grid of panels, and saving."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fljax.report import wording

DPI = 160
# Six of Okabe and Ito's colours and two of Paul Tol's; black is kept for reference lines.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#882255", "#999933")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", "--", ":", "-.")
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
        lap, place = divmod(index, len(COLOURS))
        style = dict(color=COLOURS[place], marker=MARKERS[lap % len(MARKERS)], linestyle=DASHES[lap % len(DASHES)])
        if rule in references:
            style = dict(color="black", marker="*", linestyle=DASHES[(1 + references.index(rule)) % len(DASHES)])
        styles[rule] = dict(style, label=label)
    return styles


def wrapped(text: str, width: int, lines: int = 3) -> str:
    return textwrap.fill(text, width, max_lines=lines, placeholder="…")


def panels(
    titles: list[str], heading: str, *, across: int = 3, size: tuple[float, float] = (3.1, 2.4)
) -> tuple[Figure, list[Axes]]:
    """A figure with a titled panel for each title."""
    columns = 2 if len(titles) == 4 and across == 3 else min(len(titles), across)
    rows = math.ceil(len(titles) / columns)
    width = max(size[0] * columns + 0.5, 5.5)
    figure = Figure(figsize=(width, size[1] * rows + 0.6), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    axes = [figure.add_subplot(grid[i], title=wrapped(title, int(size[0] * 10))) for i, title in enumerate(titles)]
    if heading:
        figure.suptitle(wrapped(heading, int(width * 10)))
    return figure, axes


def add_legend(figure: Figure, styles: Styles, rules: set[str], *, lines: bool = True) -> None:
    """A legend under the panels, for which the figure grows."""
    shown = [style if lines else {**style, "linestyle": "none"} for rule, style in styles.items() if rule in rules]
    labels = [wrapped(style["label"], 24) for style in shown]
    longest = max(len(line) for label in labels for line in [*label.splitlines(), ""])
    columns = max(1, min(len(shown), int(figure.get_figwidth() / (0.075 * longest + 0.75))))
    handles = [Line2D([], [], **style) for style in shown]
    legend = figure.legend(
        handles, ["-"] * len(shown), loc="outside lower center", ncols=columns, frameon=False, handlelength=3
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
