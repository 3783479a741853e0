"""Examples that stand twice, and whether that can be chance. A copy on each side of a split leaks the test set."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

CHANCE = 0.05
"""A repetition is a copy if fewer than this many like it are to be expected among independent columns."""
COMMON = 0.05
"""An example that makes up more than this share of the data is a common outcome, and no copy."""
FEW = 20
"""Fewer examples than this say nothing of what can be chance."""
LONG_TEXT = 30
"""The bytes from which two texts are not alike by chance."""
MOST_COLUMNS = 256


def row_hashes(examples: np.ndarray) -> np.ndarray:
    """64 bits for each example, the same on every machine."""
    digests = (hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in examples)
    return np.frombuffer(b"".join(digests), "<u8")


def _columns(examples: np.ndarray) -> Iterable[np.ndarray]:
    rows = examples.reshape(len(examples), -1)
    return (rows[:, place] for place in np.random.RandomState(0).permutation(rows.shape[1])[:MOST_COLUMNS])


def _improbable(columns: Iterable[np.ndarray | pd.Series], rows: np.ndarray, total: int) -> np.ndarray:
    """Whether other examples would hardly have the values of these rows, judged by each column's frequencies."""
    expected = np.full(len(rows), np.log(total))
    for column in columns:
        if (expected < np.log(CHANCE)).all():
            break
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        others = np.bincount(codes)[codes] - 1
        unseen = max(np.mean(others > 0), 1 / total)  # how likely a value that stands once is to come again
        expected += np.log(np.maximum(others[rows], unseen) / total)
    return expected < np.log(CHANCE)


def _rare(hashes: np.ndarray) -> np.ndarray:
    codes = pd.factorize(hashes)[0]
    return (np.bincount(codes)[codes] <= max(5, COMMON * len(hashes))) & (len(hashes) >= FEW)


def distinctive(examples: np.ndarray, hashes: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The mask `chosen`, without the examples that could well stand elsewhere by chance."""
    rows = np.flatnonzero(chosen & _rare(hashes)) if chosen.any() else np.zeros(0, int)
    found = np.zeros(len(examples), bool)
    found[rows] = _improbable(_columns(examples), rows, len(examples))
    return found


def originals(examples: np.ndarray | pd.DataFrame) -> np.ndarray:
    """For each example, the position of the first of which it is a copy, or else its own."""
    if isinstance(examples, np.ndarray):
        hashes, columns = row_hashes(examples), _columns(examples)
    else:
        hashes, columns = (
            pd.util.hash_pandas_object(examples, index=False).to_numpy(),
            (own for _, own in examples.items()),
        )
    _, first, codes, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    rows, found = np.flatnonzero((counts[codes] > 1) & _rare(hashes)), np.arange(len(examples))
    rows = rows[_improbable(columns, rows, len(examples))]
    found[rows] = first[codes[rows]]
    return found


def original_texts(texts: Iterable[str]) -> np.ndarray:
    """`originals` for texts, whatever their case and spacing."""
    plain = [" ".join(text.casefold().split()).encode() for text in texts]
    codes = pd.factorize(np.array(plain, object))[0]
    copies = _rare(codes) & (np.fromiter(map(len, plain), int) >= LONG_TEXT)
    return np.where(copies, np.unique(codes, return_index=True)[1][codes], np.arange(len(plain)))
