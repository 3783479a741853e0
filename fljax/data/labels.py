"""Labels and client ids, as people have them, into int32 from 0; and topics of text."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.cluster.vq import kmeans2, vq

from fljax.errors import InputError

MIN_EXAMPLES = 2
"""What a client needs: one to train on and one to evaluate on."""
TOPICS, _BUCKETS, _SAMPLE = 10, 256, 4096

Label: TypeAlias = Any
"""A class or a client as the user names it: an int or a str, and in one list all of one kind."""


def listing(items: Iterable[object], most: int = 10) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def folded(name: str) -> str:
    """A name without what people vary in writing it: case, spaces, a final stop, and a date's midnight."""
    return "".join(name.casefold().removesuffix(" 00:00:00").split()).removesuffix(".") or name


def spelt_as(known: Iterable[str], names: Iterable[str]) -> list[str]:
    """Each name, or else the only known one that is the same when `folded`."""
    known, spellings = set(known), defaultdict(list)
    for name in known:
        spellings[folded(name)].append(name)
    return [name if name in known or len(own := spellings[folded(name)]) != 1 else own[0] for name in names]


def clean_labels(
    parts: Mapping[str, ArrayLike], class_names: Sequence[str] | None
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """The named arrays, the training labels first, as int32 in 0..C-1; and the C class names."""
    arrays = [_vector(name, _from_one_hot(name, _array(name, part))) for name, part in parts.items()]
    if len({array.dtype.kind for array in arrays}) > 1:
        raise InputError(f"of {' and '.join(parts)}, one holds text and the other numbers. Label both alike.")
    if arrays[0].dtype == object:
        known = _distinct(arrays[0])
        arrays[1:] = (_respelt(own, lambda names: spelt_as(known, names)) for own in arrays[1:])
    found = _distinct(np.concatenate(arrays))
    if class_names is None:
        classes = _classes_found(found, arrays)
        names = tuple(map(str, classes))
    else:
        names = tuple(_vector("class_names", _array("class_names", class_names)).astype(str).tolist())
        classes = _classes_named(found, names)
    if len(classes) < 2:
        raise InputError(f"there is only one class ({names[0]}); classification needs two or more.")
    if list(map(str, classes)) != list(map(str, range(len(classes)))):
        mapping = listing(f"{label!r} → {index}" for index, label in enumerate(classes))
        warnings.warn(f"Classes are numbered from 0, also for options such as target_label: {mapping}.", stacklevel=2)
    return [_positions(array, classes) for array in arrays], names


def _classes_found(found: list[Label], parts: list[np.ndarray]) -> list[Label]:
    if isinstance(found[0], int) and found[0] < 0 and found != [-1, 1]:
        raise InputError(
            f"the label {found[0]} is negative, which often means 'unlabelled'. Remove those examples, or number the "
            "classes from 0."
        )
    shares = pd.Series(parts[0]).value_counts(normalize=True)
    if unseen := listing(map(repr, sorted(set(found) - set(shares.index)))):
        later = pd.Series(np.concatenate(parts[1:]))
        # New kinds of example are a few among the known. A class under another name takes a known one's place.
        if later.isin(shares.index).mean() < 0.6 or not shares.index[shares >= 0.1].isin(later).all():
            raise InputError(
                f"the test set has labels that the training set lacks: {unseen}. The training labels are "
                f"{listing(map(repr, _distinct(parts[0])))}. Label both alike, or list every class in class_names."
            )
        warnings.warn(
            f"No training example has these labels of the test set, so no model learns them: {unseen}.", stacklevel=2
        )
    return found


def _classes_named(found: list[Label], names: tuple[str, ...]) -> list[Label]:
    if len(set(names)) < len(names):
        raise InputError(f"class_names has a name twice: {listing(names)}.")
    numbers = list(range(len(names)))
    classes: list[Label] = list(names) if isinstance(found[0], str) else numbers
    if found == [number + 1 for number in numbers]:
        return found
    if unknown := sorted(set(found) - set(classes)):
        raise InputError(f"the labels {listing(map(repr, unknown))} are not among the classes {listing(classes)}.")
    return classes


def clean_client_ids(client_ids: ArrayLike, count: int) -> np.ndarray:
    """One client number for each of `count` examples, in the order of the given ids."""
    ids = _vector("client_ids", _array("client_ids", client_ids))
    if len(ids) != count:
        raise InputError(f"client_ids has {len(ids):,} entries for {count:,} training examples. Give one for each.")
    return _positions(ids, _distinct(ids))


def _array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values, object if isinstance(values, list) else None)
        if array.dtype == object:
            if pd.isna(array).any():
                raise ValueError("some are missing")
            # Names stay objects: at a fixed width, each row would pay for the longest.
            if pd.api.types.infer_dtype(array.ravel()) != "string":
                array = np.asarray(array.tolist())
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must hold one number or name for each entry: {error}.") from None


