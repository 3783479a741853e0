"""Examples before they are encoded, and their split, which comes first so that nothing is learned from the test set."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fljax.data.labels import MIN_EXAMPLES, clean_client_ids, clean_labels, listing, place_among_own
from fljax.errors import InputError

TEST_SHARE = 0.2
NAMES = {"train": "training", "test": "test", "val": "validation"}


class Examples(NamedTuple):
    inputs: Any
    """Images, or a data frame whose index says where each row stands in its file, in units of the index's name."""
    labels: np.ndarray | None = None
    clients: np.ndarray | None = None

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(None if part is None else part[chosen] for part in self))

    def without(self, unwanted: np.ndarray, fault: str) -> Self:
        """The other rows, with a note that these, which have `fault`, are left out."""
        if unwanted.all():
            raise InputError(f"all {len(unwanted):,} rows have {fault}.")
        if not unwanted.any():
            return self
        where = self.inputs.index[unwanted]
        count = f"{len(where):,} of {len(unwanted):,}"
        warnings.warn(f"{count} rows have {fault} and are left out: {where.name} {listing(where, 5)}.", stacklevel=2)
        return self.take(~unwanted)


Parts = dict[str, Examples]
"""`train`, and any of `test` and `val`."""
Originals = Callable[[Any], np.ndarray]
"""Gives each of some inputs the position of the first of which it is a copy."""


def split(
    parts: Parts, originals: Originals, class_names: Sequence[str] | None = None, *, classes: bool = True
) -> tuple[Parts, tuple[str, ...]]:
    """Rows with a test set, and with classes and clients numbered from 0; and the classes' names."""
    parts, names = {part: parts[part] for part in NAMES if part in parts}, tuple[str, ...]()
    if "val" in parts and "test" not in parts:
        warnings.warn("There is no labelled test set, so the validation set serves as one.", stacklevel=2)
        parts["test"] = parts.pop("val")
    if classes and parts["train"].labels is not None:
        given: dict[str, Any] = {f"the {NAMES[part]} labels": own.labels for part, own in parts.items()}
        labels, names = clean_labels(given, class_names)
        parts = {part: own._replace(labels=numbers) for (part, own), numbers in zip(parts.items(), labels, strict=True)}
    if (train := parts["train"]).clients is not None:
        parts["train"] = train._replace(clients=clean_client_ids(train.clients, len(train.inputs)))
    return (parts if "test" in parts else parts | held_out(parts["train"], "rows", originals)), names


def _fifth_of_each(labels: np.ndarray) -> np.ndarray:
    rng = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        held[members[: min(max(round(TEST_SHARE * len(members)), 1), len(members) - 1)]] = True
    return held


def held_out(examples: Examples, noun: str, originals: Originals | None) -> Parts:
    """A fifth of each class as the test set, and at least one of two or more. It is the same for every seed of a study.

    Copies stay together, and each client keeps two examples if it has them.
    """
    labels = examples.labels
    of_each = " of each class" if labels is None or labels.dtype.kind != "f" else ""
    labels = labels if labels is not None and of_each else np.zeros(len(examples.inputs))
    held, first = _fifth_of_each(labels), originals(examples.inputs) if originals else np.arange(len(labels))
    copies = ""
    if (held != held[first]).any():
        distinct, places = np.unique(first, return_inverse=True)
        held = _fifth_of_each(labels[distinct])[places]
        copies = f" {len(first) - len(distinct):,} repeat another beyond chance, and stay on its side."
    if not held.any():
        raise InputError(f"there is no test set, and no class has two {noun} to make one from. Add {noun}.")
    if examples.clients is not None:
        held &= place_among_own(examples.clients, np.argsort(held, kind="stable")) >= MIN_EXAMPLES
        held &= ~np.isin(first, first[~held])
        if not held.any():
            raise InputError(
                f"there is no test set, and no client has {noun} to spare for one. Give dataset.test, or clients "
                f"with more than {MIN_EXAMPLES} {noun}."
            )
    warnings.warn(
        f"There is no test set, so {held.sum():,} of the {len(labels):,} {noun} are held out as one: about "
        f"{TEST_SHARE:.0%}{of_each}, the same for every seed.{copies}",
        stacklevel=2,
    )
    return {"train": examples.take(~held), "test": examples.take(held)}
