"""A result folder on Google Drive.

Drive keeps each deleted or replaced file in its Trash, which counts against the quota, and it uploads late and in any
order. So a cell trains in a working folder on local disk, and Drive gets its finished files and few checkpoints.
"""

import filecmp
import os
import shutil
import sys
import time
import warnings
from pathlib import Path

from fljax.arrays import read_arrays
from fljax.errors import Damaged
from fljax.files import drive_mount, fingerprint, local_cache_dir
from fljax.results.store import ATTEMPTS, CHECKPOINT, CONFIG, LEASE, MODEL, SUMMARY, CellFolder, Claim, Store

CHECKPOINT_SECONDS = 600.0
"""The least time between two of a cell's checkpoints on Drive."""
CHECKPOINT_BYTES_PER_HOUR = 250e6
"""The most that the checkpoints of all cells in training add to Drive."""
SLOTS = (CHECKPOINT, "checkpoint.2.safetensors")
"""Checkpoints take these names in turn, so that one is whole while the other is on its way."""


def open_store(root: str | os.PathLike[str]) -> Store:
    """A result folder that a run is to write to."""
    return DriveStore(root) if drive_mount(Path(root)) else Store(root)


class DriveStore(Store):
    def __init__(self, root: str | os.PathLike[str]) -> None:
        super().__init__(root)
        self.working = Store(local_cache_dir() / "working" / fingerprint(str(self.root.resolve())))
        self.training: set[str] = set()
        self.unflushed: dict[str, DriveCell] = {}

    def cell(self, cell: str) -> "DriveCell":
        return DriveCell(self, cell)

    def flush(self) -> None:
        """Have Drive upload everything, and only then drop the checkpoints and working files of finished cells."""
        cells, self.unflushed = list(self.unflushed.values()), {}
        for cell in cells:
            if claim := cell.working.claim():  # or another run has gone on with it
                try:
                    cell.upload()
                finally:
                    claim.release()
        if not cells:
            return
        uploaded = _flush(self.root)
        for cell in cells:
            if cell.settled():
                shutil.rmtree(cell.working.path, ignore_errors=True)
                cell.working.unseal()
                if uploaded:
                    cell.tidy()


def _flush(root: Path) -> bool:
    """Whether Drive has everything. Only a notebook's own process can mount it again, so no other unmounts it."""
    if "google.colab" not in sys.modules:
        warnings.warn(
            "Google Drive may still be uploading. In Colab, call google.colab.drive.flush_and_unmount() before you "
            "close the runtime.",
            stacklevel=2,
        )
        return False
    from google.colab import drive

    mount, here = drive_mount(root), Path.cwd()
    drive.flush_and_unmount()
    drive.mount(str(mount))
    os.chdir(here)  # a working directory on Drive does not outlive its mount
    return True


class DriveCell(CellFolder):
    """A cell's files on Drive. A claim holds only on this machine, since Drive would deliver it too late to another."""

    def __init__(self, store: DriveStore, cell: str) -> None:
        super().__init__(store.root, cell)
        self.store, self.working = store, store.working.cell(cell)

    @property
    def running(self) -> bool:
        return self.working.running

    def claim(self) -> Claim | None:
        claim = _DriveClaim(self)
        return claim if claim.acquire() else None

    def _slots(self) -> list[Path]:
        """Oldest first, and before them any that is free."""
        paths = [self.path / name for name in SLOTS]
        return sorted(paths, key=lambda path: path.stat().st_mtime_ns if path.exists() else 0)

    def download(self) -> None:
        """Fill an empty working folder. A cell of which only a part arrived goes on from its last whole checkpoint."""
        if (self.working.path / CONFIG).exists():
            return
        self.working.unseal()
        checkpoint = None if self.settled() else next(filter(_is_whole, reversed(self._slots())), None)
        left = {LEASE, *SLOTS, *([SUMMARY, MODEL] if checkpoint and self.damage() else [])}
        if checkpoint:
            shutil.copyfile(checkpoint, self.working.path / CHECKPOINT)
        for name in sorted(_files(self.path), key=lambda name: name == Path(CONFIG)):
            if str(name) not in left:
                _copy(self.path / name, self.working.path / name)

    def upload(self) -> None:
        """Write those of the working folder's files that Drive lacks, the summary last."""
        names = sorted(_files(self.working.path), key=lambda name: (name == Path(SUMMARY), name.parts[0] != ATTEMPTS))
        sealed = Path(SUMMARY) in names
        for name in names:
            source, target, earlier = self.working.path / name, self.path / name, self.path / name.name
            if name.parts[0] == ATTEMPTS and not target.exists() and _same(source, earlier):
                target.parent.mkdir(parents=True, exist_ok=True)
                earlier.rename(target)
            elif name == Path(CHECKPOINT):
                if not any(_same(source, slot) for slot in self._slots()):
                    _copy(source, self._slots()[0])
            elif name != Path(LEASE) and not _same(source, target):
                _copy(source, target)
        if sealed:
            self.mark()
        else:
            self.unseal()
            (self.path / SUMMARY).unlink(missing_ok=True)


class _DriveClaim(Claim):
    def __init__(self, cell: DriveCell) -> None:
        super().__init__(cell.working)
        self._cell = cell
        self._uploaded = time.monotonic()

    def acquire(self) -> bool:
        if not super().acquire():
            return False
        try:
            self._cell.download()
        except BaseException:
            super().release()
            raise
        self._cell.store.training.add(self._cell.id)
        return True

    def checkpointed(self) -> None:
        size = (self.folder.path / CHECKPOINT).stat().st_size * len(self._cell.store.training)
        if time.monotonic() - self._uploaded >= max(CHECKPOINT_SECONDS, 3600 * size / CHECKPOINT_BYTES_PER_HOUR):
            self._upload()

    def release(self) -> None:
        try:
            if self.held:
                self._upload()
        finally:
            self._cell.store.training.discard(self._cell.id)
            super().release()

    def _upload(self) -> None:
        self._cell.store.unflushed[self._cell.id], self._uploaded = self._cell, time.monotonic()
        try:
            self._cell.upload()
        except OSError as error:  # `flush` tries again, and raises
            warnings.warn(f"Cell {self._cell.id} is only in {self.folder.path} so far: {error}.", stacklevel=2)


def _files(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("[!.]*") if path.is_file()]


def _same(one: Path, other: Path) -> bool:
    filecmp.clear_cache()  # it goes by size and time, which a quick rewrite leaves as they were
    return other.exists() and filecmp.cmp(one, other, shallow=False)


def _copy(source: Path, target: Path) -> None:
    """With no temporary file, which Drive would upload too. The hashes show a copy that was cut short."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _is_whole(checkpoint: Path) -> bool:
    try:
        read_arrays(checkpoint)
    except (Damaged, FileNotFoundError):
        return False
    return True
