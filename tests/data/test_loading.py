import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fljax.data
from fljax.data import DATASETS, Dataset, DatasetInfo, dataset, describe_dataset, load_dataset
from fljax.errors import InputError
from tests.data.support import noise, noted

X, Y = noise(20, 6, 6, 3), np.arange(20) % 2
PARTS = (X[:16], Y[:16], X[16:], Y[16:])


def test_the_bundled_set_loads_under_any_spelling_as_described():
    data, notes = noted(load_dataset, "Fashion-MNIST small")
    assert (data.name, data.class_names[9], notes) == ("fashion_mnist_small", "Ankle boot", "")
    assert data.info == describe_dataset("fashion_mnist_small")
    assert set(np.bincount(data.y_train)) == {600} and set(np.bincount(data.y_test)) == {100}
    assert "Zalando" in (Path(fljax.data.__file__).parent / "bundled" / "NOTICE").read_text()


@pytest.mark.slow
def test_the_script_rebuilds_the_bundled_set(debian, tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "make_bundled.py"
    subprocess.run([sys.executable, script, "fashion_mnist_small", debian, "--out", tmp_path], check=True)
    assert load_dataset("fashion_mnist_small.npz", base=tmp_path).digest == load_dataset("fashion_mnist_small").digest


def test_built_in_sets_are_described_without_files():
    assert all(describe_dataset(source.name).num_train for source in DATASETS)
    assert describe_dataset("CIFAR-100", image_size=64) == DatasetInfo((64, 64, 3), 100, 50_000, 10_000, "crop_flip")


def test_a_plugins_dataset_is_one_function(tmp_path):
    def mine(*, root):
        assert root == tmp_path / "files"
        return Dataset(*PARTS)

    mine.__module__ = "fljax_plugin_test"
    settings = dict(root=Path("files"), base=tmp_path, plugins=[dataset(mine)])
    assert load_dataset("Mine", **settings).name == "mine"
    assert describe_dataset("mine", **settings) == DatasetInfo((6, 6, 3), 2, 16, 4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cifar1O", "Did you mean 'cifar10'"),
        ("", "unknown dataset"),
        ("x" * 5000, "unknown dataset"),
        ("mydata.npz", "does not exist. Did you mean 'my_data.npz'"),
        ("no/such/folder", "does not exist"),
        ("my_data.npz", "cannot be read as an .npz"),
        ("pictures.zip", "extract it"),
    ],
    ids=lambda text: text[:20],
)
def test_wrong_names_and_files_are_explained(name, cause, tmp_path):
    for file in ("my_data.npz", "pictures.zip"):
        (tmp_path / file).write_text("text")
    with pytest.raises(InputError, match=cause):
        load_dataset(name, base=tmp_path)


def saved(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return noted(load_dataset, "data.npz", base=folder)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_test Y_test",
        "trainX trainY testX testY",
        "train_images train_labels test_images test_labels",
        "train_data train_targets test_data test_targets",
        "x y x_val y_val",
    ],
)
def test_npz_key_spellings(keys, tmp_path):
    data, notes = saved(tmp_path, **dict(zip(keys.split(), PARTS, strict=True)))
    assert (data.digest, data.name) == (Dataset(*PARTS).digest, "data")
    assert "serves as the test set" in notes if "val" in keys else not notes


def test_npz_without_a_test_part_with_clients_and_an_extra_array(tmp_path):
    data, notes = saved(tmp_path, images=X, labels=Y, client_id=np.array(["ann", "bo"])[Y], weights=Y)
    assert "held out" in notes and "not used: weights" in notes
    np.testing.assert_array_equal(data.client_ids, data.y_train)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (dict(arr_0=X, arr_1=Y), r"no array for x_train or y_train among its keys \(arr_0, arr_1\)"),
        (dict(x=X, y=Y, x_test=X), "no array for y_test"),
        (dict(x=X, x_train=X, y=Y), "could mean the same"),
        (dict(x=X, y=Y.astype(object)), "'y' holds Python objects"),
        (dict(x=X, y=Y[1:]), "20 images but y_train has 19"),
    ],
)
def test_bad_npz_files_are_named(arrays, cause, tmp_path):
    with pytest.raises(InputError, match=f"data.npz: .*{cause}"):
        saved(tmp_path, **arrays)


def test_a_damaged_npz_is_refused(tmp_path):
    saved(tmp_path, x=X, y=Y)
    content = (tmp_path / "data.npz").read_bytes()
    for damaged in (content[:-100], content[:500] + bytes(8) + content[508:]):
        (tmp_path / "data.npz").write_bytes(damaged)
        with pytest.raises(InputError, match="cannot be read"):
            load_dataset("data.npz", base=tmp_path)


def test_real_cifar_images_in_an_npz(real_data):
    data = load_dataset("cifar10_small.npz", base=real_data)
    assert data.info == DatasetInfo((32, 32, 3), 10, 5000, 1000)
    np.testing.assert_allclose(data.mean, [0.4914, 0.4822, 0.4465], atol=0.005)


def test_tfds_without_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(InputError, match=r"pip install 'fljax\[tfds\]'"):
        load_dataset("tfds:mnist")
