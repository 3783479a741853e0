"""LEAF's JSON (Caldas et al.): FEMNIST, Shakespeare, Sent140 and the synthetic set."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fljax.data.federated import User
from fljax.delimited import require_size
from fljax.errors import InputError

TWEET_FIELD = 4


def leaf_users(file: Path) -> Iterator[User]:
    require_size(file.stat().st_size)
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
            yield User(name, inputs, y)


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
