"""From what a study calls its dataset to the data, or to a description of it."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fljax.data.base import DATASETS, Dataset, DatasetInfo, NamedDataset, resized
from fljax.data.forms import Form, Pixels
from fljax.data.images.folder import read_folder
from fljax.data.images.pixels import check_image_size
from fljax.data.images.tfds import read_tfds
from fljax.data.npz import read_npz
from fljax.errors import InputError, suggest
from fljax.registry import Component

TFDS_PREFIX = "tfds:"
FORMS: dict[str, type[Form]] = {form.kind: form for form in (Pixels,)}


def load_dataset(
    name: str,
    *,
    root: Path | None = None,
    image_size: int | None = None,
    base: Path = Path("."),
    plugins: Iterable[Component] = (),
) -> Dataset:
    """Load a dataset.

    Args:
        name: A registered name, `tfds:NAME`, or the path of an .npz file or a folder of images. A registered name wins
            over a folder of that name; write `./mnist` for the folder.
        root: The folder that holds a named dataset's files.
        image_size: The side of the square that images are resized to.
        base: The folder that relative paths start from.
        plugins: Components of the study's plugin files.
    """
    check_image_size(image_size)
    return _load(_find(str(name), base, plugins), root, image_size, base)


def describe_dataset(
    name: str,
    *,
    root: Path | None = None,
    image_size: int | None = None,
    base: Path = Path("."),
    plugins: Iterable[Component] = (),
) -> DatasetInfo:
    """Describe what `load_dataset` would load. A built-in dataset needs no files for this; others are loaded.

    Args:
        name: A registered name, `tfds:NAME`, or the path of an .npz file or a folder of images.
        root: The folder that holds a named dataset's files.
        image_size: The side of the square that images are resized to.
        base: The folder that relative paths start from.
        plugins: Components of the study's plugin files.
    """
    check_image_size(image_size)
    source = _find(str(name), base, plugins)
    if not isinstance(source, NamedDataset) or source.info is None:
        return _load(source, root, image_size, base).info
    if image_size is None:
        return source.info
    return dataclasses.replace(source.info, image_shape=(image_size, image_size, source.info.image_shape[2]))


def stored_info(notes: Mapping[str, Any]) -> DatasetInfo:
    """What a dataset's `notes()` say of its examples and its classes."""
    form = FORMS[notes.get("kind", Pixels.kind)].from_notes(notes)
    shape = tuple(notes.get("input_shape") or notes["image_shape"])
    return DatasetInfo(shape, len(notes["class_names"]), 0, 0, next_token=notes.get("next_token", False), form=form)


def _find(name: str, base: Path, plugins: Iterable[Component]) -> NamedDataset | Path | str:
    """A registered dataset, a path that exists, or the name of a TensorFlow dataset."""
    if name.lower().startswith(TFDS_PREFIX):
        return name[len(TFDS_PREFIX) :].strip()
    path = base / os.path.expanduser(name)
    try:
        return DATASETS.find(name, [plugin for plugin in plugins if isinstance(plugin, NamedDataset)])
    except InputError:
        if name.strip() and os.path.exists(path):
            return path
        if Path(name).name == name and not path.suffix:
            raise
    nearby = [entry.name for entry in path.parent.glob("*")] if os.path.isdir(path.parent) else []
    hint = suggest(path.name, nearby)
    raise InputError(f"the dataset {path} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")


def _load(source: NamedDataset | Path | str, root: Path | None, image_size: int | None, base: Path) -> Dataset:
    root = None if root is None else Path(base, os.path.expanduser(root))
    if isinstance(source, NamedDataset):
        return resized(source(root=root), image_size)
    if isinstance(source, str):
        return read_tfds(source, root, image_size)
    if root:
        warnings.warn(f"dataset.root has no effect on {source}: it is for datasets that have a name.", stacklevel=2)
    try:
        if source.is_dir():
            return read_folder(source, image_size)
        if source.suffix.lower() != ".npz":
            raise InputError("a dataset is an .npz file or a folder of images. If this is an archive, extract it.")
        return resized(read_npz(source), image_size)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
