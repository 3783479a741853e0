"""A table's file as a data frame, whose index holds each row's line."""

import csv
import io
import itertools
import lzma
import re
import statistics
import tarfile
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from fljax.data.npz import DAMAGED
from fljax.data.tables.cells import GROUPED, MISSING, find_column, refuse, tidy
from fljax.errors import InputError, optional, plain_name

SEPARATORS = ",;\t|"
HEAD = 200
"""How many lines show the separator, the header and the decimal mark."""

_PARQUET = re.compile(r"\.(parquet|pq)(\.(gz|gzip|snappy))?$", re.IGNORECASE)
_TEXT = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz|zip))?$", re.IGNORECASE)


class _Header(NamedTuple):
    separator: str
    line: int
    fields: list[str]


def is_table(path: Path) -> bool:
    """Whether the name is that of a CSV, TSV or Parquet file."""
    return bool(_PARQUET.search(path.name) or _TEXT.search(path.name))


def stem(path: Path) -> str:
    return _TEXT.sub("", _PARQUET.sub("", path.name))


def read_frame(path: Path, wanted: Sequence[str], as_text: Collection[str], encoding: str | None) -> pd.DataFrame:
    """The rows under the header.

    Args:
        path: A CSV, TSV or Parquet file.
        wanted: Columns that the file must have, which tell the header from a title above it.
        as_text: Columns that are taken as they are written, even if they look like numbers or missing values.
        encoding: That of a text file; UTF-8 by default.
    """
    try:
        if _PARQUET.search(path.name):
            frame = _read_parquet(path)
        else:
            frame = _read_csv(_lines(path, encoding or "utf-8"), wanted, as_text)
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"it is not {encoding or 'UTF-8'} text. Save it as CSV (UTF-8), or name its encoding, as in "
            "`encoding: cp1252` or `encoding: utf-16`."
        ) from None
    except (*DAMAGED, LookupError, lzma.LZMAError, tarfile.TarError) as error:
        raise InputError(f"it cannot be read as a table: {str(error).rstrip('.')}.") from None
    if not len(frame):
        raise InputError("it has a header and no rows.")
    return frame


def _read_parquet(path: Path) -> pd.DataFrame:
    optional("pyarrow", "tables")
    frame = pd.read_parquet(path)
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    columns = _column_names(frame.columns)
    frame = frame.set_axis(columns, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))
    return frame[[name for name in columns if name]]


def _column_names(header: Sequence[object]) -> list[str]:
    """A column without a name, as pandas writes its index and reads it back, gets the empty one."""
    columns = [re.sub(r"^Unnamed: \d+$", "", tidy(field)) for field in header]
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InputError(f"two columns are named '{repeated[0]}'. The file needs a header that names each one once.")
    return columns


def _lines(path: Path, encoding: str) -> list[str]:
    with get_handle(path, "rb", compression="infer", is_text=False) as opened:
        lines = io.TextIOWrapper(opened.handle, encoding).readlines()
    if not any(line.strip("\ufeff \t\n") for line in lines):
        raise InputError("it is empty.")
    lines[0] = lines[0].removeprefix("\ufeff")
    return lines


def _read_csv(lines: list[str], wanted: Sequence[str], as_text: Collection[str]) -> pd.DataFrame:
    csv.field_size_limit(2**31 - 1)
    header = _find_header(lines[:HEAD], wanted)
    for name in wanted:
        find_column(name, filter(None, map(tidy, header.fields)))
    columns = _column_names(header.fields)
    starts = list(_rows(lines, header))
    named = {place: name for place, name in enumerate(columns) if name}
    if not starts:
        return pd.DataFrame()
    plain = set(map(plain_name, as_text))
    verbatim = [place for place, name in named.items() if plain_name(name) in plain]
    decimal, content = _decimal_mark(lines[:HEAD], header.separator), "".join(lines).encode()
    lines.clear()

    def read(places: Collection[int], text: Collection[int]) -> pd.DataFrame:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                io.BytesIO(content),
                sep=header.separator,
                decimal=decimal,
                header=None,
                usecols=list(places),
                dtype=dict.fromkeys(text, str),
                na_values={place: MISSING for place in places if place not in verbatim},
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            )

    frame = read(named, verbatim)
    # pandas settles types a block of rows at a time, so `007` may be 7 in one block and text in the next.
    if mixed := [place for place in named if pd.api.types.infer_dtype(frame[place]).startswith("mixed")]:
        frame[mixed] = read(mixed, mixed)
    frame = frame.rename(columns=named).set_axis(pd.Index(starts, name="line"))
    if decimal == ",":
        _refuse_thousands(frame.drop(columns=[named[place] for place in verbatim]))
    return frame


