"""A table as a dataset: which column is the label, the client or the text, and what the others are."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fljax.data.base import Dataset, apart, image_dataset, table_dataset
from fljax.data.examples import Examples, Parts, split
from fljax.data.images.files import read_images
from fljax.data.labels import listing
from fljax.data.reading import InMemory, Reading, as_list
from fljax.data.repeats import originals
from fljax.data.tables import cells, rows
from fljax.data.tables.classes import amounts_of, check_classes, labels_of
from fljax.data.tables.sources import Source, Table
from fljax.data.text.corpus import TEXT, TEXT_KEYS, text_dataset
from fljax.errors import InputError

_KEYS = ("label", "client", "test", "encoding", "header", "quotes", "decimal", "missing", "categorical")


def read_table(given: Path | InMemory, reading: Reading, image_size: int | None = None) -> Dataset:
    """A table as a dataset of rows, of text, or of images."""
    source = Source(given, reading := _by_convention(given, reading))
    if reading.text is not None:
        reading.allow("text", *_KEYS, "text", *TEXT_KEYS)
    elif reading.image_shape:
        reading.allow("a table of pixels", *_KEYS, "drop", "image_shape")
    else:
        reading.allow("a table without dataset.text", *_KEYS, "drop", "keep", "task")
    named = [*as_list(reading.label), *as_list(reading.text), *as_list(reading.client)]
    as_text = named[reading.task == "regression" :]  # an amount is read as any other number is
    table = source.read("train", named, [*as_text, *as_list(reading.categorical)])
    roles = _Roles(table.frame, reading, source.name if isinstance(given, InMemory) else given.name)
    parts = {"train": roles.examples(table, "train")}
    words = [
        name
        for name in roles.inputs
        if name in roles.categorical or not roles.holds_numbers(parts["train"].inputs, name)
    ]
    for part in source.parts.keys() - {"train"}:
        with source.blaming(part):
            tested = [*as_list(roles.label), *roles.text]
            table = source.read(
                part,
                [] if roles.may_lack_labels(source, part) else tested,
                [*tested[reading.task == "regression" :], *words],
            )
            if roles.is_unlabelled(table.frame) and roles.may_lack_labels(source, part):
                warnings.warn(f"The {part} part has no labels, and is not used.", stacklevel=2)
            else:
                parts[part] = roles.examples(table, part)
    del table
    data = _dataset(parts, roles, source.name, reading, _class_names(given, roles.label), image_size)
    if parts["train"].clients is not None and roles.client is None:
        data.remarks += ("Each file is a client. To deal their rows anew, set `partition`.",)
    return apart(data) if len(parts) > 1 else data


def _by_convention(given: Path | InMemory, reading: Reading) -> Reading:
    """A table in memory that is given no keys has its classes in `label`, and any text in `text`."""
    if not isinstance(given, InMemory) or reading.label is not None or reading.text is not None:
        return reading
    return reading.model_copy(update={key: key for key in ("label", "text") if key in given.columns})


def _class_names(given: Path | InMemory, label: str | None) -> Sequence[str] | None:
    """Those of a Hugging Face dataset's `ClassLabel`."""
    features = getattr(given.first, "features", {}) if isinstance(given, InMemory) else {}
    return getattr(features.get(label), "names", None) if isinstance(features, Mapping) else None


