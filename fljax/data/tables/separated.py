"""A file of separated values as a data frame: whether it has a header, what its quotes mean, and its decimal mark."""

import array
import csv
import io
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fljax import delimited
from fljax.data.reading import Reading
from fljax.data.tables.cells import GROUPED, MISSING, find_column, tidy
from fljax.delimited import Header
from fljax.errors import InputError, plain_name

NO_HEADER = "If it has no header, set `header: false`: the columns are then named 0, 1 and so on."
Head = dict[int, list[str]]
"""The first rows' fields, by line."""


class _Rows(NamedTuple):
    content: io.BytesIO
    """Without a title, the header, its repeats and blank rows."""
    starts: array.array
    quotes: bool
    joined: int
    """The first line of a row that goes on over several, or 0."""


def read_separated(path: Path, wanted: Sequence[str], as_text: Collection[str], reading: Reading) -> pd.DataFrame:
    lines = delimited.head_of(path, reading.encoding)
    header = delimited.find_header(lines, () if reading.header is False else wanted)
    found = delimited.records(lines, header.separator, reading.quotes is not False, strict=False)
    head = {line: fields for line, fields, _ in found}
    if reading.header is False:
        header = _numbered(header, head)
    head = {line: fields for line, fields in head.items() if line > header.line and fields != header.fields}
    columns = [re.sub(r"^Unnamed: \d+$", "", tidy(field)) for field in header.fields]
    _check_header(header, columns, head, wanted, sure=reading.header is not None)
    named, plain = {place: name for place, name in enumerate(columns) if name}, set(map(plain_name, as_text))
    verbatim = [place for place, name in named.items() if plain_name(name) in plain]
    mark = reading.decimal or _decimal_mark(header, head, {k: v for k, v in named.items() if k not in verbatim})
    rows = _rows(path, header, reading)
    if not rows.starts:
        return pd.DataFrame()

    def read(places: Collection[int], text: Collection[int]) -> pd.DataFrame:
        rows.content.seek(0)
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                rows.content,
                sep=header.separator,
                decimal="," if mark == "," != header.separator else ".",
                quoting=csv.QUOTE_MINIMAL if rows.quotes else csv.QUOTE_NONE,
                header=None,
                usecols=list(places),
                dtype=dict.fromkeys(text, str),
                na_values={place: MISSING for place in places if place not in verbatim},
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            )

    # pandas would read `1.200` as a fraction in a file whose fields are separated by commas.
    frame = read(named, named if mark == "," == header.separator else verbatim)
    # pandas settles types a block of rows at a time, so `007` may be 7 in one block and text in the next.
    if mixed := [place for place in named if pd.api.types.infer_dtype(frame[place]).startswith("mixed")]:
        frame[mixed] = read(mixed, mixed)
    for place in named.keys() - verbatim if mark else ():
        frame[place] = _ungrouped(frame[place], mark)  # type: ignore[arg-type]
    return frame.set_axis(list(named.values()), axis=1).set_axis(pd.Index(np.asarray(rows.starts), name="line"))


def _numbered(first: Header, head: Head) -> Header:
    """A header that stands just above the first full row. Separators at the end of every row make no column."""
    if above := [line for line in head if line < first.line]:
        warnings.warn(f"Line {above[0]} has too few fields for a row, and is left out.", stacklevel=2)
    width = max(place for fields in head.values() for place, field in enumerate(fields, 1) if field.strip())
    return Header(first.separator, first.line - 1, list(map(str, range(min(width, len(first.fields))))))


def _check_header(header: Header, columns: list[str], head: Head, wanted: Sequence[str], sure: bool) -> None:
    """Numbers that name columns run in order, as years and wavelengths do. Those of a row do not."""
    numbers = pd.to_numeric(pd.Series(columns, dtype=object).str.replace(",", "."), errors="coerce").dropna()
    ordered = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing or np.ptp(numbers) == len(numbers) - 1
    stray = 0 if numbers.is_unique and ordered else len(numbers)
    below = [set(map(tidy, cells)) for cells in itertools.zip_longest(*head.values())]
    recurring = [name for name, cells in zip(columns, below, strict=False) if name in cells]
    doubtful = not sure and 3 * max(len(numbers), len(recurring)) > len(columns)
    try:
        for name in wanted:
            find_column(name, filter(None, columns))
    except InputError as error:
        if doubtful or (not sure and name.isdecimal()):
            raise InputError(f"there is no column '{name}' in line {header.line}. {NO_HEADER}") from None
        raise error from None
    # With no column asked for, or one whose name is among its own values, the line has shown no sign of being a header.
    unproven = not wanted or (len(numbers) < len(columns) and set(wanted) <= set(recurring))
    if doubtful and (2 * stray >= len(columns) or (unproven and (stray or wanted or len(recurring) > len(numbers)))):
        raise InputError(
            f"line {header.line} looks like a row, and not like the columns' names. {NO_HEADER} If that line is the "
            "header, set `header: true`."
        )


