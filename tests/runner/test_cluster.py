"""A real Ray cluster of two workers, one of which is killed mid-cell.

Ray listens on every interface, so the scenario runs in a network namespace that has nothing but loopback.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests import tiny

ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
QUIET_RAY = {"RAY_worker_niceness": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
ONE_CORE = {"JAX_NUM_CPU_DEVICES": "1", "PJRT_NPROC": "1"}
PLUGIN = "import fljax\n@fljax.aggregator(flat=True)\ndef shipped(updates):\n    return updates.mean(axis=0)\n"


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
        (folder / "mine.py").unlink()  # the workers must have been sent it
        assert driver.wait(timeout=240) == 0
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_every_cell_completes_once_with_the_results_of_a_local_run(tmp_path):
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    (tmp_path / "mine.py").write_text(PLUGIN)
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
