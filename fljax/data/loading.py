"""From what a study calls its dataset to the data, or to a description of it."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fljax.data.base import DATASETS, Dataset, DatasetInfo, NamedDataset, require_images, resized
from fljax.data.federated import read_users
from fljax.data.forms import Form, Pixels
from fljax.data.hdf5 import hdf5_users
from fljax.data.images.folder import read_folder
from fljax.data.images.idx import read_idx_files
from fljax.data.images.pixels import check_image_size
from fljax.data.images.tfds import read_tfds
from fljax.data.labels import listing
from fljax.data.layouts import TABULAR, Layout, layout_of, stem
from fljax.data.leaf import leaf_users
from fljax.data.npz import npz_users, read_npz
from fljax.data.reading import InMemory, Reading
from fljax.data.tables import Columns
from fljax.data.tables.reading import read_table
from fljax.data.text import Tokens
from fljax.errors import InputError, suggest
from fljax.registry import Component

Source = NamedDataset | InMemory | Path | str
"""A string is the name of a TensorFlow dataset."""
BY_USER = {"leaf": leaf_users, "hdf5": hdf5_users, "npz": npz_users}
TFDS_PREFIX = "tfds:"
FORMS: dict[str, type[Form]] = {form.kind: form for form in (Pixels, Columns, Tokens)}


def load_dataset(
    name: Any,
    *,
    root: Path | None = None,
    image_size: int | None = None,
    base: Path = Path("."),
    plugins: Iterable[Component] = (),
    like: Form | None = None,
    **keys: object,
) -> Dataset:
    """Load a dataset.

    Args:
        name: A registered name, `tfds:NAME`, the path of a file or a folder, a DataFrame, or a Hugging Face
            `Dataset` or `DatasetDict`. A registered name wins over a folder of that name, so write `./mnist`.
        root: The folder that holds a named dataset's files.
        image_size: The side of the square that images are resized to.
        base: The folder that relative paths start from.
        plugins: Components of the study's plugin files.
        like: The `form` of another table or text, to encode this one with its categories or vocabulary.
        **keys: How a table or text is read: `label`, `text`, `client` and the other keys of a study's `dataset`.
    """
    check_image_size(image_size)
    return _load(_find(name, base, plugins), root, image_size, base, _reading(keys, base).encoding_as(like))


def describe_dataset(
    name: Any,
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
    source, reading = _find(name, base, plugins), _reading(keys, base)
    if not isinstance(source, NamedDataset) or source.describe is None:
        return _load(source, root, image_size, base, reading).info
    _refuse_idle_keys(source, reading)
    info = source.describe(reading)
    if image_size is None:
        return info
    require_images(info, source.name, "image_size")
    return dataclasses.replace(info, input_shape=(image_size, image_size, info.input_shape[2]))


def _reading(keys: Mapping[str, Any], base: Path) -> Reading:
    """The keys, with their files' paths made absolute."""
    for unknown in keys.keys() - Reading.model_fields.keys():
        raise InputError(f"unknown key '{unknown}'. {suggest(unknown, Reading.model_fields)}")
    try:
        reading = Reading.model_validate(as_written(keys))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{problem['loc'][0]}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."
        ) from None
    files = {key: Path(os.path.abspath(base / os.path.expanduser(keys[key]))) for key in file_keys(keys)}
    return reading.model_copy(update=files)