def _rows(path: Path, header: Header, reading: Reading) -> _Rows:
    """A quote is plain text if each line is then a whole row, and would otherwise be refused or swallow others."""

    def read(quotes: bool) -> _Rows:
        return _checked(delimited.lines(path, reading.encoding), header, quotes)

    if reading.quotes is not None:
        return read(reading.quotes)
    try:
        quoted: _Rows | InputError = read(True)
    except InputError as error:
        quoted = error
    if isinstance(quoted, _Rows) and not quoted.joined:
        return quoted
    try:
        literal = read(False)
        opened = len(re.findall(rf'(?m)(^|{re.escape(header.separator)})"'.encode(), literal.content.getbuffer()))
    except InputError as error:
        if isinstance(quoted, delimited.StrayQuote):
            raise InputError(f"{quoted} If quotes are plain text in this file, set `quotes: false`.") from error
        opened = None
    if opened is None or 2 * opened >= len(literal.starts):
        if isinstance(quoted, InputError):
            raise quoted
        return quoted
    warnings.warn("Quotes are read as plain text, since each line is then a row. See dataset.quotes.", stacklevel=2)
    return literal


def _checked(lines: Iterable[str], header: Header, quotes: bool) -> _Rows:
    """pandas would fill a short row with missing values, so the rows are counted and checked here."""
    width = max(place for place, name in enumerate(header.fields, 1) if name.strip())
    unnamed = [place for place, name in enumerate(header.fields[:width]) if not tidy(name)]
    content, starts, joined, left_out = io.BytesIO(), array.array("q"), 0, set[int]()
    below = (line if number >= header.line else "\n" for number, line in enumerate(lines, 1))
    for start, fields, own in delimited.records(below, header.separator, quotes):
        if start <= header.line or fields == header.fields:
            continue
        if len(fields) < width or any(map(str.strip, fields[width:])):
            raise InputError(
                f"line {start} has {len(fields)} fields, but the table has {width} columns. Give each row a field for "
                f"each column, and put quotes around a field that holds {header.separator!r} or a line break."
            )
        left_out.update(place + 1 for place in unnamed if fields[place].strip())
        content.writelines(line.rstrip("\r\n").encode() + b"\n" for line in own)
        starts.append(start)
        joined = joined or start * (len(own) > 1)
    for place in sorted(left_out):
        warnings.warn(f"Column {place} has no name, and is left out.", stacklevel=2)
    return _Rows(content, starts, quotes, joined)


def _decimal_mark(header: Header, head: Head, columns: dict[int, str]) -> str | None:
    """The mark of the numbers that can be read in one way only. Without one, `950` beside `1.200` is refused."""
    cells = {place: {line: row[place].strip() for line, row in head.items() if place < len(row)} for place in columns}
    fractions = [text for own in cells.values() for text in own.values() if re.fullmatch(r"[+-]?\d+[.,]\d+", text)]
    if marks := {"," if "," in text else "." for text in fractions if not re.fullmatch(GROUPED, text)}:
        return marks.pop() if len(marks) == 1 else None
    for place, own in cells.items():
        grouped = {line: text for line, text in own.items() if re.fullmatch(GROUPED, text)}
        whole = any(re.fullmatch(r"[+-]?\d{1,3}", text) for text in own.values())
        if grouped and (header.separator == ";" or (whole and len(grouped) > 2)):
            line, text = next(iter(grouped.items()))
            raise InputError(
                f"line {line}: the column '{columns[place]}' holds '{text}', whose mark may stand for decimals or for "
                "thousands. Name the decimal mark, as `decimal: '.'` or `decimal: ','`."
            )
    return None


def _ungrouped(cells: pd.Series, mark: str) -> pd.Series:
    """A column of numbers such as `1,200.5` as numbers, given the decimal mark. Any other stays as it is."""
    if cells.dtype.kind in "iufb":
        return cells
    group = "[., \xa0\u202f'’]".replace(mark, "")
    codes, texts = pd.factorize(cells)
    texts = pd.Series(texts, dtype=object).astype(str).str.strip()
    grouped = texts.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+([{mark}]\d+)?")
    if not grouped.any() or not (grouped | texts.str.fullmatch(rf"[+-]?\d+([{mark}]\d+)?")).all():
        return cells
    values = pd.to_numeric(texts.str.replace(group, "", regex=True).str.replace(",", ".")).to_numpy(float)
    return pd.Series(np.append(values, np.nan)[codes], cells.index)
