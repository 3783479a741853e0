import json

import chex
import numpy as np
import pytest

from fljax.data import load_dataset
from fljax.data.layouts import layout_of
from fljax.errors import InputError
from tests.data.support import noise, noted, write


def leaf(**users):
    """A file's content, given each user's x and y."""
    content = {"users": list(users), "num_samples": [len(y) for _, y in users.values()]}
    return json.dumps(content | {"user_data": {name: {"x": x, "y": y} for name, (x, y) in users.items()}}).encode()


def read(folder, files, inner="", **keys):
    return noted(lambda: load_dataset(write(folder, files) / inner, **keys))[0]


ROWS = np.random.default_rng(0).normal(size=(10, 12)).tolist(), [0, 1] * 5


def test_synthetic_rows_are_a_table_whose_users_are_its_clients(tmp_path):
    one = read(tmp_path, {"all.json": leaf(b=ROWS, c=([], []), a=(ROWS[0][:1], [1]))}, "all.json")
    assert (one.form.kind, one.input_shape, one.federated) == ("tables", (12,), True)
    assert np.bincount(one.client_ids).tolist() == [1, 10 - len(one.y_test)]
    assert one.form.encode(np.float32(ROWS[0][:1])).tolist() == one.x_train[:1].tolist()
    files = {"data/all_data/0.json": leaf(b=ROWS), "data/all_data/1.json": leaf(a=(ROWS[0][:1], [1])), "README.md": b""}
    assert read(tmp_path / "parts", files).digest == one.digest
    quoted = np.array(ROWS[0]).astype(str).tolist()
    assert read(tmp_path / "quoted", {"0.json": leaf(b=(quoted, ROWS[1]), a=(quoted[:1], [1]))}).digest == one.digest


@pytest.mark.parametrize("names", [("train/a.json", "test/a.json"), ("train.json", "test.json")])
def test_femnist(tmp_path, names):
    images = noise(5, 28, 28, 1)
    x = (images.reshape(5, -1) / 255).tolist()
    data = read(tmp_path, {names[0]: leaf(f1=(x[:2], [3, 40]), f2=(x[2:4], [3, 7])), names[1]: leaf(f1=(x[4:], [61]))})
    chex.assert_trees_all_equal((data.x_train, data.x_test), (images[:4], images[4:]))
    assert (data.num_classes, data.y_train.tolist(), data.y_test.tolist()) == (62, [3, 40, 3, 7], [61])
    assert data.client_ids.tolist() == [0, 0, 1, 1] and data.federated


def test_shakespeare_scores_only_the_character_after_each_line(tmp_path):
    files = {
        "train/a.json": leaf(lear=([" to be", "to be "], [" ", "o"])),
        "test/a.json": leaf(lear=(["be to "], ["b"])),
    }
    data = read(tmp_path, files)
    assert data.show(data.x_train) == [" to be", "to be "] and (data.y_train[:, :-1] == -1).all()
    assert data.show(data.y_train) + data.show(data.y_test) == [" ", "o", "b"]


def test_sent140(tmp_path):
    tweets = [["1", "Mon Apr 06", "NO_QUERY", "ann", text, "training"] for text in ("So happy!", "so sad", "sad")]
    write(tmp_path, {"held.json": leaf(ann=(tweets[2:], [0]))})
    data = read(tmp_path, {"a.json": leaf(ann=(tweets[:2], [1, 0]))}, "a.json", test=tmp_path / "held.json")
    assert data.show(data.x_train) == ["so happy !", "so sad"] and data.y_train.tolist() == [1, 0]


@pytest.mark.parametrize("names", [("cat/1.png", "meta.json"), ("train/cat/1.png", "train/meta.json"), ("a.png",)])
def test_a_folder_of_images_is_not_leaf(tmp_path, names):
    assert layout_of(write(tmp_path, dict.fromkeys(names, b"{}"))).format == "images"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (leaf(a=ROWS)[:99], "a.json cannot be read as JSON"),
        (b"[1, 2]", "not in LEAF's format"),
        (b'{"users": ["a"], "user_data": {}}', "lists the user 'a'"),
        (leaf(), "no user has"),
        (leaf(a=(ROWS[0], [0])), "the user 'a' must have lists x and y of one length"),
        (leaf(a=([[1, 2], [3]], [0, 1])), "the user 'a' has an x that is not"),
        (leaf(a=([[1, None]], [0])), "the user 'a' has an x that is not"),
        (leaf(a=(["000001.jpg"], [0])), "the user 'a' has an x that is not"),
        (leaf(a=([[1]], [None])), "label in y that is missing"),
        (leaf(a=ROWS, b=([[1, 2]], [0])), "'a' has rows of 12 numbers and 'b' has rows of 2"),
    ],
    ids=range(10),
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"a.json": content})
