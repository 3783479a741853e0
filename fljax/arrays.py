"""Named arrays in a safetensors file, with a checksum, so that a damaged file is never used."""

import contextlib
import errno
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from fljax.errors import Damaged
from fljax.files import replacing


def _checksum(arrays: Mapping[str, np.ndarray], notes: object) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_arrays(path: Path, arrays: Mapping[str, ArrayLike], notes: object = None) -> None:
    """The same arrays and notes always give the same bytes. They go straight from the arrays to the file."""
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = json.dumps({"format": 1, "checksum": _checksum(dense, notes), "notes": notes})
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.numpy.save_file(dense, temporary, metadata={"fljax": header})
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None
        with contextlib.suppress(OSError):  # safetensors lets only the owner read, and not every folder has modes
            temporary.chmod(mode)


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """The arrays and the notes."""
    try:
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            header = json.loads((file.metadata() or {})["fljax"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = header["checksum"] == _checksum(arrays, header["notes"])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
        intact = False
    if not intact:
        raise Damaged(f"{path.name} is truncated, edited, or not fljax's")
    return arrays, header["notes"]
