import numpy as np
import pytest

from fljax.report import bootstrap_interval, t_interval


def test_three_seeds_take_students_t():
    assert t_interval([0.80, 0.82, 0.84]) == pytest.approx((0.82, 0.0497), abs=5e-5)
    assert bootstrap_interval([0.80, 0.82, 0.84], ["a"] * 3) == t_interval([0.80, 0.82, 0.84])


def test_one_seed_has_no_interval():
    assert np.isnan(t_interval([0.8, np.nan]).margin)
    mean, margin = bootstrap_interval([0.8, 0.2, 0.4], ["a", "b", "b"])
    assert mean == pytest.approx(0.55)
    assert np.isnan(margin)


def test_differences_between_tasks_do_not_widen_the_interval():
    # Each task's mean has variance 0.02² / 3; two alike give 4 degrees of freedom, whose quantile is 2.776.
    values, tasks = [0.80, 0.20, 0.82, 0.22, 0.84, 0.24], [0, 1] * 3
    assert bootstrap_interval(values, tasks) == pytest.approx((0.52, 2.776 * 0.02 / 6**0.5), rel=0.03)
    assert bootstrap_interval(values, tasks) == bootstrap_interval(values, tasks)
    assert bootstrap_interval([0.5, 0.5, 0.25, 0.25], [0, 0, 1, 1]) == (0.375, 0)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("spreads", [[1], [1, 1], [1, 3], [1, 2, 3, 4], [1] * 25])
def test_intervals_cover_95_percent(seeds, spreads):
    random, trials = np.random.default_rng(1), 1500
    truth, tasks = random.uniform(0.3, 0.9, len(spreads)), np.repeat(np.arange(len(spreads)), seeds)
    samples = random.normal(truth[tasks], np.array(spreads)[tasks] / 100, (trials, len(tasks)))
    mean, margin = np.transpose([bootstrap_interval(sample, tasks) for sample in samples])
    assert 0.93 <= np.mean(abs(mean - truth.mean()) <= margin) <= 0.975
