"""What is settled on the real device: the way to convolve, what fits, and how long a study takes."""

import json
import re
import time
from dataclasses import replace

import pytest
from flax import linen

import fljax
from fljax.runner import allocation, calibration, plan
from fljax.runner.allocation import allocate
from fljax.runner.lockstep import Lockstep
from fljax.study.execution import Execution
from fljax.study.study import load_study
from tests import tiny
from tests.runner.test_recovery import interrupt_in_round

CONVOLVING = {"model": "cnn2", "execution": {"lanes": 2, "devices": 1}}


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """A fresh cache, and a clock under which the first strategy in this dictionary is the fastest."""
    seconds, timed = {"patches": 1, "per_lane": 2, "grouped": 3}, []
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "step_seconds", lambda task, *_: timed.append(task.conv) or seconds[task.conv])
    return seconds, timed


def recorded(folder):
    [record] = folder.glob("cells/*/provenance.json")
    return [attempt["execution"]["conv"] for attempt in json.loads(record.read_text())["attempts"]]


def test_a_step_is_timed():
    study = load_study(tiny.study(**CONVOLVING))
    task, lanes = allocate(study.execution, study.cells).place(study.cells[0])
    assert 0 < calibration.step_seconds(replace(task, conv="patches"), lanes.devices[0], 2, 16) < float("inf")


def test_the_fastest_strategy_is_timed_once_and_only_where_it_matters(timings):
    def chosen(**changes):
        study = load_study(tiny.study(**CONVOLVING | changes))
        return calibration.calibrated(study.execution, study.cells).conv

    assert chosen(model="mlp") == chosen(execution={}) == "grouped"
    assert chosen(execution={"lanes": 2, "devices": 1, "conv": "per_lane"}) == "per_lane"
    assert timings[1] == []
    assert chosen() == chosen(seed=5) == "patches"
    assert sorted(timings[1]) == ["grouped", "patches", "per_lane"]


@pytest.mark.slow
def test_a_resumed_or_replayed_cell_keeps_its_strategy(timings, tmp_path, monkeypatch, fljax_cli):
    path, out = tiny.study_file(tmp_path, **CONVOLVING), tmp_path / "out"
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 3)
        assert fljax_cli("run", path, "--out", out).returncode == 130
    timings[0]["patches"] = 9
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "another machine"))
    fljax.run(path, out)
    assert recorded(out) == ["patches", "patches"]
    assert "1 replayed to the bit" in fljax_cli("verify", out, "--replay").stdout
    assert len(timings[1]) == 3


def test_the_compilers_memory_takes_the_estimates_place(monkeypatch):
    cells = load_study(tiny.study(matrix={"seed": [1, 2, 3, 4]})).cells
    execution = Execution(cells=4, lanes=None, devices=1)
    real = calibration._training_bytes(allocate(Execution(cells=4, lanes=20, devices=1), cells), cells)
    estimate = allocate(execution, cells).footprint
    assert 0.3 < real / (20 * estimate.per_lane) < 3

    monkeypatch.setattr("jax.local_devices", lambda: [tiny.Card(estimate.bytes(20, 4) / 0.8 + 1)])
    assert allocate(execution, cells).lanes == 20
    for factor, lanes in [(4, 5), (None, 20)]:
        told = lambda own, _, k=factor: k and k * estimate.per_lane * own.lanes  # noqa: E731
        monkeypatch.setattr(calibration, "_training_bytes", told)
        assert calibration.calibrated(execution, cells).lanes == lanes


def test_the_hours_follow_from_the_rounds_that_are_timed(tmp_path, monkeypatch, fljax_cli):
    now, advance = [0.0], Lockstep.advance

    def a_minute_a_round(self):
        now[0] += 60
        advance(self)

    monkeypatch.setattr(Lockstep, "advance", a_minute_a_round)
    monkeypatch.setattr(plan, "time", type(time)("time"))
    plan.time.perf_counter = lambda: now[0]
    path = tiny.study_file(tmp_path, rounds=30, matrix={"seed": [1, 2, 3, 4]}, execution={"cells": 2, "devices": 1})
    assert re.search(r"on this machine: 1 hours \(1:00:00\)", fljax_cli("plan", path, "--time").stdout)
    assert now[0] == 120
    assert not list(tmp_path.glob("**/cells"))


def test_a_cpu_compiles_the_loop_unless_convolutions_would_be_slow_in_it():
    class Stock(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(10)(linen.Conv(2, (2, 2))(x).reshape(len(x), -1))

    models = {"mlp": "device", "cnn2": "device", Stock: "host", "shufflenet_v2": "host"}
    assert {m: allocate(Execution(), load_study({"model": m}).cells).loop for m in models} == models


@pytest.mark.slow
def test_a_long_study_gives_each_core_its_own_cells_and_changes_no_bit(tmp_path, monkeypatch, fljax_cli):
    path = tiny.study_file(tmp_path, attack="sign_flip", matrix={"seed": list(range(8))})
    fljax.run(path, tmp_path / "shared")
    monkeypatch.setattr(allocation, "ROUNDS_APART", 12)
    assert len(allocate(Execution(), load_study(path).cells).places) == 2
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 3)
        assert fljax_cli("run", path, "--out", tmp_path / "apart").returncode == 130
    assert "2 interrupted" in fljax_cli("status", tmp_path / "apart").stdout
    fljax.run(path, tmp_path / "apart")
    assert tiny.result_bits(tmp_path / "apart") == tiny.result_bits(tmp_path / "shared")
