"""The guides' programs that need PyTorch, Flower or a tracker."""

import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch
GUIDES = Path(__file__).parents[2] / "docs" / "guides"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")

    def run(page, name):
        Path(name).write_text(re.search(rf"# {name}\n(.*?)```", (GUIDES / page).read_text("utf-8"), re.S)[1])
        return runpy.run_path(name)

    return run


def test_coming_from_pytorch(follow):
    accuracy = follow("from-pytorch.md", "from_pytorch.py")["results"].cells.set_index("aggregator")["accuracy"]
    assert accuracy["NearMomentum"] > 0.6 and accuracy["NearMomentum"] > accuracy["flower_FedAvgM"]
    assert Path("distance.png").exists()


def test_mlflow(follow):
    client = follow("logging.md", "log_to_mlflow.py")["client"]
    runs = client.search_runs(["0"])
    assert [[one.step for one in client.get_metric_history(run.info.run_id, "accuracy")] for run in runs] == [
        [5, 10]
    ] * 2


def test_optuna(follow):
    search = follow("logging.md", "search_with_optuna.py")["search"]
    assert search.best_value > 0.3 and search.best_trial.intermediate_values[10] == search.best_value
