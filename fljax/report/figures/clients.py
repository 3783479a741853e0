"""The figures about clients: what each one holds, and the weight that each one won."""

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fljax.report.faceting import Facet
from fljax.report.figures.drawing import panels, whole_numbers, wrapped
from fljax.report.inputs import StudyData
from fljax.report.names import proper

MOST_MIXES = 9
MOST_WEIGHT_PANELS = 12
ATTACKER = "#D55E00"


def class_mix(data: StudyData, facets: list[Facet]) -> Figure | None:
    """Each different partition among the first finished cells of each dataset and facet."""
    mixes: dict[bytes, tuple[str, np.ndarray]] = {}
    for facet in facets:
        for cell in (
            facet.cells[facet.cells["status"].isin(["done", "diverged"])].drop_duplicates("dataset").itertuples()
        ):
            if len(mixes) < MOST_MIXES and (mix := data.class_mix(cell.cell)) is not None:
                title = ", ".join(filter(None, [cell.dataset, facet.name, f"seed {cell.seed}"]))
                mixes.setdefault(np.asarray(mix).tobytes(), (title, np.asarray(mix)))
    if not mixes:
        return None
    figure, all_axes = panels([title for title, _ in mixes.values()], "", size=(3.3, 2.3))
    for axes, (_, mix) in zip(all_axes, mixes.values(), strict=True):
        image = axes.imshow(mix.T, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
        axes.set(xlabel="client", ylabel="class")
        axes.xaxis.set_major_locator(whole_numbers(6))
        axes.yaxis.set_major_locator(whole_numbers(6))
        figure.colorbar(image, label="examples")
    return figure


def client_weights(data: StudyData, cells: pd.DataFrame, heading: str) -> Figure | None:
    """A panel for each of one learned rule's cells, which differ in the attack."""
    shown = {}
    for cell in cells.head(MOST_WEIGHT_PANELS).itertuples():
        if (weights := data.client_weights(cell.cell)) is not None and weights["weight"].notna().any():
            seen = "" if cell.clean else "\n(seen in fitting)" if cell.seen_in_fitting else "\n(not seen in fitting)"
            shown[wrapped(proper(cell.attack), 36, 2) + seen] = (
                weights.assign(malicious=False) if cell.clean else weights
            )
    return by_client_and_round(shown, "weight", heading) if shown else None


def by_client_and_round(shown: dict[str, pd.DataFrame], column: str, heading: str) -> Figure:
    """A panel under each title, from rows of `Results.clients`. White is a client who had no value."""
    figure, all_axes = panels([""] * len(shown), heading, across=2 if len(shown) < 7 else 3, size=(3.9, 2.6))
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="white")
    values = np.ma.masked_invalid(np.concatenate([own[column].astype(float) for own in shown.values()]))
    bottom, top = min(values.min(), 0), values.max() or 1
    for axes, (title, weights) in zip(all_axes, shown.items(), strict=True):
        axes.set_title(title)
        attackers = sorted(set(weights["client"][weights["malicious"].astype(bool)]))
        clients = [*attackers, *sorted(set(weights["client"]) - set(attackers))]
        first, last = int(weights["round"].min()), int(weights["round"].max())
        grid = weights.pivot(index="client", columns="round", values=column)
        grid = grid.reindex(index=clients, columns=range(first, last + 1)).astype(float)
        extent = (first - 0.5, last + 0.5, len(clients) - 0.5, -0.5)
        image = axes.imshow(
            grid, cmap=colours, vmin=bottom, vmax=top, aspect="auto", interpolation="none", extent=extent
        )
        rows = range(0, len(clients), 1 + (len(clients) - 1) // 10)
        axes.set_yticks(rows, [str(clients[row]) for row in rows], size=8)
        axes.set(xlabel="round", ylabel="client")
        axes.xaxis.set_major_locator(whole_numbers(6))
        if attackers:
            edge, beside = len(attackers) - 0.5, axes.get_yaxis_transform()
            axes.axhline(edge, color=ATTACKER, lw=1.2)
            axes.vlines(1.015, -0.5, edge, transform=beside, color=ATTACKER, lw=4, clip_on=False)
            axes.text(1.035, -0.5, "attackers", transform=beside, color=ATTACKER, rotation=-90, va="top", size=8)
    figure.colorbar(image, ax=all_axes, label=column, aspect=20 + 5 * len(shown), pad=0.02)
    return figure
