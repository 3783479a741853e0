"""How much memory this process may use, and whether an error says that memory has run out."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_EXHAUSTED = re.compile(r"RESOURCE_EXHAUSTED|out.of.memory|failed to allocate|ALLOC_FAILED|MemoryError", re.IGNORECASE)


def memory_limit() -> int:
    """In bytes, the least of the machine's memory and the limits of a container, a Slurm job and `ulimit -v`."""
    return min([psutil.virtual_memory().total, *_of_cgroups(), *_of_slurm(), *_of_process()])


def _of_cgroups() -> Iterator[int]:
    """Of this process's group and of those above it, in either version. A container sees its own as the topmost."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, place = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, file = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        group = Path(place.lstrip("/"))
        limits = (_text(top / folder / file).strip() for folder in (group, *group.parents))
        yield from (int(limit) for limit in limits if limit.isdigit())


def _of_slurm() -> Iterator[int]:
    """Not every cluster puts its jobs in cgroups. Slurm counts in MiB, and 0 stands for the whole node."""
    names = "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"
    node, each, cpus = (int(value) if (value := os.environ.get(name, "")).isdigit() else 0 for name in names)
    if mebibytes := node or each * cpus:
        yield mebibytes * 2**20


def _of_process() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        yield limit


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def out_of_memory(error: BaseException) -> bool:
    """XLA says `RESOURCE_EXHAUSTED` only for the program that ran out. One that waited for it says `INTERNAL`."""
    from_xla = hasattr(error, "error_code_string") or str(error).startswith(("RESOURCE_EXHAUSTED:", "INTERNAL:"))
    return isinstance(error, MemoryError) or (from_xla and bool(_EXHAUSTED.search(str(error))))
