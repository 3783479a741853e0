"""The arrays of an .npz file. Pickles are never opened."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fljax.delimited import require_size
from fljax.errors import InputError

DAMAGED = (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged archive raises."""


@contextlib.contextmanager
def opened(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            require_size(sum(member.file_size for member in archive.zip.infolist()))  # type: ignore[union-attr, misc]
            yield archive
    except InputError:
        raise
    except (*DAMAGED, RuntimeError, MemoryError) as error:
        raise InputError(f"cannot be read as an .npz file ({error}). Save it again with numpy.savez.") from None


def read(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        return archive[key]
    except ValueError as error:
        raise InputError(
            f"'{key}' holds Python objects or is damaged ({error}). fljax opens no pickle: save examples as one "
            "numeric array, and names with .astype(str)."
        ) from None
