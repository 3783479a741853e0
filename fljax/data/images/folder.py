"""Datasets in a folder of class folders."""

import contextlib
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fljax.data.base import Dataset, with_validation
from fljax.data.downloads import reading
from fljax.data.images.files import SUFFIXES, UNREAD_SUFFIXES, read_images
from fljax.data.images.splits import find_splits, is_wrapper
from fljax.data.labels import listing
from fljax.errors import InputError

_CLUTTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r")
_ANNOTATIONS, _BOXES = "val_annotations.txt", "_boxes.txt"
"""Tiny-ImageNet's labels of its validation images, and the end of the name of each class's bounding boxes."""


def read_folder(folder: Path, image_size: int | None) -> Dataset:
    """The images in `folder/CLASS/`, or in `folder/train/CLASS/` and `folder/test/CLASS/` under any usual names."""
    with _readable():
        tops = _parts(folder)
    validation = {"val": tops.pop("val")} if "val" in tops else {}
    arrays = _arrays(folder, tops, image_size)

    def read_validation() -> dict[str, Any]:
        return _arrays(folder, validation, image_size, arrays["x_train"]) if validation else {}

    return with_validation(arrays, read_validation, _text(folder.resolve()))


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None


def _arrays(
    folder: Path, tops: dict[str, Path], image_size: int | None, like: np.ndarray | None = None
) -> dict[str, Any]:
    """`x_PART` and `y_PART` of each part's folder."""
    skipped: list[Path] = []
    with _readable():
        parts = {part: _labelled(top, skipped) for part, top in tops.items()}
    if unread := [path.relative_to(folder) for path in skipped if not path.name.endswith(_BOXES)]:
        names = listing(unread, 5)
        warnings.warn(f"Left out of {folder}, as they are not images in a class folder: {names}.", stacklevel=2)
    files = {part: [(path, str(path)) for path in labelled] for part, labelled in parts.items()}
    labels = {f"y_{part}": list(labelled.values()) for part, labelled in parts.items()}
    return read_images(files, image_size, like) | labels


def _text(path: Path) -> str:
    """A file's name as it reads on any system: macOS stores accents decomposed, and old archives in other encodings."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="backslashreplace"))


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    return sorted((entry for entry in entries if entry.name.lower() not in _CLUTTER), key=_text)


def _folders(folder: Path) -> dict[str, Path]:
    return {_text(entry): entry for entry in _entries(folder) if entry.is_dir()}


def _splits(folder: Path) -> dict[str, list[str]]:
    return find_splits({name: _folders(_unwrapped(inner)).keys() for name, inner in _folders(folder).items()})


def _unwrapped(top: Path, classes: Container[str] = ()) -> Path:
    """The folder inside `top` that only wraps its content, as archives often do; or else `top`."""
    inner = _folders(top)
    if len(inner) == 1:
        [(name, only)] = inner.items()
        if name not in classes and (is_wrapper(name) or name == _text(top)) and (classes or _folders(only)):
            return only
    return top


def _parts(folder: Path) -> dict[str, Path]:
    """The folders that hold the training classes and, if there are any, the labelled test and validation images."""
    inner, found = _folders(folder), _splits(folder)
    if not found:
        return {"train": folder}
    unclear = InputError(
        f"it has {listing(name for names in found.values() for name in names)}, but needs one train/ folder and at "
        "most one test/. Rename those that you mean, or, if these are classes, put them in a folder train/."
    )
    if len(found.get("train", ())) != 1:
        raise unclear
    used = [*found["train"]]
    parts = {"train": _unwrapped(inner[used[0]])}
    classes = _folders(parts["train"])
    for part in ("test", "val"):
        tops = {name: _test_images(inner[name], classes) for name in found.get(part, ())}
        labelled = {name: top for name, top in tops.items() if top}
        if "test" in parts:
            if len(labelled) == 1:
                [(name, parts["val"])] = labelled.items()
                used.append(name)
        elif len(labelled) > 1:
            raise unclear
        elif labelled:
            [(name, parts["test"])] = labelled.items()
            used.append(name)
            if part == "val":
                warnings.warn(
                    f"There is no labelled test/ folder, so {inner[name]} serves as the test set.", stacklevel=2
                )
        elif tops and classes:
            warnings.warn(
                f"{listing(inner[name] for name in tops)} has no class folders, and so no labels.", stacklevel=2
            )
    if unused := [name for name in inner if name not in used]:
        warnings.warn(f"These folders of {folder} are not used: {listing(unused)}.", stacklevel=2)
    return parts


def _test_images(top: Path, classes: Container[str]) -> Path | None:
    """Where a split's labelled images are, if it has any."""
    inside = _unwrapped(top, classes)
    if _folders(inside):
        return inside
    return top if (top / _ANNOTATIONS).is_file() else None


