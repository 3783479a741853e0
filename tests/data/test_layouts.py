"""The same examples, in each form in which they may come."""

import gzip
import json
import struct
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse

from fljax.data import Dataset, load_dataset
from fljax.errors import InputError
from tests.data.support import noise
from tests.data.tables.support import patients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRAIN, TEST = patients(), patients(30, seed=1)
IMAGES, LABELS = noise(40, 6, 6, 1), np.arange(40, dtype=np.uint8) % 2


def digest(source, **keys):
    return load_dataset(source, **{"label": "outcome", **keys}).digest


def saved(folder, **tables):
    for name, table in tables.items():
        (folder / name).parent.mkdir(exist_ok=True)
        table.to_csv(folder / f"{name}.csv", index=False)
    return folder


class Arrow:
    """As much of a Hugging Face `Dataset` as fljax asks for."""

    def __init__(self, frame, **features):
        self.frame, self.features = frame, features

    @property
    def column_names(self):
        return list(self.frame)

    def to_pandas(self):
        return self.frame


def test_a_table_in_memory_is_its_file(tmp_path):
    saved(tmp_path, rows=TRAIN)
    TRAIN.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    TRAIN.to_json(tmp_path / "rows.json", orient="records")
    files = [tmp_path / name for name in ("rows.csv", "rows.jsonl", "rows.json")]
    assert len({digest(source) for source in (TRAIN, Arrow(TRAIN), *files)}) == 1


def test_parts_are_found_by_their_names(tmp_path):
    whole = digest(TRAIN, test=TEST)
    assert digest({"train": Arrow(TRAIN), "test": Arrow(TEST)}) == whole
    assert digest({"train": Arrow(TRAIN), "test": Arrow(TEST), "unsupervised": Arrow(TEST)}) == whole
    shards = {"data/train-00000-of-00002": TRAIN[:25], "data/train-00001-of-00002": TRAIN[25:], "data/Test": TEST}
    (tmp_path / "README.md").write_text("About these rows.")
    assert digest(saved(tmp_path, **shards)) == whole


def test_class_names_and_the_usual_columns_come_from_hugging_face():
    rows = pd.DataFrame({"text": [f"word{n % 2} and {n}" for n in range(20)], "label": [0, 1] * 10})
    data = load_dataset(Arrow(rows, label=SimpleNamespace(names=["bad", "good"])))
    assert data.class_names == ("bad", "good") and data.form.kind == "text"


def test_each_table_of_a_folder_is_a_client(tmp_path):
    data = load_dataset(saved(tmp_path, north=TRAIN[:40], south=TRAIN[40:], test=TEST), label="outcome")
    assert np.bincount(data.client_ids).tolist() == [40, 20] and len(data.x_test) == 30


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"train": TRAIN, "extra": TEST}, "extra.csv gives no part"),
        ({"test": TEST}, "no file for training"),
        ({"train_and_test": TRAIN}, "speaks of two parts"),
        ({"north": TRAIN, "south": TEST.drop(columns="age")}, "must have the same columns"),
    ],
)
def test_a_folder_that_is_unclear_is_refused(tmp_path, tables, cause):
    with pytest.raises(InputError, match=cause):
        digest(saved(tmp_path, **tables))


def test_several_text_columns_are_joined():
    rows = pd.DataFrame({"title": ["up", "down"] * 9, "body": [f"by {n}" for n in range(18)], "outcome": [0, 1] * 9})
    joined = rows.assign(body=rows["title"] + " " + rows["body"])
    assert digest(rows, text=["title", "body"]) == digest(joined, text="body")


def test_arrays_of_features_are_a_table():
    rows = np.random.default_rng(0).normal(50, 9, (40, 3))
    data = Dataset(rows, LABELS)
    assert data.form.kind == "tables" and data.digest == digest(pd.DataFrame(rows).assign(outcome=LABELS))
    assert Dataset(sparse.csr_array(rows), LABELS).digest == data.digest
    assert Dataset(np.column_stack([rows, np.arange(0, 400, 10)]), LABELS).digest == data.digest


@pytest.mark.parametrize(("source", "cause"), [(TRAIN[:0], "no rows"), (IMAGES, "Arrays go to fljax.Dataset")])
def test_what_is_no_table_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        digest(source)


def test_parquet_with_image_bytes(tmp_path):
    for number, image in enumerate(IMAGES):
        Image.fromarray(image[..., 0]).save(tmp_path / f"{number}.png")
    files = [{"bytes": (tmp_path / f"{number}.png").read_bytes(), "path": None} for number in range(40)]
    pd.DataFrame({"image": files, "outcome": LABELS}).to_parquet(tmp_path / "images.parquet")
    assert digest(tmp_path / "images.parquet") == Dataset(IMAGES, LABELS).digest


def test_a_folder_of_idx_files(tmp_path):
    for part, own in {"train": slice(30), "t10k": slice(30, None)}.items():
        for name, array in {"images-idx3": IMAGES[own, ..., 0], "labels-idx1": LABELS[own]}.items():
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    assert load_dataset(tmp_path).digest == Dataset(IMAGES[:30], LABELS[:30], IMAGES[30:], LABELS[30:]).digest


def test_hdf5_users_are_the_clients(tmp_path):
    for part, rows in {"train": np.arange(30), "test": np.arange(30, 40)}.items():
        with h5py.File(tmp_path / f"fed_{part}.h5", "w") as file:
            for user, own in enumerate(np.split(rows, 2)):
                file[f"examples/f{user}/pixels"] = IMAGES[own, ..., 0] / np.float32(255)
                file[f"examples/f{user}/label"] = LABELS[own]
    same = Dataset(IMAGES[:30], LABELS[:30], IMAGES[30:], LABELS[30:], client_ids=np.arange(30) // 15)
    assert load_dataset(tmp_path).digest == same.digest


def test_windows_of_one_text_are_split_by_position(tmp_path):
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 180))
    windows = {"x": [text[start : start + 80] for start in range(100)], "y": list(text[80:])}
    (tmp_path / "plays.json").write_text(
        json.dumps({"users": ["a"], "num_samples": [100], "user_data": {"a": windows}})
    )
    data = load_dataset(tmp_path / "plays.json")
    assert data.show(data.x_test) == windows["x"][80:]