def as_written(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys as `Reading` takes them. A column that is named by a number, as without a header, is named by text."""

    def named(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(named, value))
        return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value

    columns = ("label", "text", "client", "drop", "keep", "categorical", "missing")
    plain = {key: list(value) if isinstance(value, tuple) else InMemory.around(value) for key, value in keys.items()}
    return {key: named(value) if key in columns else value for key, value in plain.items()}


def file_keys(keys: Mapping[str, object]) -> list[str]:
    """Those of a reading's keys that name a file."""
    tokenizer = keys.get("tokenizer")
    own_tokenizer = isinstance(tokenizer, Path) or str(tokenizer).lower().endswith(".json")
    return ["test"] * isinstance(keys.get("test"), str | Path) + ["tokenizer"] * own_tokenizer


def _layout(path: Path) -> Layout | None:
    try:
        return layout_of(path)
    except (InputError, OSError):  # loading it says so
        return None


def is_table(source: Source) -> bool:
    """Whether `label` names a column."""
    layout = _layout(source) if isinstance(source, Path) else None
    return isinstance(source, InMemory) or bool(layout and layout.format in TABULAR)


def takes_keys(source: Source) -> bool:
    """Whether a dataset is read as the keys of a `Reading` say."""
    if isinstance(source, Path):
        layout = _layout(source)
        return bool(layout and layout.format not in ("images", "idx") and not _is_whole(source, layout))
    return isinstance(source, InMemory) or (isinstance(source, NamedDataset) and "reading" in source.needs)


def _is_whole(path: Path, layout: Layout) -> bool:
    """An .npz is a whole dataset, and in a folder one client's share."""
    return layout.format == "npz" and not os.path.isdir(path)


def _refuse_idle_keys(source: Source, reading: Reading) -> None:
    if not takes_keys(source):
        reading.allow(source if isinstance(source, str) else source.name)


def stored_info(notes: Mapping[str, Any]) -> DatasetInfo:
    """What a dataset's `notes()` say of its examples and its classes."""
    form = FORMS[notes.get("kind", Pixels.kind)].from_notes(notes)
    shape = tuple(notes.get("input_shape") or notes["image_shape"])
    return DatasetInfo(shape, len(notes["class_names"]), 0, 0, next_token=notes.get("next_token", False), form=form)


def _find(given: object, base: Path, plugins: Iterable[Component]) -> Source:
    """A registered dataset, a path that exists, or the name of a TensorFlow dataset."""
    if isinstance(given := InMemory.around(given), InMemory):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"a dataset is a name, a path or a DataFrame, and no {type(given).__name__}. Arrays go to fljax.Dataset."
        )
    name = str(given)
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


def _load(source: Source, root: Path | None, image_size: int | None, base: Path, reading: Reading) -> Dataset:
    root = None if root is None else Path(base, os.path.expanduser(root))
    if isinstance(source, Path | InMemory):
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


def _read(path: Path | InMemory, image_size: int | None, reading: Reading) -> Dataset:
    if isinstance(path, InMemory):
        return read_table(path, reading, image_size)
    try:
        layout = layout_of(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    if layout is None:
        raise InputError(
            "a dataset is a table (separated values, JSON Lines or Parquet), LEAF's JSON, HDF5, an .npz file, or a "
            "folder of those, of IDX files or of images. If this is an archive, extract it. Whatever pandas reads is a "
            "dataset as a DataFrame."
        )
    if layout.unused:
        warnings.warn(
            f"These files of {path} are not read: {listing(file.name for file in layout.unused)}.", stacklevel=2
        )
    if layout.format in TABULAR:
        return read_table(path, reading, image_size)
    if layout.format == "images":
        reading.allow(f"{path.name}, which holds no table and is read as a folder of images")
        return read_folder(path, image_size)
    _refuse_idle_keys(path, reading)
    if layout.format == "idx":
        return Dataset(**read_idx_files(layout.parts), name=stem(path), published=True)  # type: ignore[arg-type]
    if _is_whole(path, layout):
        return read_npz(path)
    return read_users(layout.parts | _test_files(layout, reading), BY_USER[layout.format], stem(path), reading)


def _test_files(layout: Layout, reading: Reading) -> dict[str, list[Path]]:
    if reading.test is None:
        return {}
    if "test" in layout.parts:
        raise InputError("it has a test set of its own. Remove dataset.test.")
    own = _layout(reading.test) if isinstance(reading.test, Path) and reading.test.exists() else None
    if not own or own.format != layout.format:
        raise InputError(f"the test set {reading.test} must be a file or a folder in the training set's format.")
    return {"test": own.parts["train"]}
