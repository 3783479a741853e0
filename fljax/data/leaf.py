"""LEAF's JSON (Caldas et al.), whose users are the clients: FEMNIST, Shakespeare, Sent140 and the synthetic set."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fljax.data.base import Dataset
from fljax.data.examples import Examples, image_dataset, split
from fljax.data.reading import Reading
from fljax.data.tables.fitting import table_dataset
from fljax.data.text.corpus import ANSWER, TEXT, TEXT_KEYS, text_dataset
from fljax.errors import InputError

FEMNIST_SHAPE = (28, 28)
SHAKESPEARE_LENGTH = 80
TWEET_FIELD = 4


class _User(NamedTuple):
    name: str
    x: np.ndarray | list[str]
    """Rows of numbers, or texts."""
    y: list[int | str]


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.glob("*") if not entry.name.startswith("."))


def _files(path: Path) -> dict[str, list[Path]]:
    """The JSON files of `train` and of `test`. LEAF's scripts leave them under data/, or unsplit in all_data/."""
    if not os.path.isdir(path):
        return {"train": [path]} if path.suffix.lower() == ".json" else {}
    entries = _entries(path)
    folders = {entry.name.lower(): entry for entry in entries if os.path.isdir(entry)}
    if "train" in folders:
        parts = {part: _files(folders[part]).get("train") for part in ("train", "test") if part in folders}
        return {part: files for part, files in parts.items() if files} if parts["train"] else {}
    if inner := folders.get("data") or folders.get("all_data"):
        return _files(inner)
    files = [entry for entry in entries if entry.suffix.lower() == ".json"]
    if folders or 2 * len(files) < len(entries) or not files:
        return {}
    named = {file.stem.lower(): file for file in files}
    return {part: [file] for part, file in named.items()} if named.keys() == {"train", "test"} else {"train": files}


def is_leaf(path: Path) -> bool:
    """Whether this is a JSON file or a folder of them. A stray one among images does not count."""
    return bool(_files(path))


def read_leaf(path: Path, reading: Reading) -> Dataset:
    """Which of LEAF's datasets it is shows in the examples."""
    files = _files(path)
    if reading.test is not None:
        if "test" in files:
            raise InputError("it has a test set of its own. Remove dataset.test.")
        if not (given := _files(Path(reading.test))):
            raise InputError(f"the test set {reading.test} must be a JSON file or a folder of them.")
        files["test"] = given["train"]
    parts = {part: [user for file in own for user in _users(file)] for part, own in files.items()}
    _check_alike(parts)
    name, first = path.name if path.is_dir() else path.stem, parts["train"][0]
    continued = isinstance(first.x, list) and all(_is_character(y) for user in parts["train"] for y in user.y)
    continued = continued and not all(str(y).isdecimal() for user in parts["train"] for y in user.y)
    train = _examples(parts.pop("train"), continued)
    test = _examples(parts.pop("test"), continued) if parts else None
    if isinstance(first.x, list):
        reading.allow("LEAF's text", "label", "test", *TEXT_KEYS)
        if continued:
            usual = {
                "tokenizer": reading.tokenizer or "characters",
                "max_length": reading.max_length or SHAKESPEARE_LENGTH,
            }
            reading = reading.model_copy(update=usual)
        return text_dataset(train, test, name, reading)
    reading.allow("LEAF's rows of numbers", "label", "test")
    train, test, classes = split(train, test, _numbered_classes(train, test))
    if first.x.shape[1] == np.prod(FEMNIST_SHAPE):
        return image_dataset(train, test, FEMNIST_SHAPE, name, classes)
    return table_dataset(train, test, name, classes)


def _is_character(label: object) -> bool:
    return isinstance(label, str) and len(label) == 1


def _users(file: Path) -> Iterator[_User]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file.name} cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict) or not isinstance(data := content.get("user_data"), dict):
        raise InputError(f"{file.name} is not in LEAF's format, which has the keys users and user_data.")
    listed = content.get("users")
    if absent := [user for user in (listed if isinstance(listed, list) else []) if str(user) not in data]:
        raise InputError(f"{file.name} lists the user '{absent[0]}', who is not in its user_data.")
    for name, own in data.items():
        where = f"in {file.name}, the user '{name}'"
        x, y = (own.get(key) if isinstance(own, dict) else None for key in "xy")
        if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
            raise InputError(f"{where} must have lists x and y of one length.")
        if x:
            inputs = _inputs(x, where)
            if not all(isinstance(label, int | float | str) for label in y):
                raise InputError(f"{where} has a label in y that is missing, or is neither a number nor a name.")
            yield _User(name, inputs, y)


def _inputs(x: list[Any], where: str) -> np.ndarray | list[str]:
    try:
        rows = np.array(x, np.float32)
        if rows.ndim > 1 and np.isfinite(rows).all():
            return rows.reshape(len(x), -1)
    except (ValueError, TypeError):
        texts = [row[TWEET_FIELD] if isinstance(row, list) and len(row) > TWEET_FIELD else row for row in x]
        images = isinstance(x[0], str) and x[0].endswith(".jpg")  # CelebA's examples are the names of files
        if all(isinstance(text, str) for text in texts) and not images:
            return texts
    raise InputError(
        f"{where} has an x that is not as in FEMNIST, Shakespeare, Sent140 or the synthetic set: rows of finite "
        "numbers of one length, texts, or lists whose fifth field is a text."
    )


def _check_alike(parts: dict[str, list[_User]]) -> None:
    if empty := [part for part, users in parts.items() if not users]:
        raise InputError(f"no user has a {empty[0]} example.")
    kinds = {
        "texts" if isinstance(user.x, list) else f"rows of {user.x.shape[1]} numbers": user.name
        for users in parts.values()
        for user in users
    }
    if len(kinds) > 1:
        found = " and ".join(f"'{name}' has {kind}" for kind, name in kinds.items())
        raise InputError(f"the users' examples differ: {found}. Keep each dataset in a folder of its own.")


def _examples(users: list[_User], continued: bool) -> Examples:
    users = sorted(users, key=lambda user: user.name)
    labels = np.array([label for user in users for label in user.y])
    clients = np.repeat([user.name for user in users], [len(user.y) for user in users])
    if isinstance(users[0].x, list):
        inputs = pd.DataFrame({TEXT: [text for user in users for text in user.x]})
    else:
        inputs = pd.DataFrame(np.concatenate([user.x for user in users]), copy=False).rename(columns=str)
    inputs = inputs.rename_axis("example")
    if continued:
        return Examples(inputs.assign(**{ANSWER: labels.astype(str)}), None, clients)
    return Examples(inputs, labels, clients)


def _numbered_classes(train: Examples, test: Examples | None) -> list[str] | None:
    """A sample of the writers may lack some classes, and the others keep their numbers."""
    labels = np.concatenate([part.labels for part in (train, test) if part and part.labels is not None])
    if labels.dtype.kind in "if" and labels.min() >= 0 and labels.max() < 100:
        return [str(number) for number in range(int(labels.max()) + 1)]
    return None
