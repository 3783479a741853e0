"""From what a study calls its dataset to the data, or to a description of it."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fljax.data.base import DATASETS, Dataset, DatasetInfo, NamedDataset, require_images, resized
from fljax.data.forms import Form, Pixels
from fljax.data.images.folder import read_folder
from fljax.data.images.pixels import check_image_size
from fljax.data.images.tfds import read_tfds
from fljax.data.leaf import is_leaf, read_leaf
from fljax.data.npz import read_npz
from fljax.data.reading import Reading
from fljax.data.tables import Columns, is_table, read_table
from fljax.data.text import Tokens
from fljax.errors import InputError, suggest
from fljax.registry import Component

TFDS_PREFIX = "tfds:"
FORMS: dict[str, type[Form]] = {form.kind: form for form in (Pixels, Columns, Tokens)}


def load_dataset(
    name: str,
    *,
    root: Path | None = None,
    image_size: int | None = None,
    base: Path = Path("."),
    plugins: Iterable[Component] = (),
    **keys: object,
) -> Dataset:
    """Load a dataset.

    Args:
        name: A registered name, `tfds:NAME`, or the path of a table, an .npz file, LEAF's JSON or a folder of images.
            A registered name wins over a folder of that name; write `./mnist` for the folder.
        root: The folder that holds a named dataset's files.
        image_size: The side of the square that images are resized to.
        base: The folder that relative paths start from.
        plugins: Components of the study's plugin files.
        **keys: How a table or text is read: `label`, `text`, `client` and the other keys of a study's `dataset`.
    """
    check_image_size(image_size)
    return _load(_find(str(name), base, plugins), root, image_size, base, _reading(keys, base))


def describe_dataset(
    name: str,
    *,
    root: Path | None = None,
    image_size: int | None = None,
    base: Path = Path("."),
    plugins: Iterable[Component] = (),
    **keys: object,
) -> DatasetInfo:
    """Describe what `load_dataset` would load. A built-in dataset needs no files for this; others are loaded.

    Args:
        name: A registered name, `tfds:NAME`, or a path, as for `load_dataset`.
        root: The folder that holds a named dataset's files.
        image_size: The side of the square that images are resized to.
        base: The folder that relative paths start from.
        plugins: Components of the study's plugin files.
        **keys: How a table or text is read: `label`, `text`, `client` and the other keys of a study's `dataset`.
    """
    check_image_size(image_size)
    source, reading = _find(str(name), base, plugins), _reading(keys, base)
    if not isinstance(source, NamedDataset) or source.describe is None:
        return _load(source, root, image_size, base, reading).info
    _refuse_idle_keys(source, reading)
    info = source.describe(reading)
    if image_size is None:
        return info
    require_images(info, source.name, "image_size")
    return dataclasses.replace(info, image_shape=(image_size, image_size, info.image_shape[2]))


def _reading(keys: Mapping[str, Any], base: Path) -> Reading:
    """The keys, with their files' paths made absolute."""
    for unknown in keys.keys() - Reading.model_fields.keys():
        raise InputError(f"unknown key '{unknown}'. {suggest(unknown, Reading.model_fields)}")
    try:
        reading = Reading.model_validate(
            {key: list(value) if isinstance(value, tuple) else value for key, value in keys.items()}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{problem['loc'][0]}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."
        ) from None
    files = {key: Path(os.path.abspath(base / os.path.expanduser(keys[key]))) for key in file_keys(keys)}
    return reading.model_copy(update=files)


def file_keys(keys: Mapping[str, object]) -> list[str]:
    """Those of a reading's keys that name a file."""
    tokenizer = keys.get("tokenizer")
    own_tokenizer = isinstance(tokenizer, Path) or str(tokenizer).lower().endswith(".json")
    return ["test"] * (keys.get("test") is not None) + ["tokenizer"] * own_tokenizer


def takes_keys(source: NamedDataset | Path | str) -> bool:
    """Whether a dataset is read as the keys of a `Reading` say."""
    if isinstance(source, Path):
        return (is_table(source) and not os.path.isdir(source)) or is_leaf(source)
    return isinstance(source, NamedDataset) and "reading" in source.needs


def _refuse_idle_keys(source: NamedDataset | Path | str, reading: Reading) -> None:
    if not takes_keys(source):
        reading.allow(source if isinstance(source, str) else source.name)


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


def _load(
    source: NamedDataset | Path | str, root: Path | None, image_size: int | None, base: Path, reading: Reading
) -> Dataset:
    root = None if root is None else Path(base, os.path.expanduser(root))
    if isinstance(source, Path):
        if root:
            warnings.warn(f"dataset.root has no effect on {source}: it is for datasets that have a name.", stacklevel=2)
        try:
            return resized(_read(source, image_size, reading), image_size)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    _refuse_idle_keys(source, reading)
    if isinstance(source, str):
        return read_tfds(source, root, image_size)
    return resized(source(root=root, reading=reading), image_size)


def _read(path: Path, image_size: int | None, reading: Reading) -> Dataset:
    if takes_keys(path):
        return read_leaf(path, reading) if is_leaf(path) else read_table(path, reading)
    if not path.is_dir() and path.suffix.lower() != ".npz":
        raise InputError(
            "a dataset is a table (CSV, TSV or Parquet), LEAF's JSON, an .npz file or a folder of images. If this is "
            "an archive, extract it; if a workbook, save its sheet as CSV."
        )
    _refuse_idle_keys(path, reading)
    return read_folder(path, image_size) if path.is_dir() else read_npz(path)
