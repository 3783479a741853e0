"""The form of a table's rows: numbers standardised, and categories one-hot."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from fljax.data.forms import Form, Kind
from fljax.data.images.pixels import MAX_BYTES
from fljax.data.labels import spelt_as
from fljax.data.tables import cells
from fljax.errors import InputError


@dataclass(frozen=True)
class Column:
    """One column, as the training rows have it. In an encoded row the columns follow one another.

    Args:
        name: Its name in the header.
        categories: Its categories, the most frequent first, each with a place in the row. None for numbers.
        mean: The mean of its numbers.
        deviation: Their standard deviation. A row holds (number − mean) / deviation.
        gaps: Whether numbers are missing. A second place then holds 1 where one is, and the first holds 0.
        rank: Its place, from 0, when the columns are ordered from the one that says least about the label.
    """

    name: str
    categories: tuple[str, ...] | None = None
    mean: float = 0.0
    deviation: float = 1.0
    gaps: bool = False
    rank: int = 0

    @property
    def width(self) -> int:
        return len(self.categories) if self.categories else 1 + self.gaps

    def encode(self, values: pd.Series) -> np.ndarray:
        if not self.categories:
            scaled = (cells.numbers(values) - self.mean) / self.deviation
            return np.stack([np.nan_to_num(scaled), np.isnan(scaled)][: self.width], axis=1)
        return (self.codes(values)[:, None] == np.arange(len(self.categories))).view(np.uint8)

    def codes(self, values: pd.Series) -> np.ndarray:
        """Each value's place among the categories, or -1."""
        named = cells.names(values).cat
        return pd.Index(self.categories).get_indexer(spelt_as(self.categories or (), named.categories))[named.codes]

    def show(self, encoded: np.ndarray) -> str:
        if self.categories:
            return self.categories[encoded.argmax()] if encoded.any() else "(other)"
        if self.gaps and encoded[1]:
            return cells.UNKNOWN
        digits = 4 - int(np.floor(np.log10(self.deviation)))  # float32 has blurred those beyond
        return f"{round(self.mean + float(encoded[0]) * self.deviation, digits) + 0.0:.12g}"


def places(columns: tuple[Column, ...]) -> Iterator[tuple[Column, slice]]:
    """Each column with its part of an encoded row."""
    ends = itertools.accumulate(column.width for column in columns)
    return ((column, slice(end - column.width, end)) for column, end in zip(columns, ends, strict=True))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns(Form):
    """Rows of a table, stored as the float32 vectors that attacks and models see."""

    kind: ClassVar[Kind] = "tables"
    dtype: ClassVar[type] = np.float32

    columns: tuple[Column, ...] = field(metadata={"static": True})
    target: Column | None = field(default=None, metadata={"static": True})
    """In regression, how the labels were standardised."""

    def shifted(self, stored: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
        """Each column of numbers gets a scale and an offset. Missing numbers stay missing."""
        numeric = [(column, place.start) for column, place in places(self.columns) if not column.categories]
        if not numeric:
            raise InputError("feature_shift moves columns of numbers, and this table has none. Remove it.")
        rows = stored.copy()
        for (column, at), (gain, offset) in zip(
            numeric, strength * rng.standard_normal((len(numeric), 2)), strict=True
        ):
            rows[:, at] = (np.exp(gain) * rows[:, at] + offset) * (1 - rows[:, at + 1] if column.gaps else 1)
        return rows

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Standard normal numbers, and for each column of categories a random one of them."""
        widths = [column.width for column in self.columns]
        owner = np.repeat(np.arange(len(widths)), widths)
        one_hot = np.repeat([bool(column.categories) for column in self.columns], widths)
        first = np.diff(owner, prepend=-1) > 0
        draws = jax.random.normal(key, shape, jnp.float32)
        largest = jax.ops.segment_max(draws.T, owner, len(widths))[owner].T
        return jnp.where(one_hot, draws == largest, draws * first)

    def encode(self, raw: Any) -> np.ndarray:
        """A data frame, or whatever `pandas.DataFrame` takes, such as a list of dictionaries."""
        try:
            frame = pd.DataFrame(raw).rename(columns=cells.tidy)
        except (ValueError, TypeError) as error:
            raise InputError(f"give rows as a data frame or a list of dictionaries ({error}).") from None
        width = sum(column.width for column in self.columns)
        if (needed := 4 * width * len(frame)) > MAX_BYTES:
            raise InputError(
                f"{len(frame):,} rows of {width:,} encoded values take {needed / 2**30:,.0f} GiB; the limit is "
                f"{MAX_BYTES // 2**30} GiB. Name columns of many categories in dataset.drop."
            )
        rows = np.empty((width, len(frame)), np.float32)
        for column, place in places(self.columns):
            name = column.name if column.name in frame else cells.find_column(column.name, frame)
            rows[place] = column.encode(frame[name]).T
        return np.ascontiguousarray(rows.T)

    def show(self, inputs: np.ndarray) -> list[str]:
        return [
            ", ".join(f"{column.name}: {column.show(row[place])}" for column, place in places(self.columns))
            for row in inputs
        ]

    def notes(self) -> dict[str, object]:
        target = {"target": asdict(self.target)} if self.target else {}
        return {"columns": [asdict(column) for column in self.columns], **target}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        stored = notes["columns"]
        return cls(
            tuple(Column(**own | {"categories": own["categories"] and tuple(own["categories"])}) for own in stored),
            Column(**notes["target"]) if "target" in notes else None,
        )
