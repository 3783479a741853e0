"""A leaderboard: one row per rule, with what it costs beside what it withstands."""

import pandas as pd

from fljax.errors import InputError
from fljax.report.statistics.final import pairwise, task_means, worst_case
from fljax.report.statistics.intervals import welch_interval
from fljax.report.statistics.pairing import flag, measured

_TASK = ["dataset", "model"]
_PASSED_ON = ("source", "server_data")


def under_worst_attack(cells: pd.DataFrame) -> pd.DataFrame:
    """For each rule and task, the cells of the attack under which its mean accuracy is lowest."""
    attacked = cells[~flag(cells, "clean")]
    means = task_means(attacked).dropna(subset="mean")
    worst = means.loc[means.groupby([*_TASK, "aggregator"])["mean"].idxmin(), [*_TASK, "aggregator", "attack"]]
    return attacked.merge(worst)


def _against(cells: pd.DataFrame, other: str | None, name: str) -> pd.DataFrame:
    """How far each rule is below another, in cells of one condition."""
    if other not in cells["aggregator"].tolist():
        return pd.DataFrame(columns=[name, f"{name}_margin"], dtype=float)
    found = pairwise(cells.assign(attack=""), other).set_index("aggregator")
    return pd.DataFrame({name: -found["mean"], f"{name}_margin": found["margin"]}, dtype=float)


def _over_attacks(cells: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The macro mean of each task and seed's mean over the attacks under which the metric was measured."""
    runs = cells.assign(value=measured(cells, metric)).groupby(["aggregator", *_TASK, "seed"])["value"].mean()
    rows = {rule: welch_interval(own, own.groupby(_TASK).ngroup()) for rule, own in runs.dropna().groupby("aggregator")}
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=[metric, f"{metric}_margin"], dtype=float)


def _worst_backdoors(cells: pd.DataFrame) -> pd.DataFrame:
    """`worst_case` of the share of triggered inputs that a rule saves, as ASR. A diverged cell saves none."""
    columns = {"rank": "asr_rank", "mean": "worst_asr", "margin": "worst_asr_margin", "attack": "worst_backdoor"}
    lost = cells["status"] == "diverged"
    saved = cells.assign(accuracy=1 - pd.Series(measured(cells, "asr"), cells.index).mask(lost, 1))
    saved = saved.assign(status=cells["status"].mask(lost, "done"))
    if saved["accuracy"].isna().all():
        return pd.DataFrame(columns=[*columns.values(), "worst_asr_floor"], dtype=float)
    table = worst_case(saved).set_index("aggregator").assign(mean=lambda own: 1 - own["mean"])
    floors = _over_attacks(under_worst_attack(saved), "asr_unattacked")["asr_unattacked"]
    return table[list(columns)].rename(columns=columns).assign(worst_asr_floor=floors)


def standings(cells: pd.DataFrame) -> pd.DataFrame:
    """`worst_case`, and beside it each rule's other figures, each followed by its `_margin`.

    `behind` is how far its worst case lies below the first rule's, and `clean_cost` how far its accuracy without an
    attack lies below that of the reference rule, or else of `fedavg`; both pair the seeds. `asr` is the mean over the
    backdoors, and `fpr` over all attacks. `worst_asr` is the ASR of each task's most successful backdoor, where a
    diverged cell counts as 1. It has a rank of its own, `asr_rank`, and its `worst_asr_floor` is the same triggers' ASR
    without the attack. `seconds` is the median cell's, where the cells have that column. Cells may also have a `source`
    and `server_data`, which are passed on.

    Args:
        cells: One facet's cells.
    """
    table, clean = worst_case(cells), flag(cells, "clean")
    if table.empty:
        raise InputError("a worst case needs an attack, and a task and seed that every rule finished under each.")
    baseline = next(iter(cells["aggregator"][flag(cells, "reference")]), "fedavg")
    rules = cells.assign(seconds=measured(cells, "seconds"), failed=cells["status"] == "failed").groupby("aggregator")
    parts = [
        _against(under_worst_attack(cells), table["aggregator"].iloc[0], "behind"),
        _against(cells[clean], baseline, "clean_cost"),
        _over_attacks(cells[flag(cells, "backdoor")], "asr"),
        _worst_backdoors(cells[flag(cells, "backdoor")]),
        _over_attacks(cells[~clean], "fpr"),
        rules.agg({"seconds": "median", "failed": "sum"} | {name: "first" for name in _PASSED_ON if name in cells}),
    ]
    unranked = [rule for rule in rules.groups if rule not in table["aggregator"].tolist()]
    table = table.set_index("aggregator").reindex([*table["aggregator"], *unranked])
    return table.join(parts).rename_axis("aggregator").reset_index()
