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
    jobs = np.c_[np.arange(len(lengths)), firsts, lengths, np.zeros_like(lengths)]
    table, places = capacity.timetable(np.ones((sum(lengths), 5)), jobs)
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


@settings(max_examples=200)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 4), st.integers(1, 60), st.randoms())
def test_lanes_that_share_weights_hold_single_steps_of_one_cell(counts, devices, per_device, random):
    capacity = Capacity.of_single_steps(counts, 1, devices, devices * per_device)
    cells = np.repeat(np.arange(len(counts)), [count * (random.random() < 0.8) for count in counts])  # some have ended
    numbers = np.arange(len(cells))
    table, places = capacity.timetable(np.ones((1, 5)), np.c_[numbers, 0 * cells, 0 * cells + 1, cells])
    assert capacity.lanes <= devices * per_device
    by_place = table.job.reshape(devices, -1, capacity.steps).swapaxes(1, 2).ravel()
    assert list(by_place[places]) == list(numbers) == sorted(by_place[by_place != IDLE])
    for run in by_place.reshape(-1, table.sharing):
        assert len(set(cells[run[run != IDLE]])) <= 1
        assert run[0] != IDLE or set(run) == {IDLE}


def test_a_cells_clients_all_share_its_weights_where_the_lanes_allow():
    assert Capacity.of_single_steps([25] * 20, 25, 1, 500) == Capacity(1, 500, 500, 1, 64, sharing=25)
    assert Capacity.of_single_steps([25] * 20, 25, 1, 110).sharing == 25
    assert Capacity.of_single_steps([25], 25, 2, 2) == Capacity(2, 2, 13, 13, 64, sharing=1)
