"""One run's hold on one cell: recovering what is there, and writing checkpoints and the result. It trains nothing."""

import contextlib
import shutil
import time
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fljax.arrays import read_arrays, write_arrays
from fljax.columns import DETECTION, METRICS
from fljax.errors import Damaged, brief, explain, untraceable
from fljax.files import PARTIAL, write_atomically
from fljax.results import history, outcomes, provenance, store
from fljax.results.history import Record
from fljax.results.store import CellFolder, Claim, Document

Content = str | tuple[dict[str, np.ndarray], Any]
"""Of a file: text, or arrays with their notes."""


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    history: list[Record]
    inherited: Sequence[Document] = ()
    """If it is another cell's, the attempts that trained it."""


def attempts_of(folder: CellFolder) -> list[Document]:
    return (store.read_record(folder.path / store.PROVENANCE) or {}).get("attempts", [])


class Attempt:
    """A claimed cell. Call `recover` and `begin`, then `finish`, `diverge` or `fail`, and always `release`."""

    def __init__(self, claim: Claim, data: str, validation: str | None) -> None:
        """`data` and `validation` are the hashes of the cell's dataset and of its validation set."""
        self.folder, self._lease, self._data, self._validation = claim.folder, claim, data, validation
        self._attempts: list[Document] = []
        self._began = time.monotonic()

    def release(self) -> None:
        self._lease.release()

    @property
    def sealed(self) -> bool:
        """Whether its summary is written, after which no file of the cell may change."""
        return (self.folder.path / store.SUMMARY).exists()

    def log(self, text: str) -> None:
        path = self.folder.path / store.LOG
        earlier = path.read_bytes() if path.exists() else b""
        self._lease.confirm()
        write_atomically(path, earlier + f"{provenance.now()} {text}\n".encode(errors="backslashreplace"))

    def recover(self) -> Checkpoint | None:
        """The checkpoint of an interrupted attempt. One that has failed or is damaged is set aside."""
        path = self.folder.path
        for leftover in path.glob(f".*{PARTIAL}"):
            leftover.unlink(missing_ok=True)
        with contextlib.suppress(Damaged):
            self._attempts = attempts_of(self.folder)
        if self._attempts and self._attempts[-1]["outcome"] == "running":
            self._attempts[-1]["outcome"] = "interrupted"
        if problems := self.folder.damage():
            self._set_aside("damaged: " + "; ".join(problems))
        elif summary := self.folder.summary():
            self._set_aside(f"failed: {summary['error']}")
        elif (path / store.CHECKPOINT).exists():
            try:
                return Checkpoint(*read_arrays(path / store.CHECKPOINT))
            except Damaged as error:
                self._set_aside(f"damaged: {error}")
        return None

    def begin(self, config: Document, environment: Document, start: Checkpoint | None, title: str) -> None:
        """Record this attempt."""
        if start and start.inherited:
            self._attempts = [*(attempt for attempt in self._attempts if "cell" not in attempt), *start.inherited]
        done = len(start.history) if start else 0
        self._attempts.append({"started": provenance.now(), "from_round": done, "outcome": "running", **environment})
        store.write_record(self.folder.path / store.CONFIG, config)
        self._write_provenance()
        self.log(f"{'resumed after round ' + str(done) if done else 'started'}: {title}")

    def write(self, name: str, content: Content) -> None:
        if isinstance(content, str):
            write_atomically(self.folder.path / name, content)
        else:
            write_arrays(self.folder.path / name, *content)

    def _set_aside(self, fault: str) -> None:
        earlier = self.folder.path / store.ATTEMPTS
        earlier.mkdir(exist_ok=True)
        kept = earlier / str(1 + max((int(path.name) for path in earlier.iterdir() if path.name.isdigit()), default=0))
        kept.mkdir()
        write_atomically(kept / "reason.txt", fault + "\n")
        self.folder.unseal()
        # The summary goes last, so that a kill in between leaves a cell that is still seen as damaged.
        for file in sorted(self.folder.path.iterdir(), key=lambda file: file.name == store.SUMMARY):
            if file.name not in (store.LEASE, store.ATTEMPTS):
                shutil.move(file, kept / file.name)
        if self._attempts:
            self._attempts[-1] |= {"kept_in": f"{store.ATTEMPTS}/{kept.name}", "set_aside_as": fault}
        warnings.warn(
            f"Cell {self.folder.id} starts again; its last attempt ({fault}) is kept in {kept}.", stacklevel=2
        )

    @property
    def _class(self) -> str:
        return "rerun" if (self.folder.path / store.ATTEMPTS).exists() else "original"

    def _write_provenance(self) -> None:
        self._lease.confirm()
        record = {"class": self._class, "data": self._data, "attempts": self._attempts}
        store.write_record(self.folder.path / store.PROVENANCE, record)

    def end(self, outcome: str) -> None:
        seconds = round(time.monotonic() - self._began, 2)
        self._attempts[-1] |= {"outcome": outcome, "ended": provenance.now(), "seconds": seconds}
        self._write_provenance()

    def _write_history(self, records: Sequence[Record]) -> bytes:
        """Returns the table of the clients' rounds."""
        self._lease.confirm()
        write_atomically(self.folder.path / store.ROUNDS, history.rounds_csv(records))
        write_atomically(self.folder.path / store.WEIGHTS, clients := history.weights_csv(records).encode())
        return clients

    def checkpoint(self, arrays: dict[str, np.ndarray], records: Sequence[Record]) -> None:
        self._write_history(records)
        write_arrays(self.folder.path / store.CHECKPOINT, arrays, records)
        self._lease.checkpointed()

    def _seal(self, status: str, records: Sequence[Record], error: str | None) -> Document:
        clients = self._write_history(records)
        last = records[-1] | outcomes.detection(history.read_table(clients)) if status == "done" else {}
        summary = {
            "status": status,
            "provenance": self._class,
            "rounds": len(records),
            "metrics": {name: last.get(name) for name in (*METRICS, *DETECTION, *history.further_metrics(records))},
            "validation": self._validation,
            "error": error,
            "environment": provenance.in_one_line(self._attempts[-1]),
        }
        self.end(status)
        self.folder.seal(summary)
        return summary

    def finish(self, records: Sequence[Record], files: Iterable[tuple[str, Content]]) -> Document:
        """Store a cell that is done, and return its summary."""
        self.log(f"done after {len(records)} rounds")
        for name, content in files:
            self.write(name, content)
        return self._seal("done", records, None)

    def diverge(self, records: Sequence[Record], reason: str) -> Document:
        self.log(f"diverged: {reason}")
        return self._seal("diverged", records, reason)

    def fail(self, error: Exception, records: Sequence[Record]) -> Document:
        self.log("failed:\n" + "".join(traceback.format_exception(error)))
        return self._seal("failed", records, f"it {explain(error)}" if untraceable(error) else brief(error))
