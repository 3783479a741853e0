"""A table's column of labels, as classes or as amounts."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fljax.data.examples import Examples
from fljax.data.reading import as_list
from fljax.data.tables import cells
from fljax.errors import InputError

MANY_CLASSES = 20
"""With more than this, a label is suspected of being an amount."""


def labels_of(examples: Examples, column: pd.Series, missing: str | Sequence[str] | None, exact: bool) -> Examples:
    """The examples that have a label, with it. `exact` keeps labels apart that differ only in their spelling."""
    if missing is None:
        _refuse_doubtful_gaps(column)
    named = cells.names(column, cells.MISSING if missing is None else ["", *as_list(missing)])
    gaps = (named == cells.UNKNOWN).to_numpy()
    return examples.without(gaps, f"no value in '{named.name}'")._replace(labels=_labels(named[~gaps], exact))


def amounts_of(examples: Examples, column: pd.Series, missing: str | Sequence[str] | None) -> Examples:
    """The examples that have a number to predict, with it."""
    if not cells.holds_numbers(column := cells.blanked(column, as_list(missing))):
        raise InputError(f"regression predicts numbers, and '{column.name}' holds text. Remove dataset.task.")
    gaps = np.isnan(amounts := cells.numbers(column))
    return examples.without(gaps, f"no value in '{column.name}'")._replace(labels=amounts[~gaps])


def _refuse_doubtful_gaps(column: pd.Series) -> None:
    """`NA` may be North America, and `null` a class of activity."""
    named = cells.names(column, missing=[""])
    counts = named.value_counts().drop(cells.UNKNOWN, errors="ignore")
    gaps, others = counts[counts.index.isin(cells.MISSING)], counts.index.difference(cells.MISSING).astype(str)
    if gaps.empty or others.empty or not others.str.contains(r"[^\W\d]").all():
        return
    if others.str.fullmatch("[A-Z]{2,3}").all() or gaps.iloc[0] >= counts.sum() / 10:
        word = gaps.index[0]
        remedy = f"Set `missing: '{word}'` to leave those rows out, or `missing: ''` to keep them"
        cells.refuse(column, (named == word).to_numpy(), f"which may be a class or a missing value. {remedy}")


def _labels(named: pd.Series, exact: bool) -> np.ndarray:
    """Whole numbers if all of them are, and otherwise names."""
    classes = pd.Series(named.unique(), dtype=object)
    values = pd.to_numeric(classes.str.replace(",", "."), errors="coerce")
    fractional = values.notna() & (values % 1 != 0)
    if fractional.any() and (values.notna().all() or fractional.sum() > max(cells.FEW, values.isna().sum())):
        problem = "but labels are classes. To predict an amount from a table's columns, set dataset.task to regression"
        cells.refuse(named, named.isin(classes[fractional]).to_numpy(), problem)
    if values.isna().any() or (values.abs() > 2**53).any():
        return (named if exact else cells.spelt_alike(named)).to_numpy(object)
    return values.to_numpy(np.int64)[pd.Index(classes).get_indexer(named)]


def check_classes(labels: np.ndarray, column: str) -> None:
    classes = np.sort(pd.unique(labels))
    problem = f"label '{column}' has {len(classes):,} different values in {len(labels):,} rows"
    remedy = "If it is an amount, set dataset.task to regression."
    if len(classes) > max(MANY_CLASSES, len(labels) / 2):
        raise InputError(f"the {problem}, so they are not classes. Name another column. {remedy}")
    if len(classes) > MANY_CLASSES and labels.dtype.kind == "i" and classes[-1] > len(classes):
        warnings.warn(f"The {problem}, and each is taken as a class. {remedy}", stacklevel=2)
