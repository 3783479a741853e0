"""The time left shows in a log, a terminal and a notebook."""

import io
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

import fljax
from fljax.runner import progress
from fljax.runner.costs import round_cost
from fljax.study.study import load_study
from tests import tiny


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def a_run(monkeypatch, clock, **kind):
    """Two of ten units in 100 seconds, with two skipped, after a side task that does not count."""
    console = Console(file=io.StringIO(), width=120, markup=False, get_time=lambda: clock.now, **kind)
    monkeypatch.setattr(progress, "_console", lambda: console)
    with progress.Progress(10) as bar:
        with bar.side_task("fitting", 4) as advance:
            clock.now += 70
            advance(1)
        bar.skip(2)
        clock.now += 100
        bar.advance(2, "[b]krum")
        bar.note("a cell is done")
    return console.file.getvalue()


def test_a_log_gets_plain_lines(monkeypatch, clock):
    lines = ["fitting (0:03:30 left)", "[b]krum (0:05:00 left)", "a cell is done (0:05:00 left)"]
    assert a_run(monkeypatch, clock, force_terminal=False).splitlines() == lines


def test_a_terminal_gets_a_bar(monkeypatch, clock):
    shown = a_run(monkeypatch, clock, force_terminal=True, force_interactive=True, _environ={"TERM": "xterm"})
    assert all(text in shown for text in ("[b]krum", "25%", "0:05:00 left"))
    assert "a cell is done" not in shown


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch, clock):
    shown = []

    def update(content, raw=False):
        shown.append(content if raw else content._repr_mimebundle_(None, None))

    display = SimpleNamespace(display=lambda content, display_id: SimpleNamespace(update=update))
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    a_run(monkeypatch, clock, force_jupyter=True)
    assert ["0:03:30 left" in shown[0]["text/html"], "0:05:00 left" in shown[1]["text/html"]] == [True, True]
    assert shown[2:] == [{"text/plain": ""}]


def test_cells_that_train_together_count_together_and_inherited_rounds_are_skipped(monkeypatch, tmp_path):
    study = tiny.study(matrix={"seed": [1, 2, 3]}, execution={"cells": 3, "checkpoint_seconds": 0})
    fljax.run(study, tmp_path, rounds=2)
    advanced, skipped = [], []
    monkeypatch.setattr(progress.Progress, "advance", lambda self, work, doing: advanced.append(work))
    monkeypatch.setattr(progress.Progress, "skip", lambda self, work: skipped.append(work))
    fljax.run(study, tmp_path, rounds=5)
    a_round = 3 * round_cost(load_study(study).cells[0])
    assert advanced == pytest.approx([a_round] * 3)
    assert sum(skipped) == pytest.approx(2 * a_round)
