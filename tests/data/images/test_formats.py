import dataclasses
import gzip
import hashlib
import io
import pickle

import numpy as np
import pytest
import scipy.io

from fljax.data import describe_dataset, load_dataset
from fljax.data.images import cifar, idx
from fljax.errors import InputError
from tests.data.support import (
    CIFAR10,
    CIFAR10_BATCHES,
    CIFAR_IMAGES,
    CIFAR_LABELS,
    cifar_records,
    encoded,
    noise,
    noted,
    tarred,
    write,
    zipped,
)


def assert_loads(name, root, images, labels):
    for _ in ("decoded", "from the cache"):
        data, notes = noted(load_dataset, name, root=root)
        np.testing.assert_array_equal(np.concatenate([data.x_train, data.x_test]), images)
        np.testing.assert_array_equal(np.concatenate([data.y_train, data.y_test]), labels)
        assert "not the published" in notes and "held out" not in notes
        assert (data.num_classes, data.augmentation) == dataclasses.astuple(describe_dataset(name))[1::3]


def under(folder, files):
    return {f"{folder}{name}": content for name, content in files.items()}


IDX_IMAGES = {"mnist": noise(4, 28, 28, 1), "fashion_mnist": noise(4, 28, 28, 1, seed=1)}
IDX_LABELS = {"mnist": [0, 9, 3, 3], "fashion_mnist": [1, 2, 4, 5]}


@pytest.fixture
def idx_files(monkeypatch):
    """Four-image editions of both IDX datasets, whose hashes stand in for the published ones."""
    files = {}
    for name, x in IDX_IMAGES.items():
        images = [np.array([0x803, 2, 28, 28], ">u4").tobytes() + half.tobytes() for half in np.split(x, 2)]
        labels = [np.array([0x801, 2], ">u4").tobytes() + bytes(IDX_LABELS[name][n : n + 2]) for n in (0, 2)]
        contents = [images[0], labels[0], images[1], labels[1]]
        files[name] = dict(zip(idx.STEMS.values(), contents, strict=True))
        hashes = {key: hashlib.sha256(files[name][stem]).hexdigest() for key, stem in idx.STEMS.items()}
        monkeypatch.setitem(idx.CONTENTS, name, hashes)
    return files


@pytest.mark.parametrize("folder", ["", "FashionMNIST/raw/", "fashion-mnist/", "raw/"])
@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_layouts(folder, suffix, pack, idx_files, tmp_path):
    write(tmp_path, {f"{folder}{stem}{suffix}": pack(content) for stem, content in idx_files["fashion_mnist"].items()})
    assert_loads("fashion_mnist", tmp_path, IDX_IMAGES["fashion_mnist"], IDX_LABELS["fashion_mnist"])


def test_mnist_and_fashion_mnist_are_never_taken_for_each_other(idx_files, tmp_path, monkeypatch):
    root = write(tmp_path / "mnist", idx_files["fashion_mnist"])
    with pytest.raises(InputError, match="are fashion_mnist, not mnist"):
        load_dataset("mnist", root=root)
    monkeypatch.setenv("FLJAX_DATA_DIR", str(write(tmp_path / "data", idx_files["mnist"])))
    assert_loads("mnist", root, IDX_IMAGES["mnist"], IDX_LABELS["mnist"])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(lambda old: old[:-1] + b"\1", "not the published"), (lambda old: gzip.compress(old)[:-9], "cannot")],
)
def test_an_idx_file_edited_after_a_load_is_refused(edit, cause, idx_files, tmp_path):
    files = idx_files["mnist"]
    noted(load_dataset, "mnist", root=write(tmp_path, files))
    write(tmp_path, {"t10k-labels-idx1-ubyte": edit(files["t10k-labels-idx1-ubyte"])})
    with pytest.raises(InputError, match=cause) as refusal:
        load_dataset("mnist", root=tmp_path)
    assert "t10k-labels" in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "root"),
    [
        (CIFAR10, ""),
        (CIFAR10, "cifar-10-batches-bin"),
        (under("CIFAR-10/", CIFAR10), ""),
        ({"cifar-10-binary.tar.gz": tarred(CIFAR10)}, ""),
        ({"cifar-10-binary.tar.gz": tarred(CIFAR10)}, "cifar-10-binary.tar.gz"),
        ({"cifar-10-binary.tar": gzip.decompress(tarred(CIFAR10))}, ""),
    ],
)
def test_cifar10_layouts(files, root, tmp_path):
    assert_loads("cifar10", write(tmp_path, files) / root, CIFAR_IMAGES, CIFAR_LABELS)


