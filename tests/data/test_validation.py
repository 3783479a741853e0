"""A validation part is read where given, and changes nothing else of a dataset."""

import numpy as np
import pytest

from fljax.data import Dataset, load_dataset
from fljax.errors import InputError
from tests.data.support import encoded, noise, noted, write

NAMES = np.array(["cat", "dog", "emu"])
ARRAYS = dict(x_train=noise(6, 8, 8), y_train=NAMES[[0, 1, 2] * 2], x_test=noise(3, 8, 8, seed=1), y_test=NAMES)
VALIDATION = dict(x_val=noise(2, 8, 8, seed=2), y_val=NAMES[[2, 1]])
FILES = {f"{part}/{name}/1.png": encoded(noise(8, 6, 3)) for part in ("train", "test") for name in "ab"}

pytestmark = pytest.mark.filterwarnings("ignore:Classes are numbered")


def npz(folder, image_size=None, **arrays):
    np.savez(folder / "own.npz", **ARRAYS, **arrays)
    return noted(load_dataset, "own.npz", base=folder, image_size=image_size)


def test_an_npz_and_arrays_give_the_same_validation_part_and_keep_their_digest(tmp_path):
    data, notes = npz(tmp_path, X_valid=VALIDATION["x_val"], valid_labels=VALIDATION["y_val"])
    assert data.y_val.tolist() == [2, 1] and "not used" not in notes
    np.testing.assert_array_equal(data.x_val[..., 0], VALIDATION["x_val"])
    live, without = Dataset(**ARRAYS, **VALIDATION), Dataset(**ARRAYS)
    assert data.digest == live.digest == without.digest
    assert data.val_digest == live.val_digest and without.val_digest is None


def test_resizing_reaches_the_validation_part(tmp_path):
    assert npz(tmp_path, image_size=4, **VALIDATION)[0].x_val.shape == (2, 4, 4, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y_val": np.array(["cat", "yak"])}, "'yak'"),
        ({"y_val": NAMES}, "2 images but y_val has 3"),
        ({"x_val": noise(2, 9, 9)}, "differ in"),
        ({"y_val": np.array([None, 1])}, "Python objects"),
    ],
)
def test_a_faulty_validation_part_of_a_file_gets_a_note(tmp_path, change, cause):
    data, notes = npz(tmp_path, **VALIDATION | change)
    assert data.x_val is None and "validation part of own is not used" in notes and cause in notes


def test_half_a_validation_part_is_refused():
    with pytest.raises(InputError, match="both x_val and y_val"):
        Dataset(**ARRAYS, x_val=VALIDATION["x_val"])


def test_a_validation_folder_takes_the_shape_of_the_training_images(tmp_path):
    without = load_dataset(write(tmp_path / "a", FILES))
    others = {f"valid/b/{number}.png": encoded(noise(12, 12)) for number in range(9)}
    data, notes = noted(load_dataset, write(tmp_path / "b", FILES | others))
    assert data.digest == without.digest and data.x_val.shape == (9, 8, 6, 3) and data.y_val.tolist() == [1] * 9
    assert "resized to 8 × 6" in notes
