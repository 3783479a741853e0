"""Each trigger on real inputs, where those are pictures."""

import numpy as np
from matplotlib.figure import Figure

from fljax.report.faceting import Triggered
from fljax.report.figures.drawing import new_figure, wrapped

EXAMPLES = 3
MOST_ROWS = 8


def triggers(shown: list[Triggered], heading: str) -> Figure:
    """A row for each attack: inputs as they are and with the trigger, and the first one's change at full contrast."""
    count = min(EXAMPLES, *(len(clean) for _, clean, _ in shown))
    figure = new_figure(0.95 * (2 * count + 1) + 2.2, 0.95 * len(shown) + 0.6, heading)
    grid = figure.subplots(len(shown), 2 * count + 1, squeeze=False)
    for row, (cell, clean, stamped) in zip(grid, shown, strict=True):
        change = np.abs(np.asarray(stamped[0], int) - np.asarray(clean[0], int))
        pictures = [picture for pair in zip(clean[:count], stamped, strict=False) for picture in pair]
        for axes, picture in zip(row, [*pictures, change * 255 // max(change.max(), 1)], strict=True):
            pixels = np.asarray(picture, np.uint8)
            colours = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
            axes.imshow(colours, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color="grey")
        name = f"{wrapped(cell.attack, 22, 2)}\n{wrapped(f'{cell.aggregator}, seed {cell.seed}', 22, 2)}"
        row[0].set_ylabel(name, rotation=0, ha="right", va="center", size=8)
        row[-1].yaxis.set_label_position("right")
        row[-1].set_ylabel(f"at most\n{change.max()} of 255", rotation=0, ha="left", va="center", size=8)
    for axes, title in zip(grid[0], [*["as it is", "triggered"] * count, "first change"], strict=True):
        axes.set_title(title, size=8)
    return figure
