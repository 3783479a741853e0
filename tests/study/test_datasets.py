"""A study's `dataset:` for tables, text and LEAF, and the defaults that follow the data."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

import fljax
from fljax.errors import InputError
from fljax.study.checks import check_study
from fljax.study.study import load_study
from tests import kinds, tiny
from tests.models.folders import bert_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def checked(study, **overrides):
    check_study(loaded := load_study(study, overrides), load=True)
    return loaded.cells[0]


def by_site(folder, **changes):
    return {"dataset": kinds.study(folder, "table", {"client": "site", "drop": None})["dataset"], **changes}


@pytest.mark.parametrize(("kind", "model"), [("table", "mlp"), ("text", "bag"), ("next token", "gru")])
def test_a_small_file_needs_no_other_setting(tmp_path, kind, model):
    cell = checked({"dataset": kinds.study(tmp_path, kind)["dataset"]})
    assert cell.labels["model"] == model and cell.settings.clients.total == 20
    assert (cell.settings.server.root_size, cell.settings.server.anchor_size) == (9, 19)


def test_a_client_column_gives_the_clients_unless_the_study_says_otherwise(tmp_path):
    natural = checked(by_site(tmp_path, clients={"lr": 0.1}))
    clients = natural.settings.clients
    assert natural.entries["partition"].name == "natural" and (clients.total, clients.per_round, clients.lr) == (
        6,
        6,
        0.1,
    )
    assert natural.id == checked(by_site(tmp_path, clients={"lr": 0.1}, partition="natural")).id
    assert natural.id == checked(natural.described).id
    assert checked(by_site(tmp_path), **{"partition.alpha": 5.0}).settings.clients.total == 20
    assert checked(by_site(tmp_path, server={"root_size": 3})).settings.server.root_size == 3
    with pytest.raises(InputError, match="Set it to 6"):
        checked(by_site(tmp_path, clients={"total": 20, "per_round": 5}))


def test_a_client_of_one_row_stays_a_client_with_a_note(tmp_path):
    study, rows = by_site(tmp_path), kinds.table()
    rows.loc[:19, "site"] = [f"alone {number}" for number in range(20)]
    rows.to_csv(study["dataset"]["name"], index=False)
    with pytest.warns(UserWarning, match="20 of 26 clients train on one or two examples"):
        assert checked(study).settings.clients.total == 26


def test_the_users_of_a_leaf_file_are_the_clients(tmp_path):
    rng = np.random.default_rng(0)
    users = {f"u{n}": {"x": rng.normal(size=(9, 3)).tolist(), "y": [0, 1, 2] * 3} for n in range(12)}
    (tmp_path / "leaf.json").write_text(json.dumps({"users": list(users), "num_samples": [9] * 12, "user_data": users}))
    cell = checked({"dataset": {"name": str(tmp_path / "leaf.json"), "label": "Mine"}})
    assert (cell.settings.clients.total, cell.settings.clients.per_round, cell.labels["dataset"]) == (12, 10, "Mine")
    with pytest.raises(InputError, match="leaf holds no text"):
        checked(cell.described, model={"name": "pretrained", "source": str(bert_folder(tmp_path / "bert"))})


def test_a_table_of_pixels_takes_its_shape_from_an_override_and_its_rows_are_encoded_alike(tmp_path):
    arrays = tiny.arrays()
    rows = pd.DataFrame(arrays["x_test"].reshape(80, -1)).add_prefix("pixel").assign(digit=arrays["y_test"])
    rows.to_csv(test := str(tmp_path / "pixels.csv"), index=False)
    train = pd.DataFrame(arrays["x_train"].reshape(-1, 64)).add_prefix("pixel").assign(digit=arrays["y_train"])
    train.to_csv(path := str(tmp_path / "train.csv"), index=False)
    study = {"dataset": {"name": path, "label": "digit", "test": test}, "server": None}
    data = checked(study, **{"dataset.image_shape": [8, 8]}).source.dataset
    np.testing.assert_array_equal(data.x_test, arrays["x_test"])
    np.testing.assert_array_equal(data.form.encode(rows.drop(columns="digit")), arrays["x_test"])
    with pytest.raises(InputError, match="64 pixels, not 65 columns"):
        data.form.encode(rows)


def test_images_with_client_ids_keep_the_servers_sets(tmp_path):
    np.savez(tmp_path / "own.npz", **tiny.arrays(), client_ids=np.arange(440) % 5)
    [cell] = load_study({"dataset": {"name": str(tmp_path / "own.npz"), "label": "Mine"}}).cells
    assert cell.labels["dataset"] == "Mine"
    assert (cell.entries["partition"].name, cell.settings.server.root_size) == ("natural", 256)


def test_columns_can_be_overridden_and_compared(tmp_path):
    study = load_study(kinds.study(tmp_path, "table"), {"dataset.label": ["ill", "ward"]})
    assert [cell.labels["dataset"] for cell in study.cells] == ["table(label=ill)", "table(label=ward)"]
    assert [cell.source.dataset.class_names for cell in study.cells] == [("no", "yes"), ("east", "west")]


def test_plan_says_how_the_columns_are_used_and_finds_a_test_file_beside_the_study(tmp_path, fljax_cli):
    kinds.table()[:200].to_csv(tmp_path / "train.csv")
    kinds.table()[200:].to_csv(tmp_path / "rest.csv")
    (tmp_path / "s.yaml").write_text(yaml.safe_dump({"dataset": {"name": "train.csv", "test": "rest.csv"}}))
    done = fljax_cli(
        "plan", tmp_path / "s.yaml", "dataset.label=ill", "dataset.client=site", "dataset.drop=[age,sleep]"
    )
    assert done.returncode == 0 and "held out" not in done.stderr
    assert all(word in done.stdout for word in ("1 cell,", "dose", "ward", "6 clients"))


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("table", {"attack": "badnets"}, "is for images, but table holds tables. Choose from: .*feature_trigger"),
        ("text", {"attack": "feature_trigger"}, "holds text. Choose from: .*word_trigger"),
        ("next token", {"model": "mlp"}, "not for next-token prediction. Choose from: .*gru"),
        ("table", {"dataset.augment": True}, "augment is for images"),
        ("text", {"dataset.image_size": 8}, "image_size is for images"),
        ("table", {"dataset.label": "il"}, "Did you mean 'ill'"),
        ("table", {"dataset.lable": "ill"}, "Did you mean 'label'"),
        ("table", {"dataset.name": "mnist", "dataset.text": "a"}, "text has no effect on mnist"),
        ("table", {"dataset.name": "nowhere.csv"}, "nowhere.csv does not exist"),
    ],
)
def test_what_does_not_fit_the_data_is_refused(tmp_path, kind, overrides, message):
    with pytest.raises(InputError, match=message):
        checked(kinds.study(tmp_path, kind), **overrides)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "text"])
def test_a_stored_model_predicts_raw_examples_as_its_evaluation_did(tmp_path, kind):
    study, raw = kinds.study(tmp_path, kind), kinds.KINDS[kind][0]()[:60]
    raw.to_csv(tmp_path / "test.csv", index=False)
    kinds.KINDS[kind][0]()[60:].to_csv(study["dataset"]["name"], index=False)
    study["dataset"]["test"] = str(tmp_path / "test.csv")
    [cell] = fljax.run(study, tmp_path / "out").cells.itertuples()
    for file in tmp_path.glob("*.csv"):
        file.unlink()
    model = fljax.load(tmp_path / "out").model(cell.cell)
    predicted = np.array(model.class_names)[model.predict(raw["review"] if kind == "text" else raw)]
    assert np.mean(predicted == raw[study["dataset"]["label"]]) == pytest.approx(cell.accuracy, abs=1e-6)


@pytest.mark.slow
def test_a_stored_next_token_model_continues_strings(tmp_path):
    clients = kinds.SIZES["clients"] | {"lr": 0.01, "optimizer": "adam", "epochs": 3}
    results = fljax.run(kinds.study(tmp_path, "next token", rounds=10, clients=clients), tmp_path / "out")
    model = results.model(results.cells["cell"][0])
    assert [model.class_names[token] for token in model.predict(["ab", "vwxy", "abcde" * 9])] == ["c", "z", "a"]
    assert 1 <= results.cells["perplexity"][0] < 1.5
