"""Rows and numbers from a CSV file, as programs and spreadsheets save it."""

import codecs
import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

import pandas as pd

from fljax.errors import InputError, plain_name
from fljax.report.csv_text import unguard

_NOT_MEASURED = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", "inf", "infinity")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<group>[.,' ])\d{3}((?P=group)\d{3})*(?!(?P=group))([.,]\d+)?")
_LINE_END = re.compile(r"\r\n?|\n")
_QUOTED = re.compile(r'(?<![^,;|\s])"(""|[^"])*"')
_PERCENT_HEADER = re.compile(r"\s*[(\[]?\s*%\s*[)\]]?$")


def read_text(path: Path) -> str:
    """UTF-16 by its byte-order mark, else UTF-8, else Windows-1252."""
    content = path.read_bytes()
    try:
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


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

    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save the sheet as CSV (UTF-8).")

    def lacking(fields: list[str]) -> list[str]:
        names = set(map(column, fields))
        return [name for name in required if name not in names]

    # The delimiter and the header are those of the line that names most of the required columns.
    top = text.replace('"', "").splitlines()[:100] or [""]
    delimiter = min(",;\t|", key=lambda sign: min(len(lacking(line.split(sign))) for line in top))
    records = _records(path, text, delimiter)
    start, header = min(list(records.items())[:100] or [(1, [])], key=lambda record: len(lacking(record[1])))
    if missing := lacking(header):
        raise InputError(
            f"{path}, line {start}: no column {', '.join(missing)}. The header must name {', '.join(required)}."
        )
    columns = [column(field) for field in header]
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InputError(f"{path}, line {start}: two columns are named '{repeated[0]}'. Remove or rename one.")
    in_percent = {name for name, field in zip(columns, header, strict=True) if name in known and "%" in field}
    sheet = Sheet(path, [name for name in columns if name], in_percent, [], set())
    for line, fields in records.items():
        if line <= start or fields == header or not "".join(fields).strip():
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


def _records(path: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    """The fields of each record, by the line on which it starts."""
    width = 1 + max(line.count(delimiter) for line in _LINE_END.split(text + "\n" + _QUOTED.sub("", text)))
    stream = io.StringIO(text, newline="")
    as_text = dict(dtype=object, keep_default_na=False, skip_blank_lines=False, skipinitialspace=True)
    try:  # only the Python engine refuses a stray quote
        table = pd.read_csv(stream, sep=delimiter, names=range(width), engine="python", **as_text)
    except (pd.errors.ParserError, csv.Error) as error:
        lines = _LINE_END.split(text[: stream.tell()].rstrip())
        line = max((number for number, line in enumerate(lines, 1) if line.count('"') % 2), default=len(lines))
        raise InputError(f"{path}, line {line}: {error}. Check the quotes on that line.") from None
    rows = table.fillna("").to_numpy().tolist()
    starts = itertools.accumulate((len(_LINE_END.split(",".join(row))) for row in rows), initial=1)
    return dict(zip(starts, rows, strict=False))
