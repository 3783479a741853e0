"""Data that comes by user, as LEAF's and TensorFlow Federated's does. The users are the clients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fljax.data.base import Dataset, apart, image_dataset, table_dataset
from fljax.data.examples import TEST_SHARE, Examples, Parts, split
from fljax.data.images.pixels import SLACK
from fljax.data.labels import MIN_EXAMPLES
from fljax.data.reading import Reading
from fljax.data.repeats import originals
from fljax.data.text.corpus import ANSWER, TEXT, TEXT_KEYS, text_dataset
from fljax.errors import InputError

FEMNIST_SHAPE = (28, 28)
SHAKESPEARE_LENGTH = 80


class User(NamedTuple):
    name: str
    x: np.ndarray | list[str]
    """Rows of numbers, images, or texts."""
    y: Sequence[int | str] | None
    """None for texts whose every token is predicted."""


def read_users(
    files: Mapping[str, list[Path]], users_of: Callable[[Path], Iterable[User]], name: str, reading: Reading
) -> Dataset:
    """Which kind of data it is shows in the examples."""
    users = {part: [user for file in own for user in users_of(file) if len(user.x)] for part, own in files.items()}
    _check_alike(users)
    first, continued = users["train"][0], _continues(users["train"])
    given = len(users) > 1
    parts = {part: _examples(own, continued) for part, own in users.items()}
    if isinstance(first.x, list):
        reading.allow("text that comes by user", "label", "test", *TEXT_KEYS)
        if continued:
            usual = {"tokenizer": "characters", "max_length": SHAKESPEARE_LENGTH}
            reading = reading.model_copy(update={key: getattr(reading, key) or value for key, value in usual.items()})
        data = text_dataset(_by_position(parts["train"]) if continued and not given else parts, name, reading)
    else:
        reading.allow("numbers that come by user", "label", "test")
        shape = _image_shape(parts, first.x.shape[1:])
        parts, classes = split(parts, originals, _numbered_classes(parts))
        data = (
            image_dataset(parts, classes, name, shape) if shape else table_dataset(parts, classes, name, reading.like)
        )
    return apart(data) if given else data


def _continues(users: list[User]) -> bool:
    """Whether each text is a window of one length, and its label the character that comes next."""
    if not isinstance(users[0].x, list) or users[0].y is None:
        return False
    labels, texts = {label for user in users for label in user.y or ()}, [text for user in users for text in user.x]
    if not all(isinstance(label, str) and len(label) == 1 for label in labels) or "".join(labels).isdecimal():  # type: ignore[arg-type]
        return False
    return len(set(map(len, texts))) == 1 and 2 * len(labels & set("".join(texts))) > len(labels)


def _by_position(examples: Examples) -> Parts:
    """Each user's last fifth as the test set. A window that was drawn at random would be answered by the next."""
    users = pd.Series(examples.clients).groupby(examples.clients)
    place, count = users.cumcount().to_numpy(), users.transform("size").to_numpy()
    held = place >= np.maximum(np.round((1 - TEST_SHARE) * count), MIN_EXAMPLES)
    return {"train": examples.take(~held), "test": examples.take(held)} if held.any() else {"train": examples}


def _image_shape(parts: Parts, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """None for rows that are no images, or whose pixels have been standardised."""
    if any(own.inputs.to_numpy().min() < -SLACK or own.inputs.to_numpy().max() > 255 for own in parts.values()):
        return None
    return shape if len(shape) > 1 else FEMNIST_SHAPE if shape[0] == np.prod(FEMNIST_SHAPE) else None


def _check_alike(parts: dict[str, list[User]]) -> None:
    if empty := [part for part, users in parts.items() if not users]:
        raise InputError(f"no user has a {empty[0]} example.")
    kinds = {
        "texts" if isinstance(user.x, list) else f"rows of {user.x[0].size} numbers": user.name
        for users in parts.values()
        for user in users
    }
    if len(kinds) > 1:
        found = " and ".join(f"'{name}' has {kind}" for kind, name in kinds.items())
        raise InputError(f"the users' examples differ: {found}. Keep each dataset in a folder of its own.")


def _examples(users: list[User], continued: bool) -> Examples:
    users = sorted(users, key=lambda user: user.name)
    labels = None if users[0].y is None else np.array([label for user in users for label in user.y])  # type: ignore[union-attr]
    clients = np.repeat(np.array([user.name for user in users], object), [len(user.x) for user in users])
    if isinstance(users[0].x, list):
        inputs = pd.DataFrame({TEXT: [text for user in users for text in user.x]})
    else:
        rows = np.concatenate([user.x for user in users])
        inputs = pd.DataFrame(rows.reshape(len(rows), -1), copy=False).rename(columns=str)
    inputs = inputs.rename_axis("example")
    if continued:
        return Examples(inputs.assign(**{ANSWER: labels}), None, clients)
    return Examples(inputs, labels, clients)


def _numbered_classes(parts: Parts) -> list[str] | None:
    """A sample of the writers may lack some classes, and the others keep their numbers."""
    labels = np.concatenate([own.labels for own in parts.values()])  # type: ignore[misc]
    if labels.dtype.kind in "iuf" and labels.min() >= 0 and labels.max() < 100:
        return [str(number) for number in range(int(labels.max()) + 1)]
    return None
