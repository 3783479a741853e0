"""`task: regression`."""

import re

import numpy as np
import pandas as pd
import pytest

import fljax

pytestmark = pytest.mark.filterwarnings("ignore:There is no test set")


def houses(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"area": random.normal(90, 20, rows), "age": random.uniform(0, 80, rows)})
    frame["zone"] = random.choice(["north", "south"], rows)
    price = 3000 * frame["area"] - 900 * frame["age"] + 40_000 * frame["zone"].eq("south")
    return frame.assign(price=(price + random.normal(0, 15_000, rows)).round(2))


TRAIN, TEST = houses(400, 0), houses(100, 1)
STUDY = {
    "dataset": {"name": TRAIN, "test": TEST, "label": "price", "task": "regression"},
    "model": {"name": "mlp", "hidden": []},
    "clients": {"total": 8, "per_round": 8},
    "rounds": 5,
}


def test_a_linear_model_reaches_least_squares(tmp_path):
    clients = {"holdout": 0, "batch_size": 400, "lr": 0.5, "momentum": 0, "weight_decay": 0}
    results = fljax.run(STUDY, tmp_path, clients=clients, server={"root_size": 0, "anchor_size": 0}, rounds=60)

    def design(frame):
        return np.column_stack([frame["area"], frame["age"], frame["zone"].eq("south"), np.ones(len(frame))])

    expected = design(TEST) @ np.linalg.lstsq(design(TRAIN), TRAIN["price"])[0]
    [cell], errors = results.cells.itertuples(), expected - TEST["price"]
    np.testing.assert_allclose(results.model(cell.cell).predict(TEST), expected, rtol=1e-4)
    wanted = np.sqrt(np.mean(errors**2)), np.abs(errors).mean(), 1 - np.mean(errors**2) / TEST["price"].var(ddof=0)
    assert (cell.rmse, cell.mae, cell.r2) == pytest.approx(wanted, rel=1e-4) and np.isnan(cell.accuracy)


def test_a_file_with_decimal_commas_and_gaps_gives_the_clean_ones_labels(tmp_path):
    TRAIN.to_csv(tmp_path / "clean.csv", index=False)
    gaps = pd.concat([TRAIN, TEST[:2].assign(price=np.nan)])
    gaps.to_csv(tmp_path / "saved.csv", index=False, sep=";", decimal=",")
    clean = fljax.data.load_dataset(tmp_path / "clean.csv", label="price", task="regression")
    with pytest.warns(UserWarning, match="2 of 402 rows have no value in 'price'"):
        assert fljax.data.load_dataset(tmp_path / "saved.csv", label="price", task="regression").digest == clean.digest
    assert np.bincount(clean.groups).tolist() == [32] * 10


def test_tuning_ranks_and_reports_follow_the_error(tmp_path):
    matrix = {"aggregator": ["fedavg", "median"], "attack": ["none", {"name": "sign_flip", "scale": 1e12}]}
    results = fljax.run(STUDY, tmp_path, matrix=matrix, tune={"clients.lr": [1e-5, 0.1]})
    assert results.tuning.set_index("aggregator")["value"]["median"] == 0.1 and "val_rmse" in results.tuning
    folder = results.report().parent
    worst = pd.read_csv(folder / "tables/worst_case.csv")
    assert list(worst["aggregator"]) == ["median", "fedavg"] and worst["mean"][0] > 0.5 and worst["mean"][1] == 0
    assert "R²" in repr(results) and (folder / "tables/metric_rmse.tex").exists()
    texts = [path.read_text("utf-8") for path in folder.glob("tables/*.md")]
    assert not [text for text in texts if re.search("[Aa]ccura", text)]
    assert results.figure("learning").axes[0].get_ylabel() == "R² (%)"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attack": "label_flip"}, "label_flip needs classes"),
        ({"aggregator": "fedpareto"}, "fedpareto needs classes"),
        ({"clients": {"algorithm": "ditto"}}, "personal accuracy needs classes"),
        ({"dataset.label": "zone"}, "'zone' holds text"),
        ({"dataset.task": "classification"}, "set dataset.task to regression"),
        ({"dataset": {"name": "fashion_mnist_small", "task": "regression"}}, "task has no effect"),
    ],
)
def test_refusals(changes, message, tmp_path):
    with pytest.raises(fljax.InputError, match=message):
        fljax.run(STUDY, tmp_path, **changes)
