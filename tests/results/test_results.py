"""Stored tables are read by name, and a listing chooses the cells."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fljax
from fljax.results import history, store

STORED = Path(__file__).parents[1] / "stored" / "format_1"
DONE = "362c01f14777eb89"
LATER_RELEASE = """
import inspect, sys
from fljax import columns
exec(inspect.getsource(columns).replace("\\nMETRICS = (", "\\nMETRICS = ('novel', "), vars(columns))
from fljax.cli import app
for command in sys.argv[1:]:
    app(command.split(), standalone_mode=False)
    print("====", flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "results", tmp_path / "results")


@pytest.mark.slow
def test_a_format_1_study_opens_exports_and_reports_after_a_metric_is_added(folder, fljax_cli):
    assert fljax_cli("import", STORED / "cells.csv", "--num-classes", 4, "--out", folder / "copy").returncode == 0
    imported = list(fljax.load(folder / "copy").cells["cell"])
    shutil.copy(STORED / "cells.csv", folder)
    commands = ["export .", "export . --rounds", "report .", "import cells.csv --num-classes 4 --out copy"]
    printed = subprocess.check_output([sys.executable, "-c", LATER_RELEASE, *commands], cwd=folder, text=True)
    for name, text in zip(["cells.csv", "rounds.csv"], printed.split("====\n"), strict=False):
        table, stored = pd.read_csv(io.StringIO(text)), pd.read_csv(STORED / name)
        assert table["novel"].isna().all()
        pd.testing.assert_frame_equal(table[stored.columns], stored)
    assert "fedpareto" in (folder / "report/tables/accuracy.md").read_text("utf-8")
    assert list(fljax.load(folder / "copy").cells["cell"]) == imported


def test_recall_by_class_and_accuracy_by_client(folder):
    assert fljax.load(folder).by_class(DONE) is None
    assert fljax.load(folder).by_client(DONE) is None
    cell = store.Store(folder).cell(DONE)
    (cell.path / store.RECALL).write_text("label,recall\n0,0.25\n1,\n")
    (cell.path / store.CLIENT_ACCURACY).write_text("client,accuracy\n3,0.5\n")
    cell.seal(cell.summary())
    expected = pd.DataFrame({"label": [0, 1], "recall": [0.25, None]})
    pd.testing.assert_frame_equal(fljax.load(folder).by_class(DONE), expected)
    pd.testing.assert_frame_equal(fljax.load(folder).by_client(DONE), pd.DataFrame({"client": [3], "accuracy": [0.5]}))
    (cell.path / store.RECALL).write_text("label,recall\n0,0.95\n1,\n")
    with pytest.warns(UserWarning, match="recall.csv was edited"):
        assert fljax.load(folder).by_class(DONE) is None


def test_a_listing_takes_the_place_of_the_study_last_run(folder):
    first = store.Store(folder).study()["cells"][0]
    results = fljax.Results(folder, listing={"name": "mine", "axes": [], "cells": [{**first, "cell": None}]})
    assert (results.name, list(results.cells["cell"]), list(results.rounds["round"])) == ("mine", [DONE], [1, 2, 3])


def test_stored_numbers_keep_their_form():
    rows = [[1, 1.0, None], [2, 0.1 + 0.2, float("nan")], [2**60 + 1, 1e-7, 0]]
    assert history.number_table("abc", rows) == f"a,b,c\n1,1.0,\n2,0.30000000000000004,\n{2**60 + 1},1e-07,0\n"
