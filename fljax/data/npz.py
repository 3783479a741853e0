"""Datasets in NumPy's .npz files."""

import contextlib
import warnings
from pathlib import Path

import numpy as np

from fljax.data.archives import opened, read
from fljax.data.base import Dataset, with_validation
from fljax.data.federated import User
from fljax.data.labels import listing
from fljax.errors import InputError, plain_name

_IMAGES = ("x", "images", "image", "imgs", "data", "inputs", "features")
_LABELS = ("y", "labels", "label", "targets", "target")
_CLIENTS = ("clientids", "clientid", "clients", "client", "userids", "userid", "users")
_CLASSES = ("classnames", "classes", "labelnames", "targetnames")
_TRAIN = ("train", "training", "")
_TEST = ("test", "testing")
_VALIDATION = ("val", "valid", "validation")


def read_npz(path: Path) -> Dataset:
    """The dataset in an .npz file, under any of the usual spellings of its keys. Pickles are never opened."""
    with opened(path) as archive:
        roles, validation = _roles(list(archive))
        arrays = {role: read(archive, key) for role, key in roles.items()}

    def read_validation() -> dict[str, np.ndarray]:
        with opened(path) as archive:
            return {role: read(archive, key) for role, key in validation.items()}

    return with_validation(arrays, read_validation, path.stem)


def npz_users(file: Path) -> list[User]:
    """One client's examples, named by its file."""
    try:
        with opened(file) as archive:
            arrays = {key: read(archive, key) for key in archive}
        roles = _roles(list(arrays))[0]
        if "x_test" in roles:
            raise InputError("there is a test set, so it is a whole dataset and no client's share. Name that file.")
    except InputError as error:
        raise InputError(f"in {file.name}, {error}") from None
    return [User(file.stem, arrays[roles["x_train"]], arrays[roles["y_train"]].ravel().tolist())]


def _roles(keys: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The key of each of `Dataset`'s arguments; those of its validation part come apart."""

    def find(words: tuple[str, ...], parts: tuple[str, ...]) -> str | None:
        spellings = {spelling for word in words for part in parts for spelling in (word + part, part + word)}
        found = [key for key in keys if plain_name(key) in spellings]
        if len(found) > 1:
            raise InputError(f"the keys {listing(found)} could mean the same. Keep one of them.")
        return found[0] if found else None

    test = _TEST if find(_IMAGES, _TEST) or find(_LABELS, _TEST) else _VALIDATION
    found = {
        "x_train": find(_IMAGES, _TRAIN),
        "y_train": find(_LABELS, _TRAIN),
        "x_test": find(_IMAGES, test),
        "y_test": find(_LABELS, test),
        "client_ids": find(_CLIENTS, _TRAIN),
        "class_names": find(_CLASSES, ("",)),
    }
    roles = {role: key for role, key in found.items() if key}
    needed = ["x_train", "y_train", *(["x_test", "y_test"] if found["x_test"] or found["y_test"] else [])]
    if missing := [role for role in needed if role not in roles]:
        raise InputError(
            f"no array for {' or '.join(missing)} among its keys ({listing(keys)}). Save it as "
            "numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    if test is _VALIDATION and "x_test" in roles:
        warnings.warn(f"The .npz has no test part, so '{roles['x_test']}' serves as the test set.", stacklevel=2)
    validation = {}
    with contextlib.suppress(InputError):  # keys that could mean the same are named below
        if test is _TEST and (x := find(_IMAGES, _VALIDATION)) and (y := find(_LABELS, _VALIDATION)):
            validation = {"x_val": x, "y_val": y}
    if unused := [key for key in keys if key not in (roles | validation).values()]:
        warnings.warn(f"These arrays of the .npz are not used: {listing(unused)}.", stacklevel=2)
    return roles, validation
