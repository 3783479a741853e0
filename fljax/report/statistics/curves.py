"""Learning curves: a metric by round, averaged as the tables average the last round."""

import numpy as np
import pandas as pd

from fljax.report.statistics.intervals import welch
from fljax.report.statistics.pairing import IDENTITY, Paired


def by_round(rounds: pd.DataFrame, metric: str) -> pd.DataFrame:
    """A row per cell and a column per round in which the metric was measured."""
    measured = rounds.loc[rounds[metric].notna(), ["cell", "round", metric]]
    return measured.pivot(index="cell", columns="round", values=metric).astype(float)


def learning_curves(cells: pd.DataFrame, attack: str, paired: Paired, history: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each rule's `mean` and `margin` by round, over the paired cells whose rounds are known.

    After its last evaluation a diverged cell counts as it does in the tables: as chance in accuracy, and not at all in
    a success rate.
    """
    names = dict(zip(zip(*(cells[key].tolist() for key in IDENTITY), strict=True), cells["cell"], strict=True))
    curves = {}
    for column, rule in enumerate(paired.rules):
        ids = [names[dataset, model, rule, attack, seed] for dataset, model, seed in paired.runs]
        values, final = history.reindex(ids).to_numpy(), paired.values[:, [column]]
        ended = np.logical_and.accumulate(np.isnan(values)[:, ::-1], axis=1)[:, ::-1]
        evaluated = ~np.isnan(values).all(0)
        values = np.where(ended & paired.diverged[:, [column]], final, values)
        known = ~np.isnan(values).all(1) & ~np.isnan(final[:, 0])
        complete = ~np.isnan(values[known]).any(0) & (evaluated | paired.diverged[:, column].all())
        if known.any() and complete.any():
            curves[rule] = _macro(values[known][:, complete], paired.task[known]).set_axis(history.columns[complete])
    return curves


def _macro(values: np.ndarray, task: np.ndarray) -> pd.DataFrame:
    mean, margin = welch([values[task == number] for number in np.unique(task)])
    return pd.DataFrame({"mean": mean, "margin": margin})
