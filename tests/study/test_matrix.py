"""From a study to its cells, their labels and their names."""

import numpy as np
import pytest

import fljax
from fljax.study.study import bundled_studies, load_study
from tests import tiny


def labels(key, **study):
    return [cell.labels[key] for cell in load_study(study).cells]


def cell_id(overrides=None, **changes):
    [cell] = load_study(tiny.study(**changes), overrides).cells
    return cell.id


def test_the_defaults():
    [cell] = load_study({}).cells
    settings = cell.settings
    assert cell.labels == dict(dataset="fashion_mnist_small", model="mlp", aggregator="fedavg", attack="none", seed=1)
    assert (settings.rounds, settings.f, settings.server_lr, settings.eval.every) == (30, 2, 1.0, 5)
    assert cell.augmentation is None


def test_an_option_axis_applies_where_the_option_exists_and_duplicates_merge():
    study = load_study({"matrix": {"attack": ["none", "sign_flip", "gaussian"], "attack.scale": [1, 1.0, 3]}})
    assert study.axes == ["attack.scale"]
    found = [(cell.labels["attack"], cell.axes["attack.scale"]) for cell in study.cells]
    assert found == [("none", None), ("sign_flip", 1), ("sign_flip", 3), ("gaussian", None)]


def test_entries_of_one_name_are_told_apart():
    attacks = ["sign_flip", {"name": "sign_flip", "scale": 3}, {"name": "gaussian", "std": 2}]
    assert labels("attack", matrix={"attack": attacks}) == ["sign_flip(scale=1)", "sign_flip(scale=3)", "gaussian"]
    rules = [
        "krum",
        {"name": "krum", "f": 1},
        {"name": "krum", "pre": ["arc", "nnm"]},
        {"name": "median", "label": "M"},
    ]
    assert labels("aggregator", matrix={"aggregator": rules}) == ["krum", "krum(f=1)", "krum(pre=arc+nnm)", "M"]
    attacks = ["badnets", {"name": "badnets", "then": "sign_flip"}]
    assert labels("attack", matrix={"attack": attacks}) == ["badnets", "badnets(then=sign_flip)"]


def test_axes_of_every_kind_get_a_column():
    matrix = {"partition": ["iid", "dirichlet"], "rounds": [2], "dataset.augment": [True], "attackers.stop": [None]}
    study = load_study({"matrix": matrix})
    assert study.cells[0].axes == {
        "partition": "iid",
        "rounds_planned": 2,
        "dataset.augment": "true",
        "attackers.stop": "none",
    }


def test_exclusions():
    matrix = {"aggregator": ["fedavg", "krum"], "attack": ["none", {"name": "sign_flip", "scale": 3}], "seed": [1, 2]}
    exclude = [{"aggregator": "Krum", "attack": "sign_flip"}, {"seed": [2], "attack.scale": 3, "clients.total": 20}]
    cells = load_study({"matrix": matrix, "exclude": exclude}).cells
    assert [str(cell).split(", ", 2)[2] for cell in cells if not cell.settings.clean] == ["fedavg, sign_flip, seed 1"]
    assert len(cells) == 5


def test_overrides_reach_sections_options_and_axes():
    study = {"clients": {"total": 30}, "matrix": {"attack": ["none", "gaussian"], "seed": [1, 2]}}
    overrides = {"clients": {"lr": 0.1}, "attack.std": 2, "seed": 7, "partition.alpha": np.array([0.1, 0.2])}
    cells = load_study(study, overrides).cells
    assert {(c.settings.seed, c.settings.clients.total, c.settings.clients.lr) for c in cells} == {(7, 30, 0.1)}
    assert [cell.axes["partition.alpha"] for cell in cells] == [0.1, 0.2, 0.1, 0.2]
    assert cells[-1].settings.attack.update.options == {"std": 2.0}


def test_names_as_people_write_them():
    [cell] = load_study(
        {"dataset": "CIFAR-10", "aggregator": "Krum", "attack": "sign-flip", "model": "ResNet-18"}
    ).cells
    assert list(cell.labels.values()) == ["cifar10", "resnet18", "krum", "sign_flip", 1]
    assert labels("attack", matrix={"attack": [None, "None", "none"]}) == ["none"]


def test_model_replacement_brings_its_backdoor():
    assert load_study({"attack": "model_replacement"}).cells[0].settings.backdoor


@pytest.mark.parametrize(
    "same",
    [
        {"aggregator": {"name": "FedAvg", "label": "mean"}},
        {"execution": {"lanes": 3}},
        {"execution": {"lanes": "3"}, "rounds": "3", "clients": {"lr": "5e-2"}, "server": {"f": " 1"}},
        {"server": {"f": 1, "lr": 1, "optimizer": "sgd"}},
        {"partition": {"name": "dirichlet", "alpha": 1}},
        {"attackers": {"fraction": 0.25}, "precision": "float32"},
        {"dataset": {"name": fljax.Dataset(**tiny.arrays(), name="other"), "augment": False}},
    ],
)
def test_what_does_not_change_a_result_does_not_change_its_name(same):
    assert cell_id(**same) == cell_id()


