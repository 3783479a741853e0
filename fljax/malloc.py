"""Settings of glibc's `malloc`, for a whole process that has no accelerator. Any `MALLOC_` variable turns them off.

On a CPU, XLA allocates a program's scratch space at every call. By default glibc gives it back to the system each time,
and faulting it in again takes a third of a deep network's step.
"""

import ctypes
import os
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -3, -4, -8
"""`mallopt`'s names for its settings."""
FEW_CORES = 8
"""Up to this many cores share one heap. More would wait for its lock."""
_tuned: list[ctypes.CDLL] = []


def _glibc() -> ctypes.CDLL | None:
    ours = platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ)
    return ctypes.CDLL(None) if ours else None


def keep_freed_memory(cores: int) -> None:
    """This works best before JAX starts its threads, since a thread stays with the heap that it first uses."""
    if libc := _glibc():
        _tuned[:] = [libc]
        libc.mallopt(TRIM_THRESHOLD, -1)
        libc.mallopt(MMAP_THRESHOLD, 2**25)
        if cores <= FEW_CORES:  # only the first heap can hold a block of more than 64 MB
            libc.mallopt(ARENA_MAX, 1)
            libc.mallopt(MMAP_MAX, 0)


def return_freed_memory() -> None:
    for libc in _tuned:
        libc.malloc_trim(0)
