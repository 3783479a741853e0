"""The keys of a study's `dataset:` that say how a table or text is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, InstanceOf, PrivateAttr

from fljax.errors import InputError
from fljax.options import Count

if TYPE_CHECKING:
    from fljax.data.forms import Form

Names = list[str] | str | None


@dataclass(frozen=True, eq=False)
class InMemory:
    """A DataFrame, anything with `to_pandas`, such as a Hugging Face `Dataset`, or a mapping of splits to those."""

    table: Any
    name: str = "table"

    @classmethod
    def around(cls, value: object) -> Any:
        """The value as such a table, if it is one. A study would otherwise take a `DatasetDict` for its own keys."""

        def is_table(value: object) -> bool:
            return isinstance(value, pd.DataFrame) or (hasattr(value, "to_pandas") and not isinstance(value, type))

        splits = isinstance(value, Mapping) and "train" in value and all(map(is_table, value.values()))
        return cls(value) if splits or is_table(value) else value

    @property
    def first(self) -> Any:
        return self.table["train"] if isinstance(self.table, Mapping) else self.table

    @property
    def columns(self) -> list[str]:
        return list(self.first.column_names if hasattr(type(self.first), "column_names") else self.first.columns)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class Reading(BaseModel):
    """A reader gets paths that are absolute, and None for what the study leaves to it."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)

    label: str | None = None
    """The column of a table that holds the classes. For other data, the dataset's name in reports."""
    task: Literal["classification", "regression"] | None = None
    """With [`regression`](guides/regression.md), a table's label is an amount to predict."""
    text: Names = None
    """The column that holds the text, or several to join. Without `label`, the task is to predict each next token."""
    client: str | None = None
    """The column that says whose each row is. Its values become the clients."""
    test: str | InstanceOf[Path] | InstanceOf[InMemory] | None = None
    """A file of test rows. Without it, a fifth of the rows are held out."""
    encoding: str | None = None
    """A text file's encoding, if it is not Unicode."""
    header: bool | None = None
    """`false` for a file whose first line is a row. Its columns are then named 0, 1 and so on."""
    quotes: bool | None = None
    """Whether quotes enclose fields, or are plain text. By default they enclose, unless that joins or breaks rows."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, for a file whose numbers do not show it."""
    missing: Names = None
    """Further words for a missing value. With it, no other word is a missing label."""
    image_shape: Annotated[list[Count], Field(min_length=2, max_length=3)] | None = None
    """Read a table's columns as the pixels of an image of this height, width and, if given, channels."""
    drop: Names = None
    """Columns to leave out."""
    keep: Names = None
    """Columns that are inputs, though they look like the rows' numbers."""
    categorical: Names = None
    """Columns of codes, which are taken as they are written: numbers are no amounts, and `a` is not `A`."""
    tokenizer: str | InstanceOf[Path] | None = None
    """`words`, `characters` or a tokenizer.json file. A pretrained model brings its own."""
    vocab_size: Count | None = None
    """The most tokens that a tokenizer learns from the training text."""
    max_length: Count | None = None
    """The most tokens in an example."""

    _like: Any = PrivateAttr(None)

    @property
    def like(self) -> "Form | None":
        """The form to encode in, in place of one that is fitted: that of the model which a cell starts from."""
        return self._like

    def encoding_as(self, form: "Form | None") -> Self:
        own = self.model_copy()
        own._like = form
        return own

    def allow(self, data: str, *keys: str) -> None:
        """Refuse any key but these, since it would have no effect on such data."""
        if idle := [key for key in Reading.model_fields if key not in keys and getattr(self, key) is not None]:
            raise InputError(f"dataset.{idle[0]} has no effect on {data}. Remove it.")
