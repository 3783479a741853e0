"""A column's cells as numbers or as names, whatever type the file's format gave them."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NoReturn

import numpy as np
import pandas as pd

from fljax.data.labels import folded, listing
from fljax.errors import InputError, plain_name, suggest

MISSING = (
    *("", "?", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null"),
    *("NaN", "-NaN", "nan", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
"""How files spell a missing value: UCI's way, and pandas's but for `None`, which is often a category."""
UNKNOWN = "?"
"""The name of a missing value."""
GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
"""A number whose mark may stand for decimals or for thousands."""
FEW = 10
"""A column with no more values than this can be categories, even if most of them are numbers."""

_NO_NUMBER = (UNKNOWN, "None", "none", "na", "-", "–", "—", ".")
_NO_AMOUNT = ("unknown", "missing", "n.a.", "n/d", "nil", "notavailable", "undefined")
"""Among many different numbers these are missing ones too, when `folded`. Among a few they are categories."""
_NUMBER_LIKE = r"(?!(\d+\.){3}\d+$)\W*(\d+|\d{1,3}([.,' ]\d{3})+)([.,]\d+)?([eE][+-]?\d+)?\W*"
"""Not an IP address or a date, though."""


def find_column(name: str, columns: Iterable[str]) -> str:
    """The column of this name, or else the only one that differs from it in case and punctuation alone."""
    columns = list(columns)
    if name not in columns and re.fullmatch(r"-\d+", name):  # which would be taken for the column without the sign
        raise InputError(f"columns are named, and not counted from the end. The last is '{columns[-1]}'.")
    alike = [column for column in columns if plain_name(column) == plain_name(tidy(name))]
    if name not in columns and len(alike) != 1:
        shown = columns[:50]
        hint = suggest(name, columns)
        raise InputError(f"there is no column '{name}'. {hint if hint.endswith('?') else suggest(name, shown)}")
    return name if name in columns else alike[0]


def tidy(value: object) -> str:
    """One spelling for each value: `12.0` is `12`, `TRUE` is `True`, and spaces and accents are regular."""
    value = value.date() if isinstance(value, pd.Timestamp) and value == value.normalize() else value
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    return text.title() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def names(cells: pd.Series, missing: Iterable[str] = MISSING) -> pd.Series:
    """The cells as a categorical column of text, with `UNKNOWN` for what is missing."""
    try:
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    except TypeError:
        raise InputError(
            f"the column '{cells.name}' holds lists or records. Name it in dataset.drop, or give each value a column."
        ) from None
    spelt = pd.Series([tidy(value) for value in distinct], dtype=object)
    spelt = spelt.mask(spelt.isin(missing) | pd.isna(distinct), UNKNOWN)
    return pd.Series(pd.Categorical(spelt).take(codes), cells.index, name=cells.name)


def blanked(cells: pd.Series, words: Collection[str]) -> pd.Series:
    """The cells, with these words and infinite numbers as missing ones."""
    gaps = names(cells, missing=()).isin(list(map(tidy, words))) if words and holds_scalars(cells) else False
    if cells.dtype.kind == "f" and (infinite := np.isinf(cells.to_numpy(float, na_value=np.nan))).any():
        warnings.warn(
            f"In the column '{cells.name}', {infinite.sum():,} infinite numbers count as missing.", stacklevel=2
        )
        gaps |= infinite
    return cells.mask(gaps) if np.any(gaps) else cells


def holds_scalars(cells: pd.Series) -> bool:
    return pd.api.types.is_scalar(cells.iloc[0])


def spelt_alike(named: pd.Series) -> pd.Series:
    """The `names`, with those that are the same when `folded` under their most frequent spelling."""
    counts, spellings = named.value_counts(), defaultdict(list)
    for name in sorted(counts.index[counts > 0], key=lambda name: (-counts[name], name)):
        spellings[folded(name)].append(name)
    if not (alike := [own for own in spellings.values() if len(own) > 1]):
        return named
    if len(spellings) == 1 or sum(len(own[0]) == 1 for own in alike) > 4:  # genotypes, or letters
        remedy = "If they differ, name the column in dataset.categorical; if not, spell them alike"
        refuse(named, (named == alike[0][1]).to_numpy(), f"and elsewhere '{alike[0][0]}' in another case. {remedy}")
    warnings.warn(
        f"In the column '{named.name}', {listing((' and '.join(map(repr, own)) for own in alike), 3)} differ only in "
        "case, spaces or a full stop, and count as one. To keep them apart, name the column in dataset.categorical.",
        stacklevel=2,
    )
    return named.astype(object).replace({name: own[0] for own in alike for name in own[1:]}).astype("category")


def holds_numbers(cells: pd.Series) -> bool:
    """Whether the cells are meant as numbers, though a few may be mistyped."""
    if cells.dtype.kind in "iuf":
        return True
    counts = names(cells).value_counts()
    counts = counts[~counts.index.isin(_NO_NUMBER)]
    texts = pd.Series(counts.index, dtype=object)
    words = int(_parse(texts).isna().sum())
    if not words or (words <= 3 and len(texts) - words > FEW):
        return True
    return len(counts) > FEW and counts[texts.str.fullmatch(_NUMBER_LIKE).to_numpy(bool)].sum() >= 0.9 * counts.sum()


def numbers(cells: pd.Series) -> np.ndarray:
    """The cells as float64, with NaN for what is missing or infinite."""
    if cells.dtype.kind in "iuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        named = names(cells).cat
        texts, codes = pd.Series(named.categories, dtype=object), named.codes.to_numpy()
        parsed, commas = _parse(texts), texts.str.contains(",").to_numpy(bool)
        if commas.any() and texts[commas].str.fullmatch(GROUPED).all():
            refuse(
                cells,
                commas[codes],
                "where the comma may mark decimals or thousands. Name the decimal mark in dataset.decimal",
            )
        gaps = texts.isin(_NO_NUMBER) | texts.map(folded).isin(list(map(folded, _NO_AMOUNT)))
        if (wrong := (parsed.isna() & ~gaps).to_numpy()).any():
            remedy = "Write a bare number, or name the word in dataset.missing, or the column in dataset.categorical"
            refuse(cells, wrong[codes], f"among numbers. {remedy}")
        values = parsed.to_numpy(np.float64)[codes]
    values = np.where(np.isinf(values), np.nan, values)
    if (huge := np.abs(values) > np.finfo(np.float32).max).any():
        refuse(cells, huge, "which is too large. Correct it, or leave the cell empty")
    return values


def _parse(texts: pd.Series) -> pd.Series:
    """NaN for what is no number. The decimal mark is the one with which more of them are numbers."""
    texts = texts.str.replace("−", "-")
    pointed = pd.to_numeric(texts, errors="coerce")
    swapped = pd.to_numeric(texts.str.translate(str.maketrans(",.", ".,")), errors="coerce")
    return swapped if swapped.count() > pointed.count() else pointed


def refuse(cells: pd.Series, wrong: np.ndarray, problem: str) -> NoReturn:
    first = int(np.argmax(wrong))
    where = f"{cells.index.name or 'row'} {cells.index[first]}"
    raise InputError(f"{where}: the column '{cells.name}' holds '{str(cells.iloc[first]).strip()}', {problem}.")
