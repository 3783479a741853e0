"""The leaderboard as text."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fljax.report import wording
from fljax.report.statistics.pairing import flag
from fljax.report.tables.formats import Table


def _or_nothing(value: Any, style: str = "") -> str:
    return wording.NOTHING if pd.isna(value) else format(value, style)


def _entries(row: Any) -> dict[str, str]:
    return {
        "rank": _or_nothing(row.rank, "g"),
        "worst case": wording.percent(row.mean, row.margin) + (f" !{row.failed}" if row.failed else ""),
        "behind the first": wording.percent(row.behind, row.behind_margin, signed=True),
        "worst attack": _or_nothing(row.attack),
        "clean cost": wording.percent(row.clean_cost, row.clean_cost_margin, signed=True),
        "ASR rank": _or_nothing(row.asr_rank, "g"),
        "worst ASR": wording.percent(row.worst_asr, row.worst_asr_margin),
        "floor": wording.percent(row.worst_asr_floor),
        "server data": "yes" if getattr(row, "server_data", False) else "",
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
        "Clean cost is the points lost without an attack. Worst ASR is the success of each task's best backdoor, and "
        "the floor that trigger's success without the attack. FPR is the share of honest updates rejected. Seconds "
        "are the median cell's, on the machine that trained it. A diverged cell counts as chance accuracy and full "
        "success."
    )
    return Table("standings", "Standings", [caption, *remarks], numbers, [("", text)])


def verdict(row: Any, rules: int) -> str:
    """A rule's row of `standings` in words, among so many ranked rules."""
    if pd.isna(row.rank):
        return f"{row.aggregator} has no rank, since some of its cells have no result."
    text = (
        f"{row.aggregator} ranks {row.rank:g} of {rules} by worst-case accuracy, with {wording.percent(row.mean)}%. "
        f"{row.attack} hurts it most."
    )
    if pd.isna(row.asr_rank):
        return text
    return (
        f"{text} It ranks {row.asr_rank:g} by worst-case ASR, with {wording.percent(row.worst_asr)}%. "
        f"The backdoor that does best against it is {row.worst_backdoor}."
    )
