"""Results that come from elsewhere: an earlier release, an export, or an installed copy."""

import io
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fljax
from fljax.results import store
from fljax.study.plugins import load_plugin
from tests import tiny

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
NEED_THE_ORIGINAL = {"provenance", "ledger", "environments", "original_ranks", "attacker_weight", "rounds_over_f"}


@pytest.mark.parametrize("number", range(1, store.FORMAT + 1))
def test_a_study_of_each_format_opens_whole(number, tmp_path, fljax_cli):
    folder = shutil.copytree(STORED / f"format_{number}", tmp_path / "stored")
    assert fljax_cli("verify", folder / "results").returncode == 0
    for name, flags in (("cells.csv", []), ("rounds.csv", ["--rounds"])):
        exported = pd.read_csv(io.StringIO(fljax_cli("export", folder / "results", *flags).stdout), dtype=str)
        stored = pd.read_csv(folder / name, dtype=str)
        pd.testing.assert_frame_equal(exported[stored.columns], stored)
    results = fljax.load(folder / "results")
    assert set(results.states().values()) == {"done", "diverged", "interrupted"}
    [plugin] = load_plugin(folder / "linear.py").components
    predicted = results.model(results.cells["cell"][0], plugin).predict(tiny.dataset().x_test)
    assert np.mean(predicted == tiny.dataset().y_test) == pytest.approx(results.cells["accuracy"][0])
    assert len(results.weights(results.cells["cell"][0])) == 3 * 5


def test_the_stored_study_is_resumed_and_not_trained_again(tmp_path, fljax_cli):
    """A cell's name must not change by accident. When a revision is raised on purpose, store this study anew."""
    folder = shutil.copytree(STORED / f"format_{store.FORMAT}", tmp_path / "stored")
    np.savez(folder / "tiny.npz", **tiny.arrays())
    assert "1 of 4 cells to run" in fljax_cli("run", folder / "study.yaml", "--out", folder / "results").stderr
    assert set(fljax.load(folder / "results").cells["provenance"]) == {"original"}


@pytest.mark.slow
def test_export_import_report_gives_the_same_tables(tmp_path, fljax_cli):
    rules = ["fedavg", {"name": "krum", "label": "a_b & <i>50%"}, "oracle"]
    matrix = {"aggregator": rules, "attack": ["none", "badnets"], "clients.lr": [0.05, 1e20], "seed": [1, 2]}
    original = fljax.run(tiny.study(matrix=matrix), tmp_path / "original")
    (tmp_path / "cells.csv").write_text(fljax_cli("export", original.path).stdout)
    for _ in range(2):
        assert (
            fljax_cli("import", tmp_path / "cells.csv", "--num-classes", 4, "--out", tmp_path / "copy").returncode == 0
        )
    assert list(fljax.load(tmp_path / "copy").cells["provenance"]) == ["summary_only"] * 24
    assert fljax_cli("verify", tmp_path / "copy", "--replay").returncode == 0
    assert (
        "already has another result"
        in fljax_cli("import", tmp_path / "cells.csv", "--num-classes", 4, "--out", original.path).stderr
    )
    tables = []
    for name in ("original", "copy"):
        assert fljax_cli("report", tmp_path / name).returncode == 0
        files = (tmp_path / name / "report/tables").iterdir()
        tables.append({file.name: file.read_text() for file in files if file.stem not in NEED_THE_ORIGINAL})
    assert len(tables[0]) > 20
    assert tables[0] == tables[1]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["from jax._src.tree_util import _gone", "import jax; jax.experimental.gone"])
def test_a_flax_that_does_not_load_under_this_jax_is_named_with_the_remedy(fault, tmp_path):
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax/__init__.py").write_text(fault)
    command, environment = [sys.executable, "-m", "fljax", "run", "quickstart"], {"PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    [message] = ended.stderr.splitlines()
    assert ended.returncode == 2
    assert f"Flax {version('flax')} does not load under JAX {version('jax')}" in message
    assert "gone" in message and "Install fljax again" in message
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_from_a_wheel_to_a_latex_table_on_a_folder_of_images(tmp_path):
    """The wheel is unpacked outside the checkout, and found before the checkout's own copy."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    data = fljax.data.load_dataset("fashion_mnist_small")
    for number, (image, label) in enumerate(zip(data.x_test[:400], data.y_test[:400], strict=True)):
        folder = tmp_path / "my images" / f"clé {label}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(folder / f"{number}.PNG")
    (tmp_path / "mine.py").write_text(
        f"import fljax\nassert fljax.__file__.startswith({str(tmp_path)!r})\n"
        "@fljax.aggregator(flat=True)\ndef my_rule(updates):\n    return updates.mean(axis=0)\n"
    )
    overrides = [
        "dataset=my images",
        "plugins=[mine.py]",
        "aggregator=my_rule",
        "rounds=2",
        "server={root_size: 8, anchor_size: 8}",
    ]
    for arguments in (["run", "quickstart", *overrides], ["report", "results/quickstart"]):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        subprocess.run([sys.executable, "-m", "fljax", *arguments], cwd=tmp_path, env=environment, check=True)
    assert r"my\_rule" in (tmp_path / "results/quickstart/report/tables/accuracy.tex").read_text()
