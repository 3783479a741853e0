"""Studies that a release began, and this code finishes."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fljax
from tests import tiny

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("release", ["49ac296", "204722f"])
def test_a_stopped_cell_keeps_its_name_and_ends_as_a_fresh_one_does(tmp_path, rounds_trained, release):
    folder = shutil.copytree(STORED / f"stopped_{release}", tmp_path / "study")
    np.savez(folder / "tiny.npz", **tiny.arrays())
    [name] = (cell.name for cell in (folder / "results" / "cells").iterdir())
    resumed = fljax.run(folder / "study.yaml", folder / "results", execution={"floors": False})
    assert rounds_trained == [3]
    assert resumed.cells[["cell", "status"]].values.tolist() == [[name, "done"]]
    fresh = fljax.run(folder / "study.yaml", tmp_path / "fresh", execution={"floors": False})
    # The first rounds were trained on another processor.
    pd.testing.assert_series_equal(resumed.rounds["loss"], fresh.rounds["loss"], rtol=1e-3)
    pd.testing.assert_series_equal(resumed.clients["weight"], fresh.clients["weight"], atol=1e-3)
