"""95% intervals over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

MOST_SEEDS = 100


class Estimate(NamedTuple):
    """A mean and the half-width of its 95% interval, which is NaN where the seeds cannot give one."""

    mean: float
    margin: float


def t_interval(values: ArrayLike) -> Estimate:
    """The mean of one task's seeds, with Student's t interval. NaNs are left out.

    Args:
        values: One for each seed.

    >>> round(t_interval([0.80, 0.82, 0.84]).margin, 4)
    0.0497
    """
    sample = np.asarray(values, float)
    sample = sample[~np.isnan(sample)]
    if len(sample) < 2:
        return Estimate(float(sample[0]) if len(sample) else np.nan, np.nan)
    error = sample.std(ddof=1) / np.sqrt(len(sample))
    return Estimate(float(sample.mean()), float(stdtrit(len(sample) - 1, 0.975) * error))


def welch_interval(values: ArrayLike, tasks: ArrayLike) -> Estimate:
    """The mean over tasks of each task's mean over seeds, with Welch's interval. NaNs are left out.

    The tasks are fixed, and each has its own variance over seeds. One task gives `t_interval`, and a task with one seed
    gives no interval. To compare two rules, pass their differences seed by seed.

    Args:
        values: One for each task and seed.
        tasks: Each value's task, under any label.
    """
    sample = np.asarray(values, float)
    measured = ~np.isnan(sample)
    sample, tasks = sample[measured], np.asarray(tasks)[measured]
    if len(names := np.unique(tasks)) < 2:
        return t_interval(sample)
    return Estimate(*map(float, welch([sample[tasks == name] for name in names])))


def welch(groups: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the groups' means and its margin, along each group's first axis."""
    mean = np.mean([group.mean(axis=0) for group in groups], axis=0)
    if min(map(len, groups)) < 2:
        return mean, np.full_like(mean, np.nan)
    variances = [group.var(axis=0, ddof=1) / len(group) for group in groups]
    total = np.sum(variances, axis=0)
    shares = [np.divide(variance, total, out=np.ones_like(total), where=total > 0) for variance in variances]
    freedom = 1 / sum(share**2 / (len(group) - 1) for share, group in zip(shares, groups, strict=True))
    return mean, stdtrit(freedom, 0.975) * np.sqrt(total) / len(groups)


def ends(mean: ArrayLike, margin: ArrayLike, least: float = 0, most: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """An interval's ends, cut to the metric's range. The true mean lies in that range, so no coverage is lost."""
    return np.clip(np.subtract(mean, margin), least, most), np.clip(np.add(mean, margin), least, most)


def more_seeds(difference: Estimate, seeds: int, tasks: int) -> float:
    """The further seeds with which the interval would exclude 0, if the mean and the spread stayed as they are.

    It is 0 where it already does, infinite past `MOST_SEEDS`, and NaN without an interval.
    """
    if np.isnan(difference.margin):
        return np.nan
    counts = np.arange(seeds, max(seeds, MOST_SEEDS) + 1)
    widths = stdtrit(tasks * (counts - 1), 0.975) / np.sqrt(counts)
    decided = difference.margin * widths / widths[0] < abs(difference.mean)
    return float(decided.argmax()) if decided.any() else np.inf
