"""One cell of a study, as its folder has it."""

import csv
import json
import warnings

import pandas as pd

from fljax.arrays import read_arrays
from fljax.errors import Damaged, InputError
from fljax.results import outcomes, store
from fljax.results.history import read_table
from fljax.results.store import CellFolder, Document


class StoredCell:
    """A cell's entry in the study's listing, with whatever has been written of it. Damage is kept in `problem`."""

    def __init__(self, entry: Document, folder: CellFolder) -> None:
        self.entry, self.folder = entry, folder
        self.summary: Document | None = None
        self.config: Document = {}
        self.problem: str | None = None
        self.rounds: bytes | None = None
        self.provenance: str | None = None
        try:
            summary = folder.summary()
            rounds, config = folder.read(store.ROUNDS, summary), folder.read(store.CONFIG, summary)
            self.summary, self.rounds, self.config = summary, rounds, json.loads(config or "{}")
            self.provenance = summary["provenance"] if summary else self._provenance_so_far()
        except (Damaged, ValueError) as error:
            if isinstance(error, InputError):
                raise
            self.problem = str(error)

    def _provenance_so_far(self) -> str | None:
        return (store.read_record(self.folder.path / store.PROVENANCE) or {}).get("class")

    @property
    def state(self) -> str:
        if self.summary:
            return self.summary["status"]
        if self.folder.running:
            return "running"
        return "damaged" if self.problem else "interrupted" if self.config else "missing"

    def figures(self) -> Document:
        """Those of its summary, and any that the study's listing has for comparison."""
        done = self.summary and self.summary["status"] == "done"
        return (self.entry.get("figures", {}) if done else {}) | (self.summary or {}).get("metrics", {})

    def row(self) -> Document:
        summary = self.summary or {"rounds": self.rounds.count(b"\n") - 1 if self.rounds else 0}
        return {
            "cell": self.folder.id,
            **self.entry["labels"],
            "status": summary.get("status", "incomplete"),
            "provenance": self.provenance,
            "rounds": summary["rounds"],
            **self.figures(),
            **(self._outcomes(summary["metrics"]) if summary.get("status") == "done" else {}),
            **self.entry["axes"],
            **self.entry.get("tuned", {}),
        }

    def _outcomes(self, stored: Document) -> Document:
        """The lifespan depends on the study's threshold, and an older summary lacks the rates of detection."""
        if self.provenance == "summary_only":
            return {}
        rows = csv.DictReader((self.rounds or b"").decode().splitlines())
        found = outcomes.persistence({int(row["round"]): float(row["asr"]) for row in rows if row["asr"]}, self.facts())
        found |= self._floor()
        clients = None if "tpr" in stored else self.table(store.WEIGHTS)
        return found if clients is None else found | outcomes.detection(clients)

    def _floor(self) -> Document:
        try:
            rates = (self.folder.floor() or {}).items()
            return {name.replace("asr", "asr_unattacked"): rate for name, rate in rates if name.startswith("asr")}
        except Damaged as error:
            warnings.warn(f"Cell {self.folder.id}: its floor {error}. `fljax run` measures it again.", stacklevel=2)
            return {}

    def facts(self) -> Document:
        """The listing is the later word, but may have been written before the data was loaded."""
        summary, settings = self.summary or {}, self.config.get("settings")
        known = {**(outcomes.timing(settings) if settings else {}), **self.config.get("facts", {})}
        known |= {name: value for name, value in self.entry["facts"].items() if value is not None}
        return {**known, "error": summary.get("error") or self.problem, "environment": summary.get("environment")}

    def _read(self, name: str) -> bytes | None:
        try:
            return self.rounds if name == store.ROUNDS else self.folder.read(name, self.summary)
        except Damaged as error:
            warnings.warn(f"Cell {self.folder.id}: {error}, so it is left out.", stacklevel=2)
            return None

    def table(self, name: str) -> pd.DataFrame | None:
        return read_table(content) if (content := self._read(name)) else None

    def arrays(self, name: str) -> Document | None:
        """A done cell's file of arrays, or of texts, which are its notes."""
        if self.state != "done" or not self._read(name):
            return None
        arrays, texts = read_arrays(self.folder.path / name)
        return arrays or texts
