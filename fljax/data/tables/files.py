"""A table's file as a data frame, by one library call for each format. The index holds each row's line."""

import contextlib
import json
import lzma
import re
import tarfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from fljax import delimited
from fljax.data.archives import DAMAGED
from fljax.data.layouts import format_of
from fljax.data.reading import Reading
from fljax.data.tables.cells import find_column, tidy
from fljax.data.tables.separated import read_separated
from fljax.errors import InputError, optional


def read_frame(path: Path, wanted: Sequence[str], as_text: Collection[str], reading: Reading) -> pd.DataFrame:
    """The rows of a file. Two columns may have one name.

    Args:
        path: A file of separated values, of JSON records, or in Parquet.
        wanted: Columns that the file must have. They are looked for before its rows are read.
        as_text: Columns that are taken as they are written, even if they look like numbers or missing values.
        reading: The keys for separated values.
    """
    with _readable(reading.encoding):
        match format_of(path):
            case "parquet":
                frame = _read_parquet(path, wanted)
            case "records":
                frame = _read_records(path, wanted, reading.encoding)
            case _:
                frame = read_separated(path, wanted, as_text, reading)
    if not len(frame):
        raise InputError("it has a header and no rows.")
    return frame


@contextlib.contextmanager
def _readable(encoding: str | None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"it is not {encoding or 'UTF-8'} text. Save it as CSV (UTF-8), or name its encoding, as in "
            "`encoding: cp1252`."
        ) from None
    except (*DAMAGED, LookupError, lzma.LZMAError, tarfile.TarError) as error:
        raise InputError(f"it cannot be read as a table: {str(error).rstrip('.')}.") from None


def regular(frame: pd.DataFrame, index: pd.Index | None = None) -> pd.DataFrame:
    """With a named index among the columns, tidy names, no column without a name, and rows numbered from 1."""
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    columns = pd.Index([re.sub(r"^(Unnamed: \d+|__index_level_\d+__)$", "", tidy(name)) for name in frame.columns])
    index = pd.RangeIndex(1, len(frame) + 1, name="row") if index is None else index
    return frame.set_axis(columns, axis=1).set_axis(index).loc[:, columns != ""]


def _read_parquet(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    with optional("pyarrow.parquet", "tables").ParquetFile(path) as file:
        delimited.require_size(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
        columns = regular(file.schema_arrow.empty_table().to_pandas()).columns
    for name in wanted:
        find_column(name, columns)
    return regular(pd.read_parquet(path))


def _read_records(path: Path, wanted: Sequence[str], encoding: str | None) -> pd.DataFrame:
    """JSON Lines, or one JSON list of records."""
    head = delimited.head_of(path, encoding)
    if "".join(head).lstrip().startswith("["):
        return regular(pd.DataFrame(json.loads("".join(delimited.lines(path, encoding)))))
    for name in wanted:
        find_column(name, _json_lines(head).columns)
    return _json_lines(delimited.lines(path, encoding))


def _json_lines(lines: Iterable[str]) -> pd.DataFrame:
    records = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError):
            raise InputError(f"line {number} is not a JSON record. Each line must be one, in braces.") from None
    return regular(pd.DataFrame(records.values()), pd.Index(list(records), name="line"))
