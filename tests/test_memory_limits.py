"""The memory that a process may use, and what happens to a study that needs more."""

from types import SimpleNamespace

import jax
import pytest

import fljax
from fljax import memory_limits
from fljax.memory_limits import memory_limit, out_of_memory
from fljax.runner.calibration import calibrated
from fljax.study.execution import Execution
from fljax.study.study import load_study
from tests import tiny

GIB = 2**30


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """It has 64 GiB, and its cgroups are in `tmp_path`."""
    monkeypatch.setattr(memory_limits.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(memory_limits, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory_limits, "CGROUPS", tmp_path)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"memory.max": 2 * GIB}, 2),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/job/step", {"job/memory.max": 3 * GIB, "job/step/memory.max": "max", "other/memory.max": GIB}, 3),
        ("3:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 4 * GIB}, 4),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_the_limit_of_a_cgroup_or_of_one_above_it(own, files, expected, tmp_path):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit() == expected * GIB


@pytest.mark.parametrize(
    ("job", "expected"),
    [({"MEM_PER_NODE": 2048}, 2), ({"MEM_PER_CPU": 1024, "CPUS_ON_NODE": 3}, 3), ({"MEM_PER_NODE": 0}, 64)],
)
def test_the_limit_of_a_slurm_job(job, expected, monkeypatch):
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert memory_limit() == expected * GIB


def test_a_tight_limit_takes_fewer_lanes(monkeypatch):
    cells = load_study(tiny.study(model={"name": "mlp", "hidden": [2000, 2000]})).cells
    roomy = calibrated(Execution(), cells)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(roomy.peak // 2**20 - 1))
    tight = calibrated(Execution(), cells)
    assert tight.lanes < roomy.lanes and tight.peak <= memory_limit()


@pytest.mark.parametrize(
    ("width", "message"), [(10**9, "weights take 276.0 GB"), (10**8, "a round of 5 clients needs")]
)
def test_a_model_too_large_is_refused_before_it_is_made(width, message, tmp_path):
    with pytest.raises(fljax.InputError, match=message):
        fljax.run(tiny.study(model={"name": "mlp", "hidden": [width]}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (
            jax.errors.JaxRuntimeError("INTERNAL: Error dispatching computation: Out of memory allocating 9 bytes."),
            True,
        ),
        (jax.errors.JaxRuntimeError("INTERNAL: cuBLAS: CUBLAS_STATUS_ALLOC_FAILED"), True),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room"), True),
        (jax.errors.JaxRuntimeError("INTERNAL: a kernel failed"), False),
        (ValueError("my rule's buffer is out of memory"), False),
        (MemoryError(), True),
    ],
)
def test_errors_that_mean_too_little_memory(error, expected):
    assert out_of_memory(error) is expected
