"""What a table holds beside its data: a column that stands twice, numbers of rows, and a row of totals."""

import re
import warnings
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from fljax.data.tables import cells
from fljax.errors import InputError

_ID = re.compile(r"(^|[\W_])(id|Id|ID)($|[\W_])|[a-z](Id|ID)$")
_SUMMARY = re.compile(r"(grand |sub-?)?(totals?|sum|mean|average)\W*", re.IGNORECASE)


def without_repeats(frame: pd.DataFrame, unused: Collection[str]) -> pd.DataFrame:
    """With one column of each name. Two that differ are refused, unless neither is used."""
    for name in frame.columns[frame.columns.duplicated()].difference(list(unused)):
        first, *others = (cells.names(own).astype(object) for _, own in frame[name].items())
        if (differs := np.any([own != first for own in others], axis=0)).any():
            raise InputError(
                f"two columns are named '{name}', and differ in {frame.index.name} {frame.index[differs][0]}. Rename "
                "one, or name both in dataset.drop."
            )
    return frame.loc[:, ~frame.columns.duplicated()]


def without_totals(frame: pd.DataFrame, label: str) -> pd.DataFrame:
    """A last row with a label of its own is no example if that says `Total`, or if it holds the others' sums."""
    while len(frame) > cells.FEW and (frame[label] == (name := frame[label].iloc[-1])).sum() == 1:
        numbers = frame.select_dtypes("number").astype(float)
        filled = numbers.loc[:, numbers.iloc[-1].notna() & (numbers.iloc[-1] != 0)]
        adds_up = np.isclose(filled.iloc[:-1].sum(), filled.iloc[-1], rtol=1e-4)
        if not (_SUMMARY.fullmatch(str(name).strip()) or 2 * adds_up.sum() > len(adds_up)):
            break
        warnings.warn(
            f"The last row, {frame.index.name} {frame.index[-1]}, sums up the others, and is left out.", stacklevel=2
        )
        frame = frame.iloc[:-1]
    return frame


def row_numbers(frame: pd.DataFrame, names: Iterable[str], remedy: str) -> list[str]:
    """Those of the named columns that are left out since they number the rows. Each gets a note."""
    found = [name for name in names if _numbers_rows(frame[name])]
    for name in found:
        warnings.warn(
            f"The column '{name}' numbers the rows, like an identifier, so it is left out. To use it, {remedy}.",
            stacklevel=2,
        )
    return found


def _numbers_rows(column: pd.Series) -> bool:
    """Whether a column only tells its rows apart. In a table that is sorted by class, it would give the label away."""
    if column.dtype.kind not in "iuf" or len(column) <= cells.FEW:
        return False
    values = column.to_numpy(np.float64, na_value=np.nan)
    if not (values % 1 == 0).all():
        return False
    steps = np.diff(values)
    if np.mean(steps == (np.median(steps) or np.nan)) >= 0.9 and len(np.unique(values)) > len(values) / 10:
        return True
    dense = np.ptp(values) < 2 * len(values)
    return bool(dense or _ID.search(str(column.name))) and len(np.unique(values)) == len(values)


def is_identifier(column: pd.Series) -> bool:
    """Whether a column has another text in nearly every row."""
    return not cells.holds_numbers(column) and cells.names(column).nunique() > max(cells.FEW, 0.9 * len(column))
