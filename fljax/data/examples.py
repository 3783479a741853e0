"""Examples before they are encoded, and their split, which comes first so that nothing is learned from the test set."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from fljax.data.base import Dataset
from fljax.data.labels import clean_client_ids, clean_labels, hold_out, listing
from fljax.errors import InputError


class Examples(NamedTuple):
    inputs: pd.DataFrame
    """A row for each. The index says where it stands in its file, in units of the index's name."""
    labels: np.ndarray | None = None
    clients: np.ndarray | None = None

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(None if part is None else part[chosen] for part in self))  # type: ignore[arg-type]

    def without(self, unwanted: np.ndarray, fault: str) -> Self:
        """The other examples, with a note that these, which have `fault`, are left out."""
        if unwanted.all():
            raise InputError(f"all {len(unwanted):,} rows have {fault}.")
        if not unwanted.any():
            return self
        where = self.inputs.index[unwanted]
        count = f"{len(where):,} of {len(unwanted):,}"
        warnings.warn(f"{count} rows have {fault} and are left out: {where.name} {listing(where, 5)}.", stacklevel=2)
        return self.take(~unwanted)


def split(
    train: Examples, test: Examples | None, class_names: Sequence[str] | None = None
) -> tuple[Examples, Examples, tuple[str, ...]]:
    """Training and test examples, with classes and clients numbered from 0; and the classes' names."""
    names: tuple[str, ...] = ()
    if train.labels is not None:
        parts = {"the training labels": train.labels}
        if test is not None and test.labels is not None:
            parts["the test labels"] = test.labels
            if class_names is None:
                _check_seen(train.labels, test.labels, test.inputs.index)
        labels, names = clean_labels(parts, class_names)
        train, test = train._replace(labels=labels[0]), test and test._replace(labels=labels[-1])
    if train.clients is not None:
        train = train._replace(clients=clean_client_ids(train.clients, len(train.inputs)))
    if test is None:
        held = hold_out(np.zeros(len(train.inputs)) if train.labels is None else train.labels, "rows", train.clients)
        train, test = train.take(~held), train.take(held)
    return train, test, names


def _check_seen(train: np.ndarray, test: np.ndarray, where: pd.Index) -> None:
    trained, tested = np.unique(train).astype(str), test.astype(str)
    if (unseen := ~np.isin(tested, trained)).any():
        new, known = (listing(map(repr, np.unique(labels).tolist())) for labels in (tested[unseen], trained))
        raise InputError(
            f"the test set has labels that no training row has: {new}, first in {where.name} {where[unseen][0]}. The "
            f"training labels are {known}. Spell them alike, or remove those rows."
        )


def image_dataset(
    train: Examples, test: Examples, shape: Sequence[int], name: str, class_names: Sequence[str]
) -> Dataset:
    """Split examples whose rows are pixels, in reading order with the channels of a pixel together."""
    assert train.labels is not None and test.labels is not None
    x_train, x_test = (part.inputs.to_numpy().reshape(-1, *shape) for part in (train, test))
    numbers = [str(number) for number in range(len(class_names))]
    data = Dataset(x_train, train.labels, x_test, test.labels, train.clients, name, class_names=numbers)
    data.class_names, data.federated = tuple(class_names), train.clients is not None
    data.remarks = (f"Each row's {train.inputs.shape[1]:,} values are an image of {' × '.join(map(str, shape))}.",)
    return data