def test_cifar100_takes_the_fine_label(tmp_path):
    records = cifar_records(CIFAR_IMAGES, CIFAR_LABELS, CIFAR_LABELS + 90)
    files = {"cifar-100-binary/train.bin": records[: 9 * 3074], "cifar-100-binary/test.bin": records[9 * 3074 :]}
    assert_loads("cifar100", write(tmp_path, files), CIFAR_IMAGES, CIFAR_LABELS + 90)


@pytest.mark.parametrize("packed", [False, True])
def test_pickles_are_opened_only_after_their_hash_matches(packed, tmp_path, monkeypatch):
    planes = CIFAR_IMAGES.transpose(0, 3, 1, 2).reshape(6, 2, 3072)
    batches = {
        batch: pickle.dumps({"data": planes[n], "labels": CIFAR_LABELS[2 * n : 2 * n + 2].tolist()}, protocol=2)
        for n, batch in enumerate(CIFAR10_BATCHES)
    }
    archive = tarred(under("cifar-10-batches-py/", batches))
    write(tmp_path, {"cifar-10-python.tar.gz": archive} if packed else under("cifar-10-batches-py/", batches))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="so it is not opened"):
        patch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("a pickle was opened"))
        load_dataset("cifar10", root=tmp_path)
    hashes = {batch: hashlib.md5(content).hexdigest() for batch, content in batches.items()}
    pinned = dataclasses.replace(cifar.VERSIONS["cifar10"], batches=hashes, python_md5=hashlib.md5(archive).hexdigest())
    monkeypatch.setitem(cifar.VERSIONS, "cifar10", pinned)
    assert_loads("cifar10", tmp_path, CIFAR_IMAGES, CIFAR_LABELS)


def mat(**variables):
    file = io.BytesIO()
    scipy.io.savemat(file, variables)
    return file.getvalue()


SVHN = {
    "train_32x32.mat": mat(X=np.stack(CIFAR_IMAGES[:3], axis=3), y=[[10], [1], [9]]),
    "test_32x32.mat": mat(X=np.stack(CIFAR_IMAGES[3:5], axis=3), y=[[2], [10]]),
}


def test_svhn_reads_ten_as_the_digit_zero(tmp_path):
    assert_loads("svhn", write(tmp_path, SVHN), CIFAR_IMAGES[:5], [0, 1, 9, 2, 0])


COLOURS = noise(5, 1, 1, 3)
SIGNS = [encoded(np.tile(colour, (25 + 9 * n, 40, 1)), "PPM") for n, colour in enumerate(COLOURS)]
TRAINING = {"00000/00000_00000.ppm": SIGNS[0], "00000/00000_00001.ppm": SIGNS[1], "00042/00000_00000.ppm": SIGNS[2]}
FINAL = under("GTSRB/Final_Training/Images/", TRAINING | {"00000/GT-00000.csv": b"", "00000/._1.ppm": b""})
TEST = under("GTSRB/Final_Test/Images/", {"00000.ppm": SIGNS[3], "00001.ppm": SIGNS[4]})
TRUTH = {"GT-final_test.csv": b"Filename;Width;ClassId\r\n00000.ppm;40;16\r\n00001.ppm;40;1\r\n"}
ARCHIVES = {
    "GTSRB_Final_Training_Images.zip": zipped(FINAL),
    "GTSRB_Final_Test_Images.zip": zipped(TEST),
    "GTSRB_Final_Test_GT.zip": zipped(TRUTH),
}


