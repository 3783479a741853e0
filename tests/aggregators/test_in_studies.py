"""The rules that score clients, in real studies: under the adaptive attack, and on every kind of data."""

import numpy as np
import pandas as pd
import pytest

import fljax
from tests import tiny

pytestmark = pytest.mark.slow
INSPECTING = ["zeno", "flare", {"name": "deepsight", "samples": 8, "min_cluster_size": 2}]
OTHERS = ["multi_metrics", "alignins", "lasa", "sparsefed", {"name": "fldetector", "start": 2}, "clipped_clustering"]
OTHERS += ["mars", "scope"]


@pytest.mark.parametrize("rule", [*INSPECTING, *OTHERS], ids=str)
def test_under_the_adaptive_attack_on_a_users_model(rule, tmp_path):
    study = tiny.study(model=tiny.Normed, aggregator=rule, attack={"name": "adaptive", "budget": 10})
    results = fljax.run(study, tmp_path)
    assert results.cells["status"].tolist() == ["done"]
    assert len(results.clients) == 3 * 5
    assert results.cells["tpr"].isna().all() == (rule in ("lasa", "sparsefed"))
    assert rule in ("sparsefed", "clipped_clustering") or results.clients["score"].notna().any()


@pytest.mark.parametrize(
    ("columns", "model"),
    [
        ({"label": "label", "drop": ["text"]}, "mlp"),
        ({"label": "label", "text": "text"}, "bag"),
        ({"text": "text"}, "gru"),
    ],
    ids=["table", "text", "next token"],
)
def test_inspecting_models_of_other_data(columns, model, tmp_path):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdefgh"), rng.integers(3, 8))) for _ in range(300)]
    table = pd.DataFrame({"x": rng.normal(size=300), "text": texts, "label": np.arange(300) % 3})
    table.to_csv(tmp_path / "data.csv", index=False)
    dataset = {"name": str(tmp_path / "data.csv"), **columns}
    study = tiny.study(dataset=dataset, model=model, rounds=1, attack="sign_flip", matrix={"aggregator": INSPECTING})
    results = fljax.run(study, tmp_path / "results")
    assert results.cells["status"].tolist() == ["done"] * 3
    assert np.isfinite(results.clients["score"]).all()


def test_agr_tailored_reads_the_verdict_of_bulyan(tmp_path):
    study = tiny.study(aggregator="bulyan", attack="agr_tailored", clients={"per_round": 8}, attackers={"count": 1})
    clients = fljax.run(study, tmp_path).clients
    assert clients.groupby("round")["rejected"].sum().tolist() == [2, 2, 2]
    assert not clients.query("malicious")["rejected"].any()
