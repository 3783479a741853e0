"""Rows and numbers from a CSV file, as programs and spreadsheets save it."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

from fljax import delimited
from fljax.errors import InputError, plain_name
from fljax.report.csv_text import unguard

_NOT_MEASURED = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "inf", "infinity")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<group>[.,' ])\d{3}((?P=group)\d{3})*(?!(?P=group))([.,]\d+)?")
_PERCENT_HEADER = re.compile(r"\s*[(\[]?\s*%\s*[)\]]?$")


def read_text(path: Path) -> str:
    with _as_text(path):
        return "".join(delimited.lines(path))


@contextlib.contextmanager
def _as_text(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the sheet in that encoding, as CSV (UTF-8).") from None
    except InputError as error:
        raise InputError(f"{path}{', ' if isinstance(error, delimited.StrayQuote) else ': '}{error}") from None


@dataclass
class Sheet:
    path: Path
    columns: list[str]
    percent_columns: set[str]
    rows: list["Row"]
    decimal_marks: set[str]
    """Those that the file uses beyond doubt."""


@dataclass
class Row:
    sheet: Sheet
    line: int
    fields: dict[str, str]

    def text(self, column: str) -> str:
        raw = self.fields.get(column, "")
        return unguard(raw) if unguard(raw) != raw else raw.strip()

    def refuse(self, column: str, problem: str) -> NoReturn:
        raise InputError(f"{self.sheet.path}, line {self.line}: {column} is '{self.text(column)}'{problem}")

    def is_number(self, column: str) -> bool:
        """Whether a field that may also be text is a number. `007` is text, as is `1,2` among decimal points."""
        text = self.fields.get(column, "").strip()
        listed = "," in text and self.sheet.decimal_marks == {"."}
        return bool(_NUMBER.fullmatch(text.removesuffix("%").rstrip())) and not listed and not re.match(r"0\d", text)

    def number(self, column: str, *, may_be_large: bool = True) -> float | None:
        text = " ".join(self.text(column).replace("−", "-").replace("’", "'").split())
        if text.lower() in _NOT_MEASURED:
            return None
        percent = text.endswith("%") or column in self.sheet.percent_columns
        text = text.removesuffix("%").rstrip()
        if may_be_large and (grouped := _GROUPED.fullmatch(text)):
            mark, marks = grouped["group"], self.sheet.decimal_marks or {"."}
            if not _NUMBER.fullmatch(text) or (self.sheet.decimal_marks and mark not in marks):
                text = text.replace(mark, "")
            elif marks != {mark}:
                self.refuse(column, f", where '{mark}' may mark decimals or thousands. Write it as 1234 or 1.2340.")
        if not _NUMBER.fullmatch(text):
            self.refuse(column, ", which is not a number. Correct it, or leave it empty if it was not measured.")
        value = float(Decimal(text.replace(",", ".")).scaleb(-2 * percent))
        if not math.isfinite(value):
            self.refuse(column, ", which is too large. Correct it, or leave it empty.")
        return value

    def rate(self, column: str) -> float | None:
        value = self.number(column, may_be_large=False)
        if value is not None and not 0 <= value <= 1:
            self.refuse(column, f", but a rate lies in [0, 1]. Write 0.85 or 85%, or name the column '{column} (%)'.")
        return value

    def whole(self, column: str, minimum: int = 0) -> int | None:
        text = self.text(column)
        value = int(text) if text.isdecimal() else self.number(column)
        if value is not None and (value % 1 or value < minimum):
            self.refuse(column, f", but must be a whole number of at least {minimum}.")
        return None if value is None else int(value)


def read_sheet(path: Path, required: Sequence[str], known: Collection[str], numeric: Collection[str]) -> Sheet:
    """The rows under the first line that names the `required` columns. Blank rows and repeated headers are skipped.

    The `known` columns are found whatever their case and spacing. The `numeric` ones show the decimal mark.
    """
    spelling = {plain_name(name): name for name in known}

    def column(field: str) -> str:
        return spelling.get(plain_name(_PERCENT_HEADER.sub("", field)), unguard(field.strip()))

    with _as_text(path):
        separator, start, header = delimited.find_header(delimited.head_of(path), required, column)
        records = {line: fields for line, fields, _ in delimited.records(delimited.lines(path), separator)}
    if missing := [name for name in required if name not in map(column, header)]:
        raise InputError(
            f"{path}, line {start}: no column {', '.join(missing)}. The header must name {', '.join(required)}."
        )
    columns = [column(field) for field in header]
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InputError(f"{path}, line {start}: two columns are named '{repeated[0]}'. Remove or rename one.")
    in_percent = {name for name, field in zip(columns, header, strict=True) if name in known and "%" in field}
    sheet = Sheet(path, [name for name in columns if name], in_percent, [], set())
    for line, fields in records.items():
        if line <= start or fields == header:
            continue
        for place, field in enumerate(fields):
            row_number = place == 0 and field.strip().isdecimal()
            if field.strip() and not row_number and not "".join(columns[place : place + 1]):
                raise InputError(
                    f"{path}, line {line}: '{field}' is in column {place + 1}, which has no name. Name the column, or "
                    "put quotes around a field that holds the delimiter."
                )
        sheet.rows.append(Row(sheet, line, dict(zip(columns, fields, strict=False))))
    for figure in (row.text(name).rstrip("% \xa0\u202f") for row in sheet.rows for name in numeric):
        if _NUMBER.fullmatch(figure) and not _GROUPED.fullmatch(figure):
            sheet.decimal_marks |= set(figure) & {".", ","}
    return sheet