def _head_records(head: list[str], separator: str) -> dict[int, list[str]]:
    reader = csv.reader(head, delimiter=separator, skipinitialspace=True)
    records = itertools.pairwise([(0, []), *((reader.line_num, fields) for fields in reader)])
    return {end + 1: fields for (end, _), (_, fields) in records if "".join(fields).strip()}


def _find_header(head: list[str], wanted: Sequence[str]) -> _Header:
    """The first full line that names the most wanted columns, under the separator that makes the rows most like it."""
    plain = {plain_name(tidy(name)) for name in wanted}

    def matches(fields: list[str]) -> int:
        return len(plain & {plain_name(tidy(field)) for field in fields if len(field) < 200})

    def filled(fields: list[str]) -> int:
        return sum(map(bool, fields))

    found: dict[tuple[int, bool, float, int], _Header] = {}
    for separator in SEPARATORS:
        records = _head_records(head, separator) or {1: []}
        usual = statistics.median(map(filled, records.values()))
        line, fields = max(records.items(), key=lambda record: (matches(record[1]), 2 * filled(record[1]) > usual))
        alike = statistics.mean(len(other) == len(fields) for start, other in records.items() if start >= line)
        found.setdefault((matches(fields), len(fields) > 1, alike, len(fields)), _Header(separator, line, fields))
    return found[max(found)]


def _rows(lines: list[str], header: _Header) -> Iterator[int]:
    """The line on which each row starts. All other lines are emptied: a title, blank rows, and the header's repeats.

    pandas would fill a short row with missing values, so the rows are counted and checked here.
    """
    lines[: header.line - 1] = [""] * (header.line - 1)
    width = max(place for place, name in enumerate(header.fields, 1) if name.strip())
    unnamed = [place for place, name in enumerate(header.fields[:width]) if not tidy(name)]
    reader, start = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True), 0
    left_out: set[int] = set()
    try:
        for fields in reader:
            if fields == header.fields or not any(map(str.strip, fields)):
                lines[start : reader.line_num] = [""] * (reader.line_num - start)
            elif len(fields) < width or any(map(str.strip, fields[width:])):
                raise InputError(
                    f"line {start + 1} has {len(fields)} fields, but the header in line {header.line} names {width} "
                    f"columns. Give each row a field for each column, and put quotes around a field that holds "
                    f"{header.separator!r} or a line break."
                )
            else:
                left_out.update(place + 1 for place in unnamed if fields[place].strip())
                yield start + 1
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f'line {start + 1}: {error}. Within quotes, write a quote as "".') from None
    for place in sorted(left_out):
        warnings.warn(f"Column {place} has no name, and is left out.", stacklevel=2)


def _decimal_mark(head: list[str], separator: str) -> str:
    fields = [field.strip() for record in csv.reader(head, delimiter=separator) for field in record]
    clear = [field for field in fields if re.fullmatch(r"[+-]?\d+[.,]\d+", field) and not re.fullmatch(GROUPED, field)]
    return "," if clear and separator != "," and all("," in field for field in clear) else "."


def _refuse_thousands(frame: pd.DataFrame) -> None:
    """Beside decimal commas, a column such as `950`, `1.200` must not be read with decimal points."""
    for _, cells in frame.select_dtypes(exclude=["number", "bool"]).items():
        texts = cells.dropna().astype(str).str.strip()
        if (grouped := texts.str.fullmatch(GROUPED) & ~texts.str.contains(",")).any() and (
            grouped | texts.str.fullmatch(r"[+-]?\d+")
        ).all():
            refuse(texts, np.asarray(grouped), "in a file with decimal commas. Write 1234 or 1,234")
