import os
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from fljax.data import Dataset, describe_dataset, load_dataset
from fljax.data.images.files import MAX_PIXELS
from fljax.errors import InputError
from tests.data.support import encoded, noise, noted, write

RGB = noise(8, 6, 3)
GREY = np.repeat(RGB[..., :1], 3, axis=2)
WHITE, OPAQUE = np.full_like(RGB, 255), np.full((8, 6), 255, np.uint8)
PNG = encoded(RGB)
SPLIT = {"train/a/1.png": PNG, "train/b/1.png": PNG, "test/b/1.png": PNG}


def load(tmp_path, files, **settings):
    write(tmp_path / "my pictures", files)
    return noted(load_dataset, "my pictures", base=tmp_path, **settings)


def sideways(format, image=RGB, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(np.rot90(image), format, exif=exif, **options)


def palette(**options):
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(8, 6))
    image.putpalette(RGB.tobytes())
    return encoded(image, **options)


FIRST_WHITE = np.where(np.arange(48).reshape(8, 6, 1) == 0, 255, RGB)
VARIANTS = {
    "upper case.PNG": (PNG, RGB, ""),
    "wrong suffix.jpg": (PNG, RGB, ""),
    "a.bmp": (encoded(RGB, "BMP"), RGB, ""),
    "a.ppm": (encoded(RGB, "PPM"), RGB, ""),
    "a.webp": (encoded(RGB, "WEBP", lossless=True), RGB, ""),
    "cmyk.tif": (encoded(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB, ""),
    "grey.png": (encoded(RGB[..., 0]), GREY, "become RGB"),
    "one bit.png": (encoded(RGB[..., 0] > 127), (GREY > 127) * 255, "become RGB"),
    "opaque.png": (encoded(np.dstack([RGB, OPAQUE])), RGB, ""),
    "transparent.png": (encoded(np.dstack([RGB, OPAQUE * 0])), WHITE, "laid on white"),
    "ink in alpha.png": (encoded(np.dstack([OPAQUE * 0, 255 - RGB[..., 0]])), GREY, "laid on white"),
    "palette.png": (palette(), RGB, ""),
    "palette.gif": (encoded(Image.fromarray(RGB[..., 0]), "GIF"), GREY, "become RGB"),
    "palette with a hole.png": (palette(transparency=0), FIRST_WHITE, "laid on white"),
    "16-bit.png": (encoded(RGB[..., 0].astype(np.uint16) * 257), GREY, "0..65535"),
    "16-bit.tiff": (encoded((RGB[..., 0].astype(np.uint16) * 257).astype(">u2"), "TIFF"), GREY, "0..65535"),
    "16-bit.pgm": (encoded(RGB[..., 0].astype(np.uint16) * 257, "PPM"), GREY, "0..65535"),
    "float.tif": (encoded(RGB[..., 0].astype(np.float32) / 255, "TIFF"), GREY, "0..1 "),
    "sideways.png": (sideways("PNG"), RGB, "EXIF"),
    "sideways.tif": (sideways("TIFF"), RGB, "EXIF"),
    "frames.tif": (encoded(RGB, "TIFF", save_all=True, append_images=[Image.fromarray(WHITE)]), RGB, "several frames"),
    "larger.png": (encoded(np.full((20, 31, 3), 255, np.uint8)), WHITE, "1 of 4 images are resized to 8 × 6"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_image_variants_give_the_clean_pixels(name, tmp_path):
    content, expected, note = VARIANTS[name]
    data, notes = load(tmp_path, SPLIT | {f"test/a/{name}": content})
    np.testing.assert_array_equal(data.x_test, [expected, RGB])
    assert note in notes if note else "images" not in notes


@pytest.mark.parametrize("format", ["JPEG", "TIFF", "PNG"])
def test_a_folder_of_sideways_photographs_has_their_upright_size(format, tmp_path):
    data, _ = load(
        tmp_path, dict.fromkeys(SPLIT, sideways(format, RGB[..., 0], **{"JPEG": {"quality": 100}}.get(format, {})))
    )
    np.testing.assert_allclose(data.x_test[0].astype(int), RGB[..., :1], atol=3)


def test_class_folders_alone_are_split_and_clutter_is_ignored(tmp_path):
    names = ["cafe\u0301 noir", "thé", "train"]
    files = {
        f"{name}/n° {n}.png": encoded(noise(5, 5) // 9 + 100 * c) for c, name in enumerate(names) for n in range(5)
    }
    clutter = [".DS_Store", "thé/Thumbs.db", "thé/._n° 1.png", "__MACOSX/thé/1.png", ".ipynb_checkpoints/1.png"]
    data, notes = load(tmp_path, files | dict.fromkeys([*clutter, "thé/notes.txt"], b"junk"))
    assert (data.name, data.class_names, data.input_shape) == ("my pictures", ("café noir", "thé", "train"), (5, 5, 1))
    assert data.y_test.tolist() == [0, 1, 2] == (data.x_test[:, 0, 0, 0] // 100).tolist()
    assert "3 of the 15 images are held out" in notes and "class folder: thé/notes.txt." in notes
    assert noted(describe_dataset, str(tmp_path / "my pictures"))[0] == data.info


def test_classes_match_across_parts_by_name(tmp_path):
    data, notes = load(tmp_path, dict.fromkeys(["Train/a/1.png", "Train/é/x/1.png", "val/e\u0301/1.png"], PNG))
    assert data.y_test.tolist() == [1] and "serves as the test set" in notes and "count as that class: é" in notes


def test_numbered_classes_keep_their_numbers(tmp_path):
    data, notes = load(tmp_path, {f"{part}/{n}/1.png": PNG for part in ("train", "test", "val") for n in range(12)})
    assert data.class_names == tuple(map(str, range(12))) and "→" not in notes
    assert data.y_val.tolist() == data.y_test.tolist()


def test_sizes_with_no_majority(tmp_path):
    files = {name: encoded(noise(9 + n, 7)) for n, name in enumerate(SPLIT)}
    assert load(tmp_path, files)[0].input_shape == (32, 32, 1)
    assert load(tmp_path, files, image_size=10)[0].input_shape == (10, 10, 1)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (SPLIT | {"train/a/cut.png": PNG[:90]}, "cannot read the image .*cut.png"),
        (SPLIT | {"train/a/empty.jpg": b""}, "empty.jpg: it is no image"),
        (SPLIT | {"train/a/phone.HEIC": b"x"}, "phone.HEIC.*Convert it"),
        (SPLIT | {"train/a/hot.tif": encoded(np.full((8, 6), 900, np.float32), "TIFF")}, "hot.tif: its values"),
        (SPLIT | {"train/a/huge.pgm": b"P5 13000 13000 255 "}, f"huge.pgm has more than {MAX_PIXELS:,} pixels"),
        (SPLIT | {"train/a/vast.pgm": b"P5 99000 99000 255 "}, "vast.pgm has more than"),
        (SPLIT | {"test/c/1.png": PNG}, "training set lacks: 'c'"),
        (dict.fromkeys(SPLIT, b"P5 4000 3000 255 "), "Set dataset.image_size"),
        ({"1.png": PNG}, "no class folders"),
        ({"train/1.png": PNG, "test/1.png": PNG}, "train has no class folders"),
        ({"test/a/1.png": PNG, "test/b/1.png": PNG}, "needs one train/"),
        ({"train_images/1.png": PNG, "test_images/1.png": PNG}, "train_images has no class folders"),
        ({f"{part}/{c}/1.png": PNG for part in ("train1", "train2", "test") for c in "ab"}, "train1, train2"),
        ({f"{name}/{part}/1.png": PNG for name in "ab" for part in ("TrainSet", "TestSet")}, "train/CLASS"),
        (dict.fromkeys(SPLIT, encoded(np.full((8, 6), 2.5, np.float32), "TIFF")), "black and white are unknown"),
        ({"outer/a/1.png": PNG, "outer/b/1.png": PNG}, "name .*outer instead"),
        ({f"{name}/{part}/1.png": PNG for name in "ab" for part in ("train", "test")}, "train/CLASS"),
        ({"a/1.png": PNG, "b/1.png": PNG}, "no class has two images"),
    ],
)
def test_bad_folders_are_explained(files, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, files)


@pytest.mark.parametrize(("target", "cause"), [("..", "link to a folder that contains it"), ("gone", "broken link")])
def test_bad_links_are_named(target, cause, tmp_path):
    os.symlink(target, write(tmp_path / "my pictures", SPLIT) / "train" / "a" / "link.png")
    with pytest.raises(InputError, match=cause):
        load(tmp_path, {})


def pets(*splits):
    shades = ((split, c, n) for split in splits for c in range(2) for n in range(5))
    return {
        f"{s}/{('cats', 'dogs')[c]}/{n}.png": encoded(noise(5, 5, seed=n + 9 * splits.index(s)) // 2 + c)
        for s, c, n in shades
    }


@pytest.mark.parametrize(
    "splits",
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "TESTING"),
        ("train_images", "val_images"),
        ("Train Data", "Test-Data"),
        ("petsTrain", "petsTest"),
        ("mnisttrain", "mnisttest"),
        ("train_aug", "public_test"),
        ("trainval", "test"),
        ("train", "test_set", "val"),
        ("train", "test", "train_extra"),
        ("train2017", "dev"),
        ("train/images", "test/images"),
        ("training_set",),
        ("pets_train",),
    ],
)
def test_splits_under_other_names_give_the_same_data(splits, tmp_path):
    clean = load(tmp_path / "clean", pets(*("train", "test")[: len(splits)]))[0]
    data = load(tmp_path, pets(*splits) | ({"seg_pred/seg_pred/1.png": PNG} if splits[1:] else {}))[0]
    assert (data.class_names, data.digest) == (("cats", "dogs"), clean.digest)


@pytest.mark.parametrize("inner", ["", "day/"])
@pytest.mark.parametrize("names", [("bullet_train", "oval", "test_tube"), ("contest", "devil", "strain")])
def test_classes_that_sound_like_splits_stay_classes(names, inner, tmp_path):
    assert load(tmp_path, {f"{name}/{inner}{n}.png": PNG for name in names for n in range(2)})[0].class_names == names


def test_splits_of_unknown_names_get_a_note(tmp_path):
    assert "If they are splits, and the classes are cats, dogs" in load(tmp_path, pets("entrenamiento", "prueba"))[1]


@pytest.mark.parametrize("inner", ["", "images/", "test/"])
def test_a_test_folder_without_labels_is_passed_over(inner, tmp_path):
    data, notes = load(tmp_path, pets("train") | {f"test/{inner}1.png": PNG})
    assert len(data.y_test) == 2 and "no labels" in notes and "held out" in notes


def test_tiny_imagenet_loads_as_it_unpacks(tmp_path):
    val = {"val_0.JPEG": "n02", "val_1.JPEG": "n01", "val_2.JPEG": "n02"}
    jpeg = {name: encoded(noise(8, 8, 3, seed=n), "JPEG") for n, name in enumerate([*val, "n01", "n02"])}
    files = {f"train/{c}/images/{c}_0.JPEG": jpeg[c] for c in ("n01", "n02")}
    clean = load(tmp_path / "clean", files | {f"test/{c}/{name}": jpeg[name] for name, c in val.items()})[0]
    lines = "".join(f"{name}\t{c}\t0\t1\t7\t7\r\n" for name, c in val.items())
    files |= {f"val/images/{name}": jpeg[name] for name in val} | {"val/val_annotations.txt": lines.encode("utf-8-sig")}
    files |= {"test/images/test_0.JPEG": jpeg["n01"], "train/n01/n01_boxes.txt": b"", "wnids.txt": b""}
    data, notes = load(tmp_path, files)
    assert data.digest == clean.digest and "boxes" not in notes and "count as that class" not in notes
    with pytest.raises(InputError, match=r"gives no class for val_9\.JPEG"):
        load(tmp_path, {"val/images/val_9.JPEG": jpeg["n01"]})


def deep_colour_png(rgb):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", rgb.shape[1], len(rgb), 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in rgb)
    return PNG[:8] + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("dtype", "format", "values"),
    [
        (np.uint16, "PNG", (1, 90, 255)),
        (np.uint16, "PNG", (200, 90, 40_000)),
        (np.uint16, "TIFF", (4095, 90, 200)),
        (np.uint16, "PPM", (1, 90, 200)),
        (np.uint16, "colour", (1, 90, 255)),
        (np.uint16, "colour", (100, 90, 257 * 99)),
        (np.int32, "TIFF", (1, 90, 200)),
        (np.float32, "TIFF", (0.1, 0.5, 1)),
        (np.float32, "TIFF", (0.9, 200.5, 90)),
    ],
)
def test_deep_files_load_as_their_values_do_in_an_array(dtype, format, values, tmp_path):
    arrays = np.stack([np.full((5, 6, 3) if format == "colour" else (5, 6), value, dtype) for value in values])
    contents = [deep_colour_png(array) if format == "colour" else encoded(array, format) for array in arrays]
    expected = noted(Dataset, arrays[:2], [0, 1], arrays[2:], [1])[0]
    assert load(tmp_path, dict(zip(SPLIT, contents, strict=True)))[0].digest == expected.digest


def test_all_damaged_images_are_counted_and_the_first_are_named(tmp_path):
    bad = {"train/a/cut.bmp": encoded(RGB, "BMP")[:90], "train/a/phone.heic": b"x"}
    with pytest.raises(InputError, match=r"(?s)25 of the 28 images.*cut\.bmp.*phone\.heic.*27\.png.*and 5 more$"):
        load(tmp_path, SPLIT | bad | {f"train/b/{n}.png": b"" for n in range(10, 33)})


def test_labels_in_two_unicode_forms_are_one_class():
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    for names in (None, [decomposed, "tea"]):
        labels = np.array([composed.encode(), decomposed.encode(), b"tea"]), np.array([decomposed], object)
        data = noted(Dataset, noise(3, 5, 5), labels[0], noise(1, 5, 5), labels[1], class_names=names)[0]
        assert (data.class_names, data.y_train.tolist(), data.y_test.tolist()) == ((composed, "tea"), [0, 0, 1], [0])
