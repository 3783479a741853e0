"""One panel of a figure, on its own."""

from matplotlib.figure import Figure

from fljax.errors import InputError, suggest
from fljax.report.figures.drawing import legend_below
from fljax.report.names import proper

WIDTH, HEIGHT = 3.5, 2.7
"""Inches: one column of a paper that has two."""


def only_panel(figure: Figure, panel: str | int) -> Figure:
    """Remove all but the panel of this title or number, from 1. Its legend and its colour bar stay."""
    bars = [axes for axes in figure.axes if axes.get_label() == "<colorbar>"]
    every = [axes for axes in figure.axes if axes not in bars]
    titles = [" ".join(axes.get_title().split()) for axes in every]
    known = dict(zip([*titles, *range(1, len(every) + 1)], 2 * every, strict=True))
    kept = known.get(panel) or known.get(proper(str(panel)))
    if kept is None:
        raise InputError(
            f"The figure has no panel {panel!r}. Give 1 to {len(every)}, or a title. {suggest(panel, titles)}"
        )
    bar_label = bars[0].get_ylabel() if bars else ""
    for axes in (axes for axes in figure.axes if axes is not kept):
        figure.delaxes(axes)
    legends, heading = list(figure.legends), figure.get_suptitle()
    figure.legends.clear()
    figure.set_size_inches(WIDTH, HEIGHT)
    figure.suptitle("\n".join(line for line in heading.splitlines() if line.startswith("Unfinished")))
    kept.set_subplotspec(figure.add_gridspec(1, 1)[0])
    kept._colorbars.clear()  # type: ignore[attr-defined]
    if kept.images and bars:
        figure.colorbar(kept.images[0], ax=kept, label=bar_label)
    for legend in legends:
        legend_below(figure, legend.legend_handles, [text.get_text() for text in legend.get_texts()])
    return figure
