"""Datasets in NumPy's .npz files."""

import contextlib
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fljax.data.base import Dataset, with_validation
from fljax.data.labels import listing
from fljax.errors import InputError, plain_name

_IMAGES = ("x", "images", "image", "imgs", "data", "inputs")
_LABELS = ("y", "labels", "label", "targets", "target")
_CLIENTS = ("clientids", "clientid", "clients", "client", "userids", "userid", "users")
_CLASSES = ("classnames", "classes", "labelnames", "targetnames")
_TRAIN = ("train", "training", "")
_TEST = ("test", "testing")
_VALIDATION = ("val", "valid", "validation")

DAMAGED = (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged archive raises."""


def read_npz(path: Path) -> Dataset:
    """The dataset in an .npz file, under any of the usual spellings of its keys. Pickles are never opened."""
    with _opened(path) as archive:
        roles, validation = _roles(list(archive))
        arrays = {role: _read(archive, key) for role, key in roles.items()}

    def read_validation() -> dict[str, np.ndarray]:
        with _opened(path) as archive:
            return {role: _read(archive, key) for role, key in validation.items()}

    return with_validation(arrays, read_validation, path.stem)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except InputError:
        raise
    except (*DAMAGED, RuntimeError, MemoryError) as error:
        raise InputError(f"cannot be read as an .npz file ({error}). Save it again with numpy.savez.") from None


def _read(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        return archive[key]
    except ValueError as error:
        raise InputError(
            f"'{key}' holds Python objects or is damaged ({error}). fljax opens no pickle: save images as one numeric "
            "array, and names with .astype(str)."
        ) from None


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