@pytest.mark.parametrize(
    ("files", "root"),
    [
        (ARCHIVES, ""),
        (ARCHIVES, "GTSRB_Final_Training_Images.zip"),
        (FINAL | TEST | TRUTH, ""),
        (FINAL | TEST | TRUTH, "GTSRB"),
        (under("gtsrb/", under("GTSRB/Training/", TRAINING) | TEST | TRUTH), ""),
    ],
)
def test_gtsrb_layouts(files, root, tmp_path):
    assert_loads("gtsrb", write(tmp_path, files) / root, np.tile(COLOURS, (1, 32, 32, 1)), [0, 0, 42, 16, 1])


def test_gtsrb_without_test_files_says_so_each_time(tmp_path):
    for _ in range(2):
        data, notes = noted(load_dataset, "gtsrb", root=write(tmp_path, FINAL))
        assert "no test files" in notes and "1 of the 3 images are held out" in notes
        assert (data.y_train.tolist(), data.y_test.tolist()) == ([0, 42], [0])


LAST_BATCH = "cifar-10-batches-bin/test_batch.bin"


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("cifar10", CIFAR10 | {LAST_BATCH: CIFAR10[LAST_BATCH][:-1]}, "test_batch.bin.*whole number"),
        ("cifar10", CIFAR10 | {LAST_BATCH: b"\x63" * 3073}, "labels 99 are not among"),
        ("cifar10", {LAST_BATCH: CIFAR10[LAST_BATCH]}, "data_batch_1.bin is missing"),
        ("cifar10", {"cifar-10-binary.tar.gz": tarred(CIFAR10)[:9000]}, "cannot read .*binary.tar.gz"),
        ("cifar10", {"cifar-10-binary.tar.gz": b"<html>"}, "no tar file"),
        ("cifar100", {"cifar-100-binary.tar.gz": tarred(CIFAR10)}, "it has no train.bin"),
        ("svhn", SVHN | {"test_32x32.mat": SVHN["test_32x32.mat"][:999]}, "cannot read .*test_32x32.mat"),
        ("svhn", SVHN | {"test_32x32.mat": b"<html>" * 9}, "cannot read .*test_32x32.mat"),
        ("svhn", SVHN | {"test_32x32.mat": mat(images=[1])}, "must hold X"),
        ("gtsrb", FINAL | TEST, "GTSRB_Final_Test_GT.zip"),
        ("gtsrb", FINAL | TEST | {"GT-final_test.csv": b"Filename;Width\n00000.ppm;3"}, "ClassId"),
        ("gtsrb", FINAL | TEST | TRUTH | {"GTSRB/Final_Test/Images/00001.ppm": b"P6"}, "00001.ppm"),
        ("gtsrb", ARCHIVES | {"GTSRB_Final_Test_Images.zip": zipped(dict([*TEST.items()][:1]))}, "00001.ppm"),
        ("gtsrb", ARCHIVES | {"GTSRB_Final_Test_GT.zip": b"PK"}, "cannot read .*GT.zip"),
    ],
)
def test_damaged_native_files_are_named(name, files, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        noted(load_dataset, name, root=write(tmp_path, files))


def test_real_mnist(real_data, monkeypatch):
    monkeypatch.setenv("FLJAX_DATA_DIR", str(real_data))
    data, notes = noted(load_dataset, "MNIST")
    assert (data.info, data.y_train[:5].tolist(), notes) == (describe_dataset("mnist"), [5, 0, 4, 1, 9], "")
    np.testing.assert_allclose([*data.mean, *data.std], [0.1307, 0.3081], atol=1e-4)


def test_debians_fashion_mnist(debian):
    data, notes = noted(load_dataset, "fashion_mnist", root=debian.parent)
    assert (data.info, notes) == (describe_dataset("fashion_mnist"), "")
    np.testing.assert_allclose([*data.mean, *data.std], [0.2860, 0.3530], atol=1e-4)
    with pytest.raises(InputError, match="are fashion_mnist, not mnist"):
        load_dataset("mnist", root=debian)


def test_real_gtsrb_images(real_data):
    data, notes = noted(load_dataset, "gtsrb", root=real_data / "gtsrb_sample.zip")
    assert (len(data.y_train), data.y_test.tolist()) == (86, list(range(43))) and "no test files" in notes