def test_what_changes_a_result_changes_its_name():
    changes = [
        {},
        {"seed": 2},
        {"rounds": 4},
        {"precision": "bfloat16"},
        {"aggregator": "oracle"},
        {"aggregator": "krum"},
        {"aggregator": {"name": "krum", "f": 0}},
        {"aggregator": {"name": "krum", "pre": ["nnm"]}},
        {"attack": "badnets"},
        {"attack": {"name": "badnets", "then": "gaussian"}},
        {"attack": {"name": "badnets", "then": {"name": "gaussian", "std": 1}}},
        {"clients": {"algorithm": "fedprox"}},
        {"server": {"optimizer": "fedavgm"}},
        {"partition": {"alpha": 2}},
        {"dataset": fljax.Dataset(**tiny.arrays(seed=1), name="tiny")},
        {"dataset": {"name": tiny.dataset(), "augment": True}},
        {"dataset": {"name": tiny.dataset(), "train_size": 400}},
    ]
    assert len({cell_id(**change) for change in changes}) == len(changes)


def test_a_quoted_number_is_the_number():
    def study(text):
        rule = {"name": "fedpareto", "objective_weights": {"accuracy": text(0.5)}, "pre": {"name": "arc", "f": text(1)}}
        matrix = {"clients.epochs": [text(1), text(2)], "attack.scale": [text(1), text(3)]}
        dataset, exclude = (
            {"name": tiny.dataset(), "train_size": text(400)},
            [{"clients.epochs": 2, "attack.scale": "3"}],
        )
        return tiny.study(aggregator=rule, attack="sign_flip", dataset=dataset, matrix=matrix, exclude=exclude)

    quoted, plain = ([(c.id, c.labels, c.axes) for c in load_study(study(text)).cells] for text in (str, lambda x: x))
    assert quoted == plain
    assert len(plain) == 3


@pytest.mark.parametrize("rounds", ["2.5", "true", "1,000", "", "1e400"])
def test_quoted_text_that_is_no_whole_number_is_refused(rounds):
    with pytest.raises(fljax.InputError, match="rounds: should be a valid integer"):
        load_study({"rounds": rounds})


def test_a_revision_changes_the_name(monkeypatch):
    before = cell_id()
    monkeypatch.setattr(fljax.aggregators.fedavg, "revision", 99)
    assert cell_id() != before


def test_live_functions_are_reused_only_with_a_version():
    def first(updates):
        return fljax.aggregators.fedavg(updates)

    assert cell_id(aggregator=first) != cell_id(aggregator=first)
    assert cell_id(aggregator=first, version=1) == cell_id(aggregator=first, version=1)
    assert cell_id(aggregator={"name": first, "version": 1}) != cell_id(aggregator={"name": first, "version": 2})
    assert cell_id(aggregator=fljax.aggregator(first, version=1)) == cell_id(aggregator="first")


def test_a_plugins_source_names_its_own_cells_only(tmp_path):
    source = "import fljax\n@fljax.aggregator(flat=True)\ndef mine(updates):\n    return updates[{}]\n"
    path = tiny.study_file(tmp_path, plugins=["mine.py"], matrix={"aggregator": ["mine", "fedavg"]})
    ids = []
    for row in (0, 1):
        (tmp_path / "mine.py").write_text(source.format(row))
        ids.append([cell.id for cell in load_study(path).cells])
    assert ids[0][0] != ids[1][0]
    assert ids[0][1] == ids[1][1] == cell_id()
    with pytest.raises(fljax.InputError, match="unknown aggregator 'mine'"):
        load_study({"aggregator": "mine"})


@pytest.mark.parametrize("name", [name for name in bundled_studies() if name != "pretrained"])  # it needs a download
def test_bundled_studies_load(name):
    sizes = {"quickstart": 20, "paper": 500, "robustfl_bench": 500, "recommended": 2500}
    count = len(load_study(name, {"aggregator": "krum"} if name == "leaderboard" else {}).cells)
    assert count == sizes[name] if name in sizes else count > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", bundled_studies())
def test_bundled_studies_can_be_planned_offline(name, fljax_cli, published):
    if name == "pretrained":
        published("timm/resnet18.a1_in1k")
    planned = fljax_cli("plan", name)
    assert planned.returncode == 0
    assert f"{6_120 if name == 'leaderboard' else len(load_study(name).cells)} cells" in planned.stdout
