"""How each column is encoded, decided on the training rows; and what the user should know of that."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fljax.data.base import Dataset
from fljax.data.examples import Examples
from fljax.data.labels import listing
from fljax.data.tables import cells
from fljax.data.tables.columns import Column, Columns
from fljax.errors import InputError, optional, plain_name

MAX_CATEGORIES = 100
"""A column's rarer categories, like those that only the test set has, are encoded as zeros."""
SAMPLE = 20_000
"""The rows on which a column is compared with the label."""
GIVEAWAY = 0.95
"""The share of the label's entropy above which a column is suspected of being a copy."""
LISTED = 30


def table_dataset(
    train: Examples,
    test: Examples,
    name: str,
    class_names: Sequence[str],
    *,
    categorical: Collection[str] = (),
    left_out: Mapping[str, str] | None = None,
) -> Dataset:
    """Split examples as a dataset. `left_out` holds the columns that are gone already, each with the reason."""
    assert train.labels is not None and test.labels is not None
    form, unusable = _fit(train.inputs, train.labels, categorical)
    x_train = form.encode(train.inputs)
    try:
        x_test = form.encode(test.inputs)
    except InputError as error:
        raise InputError(f"among the test rows, {error}") from None
    remarks = _account(form.columns, {**(left_out or {}), **unusable})
    return Dataset.encoded(
        form, x_train, train.labels, x_test, test.labels, train.clients, name, class_names=class_names, remarks=remarks
    )


def _fit(frame: pd.DataFrame, labels: np.ndarray, categorical: Collection[str]) -> tuple[Columns, dict[str, str]]:
    """The columns go by name, so that their order in the file changes nothing."""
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
            column = _numbers(values, distinct) if numeric else _categories(values)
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


def _numbers(values: pd.Series, distinct: int) -> Column:
    name = str(values.name)
    if distinct == len(values) > cells.FEW and (values % 1 == 0).all():
        counts_rows = values.max() - values.min() < 2 * len(values) or values.is_monotonic_increasing
        if counts_rows or re.search(r"(^|[\W_])(id|Id|ID)($|[\W_])|[a-z](Id|ID)$", name):
            warnings.warn(
                f"The column '{name}' has another whole number in every row, like an identifier. It is used as a "
                "number; to leave it out, name it in dataset.drop.",
                stacklevel=2,
            )
    scaler = optional("sklearn.preprocessing", "tables").StandardScaler().fit(values.to_numpy()[:, None])
    # A sum's last digits depend on the processor, and a cell's name must not.
    mean, deviation = (float(f"{statistic[0]:.11g}") for statistic in (scaler.mean_, scaler.scale_))
    return Column(name, None, mean, deviation, bool(values.hasnans))


def _categories(values: pd.Series) -> Column:
    counts = values.value_counts()
    frequent = sorted(counts.index, key=lambda category: (-counts[category], category))
    if len(frequent) > MAX_CATEGORIES:
        warnings.warn(
            f"The column '{values.name}' has {len(frequent):,} categories. The {MAX_CATEGORIES} most frequent are told "
            "apart, and the rest count as one.",
            stacklevel=2,
        )
    note_lookalikes(frequent[:MAX_CATEGORIES], str(values.name))
    return Column(str(values.name), tuple(frequent[:MAX_CATEGORIES]))


def note_lookalikes(values: Sequence[str], column: str) -> None:
    spellings = defaultdict(list)
    for value in values:
        spellings[value.casefold().rstrip(".")].append(repr(value))
    if alike := [" and ".join(own) for own in spellings.values() if len(own) > 1]:
        warnings.warn(
            f"In the column '{column}', {listing(alike, 3)} differ only in case or a full stop, yet count apart.",
            stacklevel=2,
        )


def _information(values: pd.Series, labels: np.ndarray) -> float:
    """The share of the labels' entropy that a column explains, in groups too large to explain it by chance."""
    groups = max(2, min(len(values) // 10, max(64, labels.max() + 1)))
    if values.dtype.kind == "f" and values.nunique() > groups:
        values = (values.rank(method="min") - 1) * groups // len(values)
    values = values.where(values.isin(values.value_counts().index[:groups]))
    return round(optional("sklearn.metrics", "tables").homogeneity_score(labels, pd.factorize(values)[0]), 9)


def _account(columns: Sequence[Column], left_out: Mapping[str, str]) -> list[str]:
    parts = {
        "Numbers, standardised": [column.name for column in columns if not column.categories],
        "With missing numbers, set to the mean and flagged": [column.name for column in columns if column.gaps],
        "Categories, one-hot": [f"{column.name} ({column.width})" for column in columns if column.categories],
        "Not inputs": [f"{name} ({reason})" for name, reason in left_out.items()],
    }
    return [f"{how}: {listing(names, LISTED)}." for how, names in parts.items() if names]
