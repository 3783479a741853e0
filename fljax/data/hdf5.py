"""The HDF5 files of TensorFlow Federated and FedML, which hold a group for each user under `examples`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fljax.data.federated import User
from fljax.data.labels import listing
from fljax.delimited import require_size
from fljax.errors import InputError, optional

_INPUTS = ("pixels", "image", "x", "snippets", "tokens")
_LABELS = ("label", "y")


def hdf5_users(file: Path) -> Iterator[User]:
    h5py = optional("h5py", "hdf5")
    try:
        with h5py.File(file, "r") as content:
            if not isinstance(users := content.get("examples"), h5py.Group):
                raise InputError(f"{file.name} has no group 'examples' of users, but {listing(content)}.")
            require_size(sum(array.nbytes for user in users.values() for array in user.values()))
            yield from (_user(name, own, file) for name, own in users.items())
    except (OSError, AttributeError) as error:
        raise InputError(f"{file.name} cannot be read as TensorFlow Federated's HDF5: {error}.") from None


def _user(name: str, group: Any, file: Path) -> User:
    x, y = (next((group[key] for key in keys if key in group), None) for keys in (_INPUTS, _LABELS))
    texts = x is not None and x.dtype.kind in "OS"
    if x is None or (y is None and not texts) or (y is not None and len(x) != len(y)):
        raise InputError(
            f"in {file.name}, the user '{name}' has {listing(group)}. It needs one of {listing(_INPUTS)}, and but for "
            "text as many entries in label or y."
        )
    inputs = x.asstr()[()].tolist() if texts else np.asarray(x)
    return User(name, inputs, None if y is None else (y.asstr() if y.dtype.kind in "OS" else y)[()].ravel().tolist())
