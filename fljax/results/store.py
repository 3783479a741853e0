"""The result folder, and what state each cell in it is in. The format is described in docs/results.md."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from fljax.errors import Damaged, InputError
from fljax.files import fingerprint, sha256, write_atomically
from fljax.results import lease

FORMAT = 1

STUDY, FLOORS = "study.json", "floors"
CONFIG, PROVENANCE, SUMMARY = "config.json", "provenance.json", "summary.json"
ROUNDS, WEIGHTS, CLIENTS, LOG = "rounds.csv", "weights.csv", "clients.csv", "log.txt"
RECALL, CLIENT_ACCURACY = "recall.csv", "client_accuracy.csv"
TRIGGER, LEARNED, STATE = "trigger.safetensors", "learned.safetensors", "state.safetensors"
MODEL, CHECKPOINT, LEASE, ATTEMPTS = "model.safetensors", "checkpoint.safetensors", "running.json", "attempts"
MODEL_CODE = "model_code"
"""The key of config.json that holds the hash of a user's model."""

Document = dict[str, Any]
"""The content of a JSON file."""


def write_record(path: Path, content: Document) -> None:
    """Write JSON with the format version and a checksum of its own content."""
    record = json.loads(json.dumps({"format": FORMAT, **content}))
    text = json.dumps({**record, "checksum": fingerprint(record, 64)}, indent=1) + "\n"
    if not path.exists() or path.read_bytes() != text.encode():
        write_atomically(path, text)


def read_record(path: Path) -> Document | None:
    """What `write_record` wrote, or None if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise Damaged(f"{path.name} is truncated or is not JSON") from None
    if not isinstance(record, dict) or record.pop("checksum", None) != fingerprint(record, 64):
        raise Damaged(f"{path.name} was edited")
    if record["format"] > FORMAT:
        raise InputError(f"{path} has format {record['format']}, and this fljax reads up to {FORMAT}. Upgrade fljax.")
    return record


class CellFolder:
    """One cell's files. It is finished once it has a summary, which is written last and holds the others' hashes."""

    def __init__(self, root: Path, cell: str) -> None:
        self.id = cell
        self.path = root / "cells" / cell
        self._mark = root / "finished" / cell
        self._floor = root / FLOORS / f"{cell}.json"

    def summary(self) -> Document | None:
        finished = self._mark.exists()  # looked at first, since a run may finish the cell meanwhile
        summary = read_record(self.path / SUMMARY)
        if summary is None and finished:
            raise Damaged(f"{SUMMARY} is missing")
        if summary and summary["cell"] != self.id:
            raise Damaged(f"{SUMMARY} belongs to cell {summary['cell']}")
        return summary

    def read(self, name: str, summary: Document | None) -> bytes | None:
        """A file's content, checked against the summary if that lists it."""
        expected = summary and summary["files"].get(name)
        try:
            content = (self.path / name).read_bytes()
        except FileNotFoundError:
            if expected:
                raise Damaged(f"{name} is missing") from None
            return None
        if expected and hashlib.sha256(content).hexdigest() != expected["sha256"]:
            raise Damaged(f"{name} {'is truncated' if len(content) < expected['bytes'] else 'was edited'}")
        return content

    def floor(self) -> Document | None:
        """The `asr` of the cell's trigger on an unpoisoned `model`, which is named by its cell or its file's hash."""
        return read_record(self._floor)

    def write_floor(self, rates: dict[str, float], model: str) -> None:
        self._floor.parent.mkdir(exist_ok=True)
        write_record(self._floor, {"cell": self.id, **rates, "model": model})

    def damage(self) -> list[str]:
        """What is wrong with a finished cell's files."""
        try:
            summary = self.summary()
        except Damaged as error:
            return [str(error)]
        problems = []
        for name in summary["files"] if summary else ():
            try:
                self.read(name, summary)
            except Damaged as error:
                problems.append(str(error))
        return problems

    @property
    def running(self) -> bool:
        return lease.is_held(self.path / LEASE)

    def claim(self) -> "Claim | None":
        """The right to train the cell, or None if another run holds it."""
        claim = Claim(self)
        return claim if claim.acquire() else None

    def settled(self) -> bool:
        """Whether it is done or diverged, with every file intact, so that no run need touch it."""
        return not self.damage() and (self.summary() or {}).get("status") in ("done", "diverged")

    def seal(self, summary: Document) -> None:
        """Finish the cell. A mark outside its folder lets `verify` tell a lost cell from one that never ran."""
        sealed = (CONFIG, PROVENANCE, ROUNDS, WEIGHTS, CLIENTS, RECALL, CLIENT_ACCURACY, LOG, MODEL, TRIGGER, LEARNED)
        names = [name for name in sealed if (self.path / name).exists()]
        files = {
            name: {"bytes": (self.path / name).stat().st_size, "sha256": sha256(self.path / name)} for name in names
        }
        write_record(self.path / SUMMARY, {"cell": self.id, **summary, "files": files})
        self.tidy()

    def mark(self) -> None:
        if not self._mark.exists():
            self._mark.parent.mkdir(exist_ok=True)
            self._mark.touch()

    def tidy(self) -> None:
        """The steps after the summary, which a kill may have cut off."""
        self.mark()
        for spent in (*self.path.glob("checkpoint*.safetensors"), *self.path.glob(".tmp*")):  # safetensors' temporaries
            spent.unlink(missing_ok=True)

    def unseal(self) -> None:
        self._mark.unlink(missing_ok=True)


class Claim(lease.Lease):
    """A run's hold on a cell. The run writes the cell's files in `folder`, and always calls `release`."""

    def __init__(self, folder: CellFolder) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        super().__init__(folder.path / LEASE)
        self.folder = folder

    def checkpointed(self) -> None:
        """Called after each checkpoint."""


class Store:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser()

    @classmethod
    def existing(cls, root: str | os.PathLike[str]) -> "Store":
        store = cls(root)
        if not os.path.exists(store.root / STUDY) and not os.path.isdir(store.root / "cells"):
            problem = "holds no fljax results" if os.path.exists(store.root) else "does not exist"
            raise InputError(f"{store.root} {problem}. Give the folder that `fljax run` wrote, such as results/NAME.")
        return store

    def make(self) -> None:
        """Create the folder, and make sure that it can be written to."""
        try:
            (self.root / "cells").mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.root / "cells", prefix=".", buffering=0) as probe:
                probe.write(b"0")
        except OSError as error:
            raise InputError(f"cannot write results to {self.root}: {error.strerror}. Choose another --out.") from None

    def cell(self, cell: str) -> CellFolder:
        return CellFolder(self.root, cell)

    def flush(self) -> None:
        """Called when a run ends, however it ends."""

    def cell_ids(self) -> list[str]:
        """Every cell that has been started here."""
        folders = {path.name for path in (self.root / "cells").glob("[!.]*") if path.is_dir()}
        return sorted(folders | {path.name for path in (self.root / "finished").glob("[0-9a-f]" * 16)})

    def prune(self) -> list[int]:
        """Delete the state that finished cells keep for going on, and return each file's size."""
        files = {path: path.stat().st_size for path in self.root.glob(f"cells/**/{STATE}")}
        for path in files:
            path.unlink()
        return list(files.values())

    def study(self) -> Document | None:
        """The study last run: `name`, `axes` and `cells`, each with a `key`, `cell`, `labels`, `axes` and `facts`."""
        return read_record(self.root / STUDY)

    def write_study(self, name: str, axes: list[str], cells: list[Document]) -> None:
        write_record(self.root / STUDY, {"name": name, "axes": axes, "cells": cells})
