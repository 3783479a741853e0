"""Lines up the rules of a study on the tasks and seeds that they all finished."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fljax.columns import METRICS
from fljax.errors import InputError, suggest
from fljax.report.statistics.intervals import Estimate, welch_interval

IDENTITY = ["dataset", "model", "aggregator", "attack", "seed"]
HIGHER_IS_BETTER = (
    "accuracy",
    "worst_client_accuracy",
    "val_accuracy",
    "balanced_accuracy",
    "macro_f1",
    "auc",
    "tpr",
    "r2",
    "personal_accuracy",
    "worst_node_accuracy",
)
Run = tuple[str, str, Any]
"""A dataset, a model and a seed."""


def measured(cells: pd.DataFrame, name: str) -> np.ndarray:
    """A column of numbers, which is all NaN in results that are older than it."""
    return cells[name].to_numpy(float, na_value=np.nan) if name in cells else np.full(len(cells), np.nan)


def flag(cells: pd.DataFrame, name: str) -> np.ndarray:
    """The column `clean`, `backdoor` or `reference`; where it is absent, what the labels and metrics imply."""
    if name in cells:
        return cells[name].to_numpy(dtype=bool, na_value=False)
    if name == "backdoor":
        rates = cells.reindex(columns=["asr", "ttlr"]).notna()
        triggered = rates["ttlr"] if rates["ttlr"].any() else rates["asr"]  # only a trigger has a TTLR
        return cells["attack"].isin(cells["attack"][triggered]).to_numpy() & ~flag(cells, "clean")
    return (cells["attack"] == "none" if name == "clean" else cells["aggregator"] == "oracle").to_numpy()


def scores(cells: pd.DataFrame, metric: str) -> np.ndarray:
    """What each cell counts as in a mean: its metric if done, 1/C for an accuracy of a diverged cell, else NaN."""
    if metric not in cells:
        raise InputError(f"The cells have no metric '{metric}'. {suggest(metric, set(METRICS) & set(cells))}")
    status = cells["status"].to_numpy()
    values = np.where(status == "done", measured(cells, metric), np.nan)
    diverged = status == "diverged"
    if metric in ("accuracy", "balanced_accuracy", "personal_accuracy", "worst_node_accuracy") and diverged.any():
        classes = measured(cells, "num_classes")[diverged]
        if np.isnan(classes).any():
            raise InputError("A diverged cell scores 1/C, but its C is unknown. Give the cells a column 'num_classes'.")
        values[diverged] = np.where(classes > 1, 1 / classes, 0)  # with one output, the main metric is R²
    return values


@dataclass(frozen=True)
class Paired:
    """One condition's results: a row per task and seed that every compared rule finished, a column per rule."""

    runs: list[Run]
    rules: list[str]
    values: np.ndarray
    diverged: np.ndarray
    reference: np.ndarray
    higher_is_better: bool

    @cached_property
    def task(self) -> np.ndarray:
        """Each row's task, numbered from 0."""
        numbers: dict[tuple[str, str], int] = {}
        return np.array([numbers.setdefault(run[:2], len(numbers)) for run in self.runs], int)

    @property
    def merit(self) -> np.ndarray:
        """The values turned so that more is better, with diverged cells below everything else."""
        return np.where(self.diverged, -np.inf, self.values if self.higher_is_better else -self.values)

    @property
    def task_merit(self) -> np.ndarray:
        """`merit` by task: the mean over seeds, and last place for a rule with no score there."""
        means = self.by_task(np.where(self.diverged, self.values if self.higher_is_better else np.nan, self.merit))
        return np.where(np.isnan(means) | (self.by_task(self.diverged) == 1), -np.inf, means.round(12))

    def by_task(self, values: np.ndarray) -> np.ndarray:
        """The mean over the seeds of each task."""
        sums = np.zeros((self.task.max(initial=-1) + 1, *values.shape[1:]))
        np.add.at(sums, self.task, values)
        return (sums.T / np.bincount(self.task)).T

    def estimate(self, values: np.ndarray) -> Estimate:
        return welch_interval(values, self.task)

    def only(self, runs: list[Run], rules: list[str]) -> "Paired":
        row = {run: index for index, run in enumerate(self.runs)}
        columns = np.array([self.rules.index(rule) for rule in rules], int)
        grid = np.ix_(np.array([row[run] for run in runs], int), columns)
        values, diverged, reference = self.values[grid], self.diverged[grid], self.reference[columns]
        return replace(self, runs=runs, rules=rules, values=values, diverged=diverged, reference=reference)

    def competitors(self) -> "Paired":
        """Without the reference rules."""
        return self.only(self.runs, [rule for rule, line in zip(self.rules, self.reference, strict=True) if not line])


def pair(cells: pd.DataFrame, metric: str = "accuracy") -> dict[str, Paired]:
    """Each condition that has something to compare.

    A cell without a result drops its task and seed from every rule. A rule with no result at all in a condition is
    not compared there, so that one broken rule, or one not yet started, does not empty the table. Nor is a rule
    for which the metric is undefined, even if a cell of it diverged.
    """
    values, diverged = scores(cells, metric), cells["status"].to_numpy() == "diverged"
    done, finished = cells["status"].to_numpy() == "done", diverged | ~np.isnan(values)
    reference = dict(zip(cells["aggregator"].tolist(), flag(cells, "reference"), strict=True))
    rows: dict[str, dict[Run, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for row, (dataset, model, rule, attack, seed) in enumerate(
        zip(*(cells[k].tolist() for k in IDENTITY), strict=True)
    ):
        if rows[attack][dataset, model, seed].setdefault(rule, row) != row:
            raise InputError(
                f"Several cells are {dataset}/{model}, {rule}, {attack}, seed {seed}, so they differ in another axis. "
                "Pass the cells of one value of that axis, as fljax.report.facets gives them."
            )
    conditions = {}
    for attack, by_run in rows.items():
        own = {rule: [found[rule] for found in by_run.values() if rule in found] for rule in reference}
        rules = [rule for rule, at in own.items() if finished[[row for row in at if done[row]] or at].any()]
        runs = [run for run, found in by_run.items() if all(r in found and finished[found[r]] for r in rules)]
        if rules and runs:
            grid = np.array([[by_run[run][rule] for rule in rules] for run in runs])
            lines = np.array([reference[rule] for rule in rules])
            conditions[attack] = Paired(runs, rules, values[grid], diverged[grid], lines, metric in HIGHER_IS_BETTER)
    return conditions


def shared_runs(conditions: list[Paired]) -> list[Run]:
    """The tasks and seeds that every one of the conditions kept."""
    shared = set(conditions[0].runs).intersection(*(condition.runs for condition in conditions))
    return [run for run in conditions[0].runs if run in shared]
