"""Statistics that need more than the cells' final metrics: their rounds and their provenance."""

import pandas as pd

from fljax.report.statistics.final import mean_ranks

PROVENANCE = ("original", "rerun", "summary_only")
_TASK = ["dataset", "model"]


def attacker_exposure(cells: pd.DataFrame, rounds: pd.DataFrame) -> pd.DataFrame:
    """The cells, with two more metrics for `macro_means` to take.

    `attacker_weight` is the total weight of the attackers, averaged over the rounds in which one was present; it is
    NaN for a rule without weights. `over_f` is the share of rounds with more than f attackers.

    Args:
        cells: One facet's cells, with a column `f`.
        rounds: Their rounds, as in `Results.rounds`.
    """
    number = pd.Series(range(len(cells)), index=cells["cell"])
    cell, attackers = rounds["cell"].map(number).astype(float), rounds["attackers"].astype(float)
    excess = attackers - cell.map(cells["f"].astype(float).reset_index(drop=True))
    by_round = {
        "attacker_weight": rounds["attacker_weight"].astype(float).where(attackers > 0),
        "over_f": (excess > 0).astype(float).where(excess.notna()),
    }
    return cells.assign(
        **{name: value.groupby(cell).mean().reindex(number).to_numpy() for name, value in by_round.items()}
    )


def provenance_ledger(cells: pd.DataFrame) -> pd.DataFrame:
    """For each task, how many of its `cells` are `original`, `rerun` and `summary_only`.

    Args:
        cells: Any cells, as in `Results.cells`.
    """
    classes = cells[_TASK].assign(cells=1, **{name: cells["provenance"].isin([name]) for name in PROVENANCE})
    return classes.groupby(_TASK, sort=False, as_index=False).sum()


def original_ranks(cells: pd.DataFrame) -> pd.DataFrame:
    """`mean_ranks` on only those tasks whose every cell is `original`.

    Args:
        cells: One facet's cells.
    """
    original = cells["provenance"].isin(["original"])
    return mean_ranks(cells[original.groupby([cells["dataset"], cells["model"]]).transform("all")])
