import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fljax
from fljax.data import Dataset, DatasetInfo, resized
from fljax.errors import InputError
from tests.data.support import noise, noted

X, Y = noise(30, 8, 6, 3), np.arange(30, dtype=np.int32) % 3
NAMES = np.array(["ant", "bee", "élan"])


def both(x=X, y=Y, **settings):
    return Dataset(x[:24], y[:24], x[24:], y[24:], **settings)


def test_clean_arrays_pass_unchanged_and_without_a_note():
    data, notes = noted(both)
    assert not notes and fljax.Dataset is Dataset
    np.testing.assert_array_equal(data.x_train, X[:24], strict=True)
    np.testing.assert_array_equal(data.y_test, Y[24:], strict=True)
    assert data.info == DatasetInfo((8, 6, 3), 3, 24, 6, "shift")
    assert len({data, data, both()}) == 2


IMAGES = {
    "NCHW": (X.transpose(0, 3, 1, 2), ""),
    "float32 in [0, 1]": ((X / 255).astype(np.float32), ""),
    "float16 in [0, 1]": ((X / 255).astype(np.float16), ""),
    "float in 0..255": (X.astype(float), ""),
    "int64": (X.astype(np.int64), ""),
    "uint16 in 0..255": (X.astype(np.uint16), ""),
    "uint16": (X.astype(np.uint16) * 257, "16-bit"),
    "big-endian uint16": ((X.astype(np.uint16) * 257).astype(">u2"), "16-bit"),
    "Fortran order": (np.asfortranarray(X), ""),
    "lists": (X.tolist(), ""),
    "Pillow images": ([Image.fromarray(image) for image in X], ""),
    "a column of arrays": (pd.Series(list(X)), ""),
    "RGBA": (np.concatenate([X, np.full_like(X[..., :1], 255)], axis=3), "opacity"),
}
LABELS = {
    "from 1": (Y + 1, "1 → 0"),
    "with gaps": (Y * 5, "10 → 2"),
    "floats": (Y.astype(float), ""),
    "column": (Y[:, None], ""),
    "one-hot": (np.eye(3)[Y], ""),
    "names": (NAMES[Y], "'élan' → 2"),
    "bytes": (np.char.encode(NAMES[Y], "utf-8"), "'élan' → 2"),
    "pandas categories": (pd.Series(NAMES[Y], dtype="category"), "'ant' → 0"),
    "numbers as text": (np.array(["2", "9", "10"])[Y], "'10' → 2"),
    "composed and decomposed accents": ([*NAMES[Y[:-1]], "e\u0301lan"], "'élan' → 2"),
}


@pytest.mark.parametrize("variant", [*IMAGES, *LABELS])
def test_variants_give_the_clean_result(variant):
    given, note = (IMAGES | LABELS)[variant]
    data, notes = noted(both, **{"x" if variant in IMAGES else "y": given})
    assert data.digest == both().digest
    assert note in notes if note else not notes


def test_grey_and_boolean_images():
    np.testing.assert_array_equal(both(X[..., 0]).x_test, X[24:, ..., :1], strict=True)
    np.testing.assert_array_equal(both(X > 127).x_test, (X[24:] > 127) * 255)


def test_the_square_reading_settles_tiny_images():
    assert both(noise(30, 4, 4, 1)).input_shape == both(noise(30, 1, 4, 4)).input_shape == (4, 4, 1)


