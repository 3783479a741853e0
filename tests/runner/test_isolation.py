"""One cell's error stays in that cell, and one run's results in that run."""

import numpy as np
import pytest

import fljax
from fljax.runner import runner
from tests import tiny

PLUGIN = """\
import jax, fljax, numpy as np

@fljax.data_attack
def broken(images, labels):
    return images, labels + {}["absent"]

def late(round):
    if np.asarray(round) == 2:
        raise RuntimeError("only in round 2")
    return np.asarray(round)

@fljax.data_attack
def breaks_later(images, labels, *, round):
    return images, labels % (9 + jax.pure_callback(late, round, round, vmap_method="sequential"))
"""


def study(folder, attack, **execution):
    (folder / "attacks.py").write_text(PLUGIN)
    matrix = {"attack": ["none", "sign_flip", attack]}
    return tiny.study_file(folder, plugins=["attacks.py"], matrix=matrix, execution={"cells": 3, **execution})


def test_plan_names_a_data_attack_that_raises(tmp_path, fljax_cli):
    refusal = fljax_cli("plan", study(tmp_path, "broken"))
    assert refusal.returncode == 2
    assert "fails in broken" in refusal.stderr and "line 5): KeyError: 'absent'" in refusal.stderr


@pytest.mark.parametrize("loop", ["device", "host"])
@pytest.mark.parametrize("attack", ["broken", "breaks_later"])
def test_a_data_attack_that_raises_fails_no_other_cell(tmp_path, attack, loop):
    cells = fljax.run(study(tmp_path, attack, loop=loop, devices=1), tmp_path / "out").cells
    assert list(cells["status"]) == ["done", "done", "failed"]
    alone = fljax.run(tiny.study(matrix={"attack": ["none", "sign_flip"]}), tmp_path / "alone").cells
    np.testing.assert_allclose(cells["loss"][:2], alone["loss"], rtol=1e-4)


def test_a_run_returns_its_own_cells_though_another_took_the_folder_meanwhile(tmp_path, monkeypatch):
    execute, second = runner._execute_here, []

    def overlapped(*arguments):
        monkeypatch.undo()
        second.append(fljax.run(tiny.study(), tmp_path, rounds=1))
        return execute(*arguments)

    monkeypatch.setattr(runner, "_execute_here", overlapped)
    first = fljax.run(tiny.study(), tmp_path, rounds=3)
    assert (first.cells["rounds"].tolist(), second[0].cells["rounds"].tolist()) == ([3], [1])
