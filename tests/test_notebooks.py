"""The notebooks install fljax in an environment that starts as Colab's does, and then run to the end on a CPU.

`COLAB_PYTHON` names that environment's interpreter; by default it is this one.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fljax.data import load_dataset
from tests.models.folders import bert_folder

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PINS = ROOT / "notebooks" / "colab.txt"
STARTS_WITH = dict(line.split("==") for line in PINS.read_text().splitlines() if not line.startswith("#"))
ACCELERATORS = {
    "gpu": """jax-cuda13-plugin==0.11.1 jax-cuda13-pjrt==0.11.1 nvidia-cublas==13.1.0.3 nvidia-cuda-crt==13.4.92
        nvidia-cuda-cupti==13.0.85 nvidia-cuda-nvcc==13.0.88 nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96
        nvidia-cudnn-cu13==9.19.0.56 nvidia-cufft==12.0.0.61 nvidia-cusolver==12.0.4.66 nvidia-cusparse==12.6.3.3
        nvidia-nccl-cu13==2.28.9 nvidia-nvjitlink==13.0.88 nvidia-nvshmem-cu13==3.4.5 nvidia-nvvm==13.0.88""",
    "tpu": "libtpu==0.0.50",
}
"""What a runtime with an accelerator has besides. pip fetches only those that it must replace."""
UPLOAD = "import os, types\nfiles = types.SimpleNamespace(upload=lambda: {os.environ['UPLOADED']: b''})\n"


def install_cell(path):
    return "".join(json.loads(path.read_text("utf-8"))["cells"][1]["source"])


def stand_in(folder, name, version):
    """The record of a package that has no files."""
    (record := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (record / "WHEEL").write_text("Wheel-Version: 1.0\n")
    return record


def test_every_notebook_installs_in_the_same_way():
    assert len({install_cell(path) for path in NOTEBOOKS}) == 1


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """A folder with a runtime in `venv`, the source in `clone`, and a wheel."""
    folder = tmp_path_factory.mktemp("colab")
    python = os.environ.get("COLAB_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import sys; sys.exit(sys.version_info < (3, 12))"]).returncode:
        pytest.skip("Colab's JAX needs Python 3.12 or later. Set COLAB_PYTHON to one.")
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    pip = [folder / "venv/bin/python", "-m", "pip"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", "-r", PINS, "ipykernel"], check=True)
    for name in ("fljax", "runs", "benchmarks"):
        shutil.copytree(ROOT / name, folder / "clone" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "clone")
    bert_folder(folder / "clone/notebooks/sentence-transformers/all-MiniLM-L6-v2")  # a folder comes before the hub
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "clone"], check=True)
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("colab")
@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_an_uploaded_wheel_resolves_with_the_accelerators_plugin(accelerator, colab, tmp_path):
    """A dry run, before any notebook installs. Stand-ins play the runtime's libraries and Colab's upload."""
    present = dict(pin.split("==") for pin in ACCELERATORS[accelerator].split())
    for name, version in present.items():
        stand_in(tmp_path, name, version)
    (tmp_path / "google").mkdir()
    (tmp_path / "google/colab.py").write_text(UPLOAD)
    python, plugin, wheel = colab / "venv/bin/python", next(iter(present)), shutil.copy(*colab.glob("*.whl"), tmp_path)
    settings = dict(PYTHONPATH=str(tmp_path), UPLOADED=Path(wheel).name, PIP_DRY_RUN="1", PIP_REPORT="report.json")

    unserved = accelerator == "tpu" and subprocess.run([python, "-m", "pip", "index", "versions", plugin]).returncode
    if unserved:
        for patch in range(24, 100):
            record = stand_in(tmp_path / "wheels", plugin, f"0.0.{patch}")
            archive = shutil.make_archive(tmp_path / "wheels/new", "zip", record.parent, record.name)
            Path(archive).rename(record.with_name(f"{record.stem}-py3-none-any.whl"))
        settings["PIP_FIND_LINKS"] = str(tmp_path / "wheels")

    command = [python, "-c", install_cell(NOTEBOOKS[0])]
    ended = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert "Would install" in ended.stdout, ended.stdout + ended.stderr
    chosen = [item["metadata"] for item in json.loads((tmp_path / "report.json").read_text("utf-8"))["install"]]
    new = {item["name"].replace("_", "-"): item["version"] for item in chosen}
    after = STARTS_WITH | present | new
    assert set(new) & set(STARTS_WITH) == {"flax"} and "fljax" in new
    assert all(after[name] == after["jaxlib"] for name in present if name.startswith("jax"))
    assert (plugin in new) == (accelerator == "tpu")  # Colab's libtpu is not the one that its JAX asks for
    if unserved:
        pytest.skip(f"The package index does not serve {plugin}. All else resolves, with a stand-in for {new[plugin]}.")


@pytest.mark.slow
@pytest.mark.xdist_group("colab")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_its_table(path, colab, monkeypatch):
    """The first one installs. Each executed copy is left in the clone."""
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    kernel = {"argv": [str(colab / "venv/bin/python"), "-m", "ipykernel_launcher", "-f", "{connection_file}"]}
    (colab / "kernels/colab").mkdir(parents=True, exist_ok=True)
    (colab / "kernels/colab/kernel.json").write_text(json.dumps(kernel))
    monkeypatch.setenv("JUPYTER_PATH", str(colab))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")  # the others are unknown to a newer JAX

    notebook, folder = nbformat.read(path, as_version=4), colab / "clone/notebooks"
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import matplotlib.pyplot, numpy, pandas  # as Colab does"))
    notebook.cells.append(
        nbformat.v4.new_code_cell("import fljax; print(importlib.metadata.version('numpy'), fljax.__file__)")
    )
    nbclient.NotebookClient(notebook, kernel_name="colab", timeout=600).execute(cwd=folder)
    nbformat.write(notebook, folder / path.name)

    assert notebook.cells[-1].outputs[0].text.startswith(f"{STARTS_WITH['numpy']} {colab / 'venv'}")
    if path.stem == "check_your_card":
        printed = "".join(output.text for output in notebook.cells[-2].outputs)
        assert printed.count(": yes\n") == 4
        assert re.search(r"\| cnn2 \| bfloat16 \| 1 \| \d \| [\d,]+ /s", printed)
        return
    pages = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    [table] = [page for page in pages if "Final test accuracy" in page]
    assert "failed" not in table
    assert "missing" not in table


BESIDE_TRANSFORMERS = """
from transformers import AutoTokenizer  # which refuses a version of tokenizers that it does not know
import fljax, tokenizers
print(tokenizers.__version__, fljax.data.load_dataset("glosses").digest)
"""


@pytest.mark.slow
@pytest.mark.xdist_group("colab")
def test_transformers_still_works_and_text_is_read_as_it_is_here(colab):
    python, folder = colab / "venv/bin/python", colab / "clone/notebooks"
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "XLA_FLAGS")}
    subprocess.run([python, "-c", install_cell(NOTEBOOKS[0])], cwd=folder, env=clean, check=True)
    printed = subprocess.check_output([python, "-c", BESIDE_TRANSFORMERS], cwd=folder, env=clean, text=True)
    assert printed.split() == [STARTS_WITH["tokenizers"], load_dataset("glosses").digest]
