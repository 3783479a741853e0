"""Records from a file of separated values, as programs and spreadsheets save it."""

import contextlib
import csv
import io
import itertools
import json
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pandas.io.common import get_handle, infer_compression

from fljax.errors import InputError, plain_name

SEPARATORS = ",;\t| "
"""A space stands for any run of spaces and tabs."""
HEAD = 200
"""How many lines show the separator, the header and the decimal mark."""
MAX_UNPACKED = 16 * 2**30
MAX_LINE = 2**26


class Header(NamedTuple):
    separator: str
    line: int
    fields: list[str]


class StrayQuote(InputError):
    """A quote that neither opens nor closes a field."""


def require_size(unpacked: float) -> None:
    if unpacked > MAX_UNPACKED:
        raise InputError(
            f"it unpacks to about {unpacked / 2**30:,.0f} GiB, and the limit is {MAX_UNPACKED // 2**30} GiB. Save a "
            "sample of its rows, or fewer columns."
        )


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """A text file's lines, unpacked as they are asked for. Without `encoding` it is Unicode, as its first bytes say."""
    packing, size, unpacked = infer_compression(path.name.lower(), "infer"), path.stat().st_size, 0
    with path.open("rb") as file, get_handle(file, "rb", compression=packing, is_text=False) as opened:
        content = io.BufferedReader(opened.handle)
        text = io.TextIOWrapper(content, encoding or json.detect_encoding(content.peek(4)[:4]), newline="")
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), "")):
            before, unpacked = unpacked, unpacked + len(line)
            if not number or before >> 24 != unpacked >> 24:  # what has been unpacked so far tells the whole
                require_size(size if not number else unpacked * size / file.tell())
            if len(line) == MAX_LINE:
                raise InputError(f"line {number + 1} is longer than {MAX_LINE // 2**20} MiB, so it holds no table.")
            yield line if number else line.removeprefix("\ufeff")


def head_of(path: Path, encoding: str | None = None) -> list[str]:
    with contextlib.closing(lines(path, encoding)) as own:  # type: ignore[type-var]
        head = list(itertools.islice(own, HEAD))
    if not any(map(str.strip, head)):
        raise InputError("it is empty.")
    if "\0" in head[0]:
        raise InputError("it is not a text file. Save it as CSV (UTF-8).")
    return head


def records(
    source: Iterable[str], separator: str, quotes: bool = True, strict: bool = True
) -> Iterator[tuple[int, list[str], list[str]]]:
    """The line on which each record starts, its fields, and its lines. Blank records are passed over."""
    csv.field_size_limit(2**31 - 1)
    own: list[str] = []

    def kept() -> Iterator[str]:
        for line in source:
            own.append(line.replace("\t", " ").strip(" \r\n") + "\n" if separator == " " else line)
            yield own[-1]

    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    start = 1
    try:
        for fields in csv.reader(kept(), delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting):  # type: ignore[arg-type]
            if any(map(str.strip, fields)):
                yield start, fields, own
            start, own = start + len(own), []
    except csv.Error as error:
        raise StrayQuote(f'line {start}: {error}. Within quotes, write a quote as "".') from None


def plain(field: str) -> str:
    return plain_name(unicodedata.normalize("NFKC", field))


def _numbered(rows: list[list[str]], width: int) -> bool:
    """Whether all rows have this width, and begin with a number of their own. R writes no name above those."""
    numbers = {row[0] for row in rows if len(row) == width and row[0].isdecimal() and row[-1].strip()}
    return len(numbers) == len(rows) > 2


def find_header(head: list[str], wanted: Iterable[str], name: Callable[[str], str] = plain) -> Header:
    """The first full line that names the most wanted columns, under the separator that makes the rows most like it."""
    names = set(map(name, wanted))

    def matches(fields: list[str]) -> int:
        return len(names & {name(field) for field in fields if len(field) < 200})

    def filled(fields: list[str]) -> int:
        return sum(map(bool, fields))

    def comment(fields: list[str]) -> bool:
        return bool(names) and "".join(fields).startswith("#")

    found: dict[tuple[int, bool, float, bool, int], Header] = {}
    for separator, quotes in itertools.product(SEPARATORS, (True, False)):
        rows = {line: fields for line, fields, _ in records(head, separator, quotes, strict=False)} or {1: []}
        usual = statistics.median(map(filled, rows.values()))
        line, fields = max(
            rows.items(), key=lambda row: (matches(row[1]), 2 * filled(row[1]) > usual, not comment(row[1]))
        )
        below = [other for start, other in rows.items() if start > line]
        fields = ["", *fields] if _numbered(below, len(fields) + 1) else fields
        alike = statistics.mean(len(other) == len(fields) for other in (fields, *below))
        if (quotes or not any('"' in field for field in fields)) and (separator != " " or alike >= 0.9):
            rank = matches(fields), len(fields) > 1, alike, separator != " ", len(fields)
            found.setdefault(rank, Header(separator, line, fields))
    return found[max(found)]
