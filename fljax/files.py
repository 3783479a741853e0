"""Atomic writes, content hashes and the folders that fljax knows."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"
DRIVE_FOLDERS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives", ".shortcut-targets-by-id")
"""What a mounted Google Drive has at its top."""


def cache_dir() -> Path:
    """Where downloads, decoded datasets and compiled programs are kept: `FLJAX_CACHE_DIR`, or `~/.cache/fljax`."""
    if chosen := os.environ.get("FLJAX_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fljax"


def runs_folder() -> Path:
    """The bundled studies: inside an installed package, or beside it in a clone."""
    package = Path(__file__).parent
    return package / "runs" if (package / "runs").is_dir() else package.parent / "runs"


def drive_mount(path: Path) -> Path | None:
    """Where Google Drive is mounted, if the path is on it."""
    path = Path(os.path.realpath(path.expanduser()))
    return next((folder.parent for folder in (*reversed(path.parents), path) if folder.name in DRIVE_FOLDERS), None)


def local_cache_dir() -> Path:
    """The cache folder for what is rewritten often: `cache_dir()`, unless that is on Google Drive."""
    return Path.home() / ".cache" / "fljax" if drive_mount(cache_dir()) else cache_dir()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` when the block succeeds, and vanishes when it does not."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write a file so that a reader, or a crash, finds either the old content or the new."""
    with replacing(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(data: object, length: int = 16) -> str:
    """A hash of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:length]
