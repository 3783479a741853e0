"""Where a named dataset's files come from: the user's folders, a download with a pinned hash, and the cache."""

import contextlib
import hashlib
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pooch
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fljax.data.archives import DAMAGED
from fljax.errors import InputError, plain_name
from fljax.files import cache_dir, replacing, sha256

Arrays = dict[str, np.ndarray]
"""`x_train`, `y_train`, `x_test` and `y_test`."""

RETRIES = 2
DECODER_REVISION = 2
"""Raised when a reader's results change, so that what it decoded before is not reused."""


@dataclass(frozen=True)
class Remote:
    """A published file."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def offline() -> bool:
    return os.environ.get("FLJAX_OFFLINE", "").lower() not in ("", "0", "false", "no")


def places(name: str, root: Path | None) -> Iterator[list[Path]]:
    """For `root` and then `FLJAX_DATA_DIR`, the folders that may hold this dataset's files, the most specific first."""
    for given in (root, os.environ.get("FLJAX_DATA_DIR")):
        if given and os.path.isdir(top := Path(os.path.expanduser(given))):
            own = [entry for entry in sorted(top.glob("*")) if plain_name(entry.name) == plain_name(name)]
            yield [folder for parent in (*own, top) for folder in (parent / "raw", parent) if os.path.isdir(folder)]


def find_files(name: str, root: Path | None, *file_names: str) -> Iterator[Path]:
    """The user's files of these names, in the order of `places`. `root` may also be such a file itself."""
    if root and root.name in file_names and os.path.isfile(root):
        yield root
    for folders in places(name, root):
        yield from (folder / file for folder in folders for file in file_names if os.path.isfile(folder / file))


@contextlib.contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Turn a failure to read into a message that names the file."""
    try:
        yield
    except InputError:
        raise
    except DAMAGED as error:
        raise InputError(f"cannot read {source} as {kind}: {error}. Replace the file or remove it.") from None


def download(name: str, remotes: Sequence[Remote], root: Path | None, remark: str = "") -> list[Path]:
    """The files, from the cache or else from their addresses. Only a file with the pinned hash is kept."""
    folder = cache_dir() / "downloads" / name
    missing = [r for r in remotes if not (os.path.isfile(folder / r.name) and sha256(folder / r.name) == r.sha256)]
    for done, remote in enumerate(missing):
        if problem := "FLJAX_OFFLINE forbids downloads" if offline() else _fetch(name, remote, folder):
            with contextlib.suppress(OSError):
                folder.rmdir()
            raise InputError(_instructions(name, missing[done:], root, f"{problem}.{remark}"))
    if root and remotes:
        warnings.warn(f"The files of {name} are not all in {root}, so a downloaded copy is used.{remark}", stacklevel=2)
    return [folder / remote.name for remote in remotes]


def _instructions(name: str, missing: Sequence[Remote], root: Path | None, problem: str) -> str:
    if root and not os.path.isfile(root):
        where = str(root)
    elif data_dir := os.environ.get("FLJAX_DATA_DIR"):
        where = str(Path(data_dir) / name)
    else:
        where = "a folder, and name that folder in FLJAX_DATA_DIR or dataset.root"
    files = "".join(f"\n  {remote.url} ({remote.size:,} bytes)" for remote in missing)
    return f"the dataset {name} was not found, and {problem} Put these files, as they are, in {where}:{files}"


class _Downloader:
    """Runs each of pooch's attempts, and stands between it and the file to move a progress bar."""

    def __init__(self, remote: Remote, progress: Progress) -> None:
        self.progress = progress
        self.task = progress.add_task(f"Downloading {remote.name}", total=remote.size)
        self.size = remote.size

    def __call__(self, url: str, path: str, store: pooch.Pooch) -> None:
        self.progress.reset(self.task)
        with open(path, "wb") as self.file:
            pooch.HTTPDownloader(chunk_size=2**16)(url, self, store)

    def write(self, chunk: bytes) -> None:
        self.progress.advance(self.task, self.file.write(chunk))
        if self.file.tell() > self.size:
            raise ValueError("longer than the published file")

    def flush(self) -> None:
        self.file.flush()


def _fetch(name: str, remote: Remote, folder: Path) -> str | None:
    """Download one file. Returns what went wrong, if anything did."""
    mirror = os.environ.get("FLJAX_MIRROR")
    url = f"{mirror.rstrip('/')}/{name}/{remote.name}" if mirror else remote.url
    store = pooch.Pooch(folder, "", {remote.name: remote.sha256}, {remote.name: url}, retry_if_failed=RETRIES)
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as progress:
            store.fetch(remote.name, downloader=_Downloader(remote, progress))
    except OSError as error:
        return f"{url} could not be downloaded to {folder} ({_cause(error)})"
    except ValueError:
        return f"what {url} sent was refused: it is cut short or is another file (its SHA-256 is not the pinned one)"
    finally:
        logger.setLevel(level)
    return None


def _cause(error: BaseException) -> str:
    """The innermost error, which says the most in the fewest words."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__


def cached(name: str, files: Iterable[Path], decode: Callable[[], Arrays]) -> Arrays:
    """What `decode` makes of these files. The cache is keyed by their content, so an edited file is decoded anew."""
    key = hashlib.sha256(f"{DECODER_REVISION}".encode())
    for file in files:
        with reading(file, "a file"):
            key.update(os.fsencode(f"{file.parent.name}/{file.name} {sha256(file)}\n"))
    path = cache_dir() / "datasets" / f"{name}-{key.hexdigest()[:24]}.npz"
    # A damaged copy fails its CRC, and is made again like a missing one.
    with contextlib.suppress(*DAMAGED), path.open("rb") as stored, np.lib.npyio.NpzFile(stored) as archive:
        return dict(archive)
    arrays = decode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as output:
            np.savez(output, **arrays)  # type: ignore[arg-type]
    except OSError as error:
        warnings.warn(f"{name} cannot be cached ({error}). Set FLJAX_CACHE_DIR to a folder with room.", stacklevel=2)
    return arrays
