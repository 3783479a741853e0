"""Packing jobs onto lanes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fljax.engine.planning.timetable import IDLE, Capacity


@settings(max_examples=200)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=30), st.integers(1, 4), st.integers(1, 5), st.randoms())
def test_every_job_runs_once_and_whole_within_the_capacity(longest, devices, per_device, random):
    capacity = Capacity.of(longest, sum(longest), devices, devices * per_device)
    lengths = np.array([random.randint(1, most) for most in longest])
    firsts = np.cumsum(lengths) - lengths
    table, places = capacity.timetable(np.ones((sum(lengths), 5)), np.c_[np.arange(len(lengths)), firsts, lengths])
    assert len(set(places)) == len(lengths) == table.load.sum() == np.sum(table.store < table.slots)
    assert np.sum(table.job != IDLE) == sum(lengths)
    for job, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
        (lane, *others), steps = np.nonzero(table.job == job)
        assert set(others) <= {lane}
        assert list(table.order[lane, steps[0] : steps[0] + length]) == list(range(first, first + length))
        assert table.load[lane, steps[0]]
        stored = steps[-1] + np.argmax(table.store[lane, steps[-1] :] < table.slots)
        assert places[job] == lane // per_device * table.slots + table.store[lane, stored]
        assert not table.load[lane, steps[0] + 1 : stored + 1].any()
