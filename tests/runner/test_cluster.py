"""A stand-in for Ray, and a real cluster of two workers, one of which is killed mid-cell.

Ray listens on every interface, so the scenario runs in a network namespace that has nothing but loopback.
"""

import functools
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import psutil
import pytest

import fljax
from fljax.runner import runner
from fljax.runner.cluster import RETRIES, execute_on_ray
from fljax.study.study import load_study
from tests import tiny

ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
QUIET_RAY = {"RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
ONE_CORE = {"JAX_NUM_CPU_DEVICES": "1", "PJRT_NPROC": "1"}
PLUGIN = """
import fljax
@fljax.aggregator(flat=True)
def shipped(updates):
    from near import mean
    return mean(updates)
"""


def write_plugin(folder):
    (folder / "mine.py").write_text(PLUGIN)
    (folder / "near.py").write_text("def mean(rows):\n    return rows.mean(axis=0)\n")


class StandIn:
    """Ray with one node. A task is pickled, and runs in this process when its result is asked for."""

    exceptions = types.SimpleNamespace(RayError=type("RayError", (Exception,), {}))

    def __init__(self, **resources):
        self.nodes = lambda: [{"Alive": True, "Resources": resources}]
        self.init = self.shutdown = lambda **settings: None
        self.put, self.wait = pickle.dumps, lambda tasks: (tasks[:1], tasks[1:])

    def remote(self, **options):
        self.options = options
        return lambda work: types.SimpleNamespace(remote=lambda order, data: (work, pickle.dumps(order), data))

    def get(self, task):
        task[0](*map(pickle.loads, task[1:]))


def on_stand_in(ray, study, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray)
    return runner.run_study(study, out, execute=functools.partial(execute_on_ray, "stand-in"))[2]


def test_a_worker_gets_the_plugins_modules_and_jaxs_settings(tmp_path, monkeypatch):
    write_plugin(tmp_path)
    with jax.default_matmul_precision("highest"):
        study = load_study(tiny.study_file(tmp_path, plugins=["mine.py"], aggregator="shipped", rounds=1))
    for name in ("mine.py", "near.py"):
        (tmp_path / name).unlink()
    try:
        assert on_stand_in(ray := StandIn(CPU=1), study, tmp_path / "out", monkeypatch) == []
    finally:
        jax.config.update("jax_default_matmul_precision", None)
    assert "max_calls" not in ray.options
    assert fljax.load(tmp_path / "out").data().facts["environment"].item().endswith("precision=highest")


@pytest.mark.parametrize(("kind", "asked"), [("GPU", {"num_gpus": 1}), ("TPU", {"resources": {"TPU": 4}})])
def test_a_worker_with_an_accelerator_is_used_once_and_never_trains_on_the_cpu(tmp_path, monkeypatch, kind, asked):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(fljax.InputError, match=f"was given a {kind}, but its JAX has only the CPU"):
        on_stand_in(ray := StandIn(CPU=8, **{kind: 4}), load_study(tiny.study()), tmp_path, monkeypatch)
    assert ray.options == {"max_retries": RETRIES, "max_calls": 1, **asked}
    assert not list(tmp_path.glob("cells/*"))


DRIVER = """
import os, jax.extend, jax.numpy
jax.extend.backend.register_backend_factory("chip", lambda: os._exit(3), priority=999)
from fljax.runner.cluster import keep_driver_on_cpu
keep_driver_on_cpu()
print(jax.numpy.ones(1).device.platform, os.environ.get("JAX_PLATFORMS"))
"""


@pytest.mark.slow
def test_the_driver_leaves_the_accelerator_to_the_workers():
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    assert subprocess.check_output([sys.executable, "-c", DRIVER], env=environment, text=True) == "cpu None\n"


def scenario(folder):
    from ray.cluster_utils import Cluster

    # Without this file Ray asks cloud metadata services where it runs, even with usage reporting off.
    os.environ["HOME"] = str(folder)
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
        command = ["fljax", "run", folder / "study.yaml", "--ray", cluster.address, "--out", folder / "ray"]
        driver = subprocess.Popen([sys.executable, "-m", *command])
        while not (checkpoints := list(folder.glob("ray/cells/*/checkpoint.safetensors"))):
            assert driver.poll() is None
            time.sleep(0.02)
        worker = psutil.Process(json.loads((checkpoints[0].parent / "running.json").read_text())["pid"])
        [node] = [
            node for node in nodes if node.all_processes["raylet"][0].process.pid in [p.pid for p in worker.parents()]
        ]
        worker.kill()
        cluster.remove_node(node, allow_graceful=False)
        for name in ("mine.py", "near.py"):  # the workers must have been sent them
            (folder / name).unlink()
        assert driver.wait(timeout=240) == 0
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_every_cell_completes_once_with_the_results_of_a_local_run(tmp_path):
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    write_plugin(tmp_path)
    matrix = {"aggregator": ["shipped", "foolsgold"], "seed": [1, 2]}
    path = tiny.study_file(tmp_path, plugins=["mine.py"], rounds=60, matrix=matrix, execution={"checkpoint_seconds": 0})
    subprocess.run(
        [sys.executable, "-m", "fljax", "run", path, "--out", tmp_path / "local"], env=os.environ | ONE_CORE, check=True
    )
    command = [*ISOLATED, sys.executable, "-m", __name__, tmp_path]
    subprocess.run(command, env=os.environ | QUIET_RAY, cwd=Path(__file__).parents[2], check=True, timeout=300)
    assert tiny.result_bits(tmp_path / "ray") == tiny.result_bits(tmp_path / "local")
    histories = [json.loads(path.read_text())["attempts"] for path in tmp_path.glob("ray/cells/*/provenance.json")]
    outcomes = sorted([attempt["outcome"] for attempt in attempts] for attempts in histories)
    assert outcomes == [["done"]] * 3 + [["interrupted", "done"]]
    assert max(attempts[-1]["from_round"] for attempts in histories) > 0


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
