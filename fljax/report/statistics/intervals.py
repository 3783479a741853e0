"""95% intervals over seeds."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

RESAMPLES = 4000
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


def bootstrap_interval(values: ArrayLike, tasks: ArrayLike) -> Estimate:
    """The mean over tasks of each task's mean over seeds, with an interval from a bootstrap stratified by task.

    Seeds are resampled within each task; the tasks are fixed. The draws depend only on the number of seeds of each
    task, so every rule gets the same ones. To compare two rules, pass their differences seed by seed.

    Percentiles of so few seeds cover far less than 95%, which two corrections repair: a task's deviations are scaled
    by sqrt(n / (n - 1)), and the bootstrap's standard error is multiplied by Student's quantile at the
    Welch-Satterthwaite degrees of freedom. One task gives `t_interval`. A task with one seed gives no interval.

    Args:
        values: One for each task and seed.
        tasks: Each value's task, under any label.
    """
    sample = np.asarray(values, float)
    measured = ~np.isnan(sample)
    _, task, seeds = np.unique(np.asarray(tasks)[measured], return_inverse=True, return_counts=True)
    sample = sample[measured]
    if len(seeds) < 2:
        return t_interval(sample)
    means = np.bincount(task, sample) / seeds
    if seeds.min() < 2:
        return Estimate(float(means.mean()), np.nan)
    deviations = (sample - means[task]) * np.sqrt(seeds / (seeds - 1))[task]
    variances = np.bincount(task, deviations**2) / seeds**2
    if not variances.any():
        return Estimate(float(means.mean()), 0.0)
    shares = variances / variances.sum()
    freedom = 1 / (shares**2 / (seeds - 1)).sum()
    resampled = _resampling_weights(tuple(seeds)) @ deviations[np.argsort(task, kind="stable")]
    return Estimate(float(means.mean()), float(stdtrit(freedom, 0.975) * resampled.std()))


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


@functools.lru_cache(maxsize=8)
def _resampling_weights(seeds: tuple[int, ...]) -> np.ndarray:
    """The weight of each task and seed in the macro mean of each resample."""
    random = np.random.default_rng(0)
    return np.hstack([random.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in seeds]) / len(seeds)