def _labelled(top: Path, skipped: list[Path]) -> dict[Path, str]:
    """Each image under `top` with its class. Other files are added to `skipped`."""
    if (top / _ANNOTATIONS).is_file() and _folders(top).keys() <= {"images"}:
        return _annotated(top, _images_in(top, [], ()))
    labelled: dict[Path, str] = {}
    classes = []
    for entry in _entries(top):
        if entry.is_dir() and (images := _images_in(entry, skipped, (top.resolve(),))):
            labelled |= dict.fromkeys(images, _text(entry))
            classes.append(entry)
        else:
            skipped.append(entry)
    if not classes:
        raise InputError(f"{top} has no class folders with images. Put each class's images in a folder of its name.")
    inner = {class_: _folders(class_).keys() for class_ in classes}
    if len(classes) == 1 and len(inner[classes[0]]) > 1:
        raise InputError(f"{top} holds only one folder. If the classes are inside it, name {classes[0]} instead.")
    nested = [class_ for class_, names in inner.items() if names - {"images"}]
    for class_ in nested:
        if {"train", "test"} <= _splits(class_).keys():
            raise InputError(f"{class_} has train/ and test/ inside it. Arrange them as train/CLASS and test/CLASS.")
    if nested:
        note = f"Images in folders inside these classes count as that class: {listing(map(_text, nested))}."
        repeated = Counter(name for class_ in nested for name in inner[class_])
        if len(shared := [name for name, count in repeated.items() if count > 1]) > 1:
            note += f" If they are splits, and the classes are {listing(shared)}, rename them to train/ and test/."
        warnings.warn(note, stacklevel=2)
    return labelled


def _annotated(top: Path, images: list[Path]) -> dict[Path, str]:
    """Tiny-ImageNet's validation images with their classes, in the order that class folders would give."""
    with reading(top / _ANNOTATIONS, "lines of a file name and its class"):
        rows = pd.read_csv(
            top / _ANNOTATIONS, sep=r"\s+", header=None, usecols=[0, 1], dtype=str, keep_default_na=False
        )
    classes = {_text(Path(file)): label for file, label in rows.to_numpy() if label}
    if unlabelled := [_text(image) for image in images if _text(image) not in classes]:
        raise InputError(
            f"{top / _ANNOTATIONS} gives no class for {listing(unlabelled)}. Add them, or remove the files."
        )
    if absent := sorted(classes.keys() - map(_text, images)):
        raise InputError(
            f"{top / _ANNOTATIONS} names images that are missing: {listing(absent)}. Restore or unlist them."
        )
    return {image: classes[_text(image)] for image in sorted(images, key=lambda image: classes[_text(image)])}


def _images_in(folder: Path, skipped: list[Path], above: tuple[Path, ...]) -> list[Path]:
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link to a folder that contains it. Remove the link.")
    images = []
    for entry in _entries(folder):
        if entry.is_dir():
            images += _images_in(entry, skipped, (*above, folder.resolve()))
        elif entry.suffix.lower() in SUFFIXES | UNREAD_SUFFIXES:
            images.append(entry)
        else:
            skipped.append(entry)
    return images
