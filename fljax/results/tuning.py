"""Choosing each rule's settings among its candidates. Nothing here sees a test figure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from fljax.results.store import Document
from fljax.study.flat import RESULT, Criterion, Scalar

_Values = tuple[Scalar, ...]
_Place = tuple[Scalar | None, ...]


class Trial(NamedTuple):
    """A cell of one candidate. `entry` is from the study's listing."""

    entry: Document
    row: Document

    @property
    def criterion(self) -> Criterion:
        return Criterion(*self.entry.get("by", ()))

    @property
    def diverged(self) -> bool:
        return self.row["status"] == "diverged"

    @property
    def merit(self) -> float | None:
        """More is better. A diverged cell has accuracy 0, and no other metric."""
        value = 0.0 if self.diverged and self.criterion == Criterion() else self.row.get(self.criterion.column)
        return None if pd.isna(value) else -value if self.criterion.lower_is_better else value  # type: ignore[operator]


class _Standing(NamedTuple):
    """A candidate's record. The greatest wins."""

    minus_diverged: int
    finished: int
    worst: float
    mean: float


def _standing(trials: Iterable[Trial]) -> _Standing:
    """Each condition counts by its mean over seeds."""
    finished, by_condition = [trial for trial in trials if trial.diverged or trial.merit is not None], defaultdict(list)
    for trial in (trial for trial in finished if trial.merit is not None):
        by_condition[trial.entry["labels"]["attack"], *trial.entry["axes"].items()].append(trial.merit)
    means = [fmean(merits) for merits in by_condition.values()] or [-math.inf]  # type: ignore[arg-type]
    return _Standing(-sum(trial.diverged for trial in finished), len(finished), min(means), fmean(means))


def _at_edge(value: Scalar, candidates: list[Scalar]) -> bool:
    numbers = [own for own in candidates if not isinstance(own, str)]
    return len(numbers) > 1 and value in (min(numbers), max(numbers))


def _known(axes: Sequence[str]) -> list[str]:
    """The axes that a server knows: those that do not describe the attackers."""
    return [axis for axis in axes if not axis.startswith(("attack.", "attackers."))]


def contest(labels: Document, place: Document, axes: Sequence[str]) -> _Place:
    """What a choice is made for: a task and a rule, at each value of the axes that a server knows."""
    return labels["dataset"], labels["model"], *map(place.get, _known(axes)), labels["aggregator"]


def choose(trials: Sequence[Trial], axes: Sequence[str]) -> tuple[set[str], pd.DataFrame]:
    """The cells of the candidates that lost, and a row for each choice and tuned key. Of equals the first wins."""
    contests: dict[tuple[_Place, _Values], dict[_Values, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if (tuned := trial.entry.get("tuned")) and trial.entry.get("role") != RESULT:
            place = contest(trial.entry["labels"], trial.entry["axes"], axes)
            contests[place, tuple(tuned)][tuple(tuned.values())].append(trial)
    lost, rows, by = set(), [], next((t.criterion for t in trials if t.entry.get("tuned")), Criterion())
    for (place, keys), candidates in contests.items():
        standings = {values: _standing(own) for values, own in candidates.items()}
        best = max(standings, key=standings.__getitem__)
        lost |= {trial.entry["cell"] for values, own in candidates.items() if values != best for trial in own}
        most = max(map(len, candidates.values()))
        complete = all(standing.finished == most for standing in standings.values())
        worst = standings[best].worst * (-1 if by.lower_is_better else 1)
        worst = worst if math.isfinite(worst) else math.nan
        for key, value, tried in zip(keys, best, zip(*candidates, strict=True), strict=True):
            distinct = list(dict.fromkeys(tried))
            rows.append([*place, key, value, distinct, worst, _at_edge(value, distinct), complete])
    choice = "key", "value", "candidates", by.column, "at_edge", "complete"
    table = pd.DataFrame(rows, columns=["dataset", "model", *_known(axes), "aggregator", *choice], dtype=object)
    return lost, table.astype({by.column: float, "at_edge": bool, "complete": bool})