def _from_one_hot(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim != 2 or 1 in array.shape or not array.size:
        return array
    if array.dtype.kind not in "biuf" or not (np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all()):
        raise InputError(
            f"{name} has shape {array.shape} but is not one-hot. Give one class for each image, not several or "
            "probabilities."
        )
    return array.argmax(axis=1)


def _vector(name: str, array: np.ndarray) -> np.ndarray:
    """A row, a column or a vector as a vector of int64 or of objects that are NFC text."""
    if not array.size or array.ndim not in (1, 2) or array.size not in array.shape:
        raise InputError(f"{name} has shape {array.shape}, but must be a list with one or more entries.")
    array = array.reshape(-1)
    if array.dtype.kind in "UT" or pd.api.types.infer_dtype(array) == "string":
        return _respelt(array.astype(object), lambda names: [unicodedata.normalize("NFC", str(name)) for name in names])
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold whole numbers or names, not {array.dtype.name}.")
    with np.errstate(invalid="ignore"):
        whole = array.astype(np.int64)
    if (whole != array).any():
        raise InputError(f"{name} must hold whole numbers or names, but holds {array[whole != array][0]}.")
    return whole


def _respelt(names: np.ndarray, spell: Callable[[list[str]], list[str]]) -> np.ndarray:
    codes, distinct = pd.factorize(names)
    return np.array(spell(distinct.tolist()), object)[codes]


def _distinct(values: np.ndarray) -> list[Label]:
    """The distinct values in order; names that are all numbers sort as numbers."""
    distinct = sorted(pd.unique(values).tolist())
    return sorted(distinct, key=int) if all(str(value).isdecimal() for value in distinct) else distinct


def _positions(values: np.ndarray, distinct: list[Label]) -> np.ndarray:
    return pd.Index(distinct).get_indexer(values).astype(np.int32)


def place_among_own(owners: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each example, how many of its owner's come before it in this order."""
    by_owner = order[np.argsort(owners[order], kind="stable")]
    place = np.empty(len(order), int)
    place[by_owner] = np.arange(len(order)) - np.searchsorted(owners[by_owner], owners[by_owner])
    return place


def tenths(amounts: np.ndarray) -> np.ndarray:
    """For each amount, in which of `TOPICS` equally common ranges it lies."""
    return np.searchsorted(np.quantile(amounts, np.arange(1, TOPICS) / TOPICS), amounts).astype(np.int32)


def topics(tokens: np.ndarray) -> np.ndarray:
    """For each row of tokens, one of `TOPICS` clusters of like rows, by k-means on their tokens' frequencies."""

    def profiles(rows: np.ndarray) -> np.ndarray:
        places = (np.arange(len(rows))[:, None] * _BUCKETS + rows % _BUCKETS)[rows >= 0]
        counts = np.bincount(places, minlength=len(rows) * _BUCKETS).reshape(-1, _BUCKETS)
        return np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))

    sample = profiles(tokens[np.random.RandomState(0).permutation(len(tokens))[:_SAMPLE]])
    with warnings.catch_warnings(action="ignore"):  # a cluster may stay empty
        centres, _ = kmeans2(sample, sample[:TOPICS], minit="matrix")
    parts = np.split(tokens, range(_SAMPLE, len(tokens), _SAMPLE))
    return np.concatenate([vq(profiles(part), centres)[0] for part in parts])
