"""What a model's frozen part makes of a dataset's examples, computed once and kept in the cache folder."""

import contextlib
import hashlib
import platform
import threading
import warnings
from collections.abc import Callable

import jax
import numpy as np

from fljax.arrays import read_arrays, write_arrays
from fljax.errors import Damaged
from fljax.files import fingerprint, local_cache_dir
from fljax.tree import PyTree

_ONE_AT_A_TIME = threading.Lock()
"""Groups that start together wait for the first, and then find its file."""


def features(
    embed: Callable[[PyTree, jax.Array], jax.Array],
    fixed: PyTree,
    digest: str,
    examples: np.ndarray,
    chunk: int,
    device: jax.Device,
) -> np.ndarray:
    """`embed(fixed, examples)`, a chunk at a time. `digest` stands for the values in `fixed`, which is on the device.

    The file is named after the program, its inputs and the machine, so it holds the bits that computing would give.
    """
    program = jax.jit(embed).lower(fixed, jax.ShapeDtypeStruct((chunk, *examples.shape[1:]), examples.dtype))
    machine = platform.node(), device.device_kind, jax.__version__
    content = hashlib.sha256(np.ascontiguousarray(examples).data).hexdigest()
    name = fingerprint([program.as_text(), digest, content, machine], 32)
    path = local_cache_dir() / "features" / f"{name}.safetensors"
    with _ONE_AT_A_TIME:
        with contextlib.suppress(OSError, Damaged):
            return read_arrays(path)[0]["features"]
        warnings.warn(
            f"{len(examples):,} examples go through the frozen model once. Their features are kept in {path.parent}.",
            stacklevel=2,
        )
        compiled = program.compile()
        positions = np.pad(np.arange(len(examples)), (0, -len(examples) % chunk)).reshape(-1, chunk)
        computed = np.concatenate([np.asarray(compiled(fixed, examples[own])) for own in positions])[: len(examples)]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_arrays(path, {"features": computed})
        except OSError as error:
            warnings.warn(
                f"Features are not kept in {path.parent}: {error.strerror}. Set FLJAX_CACHE_DIR.", stacklevel=2
            )
        return computed
