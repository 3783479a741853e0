"""CSV that a spreadsheet opens safely and that reads back exactly."""

import re
from typing import Any

import numpy as np
import pandas as pd

# Text that already starts with apostrophes before such a sign gets one more, so that the guard can always be undone.
# Space at either end is guarded too, since a reader strips it from other fields.
_FORMULA = re.compile(r"'*[=+\-@\s]|.*\s\Z", re.DOTALL)
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard(text: str) -> str:
    """The inverse of `guard`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def plain(value: Any) -> str:
    """A value as text: numbers at full precision, whole ones without `.0`, and nothing for what is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        return "" if value != value else repr(float(value)).removesuffix(".0")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return "" if value is None or value is pd.NA else str(value)


def _field(value: Any) -> str:
    # Python's csv module does not always quote a lone carriage return, at which a reader then ends the row.
    text = guard(value) if isinstance(value, str) else plain(value)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def to_csv(frame: pd.DataFrame) -> str:
    """A frame's columns as CSV, without its index."""
    rows = [map(str, frame.columns), *frame.itertuples(index=False, name=None)]
    return "".join(",".join(map(_field, row)) + "\n" for row in rows)
