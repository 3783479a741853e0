"""The leaderboard as text."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fljax.report import wording
from fljax.report.statistics.pairing import flag
from fljax.report.tables.formats import Table


def _entries(row: Any) -> dict[str, str]:
    return {
        "rank": wording.NOTHING if pd.isna(row.rank) else f"{row.rank:g}",
        "worst case": wording.percent(row.mean, row.margin) + (f" !{row.failed}" if row.failed else ""),
        "behind the first": wording.percent(row.behind, row.behind_margin, signed=True),
        "worst attack": wording.NOTHING if pd.isna(row.attack) else row.attack,
        "clean cost": wording.percent(row.clean_cost, row.clean_cost_margin, signed=True),
        "ASR": wording.percent(row.asr, row.asr_margin),
        "FPR": wording.percent(row.fpr),
        "seconds": wording.number(row.seconds, 2),
        "diverged": f"{row.diverged:.0f}" if row.diverged > 0 else "",
    } | ({"source": row.source} if hasattr(row, "source") else {})


def standings_table(numbers: pd.DataFrame, cells: pd.DataFrame, remarks: Sequence[str] = ()) -> Table:
    """`numbers` are the `standings` of the cells."""
    names = wording.rule_labels(cells)
    text = pd.DataFrame(map(_entries, numbers.itertuples()), pd.Index(numbers["aggregator"].map(names)))
    sizes = [
        wording.counted(len(cells.groupby(["dataset", "model"])), "task"),
        wording.counted(cells["attack"][~flag(cells, "clean")].nunique(), "attack"),
        wording.counted(cells["seed"].nunique(), "seed"),
    ]
    caption = (
        f"Test accuracy (%) under each task's worst attack, over {', '.join(sizes)}; ± is a 95% interval over seeds. "
        "Clean cost is the points lost without an attack, ASR the mean success of the backdoors, and FPR the share of "
        "honest updates rejected. Seconds are the median cell's, on the machine that trained it. A diverged cell "
        f"counts as chance.{wording.legend(text.to_numpy().ravel())}"
    )
    return Table("standings", "Standings", " ".join([caption, *remarks]), numbers, [("", text)])