def test_class_names_keep_the_numbers_of_absent_classes():
    data = both(y=Y * 2, class_names=list("abcde"))
    assert (data.num_classes, data.y_train[:3].tolist()) == (5, [0, 2, 4])
    data, _ = noted(both, y=NAMES[Y], class_names=NAMES[::-1])
    assert data.y_train[:3].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(x=X / 127.5 - 1), "undo any normalisation"),
        (dict(x=X / 100), "black and white are unknown"),
        (dict(x=X.astype(int) * 4), "black and white are unknown"),
        (dict(x=np.where(X > 0, X, np.nan)), "NaN"),
        (dict(x=noise(30, 3, 8, 3)), "could be"),
        (dict(x=noise(30, 8, 8, 5)), "1, 3 or 4 channels"),
        (dict(x=[X[0], X[0, :4]] * 15), "differ in size"),
        (dict(x=[*X[:24], *X[24:, :5]]), "x_test has"),
        (dict(x=["cat.png"] * 30), "pixel values"),
        (dict(x=X[:24]), "x_test is empty"),
        (dict(y=Y[:-1]), "6 images but y_test has 5"),
        (dict(y=Y / 2), "whole numbers"),
        (dict(y=np.where(Y, Y, np.nan)), "nan"),
        (dict(y=[None, *NAMES[Y[1:]]]), "missing"),
        (dict(y=Y - 1), "negative"),
        (dict(y=Y * 0), "only one class"),
        (dict(y=np.full((30, 3), 1 / 3)), "not one-hot"),
        (dict(y=[*Y[:24], *(Y[24:] + 1)]), "training set lacks: 3"),
        (dict(y=[*Y[:24], *NAMES[Y[24:]]]), "text and the other numbers"),
        (dict(class_names=["a", "b"]), "not among the classes"),
        (dict(client_ids=range(30)), "30 entries for 24"),
        (dict(augmentation="crops"), "Did you mean 'crop'"),
    ],
)
def test_ambiguous_or_bad_arrays_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        both(**settings)


def test_a_missing_test_set_is_held_out_by_class_with_its_clients():
    data, notes = noted(Dataset, X, Y, client_ids=NAMES[Y])
    assert "6 of the 30 images are held out" in notes
    assert np.bincount(data.y_test).tolist() == [2, 2, 2]
    pairs = zip([*data.x_train, *data.x_test], [*data.y_train, *data.y_test], strict=True)
    assert sorted((x.tobytes(), y) for x, y in pairs) == sorted((x.tobytes(), y) for x, y in zip(X, Y, strict=True))
    np.testing.assert_array_equal(data.client_ids, data.y_train, strict=True)
    assert noted(Dataset, X, Y, client_ids=Y)[0].digest == data.digest


def test_statistics_are_the_training_sets_and_a_constant_channel_has_deviation_one():
    x = X.copy()
    x[..., 2] = 77
    data = both(x)
    np.testing.assert_allclose(data.mean, (x[:24] / 255).mean(axis=(0, 1, 2)), rtol=1e-6)
    np.testing.assert_allclose(data.std, [*(x[:24, ..., :2] / 255).std(axis=(0, 1, 2)), 1], rtol=1e-6)
    assert data.mean.dtype == data.std.dtype == np.float32


def test_the_digest_follows_content_and_not_names():
    assert both(name="other", class_names=NAMES).digest == both().digest
    edited = X.copy()
    edited[-1, 0, 0, 0] ^= 1
    others = [both(edited), both(y=Y[::-1]), both(client_ids=Y[:24]), both(X.reshape(30, 6, 8, 3)), both()]
    assert len({data.digest for data in others}) == len(others)


def test_later_edits_of_the_users_arrays_do_not_reach_the_dataset():
    x = X.copy()
    data = both(x)
    x[:] = 0
    assert data.digest == both().digest and not data.x_train.flags.writeable


def test_resizing_is_announced_and_renews_the_digest():
    data = both(np.broadcast_to(X[:, :1, :1], X.shape), client_ids=Y[:24])
    before = data.digest
    larger, notes = noted(resized, data, 12)
    assert "from 8 × 6 to 12 × 12" in notes and larger.digest != before == data.digest
    np.testing.assert_array_equal(larger.x_test, np.broadcast_to(X[24:, :1, :1], (6, 12, 12, 3)))
    assert resized(larger, 12) is larger
    with pytest.raises(InputError, match="from 1 to 1024"):
        resized(data, 100_000)
