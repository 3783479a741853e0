"""Statistics along numeric axes. Their cells may differ in those axes, and have one value of every other."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fljax.errors import InputError, plain_name
from fljax.report.statistics.final import macro_means, worst_case
from fljax.report.statistics.pairing import flag, measured, scores

ATTACKER_AXES = ("attackers.fraction", "attackers.count")
"""At 0 on one of these there is no attack, so the clean cell stands for every attack."""
TOLERANCE = 0.05
EVERY_ATTACK = "worst attack"
_RUN = ["dataset", "model", "seed"]


def is_numeric(values: pd.Series) -> bool:
    return all(isinstance(value, numbers.Real) and not isinstance(value, bool) for value in values.dropna())


def values_of(cells: pd.DataFrame, axis: str) -> list[Any]:
    """An axis's values: numbers from the smallest, and others in the study's order."""
    values = cells[axis].dropna().drop_duplicates().tolist()
    return sorted(values) if is_numeric(cells[axis]) else values


def worst_along(cells: pd.DataFrame, axes: Sequence[str]) -> pd.DataFrame:
    """`worst_case` at each combination of the axes' values. Without attackers it is the clean accuracy.

    `incomplete` and `failed` count the rule's cells there that lack a result, and so may hide a worse attack.

    Args:
        cells: Cells that differ in no other axis, as `facets(data, keep=axes)` gives them.
        axes: The axes' columns.
    """
    attacked, parts = not flag(cells, "clean").all(), []
    for values in itertools.product(*(values_of(cells, axis) for axis in axes)):
        point = dict(zip(axes, values, strict=True))
        here = cells[np.all([cells[axis].isna() | (cells[axis] == value) for axis, value in point.items()], 0)]
        no_attackers = any(point.get(axis) == 0 for axis in ATTACKER_AXES)
        here = here[flag(here, "clean") == (no_attackers or not attacked)]
        if len(here):
            worst = worst_case(here.assign(clean=False)).set_index("aggregator")
            table = worst.reindex(here["aggregator"].unique())[["mean", "margin", "attack"]]
            for status in ("diverged", "failed", "incomplete"):
                table[status] = here["status"].eq(status).groupby(here["aggregator"]).sum()
            parts.append(table.reset_index().assign(**point))
    columns = [*axes, "aggregator", "mean", "margin", "attack", "diverged", "failed", "incomplete"]
    return pd.concat(parts, ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns)


def clean_fedavg(cells: pd.DataFrame, axis: str) -> pd.DataFrame:
    """The clean cells of the rule called FedAvg, or else of a reference rule, where they have the fewest attackers."""
    clean = cells[flag(cells, "clean")]
    named = clean[clean["aggregator"].map(plain_name) == "fedavg"]
    found = named if len(named) else clean[flag(clean, "reference")]
    return found.sort_values(axis, kind="stable").drop_duplicates(_RUN)


def breakdown_points(
    cells: pd.DataFrame, axis: str = "attackers.fraction", tolerance: float = TOLERANCE
) -> pd.DataFrame:
    """By attack and rule: the largest tried `value` at which mean accuracy is within `tolerance` of clean FedAvg's.

    The attack `worst attack` takes the worst one on each task. `value` is NaN where the rule is within at none.
    `not_at` lists the smaller values at which it is not within, and `unjudged` those where a cell has no result.

    Args:
        cells: Cells that differ in no other axis, as `facets(data, keep=[axis])` gives them.
        axis: The column with the share or the number of attackers.
        tolerance: In accuracy, as a fraction.
    """
    baseline = clean_fedavg(cells, axis)
    if baseline.empty:
        raise InputError("A breakdown point is measured from clean FedAvg. Add the aggregator fedavg, without attack.")
    reached = baseline[_RUN].assign(baseline=scores(baseline, "accuracy"))
    table = cells.assign(value=measured(cells, axis), clean=flag(cells, "clean")).merge(reached, "left", _RUN)
    table = table.assign(gap=scores(table, "accuracy") - table["baseline"])
    attacked, start = table[~table["clean"]], table[table["clean"] & (table["value"] == 0)]
    attacks = attacked["attack"].unique().tolist()
    table = pd.concat([*(start.assign(attack=attack) for attack in attacks), attacked])
    by_task = table.groupby(["aggregator", "value", "dataset", "model", "attack"])["gap"].agg(_mean).reset_index()
    if len(attacks) > 1:
        worst = by_task.groupby(["aggregator", "value", "dataset", "model"])["gap"].agg(np.minimum.reduce)
        by_task = pd.concat([by_task, worst.reset_index().assign(attack=EVERY_ATTACK)])
        attacks.append(EVERY_ATTACK)
    gaps, rows = by_task.groupby(["attack", "aggregator", "value"])["gap"].agg(_mean).round(12), []
    for attack, rule in itertools.product(attacks, cells["aggregator"].unique()):
        if (attack, rule) in gaps.index:
            gap = gaps[attack, rule]
            value = gap.index[gap >= -tolerance].max()
            not_at = gap.index[(gap < -tolerance) & (gap.index < value)].tolist()
            rows.append((attack, rule, value, gap.index.tolist(), not_at, gap.index[gap.isna()].tolist()))
    return pd.DataFrame(rows, columns=["attack", "aggregator", "value", "tried", "not_at", "unjudged"])


def _mean(values: pd.Series) -> float:
    return values.mean(skipna=False)


def means_along(cells: pd.DataFrame, axis: str, metric: str) -> pd.DataFrame:
    """`macro_means` at each `value` of an axis at which cells ran, and with NaN there for rules that lack the axis.

    The clean accuracy without attackers is also the first point of every attack, and is no curve by itself.
    """
    cells = cells[cells["attack"].isin(cells["attack"][cells[axis].notna()])]
    parts = []
    for value in values_of(cells, axis):
        means = macro_means(cells[cells[axis].isna() | (cells[axis] == value)], metric)
        own = cells.loc[cells[axis] == value, ["attack", "aggregator"]].drop_duplicates().assign(value=value)
        means = means[means["attack"].isin(own["attack"])].merge(own, "left")
        parts.append(means)
        if axis in ATTACKER_AXES and value == 0:
            attacks = cells["attack"][~flag(cells, "clean")].unique()
            clean = means[~means["attack"].isin(attacks)].drop_duplicates("aggregator")
            parts += [clean.assign(attack=attack) for attack in attacks if attack not in set(means["attack"])]
    if not parts:
        return pd.DataFrame(columns=["attack", "aggregator", "value", "mean", "margin"])
    table = pd.concat(parts, ignore_index=True)
    alone = table.groupby("attack")["value"].transform("nunique") < 2
    return table[~(alone & table["attack"].isin(cells["attack"][flag(cells, "clean")]))].dropna(subset="mean")
