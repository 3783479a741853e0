"""Where a table's rows come from: a file, a folder of files, or an object in memory. All become data frames."""

import contextlib
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fljax.data.labels import listing
from fljax.data.layouts import TABULAR, layout_of, owner_of, part_named, stem
from fljax.data.reading import InMemory, Reading
from fljax.data.tables.cells import find_column
from fljax.data.tables.files import read_frame, regular
from fljax.errors import InputError


class Table(NamedTuple):
    """One part's rows."""

    frame: pd.DataFrame
    owners: np.ndarray | None = None
    """The client of each row, if each has a file of its own."""


class Source:
    """The parts of a table, each of which is read when it is asked for."""

    def __init__(self, given: Path | InMemory, reading: Reading) -> None:
        self.reading, self.given = reading, given
        self.parts = _parts(given)
        self.name = given.name if isinstance(given, InMemory) else stem(given)
        if reading.test is not None:
            if "test" in self.parts:
                raise InputError("it has a test set of its own. Remove dataset.test.")
            test = reading.test if isinstance(reading.test, InMemory) else Path(reading.test)
            with self.blaming("test"):
                self.parts["test"] = _parts(test)["train"]

    @contextlib.contextmanager
    def blaming(self, part: str) -> Iterator[None]:
        """Say in which part bad input was found."""
        try:
            yield
        except InputError as error:
            if part == "train":
                raise
            file = part == "test" and isinstance(self.reading.test, str | Path)
            raise InputError(
                f"in the {f'test file {self.reading.test}' if file else f'{part} part'}, {error}"
            ) from None

    def read(self, part: str, wanted: Sequence[str], as_text: Collection[str]) -> Table:
        own = self.parts[part]
        if isinstance(own, pd.DataFrame):
            if own.empty:
                raise InputError("it has no rows.")
            return Table(regular(own))
        if len(own) == 1:
            return Table(read_frame(own[0], wanted, as_text, self.reading))
        folder, frames = Path(os.path.commonpath(own)), list[pd.DataFrame]()
        for file in own:
            try:
                frame = read_frame(file, wanted, as_text, self.reading)
                frames.append(_aligned(frame, frames[0].columns, own[0].name) if frames else frame)
            except InputError as error:
                raise InputError(f"in {file.relative_to(folder)}, {error}") from None
        places = [
            f"{place} of {file.relative_to(folder)}"
            for file, own in zip(own, frames, strict=True)
            for place in own.index
        ]
        joined = pd.concat(frames).set_axis(pd.Index(places, name=frames[0].index.name))
        owners = [owner_of(file, folder) for file in own]
        sizes = list(map(len, frames))
        return Table(
            joined, np.repeat(np.array(owners, object), sizes) if all(owners) and len(set(owners)) > 1 else None
        )


def _aligned(frame: pd.DataFrame, columns: pd.Index, first: str) -> pd.DataFrame:
    """A later file's columns, under the first one's names."""
    if frame.columns.equals(columns):
        return frame
    if len(frame.columns) != len(columns):
        raise InputError(
            f"there are {len(frame.columns)} columns, and in {first} {len(columns)}. A folder's tables must have the "
            "same columns. Others can be joined in a DataFrame, which is a dataset too."
        )
    return frame[[find_column(name, frame) for name in columns]].set_axis(columns, axis=1)


def _parts(given: Path | InMemory) -> dict[str, pd.DataFrame | list[Path]]:
    if isinstance(given, InMemory):
        tables = given.table if isinstance(given.table, Mapping) else {"train": given.table}
        named = {part: name for name in tables if (part := part_named(name))}
        unused = [name for name in tables if name not in named.values()]
        if "train" not in named or (unused and "test" not in named) or any(map(part_named, unused)):
            raise InputError(
                f"its splits are {listing(tables)}. Keep one named train, and at most a test and a validation."
            )
        if unused:
            warnings.warn(f"These splits are not used: {listing(unused)}.", stacklevel=2)
        frames = {part: tables[name] for part, name in named.items()}
        return {part: own if isinstance(own, pd.DataFrame) else own.to_pandas() for part, own in frames.items()}
    if not given.exists():
        raise InputError("it does not exist. Check the path.")
    if not (layout := layout_of(given)) or layout.format not in TABULAR:
        raise InputError("it must be a table: separated values, JSON Lines or Parquet.")
    return dict(layout.parts)
