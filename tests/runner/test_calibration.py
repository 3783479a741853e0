"""What is settled on the real device: the way to convolve, what fits, and how long a study takes."""

import itertools
import json
import logging
import re
import time
from types import SimpleNamespace

import jax
import pytest
from flax import linen

import fljax
from fljax.models.tuned.strategies import ByLayer
from fljax.runner import allocation, calibration, plan
from fljax.runner.allocation import allocate
from fljax.runner.calibration import STRATEGIES
from fljax.runner.lockstep import Lockstep
from fljax.study.execution import Execution
from fljax.study.study import load_study
from tests import tiny
from tests.runner.test_recovery import interrupt_in_round

CONVOLVING = {"model": "cnn2", "execution": {"lanes": 2, "devices": 1}}


class Small(linen.Module):
    num_classes: int

    @linen.compact
    def __call__(self, x):
        return linen.Dense(self.num_classes)(linen.Conv(2, (2, 2))(x).reshape(len(x), -1))


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """A fresh cache, and a clock under which a round takes each kind of layer these times by strategy."""
    seconds, timed = (
        {"thin": {"patches": 1, "per_lane": 2, "grouped": 9}, "small_map": dict.fromkeys(STRATEGIES, 1)},
        [],
    )

    def clock(lanes, task, *_):
        timed.append(task.conv)
        return sum(own[task.conv if isinstance(task.conv, str) else task.conv(kind)] for kind, own in seconds.items())

    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "round_seconds", clock)
    return seconds, timed


def chosen(**changes):
    study = load_study(tiny.study(**CONVOLVING | changes))
    return calibration.calibrated(study.execution, study.cells).conv


def recorded(folder):
    [record] = folder.glob("cells/*/provenance.json")
    return [attempt["execution"]["conv"] for attempt in json.loads(record.read_text())["attempts"]]


@pytest.mark.parametrize(("loop", "program"), [("device", "device_loop"), ("host", "host_step")])
def test_what_is_timed_is_the_program_that_then_runs(loop, program, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "TIMING_SECONDS", 1e-9)
    execution = {"lanes": 2, "devices": 1, "loop": loop}
    study = tiny.study(model=Small, version=1, execution=execution, clients={"batch_size": 4})
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fljax.run(study, tmp_path / "out")
    compiled = [record.message.split()[1] for record in caplog.records if record.message.startswith("Compiling")]
    assert [name for name in compiled if name in ("jit(device_loop)", "jit(host_step)")] == [f"jit({program})"] * 3
    trials = [json.loads(path.read_text()) for path in (tmp_path / "cache/convolutions").iterdir()]
    assert all(0 < float(trial["seconds"]) < float("inf") for trial in trials)
    assert recorded(tmp_path / "out") == [min(trials, key=lambda trial: float(trial["seconds"]))["conv"]]


def test_the_fastest_strategy_is_timed_once_and_only_where_it_matters(timings):
    assert chosen(model="mlp") == chosen(execution={}) == "grouped"
    assert chosen(execution={"lanes": 2, "devices": 1, "conv": "per_lane"}) == "per_lane"
    assert timings[1] == []
    assert chosen() == chosen(seed=5) == "patches"
    assert sorted(timings[1][:3]) == ["grouped", "patches", "per_lane"]
    assert len(set(timings[1])) == len(timings[1])


def test_layers_get_strategies_of_their_own_if_the_study_repays_the_search(timings, monkeypatch):
    timings[0]["small_map"] = {"patches": 5, "per_lane": 5, "grouped": 1}
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=itertools.count(step=10).__next__))
    assert chosen(rounds=3) == "patches"
    assert len(timings[1]) == 3
    assert chosen(rounds=5000) == ByLayer(thin="patches")
    assert chosen(rounds=3) == "patches"


def test_a_choice_by_layer_can_be_given_and_a_wrong_one_is_named():
    assert chosen(execution={"conv": {"thin": "patches"}}) == ByLayer(thin="patches")
    for conv, message in [
        ({"tin": "patches"}, "Did you mean 'thin'"),
        ({"thin": "fast"}, "conv: thin: should be"),
    ]:
        with pytest.raises(fljax.InputError, match=message):
            chosen(execution={"conv": conv})


@pytest.mark.slow
def test_a_resumed_or_replayed_cell_keeps_its_strategy(timings, tmp_path, monkeypatch, fljax_cli):
    path, out = tiny.study_file(tmp_path, **CONVOLVING), tmp_path / "out"
    timings[0]["small_map"]["patches"] = 1.5
    monkeypatch.setattr(calibration, "SEARCH_SHARE", 1e6)
    with monkeypatch.context() as patch:
        interrupt_in_round(patch, 3)
        assert fljax_cli("run", path, "--out", out).returncode == 130
    timings[0]["thin"]["patches"], trials = 99, len(timings[1])
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "another machine"))
    fljax.run(path, out)
    assert recorded(out) == [ByLayer(thin="patches").model_dump()] * 2
    assert "1 replayed to the bit" in fljax_cli("verify", out, "--replay").stdout
    assert len(timings[1]) == trials


def test_the_compilers_memory_takes_the_estimates_place(monkeypatch):
    cells = load_study(tiny.study(partition="iid", matrix={"seed": [1, 2, 3, 4]})).cells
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


def test_the_lanes_fit_the_memory_of_the_way_that_is_chosen(monkeypatch):
    cells = load_study(tiny.study(partition="iid", matrix={"seed": [1, 2, 3, 4]})).cells
    execution = Execution(cells=4, devices=1)
    estimate = allocate(execution, cells).footprint
    monkeypatch.setattr("jax.local_devices", lambda: [tiny.Card(estimate.bytes(20, 4) / 0.8 + 1)])
    monkeypatch.setattr(calibration, "fastest_conv", lambda *_: "patches")
    factors = {"grouped": 1, "patches": 4}
    monkeypatch.setattr(
        calibration, "_training_bytes", lambda own, _: factors[own.conv] * estimate.per_lane * own.lanes
    )
    timed, resumed = (calibration.calibrated(execution, cells, conv) for conv in (None, "patches"))
    assert (
        timed.record()
        == resumed.record()
        == {"devices": 1, "lanes": 5, "cells": 4, "loop": "device", "conv": "patches"}
    )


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
    models = {"mlp": "device", "cnn2": "device", Small: "host", "shufflenet_v2": "host"}
    assert {m: allocate(Execution(), load_study({"model": m}).cells).loop for m in models} == models


@pytest.mark.slow
@pytest.mark.optimised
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
