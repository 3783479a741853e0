"""Setting JAX up for a run: its devices, its cache of compiled programs and, on a CPU, the memory allocator."""

import contextlib
import gc
import importlib.util
import os
import subprocess
import warnings
from pathlib import Path

import jax

from fljax import malloc
from fljax.files import local_cache_dir

MAX_CPU_DEVICES = 8

MOST_MAPPINGS = 30_000
"""About half of the 65,530 that Linux allows a process by default. Beyond those, XLA crashes."""
_MAPPINGS = Path("/proc/self/maps")


def start_jax() -> None:
    """Turn on the compilation cache and make each core a device, unless the user or an earlier use has decided."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = local_cache_dir() / "compiled"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # A kill can leave half an entry. JAX then compiles that program again, which is all that is needed.
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        except OSError as error:
            warnings.warn(f"Compiled programs are not kept: {error}. Set FLJAX_CACHE_DIR.", stacklevel=2)
    if not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu"))) and not _has_nvidia_gpu():
        malloc.keep_freed_memory(_cores())
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # JAX has already made its devices
            jax.config.update("jax_num_cpu_devices", min(_cores(), MAX_CPU_DEVICES))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_nvidia_gpu() -> bool:
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return False
    return listed.returncode == 0 and b"GPU" in listed.stdout


def describe_devices() -> str:
    """The devices in use, with a warning if the machine has a GPU that JAX does not see."""
    devices = jax.local_devices()
    if devices[0].platform == "cpu" and _has_nvidia_gpu():
        warnings.warn(
            "This machine has an NVIDIA GPU, but JAX runs on the CPU. Install fljax's `cuda` extra, "
            "and check that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES do not hide the GPU.",
            stacklevel=2,
        )
    return f"{len(devices)} × {devices[0].device_kind}"


def make_room_for_programs() -> None:
    """Forget the compiled programs once they are many. Each kernel is mapped into memory, and Linux limits mappings."""
    if _MAPPINGS.exists() and _MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()
