"""What produced a result: the code, the libraries and the machine."""

import functools
import json
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import fljax
from fljax.results.store import Document

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _git(*arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", "-C", str(Path(fljax.__file__).parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _commit() -> Document:
    """fljax's own commit: of its checkout, or the one that pip installed from. Never that of a project around it."""
    if _git("ls-files", "--error-unmatch", "__init__.py"):
        return {"commit": _git("rev-parse", "HEAD"), "dirty": bool(_git("status", "--porcelain"))}
    try:
        origin = metadata.distribution("fljax").read_text("direct_url.json") or "{}"
    except metadata.PackageNotFoundError:
        origin = "{}"
    commit = json.loads(origin).get("vcs_info", {}).get("commit_id")
    return {"commit": commit, "dirty": False if commit else None}


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


@functools.cache
def software() -> Document:
    return {
        "fljax": fljax.__version__,
        **_commit(),
        "python": platform.python_version(),
        "libraries": {name: metadata.version(name) for name in LIBRARIES},
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
    }


def in_one_line(attempt: Document) -> str:
    commit = f" ({attempt['commit'][:10]}{', dirty' if attempt['dirty'] else ''})" if attempt["commit"] else ""
    device = attempt["processor"] if attempt["device"] == "cpu" else attempt["device"]
    changed = "".join(f", {name}={value}" for name, value in attempt.get("jax_settings", {}).items())
    return f"fljax {attempt['fljax']}{commit}, JAX {attempt['libraries']['jax']}, {device}{changed}"