class _Roles:
    """What each column of the training rows is."""

    def __init__(self, frame: pd.DataFrame, reading: Reading, name: str) -> None:
        if reading.label is None and reading.text is None:
            raise InputError(
                f"name the column of the classes, as in `dataset: {{name: {name}, label: {frame.columns[-1]}}}`. "
                f"The columns are {listing(frame, 30)}."
            )

        def found(names: str | Sequence[str] | None) -> list[str]:
            return [cells.find_column(name, frame.columns.unique()) for name in as_list(names)]

        self.reading, self.text, self.categorical = reading, found(reading.text), found(reading.categorical)
        [self.label], [self.client] = (found(name) or [None] for name in (reading.label, reading.client))  # type: ignore[list-item]
        roles = {"the label": found(reading.label), "the text": self.text, "the client": found(reading.client)}
        roles["dropped"] = list(dict.fromkeys(found(reading.drop)))
        self.left_out = {name: role for role, names in roles.items() for name in names}
        if len(self.left_out) < sum(map(len, roles.values())):
            raise InputError("a column is named twice among label, text, client and drop. Give each column one role.")
        if self.text and set(self.categorical) - {self.label}:
            raise InputError("categorical has no effect on text, unless it names the label. Remove it.")
        self.inputs = [] if self.text else [name for name in frame.columns.unique() if name not in self.left_out]
        self.used = {*self.inputs, *self.left_out} - set(roles["dropped"])
        frame = rows.without_repeats(frame, set(frame) - self.used)
        self.pictures = next((name for name in self.inputs if _holds_pictures(frame[name])), None)
        if self.pictures:
            self.inputs = [self.pictures]
        elif not reading.image_shape:
            kept = [*found(reading.keep), *self.categorical]
            numbering = rows.row_numbers(frame, (name for name in self.inputs if name not in kept), "set dataset.keep")
            self.inputs = [name for name in self.inputs if name not in numbering]
            self.left_out |= dict.fromkeys(numbering, "an identifier")

    def holds_numbers(self, frame: pd.DataFrame, name: str) -> bool:
        return bool(self.reading.image_shape) or (name != self.pictures and cells.holds_numbers(frame[name]))

    def may_lack_labels(self, source: Source, part: str) -> bool:
        """A test set that the user did not name may be a competition's, whose labels are kept secret."""
        return part == "test" and self.reading.test is None and self.label is not None

    def is_unlabelled(self, frame: pd.DataFrame) -> bool:
        try:
            labels = frame[cells.find_column(str(self.label), frame)]
        except InputError:
            return True
        return bool(cells.names(labels).isin([cells.UNKNOWN, "-1"]).all())

    def examples(self, table: Table, part: str) -> Examples:
        frame = rows.without_repeats(table.frame, set(table.frame) - self.used)

        def column(name: str) -> pd.Series:
            return frame[name if name in frame else cells.find_column(name, frame)]

        if self.label:
            frame = rows.without_totals(frame, str(column(self.label).name))
        if self.text:
            first, *rest = (_texts(column(name)) for name in self.text)
            inputs = (first.str.cat(rest, " ").str.strip() if rest else first).to_frame(TEXT)
        else:
            words = as_list(self.reading.missing)
            inputs = pd.DataFrame(
                {name: cells.blanked(column(name), words) for name in self.inputs}, frame.index, copy=False
            )
        owners = None if table.owners is None else table.owners[: len(frame)]
        clients = None if part != "train" else _clients(column(self.client)) if self.client else owners
        examples = Examples(inputs, None, clients)
        if self.label and self.reading.task == "regression":
            examples = amounts_of(examples, column(self.label), self.reading.missing)
        elif self.label:
            examples = labels_of(examples, column(self.label), self.reading.missing, self.label in self.categorical)
        if self.reading.image_shape:
            return examples._replace(inputs=_pixels(examples.inputs, self.reading.image_shape))
        return examples


def _dataset(
    parts: Parts, roles: _Roles, name: str, reading: Reading, class_names: Sequence[str] | None, image_size: int | None
) -> Dataset:
    if reading.task == "regression":
        if roles.pictures or np.ptp(np.asarray(parts["train"].labels)) == 0:
            raise InputError(f"regression needs a table without images, in which '{roles.label}' varies.")
        given = {"categorical": roles.categorical, "left_out": roles.left_out, "regression": True}
        parts = split(parts, _original_rows, classes=False)[0]
        return table_dataset(parts, [str(roles.label)], name, reading.like, **given)  # type: ignore[arg-type]
    if (labels := parts["train"].labels) is not None:
        check_classes(labels, str(roles.label))
    if roles.text:
        data = text_dataset(parts, name, reading, class_names)
        columns = listing(f"{name} ({role})" for name, role in roles.left_out.items())
        data.remarks = (f"Columns: {columns}.", *data.remarks)
        return data
    if roles.pictures:
        files = {part: _pictures(own.inputs[roles.pictures]) for part, own in parts.items()}
        images = read_images(files, image_size)
        parts = {part: own._replace(inputs=images[f"x_{part}"]) for part, own in parts.items()}
    if roles.pictures or reading.image_shape:
        return image_dataset(*split(parts, originals, class_names), name, reading.image_shape)
    parts, classes = split(parts, _original_rows, class_names)
    return table_dataset(parts, classes, name, reading.like, categorical=roles.categorical, left_out=roles.left_out)


def _original_rows(frame: pd.DataFrame) -> np.ndarray:
    """Copies of a row may have identifiers of their own."""
    used = [name for name, column in frame.items() if not rows.is_identifier(column)]
    return originals(frame[used]) if used else np.arange(len(frame))


def _texts(column: pd.Series) -> pd.Series:
    """A list of words is the text that they spell."""

    def spelt(cell: object) -> object:
        if isinstance(cell, list | np.ndarray) and all(isinstance(word, str) for word in cell):
            return " ".join(cell)
        if isinstance(cell, list | np.ndarray | dict | bytes):
            raise InputError(f"the column '{column.name}' holds lists, records or bytes, and no text. Name another.")
        return cell

    return (column.map(spelt) if column.dtype == object else column).astype("string").fillna("").str.strip()


def _clients(column: pd.Series) -> np.ndarray:
    owners = cells.names(column, missing=[""]).to_numpy(object)  # NA is also Namibia
    if nobody := np.sum(owners == cells.UNKNOWN):
        warnings.warn(f"The {nobody:,} rows with no value in '{column.name}' form one client.", stacklevel=2)
    return owners


def _holds_pictures(column: pd.Series) -> bool:
    """As Hugging Face stores them: a record with a file's `bytes`, or its `path`."""
    first = column.iloc[0]
    return isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)


def _pictures(column: pd.Series) -> list[tuple[bytes | Path, str]]:
    def file(cell: object) -> bytes | Path:
        content = (cell.get("bytes") or Path(cell.get("path") or "")) if isinstance(cell, dict) else cell
        return content if isinstance(content, bytes | Path) else b""

    return [(file(cell), f"{column.index.name} {place}") for place, cell in column.items()]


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
