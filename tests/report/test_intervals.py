import numpy as np
import pytest
from scipy.special import expit

from fljax.report import pairwise, t_interval, welch_interval
from fljax.report.statistics.intervals import ends
from fljax.report.wording import percent
from tests.report.studies import cells


def test_three_seeds_take_students_t():
    assert t_interval([0.80, 0.82, 0.84]) == pytest.approx((0.82, 0.0497), abs=5e-5)
    assert welch_interval([0.80, 0.82, 0.84], ["a"] * 3) == t_interval([0.80, 0.82, 0.84])


def test_one_seed_has_no_interval():
    assert np.isnan(t_interval([0.8, np.nan]).margin)
    mean, margin = welch_interval([0.8, 0.2, 0.4], ["a", "b", "b"])
    assert mean == pytest.approx(0.55)
    assert np.isnan(margin)


def test_differences_between_tasks_do_not_widen_the_interval():
    # Each task's mean has variance 0.02² / 3; two alike give 4 degrees of freedom, whose quantile is 2.776.
    values, tasks = [0.80, 0.20, 0.82, 0.22, 0.84, 0.24], [0, 1] * 3
    assert welch_interval(values, tasks) == pytest.approx((0.52, 2.776 * 0.02 / 6**0.5), rel=0.03)
    assert welch_interval(values, tasks) == welch_interval(values, tasks)
    assert welch_interval([0.5, 0.5, 0.25, 0.25], [0, 0, 1, 1]) == (0.375, 0)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("spreads", [[1], [1, 1], [1, 3], [1, 2, 3, 4], [1] * 25])
def test_intervals_cover_95_percent(seeds, spreads):
    random, trials = np.random.default_rng(1), 1500
    truth, tasks = random.uniform(0.3, 0.9, len(spreads)), np.repeat(np.arange(len(spreads)), seeds)
    samples = random.normal(truth[tasks], np.array(spreads)[tasks] / 100, (trials, len(tasks)))
    mean, margin = np.transpose([welch_interval(sample, tasks) for sample in samples])
    assert 0.93 <= np.mean(abs(mean - truth.mean()) <= margin) <= 0.975


def test_an_interval_that_would_leave_the_range_is_given_by_its_ends():
    assert percent(0.82, 0.05) == "82.0 ± 5.0"
    assert percent(0.51, 0.882) == "51.0 [0.0, 100.0]"
    assert percent(0.97, 0.05) == "97.0 [92.0, 100.0]"
    assert percent(-0.02, 0.05, signed=True) == "-2.0 ± 5.0"
    assert percent(-0.6, 0.5, signed=True) == "-60.0 [-100.0, -10.0]"


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1.5), (3, 0.5), (-2, 0.7)])
def test_cut_intervals_of_skewed_rates_cover_90_percent(seeds, centre, spread):
    samples = expit(np.random.default_rng(1).normal(centre, spread, (4000, seeds)))
    low, high = ends(*np.transpose([t_interval(sample) for sample in samples]))
    assert low.min() >= 0 and high.max() <= 1
    assert np.mean((low <= samples.mean()) & (samples.mean() <= high)) >= 0.9


def test_the_seeds_that_would_decide_a_comparison():
    # Differences of mean 0.02 and deviation 0.02 need t(n - 1) < sqrt(n), which first holds at 7: 2.447 < 2.646.
    rules = {"base": [0.5] * 3, "near": [0.5, 0.52, 0.54], "far": [0.8, 0.81, 0.82], "level": [0.4, 0.5, 0.6]}
    assert pairwise(cells(rules), "base")["more_seeds"].tolist() == [4, 0, np.inf]
    assert pairwise(cells({"a": [0.5], "b": [0.6]}))["more_seeds"].isna().all()
