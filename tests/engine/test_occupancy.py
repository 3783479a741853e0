"""The number of lanes that an accelerator gets, against the timetables that then run."""

import re

import jax
import numpy as np
import pytest

import fljax
from fljax.engine.planning.plan import Planner
from fljax.engine.planning.timetable import IDLE
from fljax.runner.allocation import allocate, occupancy
from fljax.study.execution import Execution
from fljax.study.study import load_study
from tests import tiny


@pytest.fixture(scope="module")
def like_mnist():
    labels = np.random.default_rng(0).integers(10, size=60_000)
    images = np.broadcast_to(labels[:, None, None].astype(np.uint8), (60_000, 5, 5))
    return fljax.Dataset(images, labels, images[:100], labels[:100])


def busy_share(cells, devices, lanes, rounds):
    planner = Planner([cell.settings for cell in cells], cells[0].source.dataset, devices, lanes)
    busy = [table.job != IDLE for round in rounds for table in planner.plan([round] * len(cells)).timetables]
    return sum(own.sum() for own in busy) / sum(len(own) * own.any(axis=0).sum() for own in busy)


@pytest.mark.parametrize(("alpha", "least"), [(1.0, 0.9), (0.1, 0.85)])
@pytest.mark.parametrize(("seed", "cards"), [(1, 1), (2, 2)])
def test_the_papers_cells_keep_their_lanes_busy(like_mnist, alpha, least, seed, cards, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [tiny.Card(80e9)] * cards)
    changes = {"dataset": like_mnist, "model": "mlp", "partition.alpha": alpha, "seed": seed}
    cells = load_study("paper", changes).cells
    chosen = allocate(Execution(), cells)
    assert chosen.cells == len(cells) == 20
    assert chosen.lanes >= 50
    assert busy_share(cells, cards, chosen.lanes, range(101, 141)) >= least  # rounds that the choice has not seen
    assert busy_share(cells, cards, 200, range(101, 111)) < 0.8
    assert occupancy(cells, 20, cards).share(chosen.lanes) == busy_share(cells, cards, chosen.lanes, range(1, 65))


@pytest.mark.parametrize("even", [{"partition": "iid"}, {"clients": {"algorithm": "client_momentum"}}])
def test_clients_of_one_length_get_a_lane_each(even, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [tiny.Card(80e9)])
    assert allocate(Execution(), load_study(tiny.study(**even, matrix={"seed": [1, 2, 3]})).cells).lanes == 15


def test_the_plan_shows_the_share_without_a_download(fljax_cli):
    def shown(lanes):
        layout = f"execution={{lanes: {lanes}, cells: 20, devices: 1}}"
        return int(re.search(r"~(\d+)%", fljax_cli("plan", "paper", "dataset=svhn", "model=cnn2", layout).stdout)[1])

    assert shown("all") < 80
    assert shown("busy") >= 90
