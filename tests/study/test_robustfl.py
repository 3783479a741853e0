"""RobustFL-Bench's configuration files."""

import os
from pathlib import Path

import pytest
import yaml

from fljax.errors import InputError
from fljax.study.matrix.paths import with_value
from fljax.study.study import load_study

CONFIGURATION = """
experiment_name: trial
seed: 4
device: cuda
dataset: {name: svhn, root: data/raw, image_size: 32, normalize: true, augment: true}
partition: {type: dirichlet, num_clients: 14, dirichlet_alpha: 0.3, pathological_classes_per_client: 2}
federated: {rounds: 2, clients_per_round: 6, local_epochs: 2, batch_size: 32, lr: 0.01, momentum: 0.5, weight_decay: 0}
model: {name: simple_cnn}
method: {name: krum}
attack: {name: sign_flip, malicious_fraction: 0.25}
anchor: {size: 128, batch_size: 100}
fedpareto: {temperature: 3.0}
evaluation: {batch_size: 256, ece_bins: 10}
output: {root_dir: runs}
"""

pytestmark = pytest.mark.filterwarnings("ignore:This is a RobustFL-Bench")


def cell(tmp_path, changes):
    settings = yaml.safe_load(CONFIGURATION)
    for key, value in changes.items():
        settings = with_value(settings, key, value)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    return load_study(tmp_path / "config.yaml").cells[0]


def test_that_programs_meanings(tmp_path):
    with pytest.warns(
        UserWarning, match="no effect: device, evaluation.batch_size, experiment_name, fedpareto, output"
    ):
        converted = cell(tmp_path, {})
    settings, server = converted.settings, converted.settings.server
    assert settings.attack.update.value("scale") == 3
    assert (settings.num_malicious, settings.f, settings.attackers.sampling) == (4, 2, "random")  # rounded, not floored
    assert (server.buffers, server.root_size, server.root_batch_size, server.root_epochs) == ("joint", 128, 100, 1)
    assert (settings.seed, settings.clients.epochs, settings.eval.every, settings.eval.ece_bins) == (4, 2, 1, 10)
    assert converted.augmentation == "crop_flip"


@pytest.mark.parametrize(
    ("name", "options"),
    [("fltrust", {"fallback": "uniform"}), ("trimmed_mean", {"trim_ratio": 0.2}), ("coord_median", {"lower": True})],
)
def test_methods(tmp_path, name, options):
    assert cell(tmp_path, {"method.name": name}).settings.defence.rule.options == options


def test_attacks(tmp_path):
    assert cell(tmp_path, {"attack.name": "badnets"}).settings.attack.data.options == {"space": "normalized"}
    clean = cell(tmp_path, {"attack.name": "none"}).settings
    assert clean.clean
    assert clean.f == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack.scael": 2}, "Did you mean 'attack.scale'"),
        ({"federated.lr": None}, "federated.lr is missing"),
        ({"federated.rounds": "many"}, "federated.rounds: should be of type int"),
        ({"method.name": "crum"}, "Did you mean 'krum'"),
        ({"dataset.normalize": False}, "dataset.normalize"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        cell(tmp_path, changes)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("FLJAX_TEST_DATA"), reason="needs the authors' files")
def test_the_authors_files(tmp_path, fljax_cli, monkeypatch):
    data = Path(os.environ["FLJAX_TEST_DATA"])
    monkeypatch.setenv("FLJAX_DATA_DIR", str(data))
    paths = sorted(data.glob("robustfl_bench/*.yaml"))
    assert [fljax_cli("plan", path).returncode for path in paths] == [0] * 4
    shortened = ["rounds=1", "dataset.train_size=1500", "dataset.test_size=200"]
    assert (
        fljax_cli("run", data / "robustfl_bench/mnist_fedpareto_badnets.yaml", *shortened, "--out", tmp_path).returncode
        == 0
    )
