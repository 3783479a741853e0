"""How each column is encoded, decided on the training rows; and what the user should know of that."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fljax.data.labels import listing
from fljax.data.tables import cells
from fljax.data.tables.columns import Column, Columns, places
from fljax.errors import InputError, optional, plain_name

MAX_CATEGORIES = 100
"""A column's rarer categories, like those that only the test set has, are encoded as zeros."""
SAMPLE = 20_000
"""The rows on which a column is compared with the label."""
GIVEAWAY = 0.95
"""The share of the label's entropy above which a column is suspected of being a copy."""
LISTED = 30


def encoded(form: Columns, frame: pd.DataFrame, part: str) -> np.ndarray:
    """Rows that the form was not fitted on. A column none of whose values it knows would be all zeros."""
    try:
        rows = form.encode(frame)
        for column, place in places(form.columns):
            if column.categories and len(rows) >= 5 and not rows[:, place].any():
                known = f"and no row has a category that the model knows, such as '{column.categories[0]}'"
                values = frame[cells.find_column(column.name, frame)]
                cells.refuse(values, np.ones(1, bool), f"{known}. Spell them alike, or name the column in dataset.drop")
    except InputError as error:
        raise InputError(f"among the {part} rows, {error}") from None
    return rows


def fit(frame: pd.DataFrame, labels: np.ndarray, categorical: Collection[str]) -> tuple[Columns, dict[str, str]]:
    """The form, and the columns that are of no use, each with the reason.

    They go by name, so that their order in the file changes nothing.
    """
    sample = np.random.RandomState(0).permutation(len(frame))[:SAMPLE]
    told: dict[Column, float] = {}
    unusable = {}
    for name in sorted(frame, key=_natural_order):
        numeric = name not in categorical and cells.holds_numbers(frame[name])
        values = pd.Series(cells.numbers(frame[name]), name=name) if numeric else cells.names(frame[name])
        distinct = values.nunique(dropna=False)
        if distinct == 1:
            unusable[name] = "empty" if values.iloc[0] == cells.UNKNOWN or values.isna().all() else "constant"
        elif not numeric and name not in categorical and distinct > max(cells.FEW, 0.9 * len(values)):
            unusable[name] = "an identifier"
            warnings.warn(
                f"The column '{name}' has another text in nearly every row, like an identifier, so it is left out. If "
                "it is prose to classify, name it in dataset.text.",
                stacklevel=2,
            )
        else:
            values = values if numeric or name in categorical else cells.spelt_alike(values)
            column = standardising(values) if numeric else _categories(values)
            told[column] = _information(values.iloc[sample], labels[sample])
    if not told:
        reasons = listing(f"'{name}' is {reason}" for name, reason in unusable.items())
        raise InputError(f"no column is left to learn from{reasons and ': '}{reasons}.")
    if copies := [repr(column.name) for column, share in told.items() if share > GIVEAWAY]:
        warnings.warn(
            f"The label can be read from one column alone, which may be a copy of it: {listing(copies)}. If so, name "
            "the column in dataset.drop.",
            stacklevel=2,
        )
    ranks = {column: rank for rank, column in enumerate(sorted(told, key=told.__getitem__))}
    return Columns(tuple(replace(column, rank=ranks[column]) for column in told)), unusable


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), plain_name(name)), name


def standardising(values: pd.Series) -> Column:
    scaler = optional("sklearn.preprocessing", "tables").StandardScaler().fit(values.to_numpy()[:, None])
    # A sum's last digits depend on the processor, and a cell's name must not.
    mean, deviation = (float(f"{statistic[0]:.11g}") for statistic in (scaler.mean_, scaler.scale_))
    return Column(str(values.name), None, mean, deviation, bool(values.hasnans))


def _categories(values: pd.Series) -> Column:
    counts = values.value_counts()
    frequent = sorted(counts.index, key=lambda category: (-counts[category], category))
    if len(frequent) > MAX_CATEGORIES:
        warnings.warn(
            f"The column '{values.name}' has {len(frequent):,} categories. The {MAX_CATEGORIES} most frequent are told "
            "apart, and the rest count as one.",
            stacklevel=2,
        )
    return Column(str(values.name), tuple(frequent[:MAX_CATEGORIES]))


def _information(values: pd.Series, labels: np.ndarray) -> float:
    """The share of the labels' entropy that a column explains, in groups too large to explain it by chance."""
    groups = max(2, min(len(values) // 10, max(64, labels.max() + 1)))
    if values.dtype.kind == "f" and values.nunique() > groups:
        values = (values.rank(method="min") - 1) * groups // len(values)
    values = values.where(values.isin(values.value_counts().index[:groups]))
    return round(optional("sklearn.metrics", "tables").homogeneity_score(labels, pd.factorize(values)[0]), 9)


def account(columns: Sequence[Column], left_out: Mapping[str, str]) -> list[str]:
    parts = {
        "Numbers, standardised": [column.name for column in columns if not column.categories],
        "With missing numbers, set to the mean and flagged": [column.name for column in columns if column.gaps],
        "Categories, one-hot": [f"{column.name} ({column.width})" for column in columns if column.categories],
        "Not inputs": [f"{name} ({reason})" for name, reason in left_out.items()],
    }
    return [f"{how}: {listing(names, LISTED)}." for how, names in parts.items() if names]
