"""CSV that a spreadsheet opens safely and that reads back exactly."""

import re

import numpy as np
import pandas as pd

# Text that already starts with apostrophes before such a sign gets one more, so that the guard can always be undone.
# Space at either end is guarded too, since a reader strips it from other fields.
_FORMULA = re.compile(r"'*[=+\-@\s]|.*\s\Z", re.DOTALL)
# pandas quotes a field that shares a sign with the row's end. A spreadsheet may split fields or rows at any of these.
_ROW_END = ";\t\r\n\uffff"


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguard(text: str) -> str:
    """The inverse of `guard`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def plain(value: object) -> str:
    """A value as text: numbers at full precision, whole ones without `.0`, and nothing for what is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        return "" if value != value else repr(float(value)).removesuffix(".0")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return "" if value is None or value is pd.NA else str(value)


def to_csv(frame: pd.DataFrame) -> str:
    """A frame's columns as CSV, without its index."""
    text = frame.astype(object).map(lambda value: guard(value) if isinstance(value, str) else plain(value))
    header = [guard(str(name)) for name in frame.columns]
    return text.to_csv(index=False, header=header, lineterminator=_ROW_END).replace(_ROW_END, "\n")
