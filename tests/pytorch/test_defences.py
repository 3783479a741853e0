"""Flower's strategies and PyTorch's defences, as they are written."""

import numpy as np
import pytest

import fljax
from tests import tiny
from tests.runner.test_recovery import interrupt_in_round

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
flwr = pytest.importorskip("flwr")
old, new = pytest.importorskip("flwr.server.strategy"), pytest.importorskip("flwr.serverapp.strategy")

STUDY = tiny.study(rounds=5, attack="sign_flip", clients={"per_round": 7}, eval={"every": 1})
MOMENTUM = {"aggregator": "fedavg", "server": {"optimizer": {"name": "fedavgm", "momentum": 0.6}, "lr": 1}}
NONE = flwr.common.ndarrays_to_parameters([])
PAIRS = {
    "fedavgm": (MOMENTUM, old.FedAvgM(server_momentum=0.6, initial_parameters=NONE), new.FedAvgM(server_momentum=0.6)),
    "krum": (
        {"aggregator": "krum"},
        lambda f: old.Krum(num_malicious_clients=f),
        lambda f: new.Krum(num_malicious_nodes=f),
    ),
    "median": ({"aggregator": "median"}, old.FedMedian(), new.FedMedian(min_available_nodes=100)),
}


def final_model(folder, **settings):
    results = fljax.run(STUDY, folder, **settings)
    assert results.errors() == {}
    return np.asarray(fljax.tree.ravel(results.model(results.cells["cell"][0]).params))


@pytest.mark.parametrize("name", PAIRS)
def test_flowers_strategies_equal_the_built_in_rules_in_a_whole_run(name, tmp_path, capfd):
    settings, *strategies = PAIRS[name]
    expected = final_model(tmp_path, **settings)
    for strategy in strategies:
        np.testing.assert_allclose(final_model(tmp_path, aggregator=fljax.from_flower(strategy)), expected, atol=2e-5)
    assert "INFO" not in capfd.readouterr().err


def test_both_apis_adaptive_optimisers_and_wrappers_run(tmp_path):
    one = final_model(tmp_path, aggregator=fljax.from_flower(old.FedYogi(initial_parameters=NONE)))
    np.testing.assert_allclose(final_model(tmp_path, aggregator=fljax.from_flower(new.FedYogi())), one, atol=1e-4)
    clipped = (api.DifferentialPrivacyServerSideFixedClipping(api.FedAvg(), 0, 1e-3, 7) for api in (old, new))
    one, other = (final_model(tmp_path, aggregator=fljax.from_flower(strategy)) for strategy in clipped)
    np.testing.assert_allclose(one, other, atol=1e-6)
    assert np.linalg.norm(one - fljax.federation(STUDY).first_model) < 5.01e-3


def test_a_strategy_from_a_plugin_resumes_with_its_state(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import fljax\nfrom flwr.serverapp.strategy import FedAvgM\n\n"
        "rule = fljax.from_flower(FedAvgM(server_momentum=0.9, train_metrics_aggr_fn=lambda *_: None), name='theirs')\n"
    )
    path = tiny.study_file(tmp_path, plugins=["mine.py"], aggregator="theirs", rounds=4, matrix={"seed": [1, 2]})
    fljax.run(path, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in_round(patch, 3)
        fljax.run(path, tmp_path / "cut")
    fljax.run(path, tmp_path / "cut")
    assert tiny.result_bits(tmp_path / "cut") == tiny.result_bits(tmp_path / "whole")


def test_what_is_no_strategy_is_refused():
    with pytest.raises(fljax.InputError, match=r"not its class. Pass FedAvg\(...\)"):
        fljax.from_flower(old.FedAvg)
    with pytest.raises(fljax.InputError, match="needs a Flower strategy, not dict"):
        fljax.from_flower({})


def test_a_class_may_keep_return_and_record_tensors(tmp_path):
    @fljax.aggregator(host=True, flat=True)
    class TorchMomentum:
        def __init__(self):
            self.velocity, self.gain = 0, torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.ones_(self.gain.weight)

        def __call__(self, updates, num_samples):
            weights = torch.tensor(num_samples / num_samples.sum(), dtype=torch.float64)
            self.velocity = 0.6 * self.velocity + weights @ torch.tensor(updates).double()
            fljax.record("speed", (self.velocity * self.gain.weight[0]).norm())
            return fljax.Aggregate(self.velocity * self.gain.weight[0], weights)

    np.testing.assert_allclose(
        final_model(tmp_path, aggregator=TorchMomentum), final_model(tmp_path, **MOMENTUM), atol=2e-5
    )
