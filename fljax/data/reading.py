"""The keys of a study's `dataset:` that say how a table or text is read."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from fljax.errors import InputError
from fljax.options import Count


class Reading(BaseModel):
    """A reader gets paths that are absolute, and None for what the study leaves to it."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)

    label: str | None = None
    """The column of a table that holds the classes. For other data, the dataset's name in reports."""
    text: str | None = None
    """The column that holds the text. Without `label`, the task is to predict each next token."""
    client: str | None = None
    """The column that says whose each row is. Its values become the clients."""
    test: str | InstanceOf[Path] | None = None
    """A file of test rows. Without it, a fifth of the rows are held out."""
    encoding: str | None = None
    """A CSV or TSV file's encoding, if it is not UTF-8."""
    image_shape: Annotated[list[Count], Field(min_length=2, max_length=3)] | None = None
    """Read a table's columns as the pixels of an image of this height, width and, if given, channels."""
    drop: list[str] | str | None = None
    """Columns to leave out."""
    categorical: list[str] | str | None = None
    """Columns whose numbers are codes, not amounts."""
    tokenizer: str | InstanceOf[Path] | None = None
    """`words`, `characters` or a tokenizer.json file. A pretrained model brings its own."""
    vocab_size: Count | None = None
    """The most tokens that a tokenizer learns from the training text."""
    max_length: Count | None = None
    """The most tokens in an example."""

    def allow(self, data: str, *keys: str) -> None:
        """Refuse any key but these, since it would have no effect on such data."""
        if idle := [key for key in Reading.model_fields if key not in keys and getattr(self, key) is not None]:
            raise InputError(f"dataset.{idle[0]} has no effect on {data}. Remove it.")
