"""A table's file as a dataset: which column is the label, the client or the text, and what the others are."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from fljax.data.base import Dataset
from fljax.data.examples import Examples, image_dataset, split
from fljax.data.labels import listing
from fljax.data.reading import Reading
from fljax.data.tables import cells
from fljax.data.tables.files import is_table, read_frame, stem
from fljax.data.tables.fitting import note_lookalikes, table_dataset
from fljax.data.text.corpus import TEXT, TEXT_KEYS, text_dataset
from fljax.errors import InputError

MANY_CLASSES = 20
"""With more than this, a label is suspected of being an amount."""

_KEYS = ("label", "client", "test", "encoding")


def read_table(path: Path, reading: Reading) -> Dataset:
    """A CSV, TSV or Parquet file as a dataset of rows, of text, or of images."""
    if reading.text is not None:
        reading.allow("text", *_KEYS, "text", *TEXT_KEYS)
    elif reading.image_shape:
        reading.allow("a table of pixels", *_KEYS, "drop", "image_shape")
    else:
        reading.allow("a table without dataset.text", *_KEYS, "drop", "categorical")
    roles = {role: name for role in ("label", "text", "client") if (name := getattr(reading, role)) is not None}
    categorical, dropped = (
        [keys] if isinstance(keys, str) else keys or [] for keys in (reading.categorical, reading.drop)
    )
    frame = read_frame(path, [*roles.values()], [*roles.values(), *categorical], reading.encoding)
    if not roles.keys() & {"label", "text"}:
        raise InputError(
            f"name the column of the classes, as in `dataset: {{name: {path.name}, label: {frame.columns[-1]}}}`. "
            f"The columns are {listing(frame, 30)}."
        )
    roles = {role: cells.find_column(name, frame) for role, name in roles.items()}
    categorical, dropped = ([cells.find_column(name, frame) for name in names] for names in (categorical, dropped))
    left_out = {name: f"the {role}" for role, name in roles.items()} | dict.fromkeys(dropped, "dropped")
    if len(left_out) < len(roles) + len(set(dropped)):
        raise InputError("a column is named twice among label, text, client and drop. Give each column one role.")
    inputs = [] if "text" in roles else [name for name in frame if name not in left_out]
    train, test = _examples(frame, roles, inputs, reading), None
    if reading.test is not None:
        words = [name for name in inputs if name in categorical or not cells.holds_numbers(frame[name])]
        with _test_file(Path(reading.test)) as file:
            tested = {role: name for role, name in roles.items() if role != "client"}
            frame = read_frame(file, [*tested.values()], [*tested.values(), *words], reading.encoding)
            test = _examples(frame, tested, inputs, reading)
    del frame
    if train.labels is not None:
        _check_classes(train.labels, roles["label"])
    if "text" in roles:
        data = text_dataset(train, test, stem(path), reading)
        data.remarks = (f"Columns: {listing(f'{name} ({role})' for name, role in left_out.items())}.", *data.remarks)
        return data
    train, test, classes = split(train, test)
    if reading.image_shape:
        return image_dataset(train, test, reading.image_shape, stem(path), classes)
    return table_dataset(train, test, stem(path), classes, categorical=categorical, left_out=left_out)


@contextlib.contextmanager
def _test_file(path: Path) -> Iterator[Path]:
    try:
        if not path.exists():
            raise InputError("it does not exist. Check the path.")
        if not is_table(path):
            raise InputError("it must be a CSV, TSV or Parquet file.")
        yield path
    except InputError as error:
        raise InputError(f"in the test file {path}, {error}") from None


def _examples(frame: pd.DataFrame, roles: Mapping[str, str], inputs: Collection[str], reading: Reading) -> Examples:
    def column(name: str) -> pd.Series:
        return frame[name if name in frame else cells.find_column(name, frame)]

    if "text" in roles:
        table = column(roles["text"]).astype("string").fillna("").str.strip().to_frame(TEXT)
    else:
        table = pd.DataFrame({name: column(name) for name in inputs}, frame.index, copy=False)
    examples = Examples(table, None, _clients(column(roles["client"])) if "client" in roles else None)
    if "label" in roles:
        named = cells.names(column(roles["label"]))
        missing = (named == cells.UNKNOWN).to_numpy()
        examples = examples.without(missing, f"no value in '{named.name}'")._replace(labels=_labels(named[~missing]))
    if reading.image_shape:
        return examples._replace(inputs=_pixels(examples.inputs, reading.image_shape))
    return examples


def _clients(column: pd.Series) -> np.ndarray:
    owners = cells.names(column, missing=[""]).to_numpy(str)  # NA is also Namibia
    if nobody := np.sum(owners == cells.UNKNOWN):
        warnings.warn(f"The {nobody:,} rows with no value in '{column.name}' form one client.", stacklevel=2)
    return owners


def _labels(named: pd.Series) -> np.ndarray:
    """Whole numbers if all of them are, and otherwise names."""
    classes = pd.Series(named.unique(), dtype=object)
    values = pd.to_numeric(classes.str.replace(",", "."), errors="coerce")
    if values.isna().any() or (values.abs() > 2**53).any():
        note_lookalikes(classes.tolist(), str(named.name))
        return named.to_numpy(str)
    if (fractional := values % 1 != 0).any():
        problem = "but labels are classes: fljax has no regression. Sort the values into ranges, or name another column"
        cells.refuse(named, named.isin(classes[fractional]).to_numpy(), problem)
    return values.to_numpy(np.int64)[pd.Index(classes).get_indexer(named)]


def _check_classes(labels: np.ndarray, column: str) -> None:
    classes = np.unique(labels)
    problem = f"label '{column}' has {len(classes):,} different values in {len(labels):,} rows"
    remedy = "If it is an amount, sort it into ranges: fljax has no regression."
    if len(classes) > max(MANY_CLASSES, len(labels) / 2):
        raise InputError(f"the {problem}, so they are not classes. Name another column. {remedy}")
    if len(classes) > MANY_CLASSES and labels.dtype.kind == "i" and classes[-1] > len(classes):
        warnings.warn(f"The {problem}, and each is taken as a class. {remedy}", stacklevel=2)


def _pixels(frame: pd.DataFrame, shape: list[int]) -> pd.DataFrame:
    if frame.shape[1] != math.prod(shape):
        raise InputError(
            f"image_shape {shape} needs {math.prod(shape):,} columns of pixels, but there are {frame.shape[1]:,}: "
            f"{listing(frame, 3)}. Correct it, or name the other columns in dataset.drop."
        )
    pixels = np.empty(frame.shape[::-1], np.float32)
    for place, (_, column) in enumerate(frame.items()):
        pixels[place] = cells.numbers(column)
        if (missing := np.isnan(pixels[place])).any():
            cells.refuse(column, missing, "but every pixel needs a value")
    return pd.DataFrame(pixels.T, frame.index, copy=False)
