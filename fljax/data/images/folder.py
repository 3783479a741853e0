"""Datasets in a folder of class folders."""

import os
import unicodedata
import warnings
from pathlib import Path

from fljax.data.base import Dataset
from fljax.data.images.files import SUFFIXES, read_images
from fljax.data.labels import listing
from fljax.errors import InputError

_CLUTTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r")
_PARTS = {"train": ("train", "training"), "test": ("test", "testing"), "val": ("val", "valid", "validation")}
_OTHER_IMAGES = (".heic", ".heif", ".jxl", ".jp2", ".dcm", ".svg", ".psd", ".dng", ".cr2", ".nef", ".tga", ".eps")


def read_folder(folder: Path, image_size: int | None) -> Dataset:
    """The images in `folder/CLASS/`, or in `folder/train/CLASS/` and `folder/test/CLASS/`."""
    skipped: list[Path] = []
    try:
        parts = {part: _labelled(top, skipped) for part, top in _parts(folder).items()}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    if skipped:
        names = listing((path.relative_to(folder) for path in skipped), 5)
        warnings.warn(f"Left out of {folder}, as they are not images in a class folder: {names}.", stacklevel=2)
    files = {part: [(path, str(path)) for path in labelled] for part, labelled in parts.items()}
    arrays = read_images(files, image_size) | {f"y_{part}": list(labelled.values()) for part, labelled in parts.items()}
    return Dataset(**arrays, name=_text(folder.resolve()))  # type: ignore[arg-type]


def _text(path: Path) -> str:
    """A file's name as it reads on any system: macOS stores accents decomposed, and old archives in other encodings."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="backslashreplace"))


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    return sorted((entry for entry in entries if entry.name.lower() not in _CLUTTER), key=_text)


def _parts(folder: Path) -> dict[str, Path]:
    """The folders that hold the training classes and, if there is one, the test classes."""
    inner = [entry for entry in _entries(folder) if entry.is_dir()]
    found = {part: [entry for entry in inner if entry.name.lower() in names] for part, names in _PARTS.items()}
    # `train` is also a vehicle: it is a class when it holds images itself, beside other classes.
    splits = [entry for entries in found.values() for entry in entries]
    if not splits or (len(splits) == 1 < len(inner) and not any(entry.is_dir() for entry in _entries(splits[0]))):
        return {"train": folder}
    if not found["train"] or any(len(entries) > 1 for entries in found.values()):
        raise InputError(f"it has {listing(map(_text, splits))}, but needs one train/ folder and at most one test/.")
    parts = {"train": found["train"][0]}
    if tests := found["test"] or found["val"]:
        parts["test"] = tests[0]
        if not found["test"]:
            warnings.warn(f"There is no test/ folder, so {tests[0]} serves as the test set.", stacklevel=2)
    if unused := [_text(entry) for entry in inner if entry not in parts.values()]:
        warnings.warn(f"These folders of {folder} are not used: {listing(unused)}.", stacklevel=2)
    return parts


def _labelled(top: Path, skipped: list[Path]) -> dict[Path, str]:
    """Each image under `top` with its class. Other files are added to `skipped`."""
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
    inner = {class_: [_text(entry) for entry in _entries(class_) if entry.is_dir()] for class_ in classes}
    if len(classes) == 1 and len(inner[classes[0]]) > 1:
        raise InputError(f"{top} holds only one folder. If the classes are inside it, name {classes[0]} instead.")
    for class_, names in inner.items():
        if {"train", "test"} <= {name.lower() for name in names}:
            raise InputError(f"{class_} has train/ and test/ inside it. Arrange them as train/CLASS and test/CLASS.")
    if nested := [_text(class_) for class_, names in inner.items() if names]:
        warnings.warn(f"Images in folders inside these classes count as that class: {listing(nested)}.", stacklevel=2)
    return labelled


def _images_in(folder: Path, skipped: list[Path], above: tuple[Path, ...]) -> list[Path]:
    if folder.resolve() in above:
        raise InputError(f"{folder} is a link to a folder that contains it. Remove the link.")
    images = []
    for entry in _entries(folder):
        if entry.is_dir():
            images += _images_in(entry, skipped, (*above, folder.resolve()))
        elif entry.suffix.lower() in _OTHER_IMAGES:
            raise InputError(f"cannot read the image {entry}: fljax has no reader of its format. Convert it to PNG.")
        elif entry.suffix.lower() not in SUFFIXES:
            skipped.append(entry)
        elif entry.is_file():
            images.append(entry)
        else:
            raise InputError(f"cannot read the image {entry}: it is a broken link, or no regular file. Remove it.")
    return images
