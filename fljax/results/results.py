"""Stored results as tables. Reading them needs no JAX."""

import functools
import html
import io
import json
import os
import re
import warnings
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fljax.errors import Damaged, InputError, suggest
from fljax.files import fingerprint
from fljax.results import store
from fljax.results.columns import CELL_COLUMNS, FACT_COLUMNS, HISTORY_COLUMNS, KEYS, METRICS, ROUND_COLUMNS
from fljax.results.store import CellFolder, Store
from fljax.study.flat import column, flatten, scalar

if TYPE_CHECKING:
    from fljax.report import StudyData
    from fljax.results.predictor import Predictor

STATES = ("done", "running", "diverged", "failed", "missing", "interrupted", "damaged")
_COUNTED = re.compile(r"round|client|label|malicious|class_\d+")
"""The stored columns of whole numbers."""


def _report() -> ModuleType:
    """The one import against the layers: `Results` reports and displays itself."""
    from fljax import report

    return report


class _Stored:
    """One cell of the study, as its folder has it."""

    def __init__(self, entry: dict[str, Any], folder: CellFolder) -> None:
        self.entry, self.folder = entry, folder
        self.summary: dict[str, Any] | None = None
        self.config: dict[str, Any] = {}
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

    def row(self) -> dict[str, Any]:
        summary = self.summary or {"rounds": self.rounds.count(b"\n") - 1 if self.rounds else 0}
        return {
            "cell": self.folder.id,
            **self.entry["labels"],
            "status": summary.get("status", "incomplete"),
            "provenance": self.provenance,
            "rounds": summary["rounds"],
            **summary.get("metrics", {}),
            **self.entry["axes"],
        }

    def facts(self) -> dict[str, Any]:
        summary = self.summary or {}
        known = {**self.entry["facts"], **self.config.get("facts", {})}
        return {**known, "error": summary.get("error") or self.problem, "environment": summary.get("environment")}

    def table(self, name: str) -> pd.DataFrame | None:
        try:
            content = self.rounds if name == store.ROUNDS else self.folder.read(name, self.summary)
        except Damaged as error:
            warnings.warn(f"Cell {self.folder.id}: {error}, so it is left out.", stacklevel=2)
            return None
        if not content:
            return None
        texts = pd.read_csv(io.BytesIO(content), dtype=object)  # older pandas parses floats inexactly
        return texts.astype({name: int if _COUNTED.fullmatch(name) else float for name in texts})


def _configs(folder: Store) -> list[dict[str, Any]]:
    """Every cell's config.json, oldest first."""
    configs = []
    for path in sorted(folder.root.glob(f"cells/*/{store.CONFIG}"), key=os.path.getmtime):
        try:
            configs.append(store.read_record(path) or {})
        except Damaged as error:
            warnings.warn(f"Cell {path.parent.name}: {error}, so it is left out.", stacklevel=2)
    return [config for config in configs if config]


def _every_cell(configs: list[dict[str, Any]]) -> tuple[list[str], list[dict[str, Any]]]:
    """Entries for cells of several studies. Each setting in which they differ becomes an axis, so none are pooled."""
    by_label: dict[tuple[str, Any], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    flats = []
    for config in configs:
        flat = flatten({key: value for key, value in config.get("settings", {}).items() if key != "plugins"})
        flat |= {f"{key}.hash": fingerprint(config["hashed"][key], 8) for key in KEYS[1:5] if "hashed" in config}
        flat |= {"engine": config["hashed"]["engine"]} if "hashed" in config else config["axes"]
        flats.append({key: value for key, value in flat.items() if key not in ("seed", "dataset.root")})
        for key, value in flats[-1].items():  # a component's options are compared among cells of its label
            head = key.partition(".")[0]
            by_label[head, config["labels"].get(head)][key].add(repr(value))
    varied = {place: [key for key, values in keys.items() if len(values) > 1] for place, keys in by_label.items()}
    varied = {place: [key for key in keys if not key.endswith(".hash")] or keys for place, keys in varied.items()}
    entries = []
    for config, flat in zip(configs, flats, strict=True):
        own = [key for (head, name), keys in varied.items() if config["labels"].get(head) == name for key in keys]
        entries.append({**config, "axes": {column(key): scalar(flat[key]) for key in own if key in flat}})
    return list(dict.fromkeys(axis for entry in entries for axis in entry["axes"])), entries


class Results:
    """A result folder's study, as it stood when this was made.

    Args:
        path: The folder that `fljax run` wrote.
        all: Take every cell in the folder, not only the study last run.
        listing: The study to take in place of the one last run: `name`, `axes` and `cells`, as in study.json.

    Attributes:
        path: The folder.
        cells: A DataFrame with a row per cell, in the columns of `fljax export`.
        axes: The names of the columns for other axes.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, all: bool = False, listing: dict[str, Any] | None = None
    ) -> None:
        folder = Store.existing(path)
        self.path = folder.root
        if all:
            self.name = folder.root.resolve().name
            self.axes, entries = _every_cell(_configs(folder))
        else:
            study = listing or _last_study(folder)
            self.name, self.axes, entries = study["name"], list(study["axes"]), _named(study["cells"], folder)
        self._stored = {entry["cell"]: _Stored(entry, folder.cell(entry["cell"])) for entry in entries}
        for cell, stored in self._stored.items():
            if stored.problem:
                warnings.warn(
                    f"Cell {cell} is damaged ({stored.problem}) and counts as incomplete. `fljax run` redoes it.",
                    stacklevel=2,
                )
        cells = pd.DataFrame([stored.row() for stored in self._stored.values()], columns=[*CELL_COLUMNS, *self.axes])
        self.cells = cells.astype(dict.fromkeys(METRICS, float))

    @functools.cached_property
    def rounds(self) -> pd.DataFrame:
        """A DataFrame with a row per cell and round. Metrics are empty between evaluations."""
        tables = {cell: stored.table(store.ROUNDS) for cell, stored in self._stored.items()}
        found = {cell: table for cell, table in tables.items() if table is not None}
        numbers = pd.concat([pd.DataFrame(), *found.values()], ignore_index=True)
        numbers = numbers.reindex(columns=list(HISTORY_COLUMNS)).astype(float)
        owners = np.repeat(np.flatnonzero(self.cells["cell"].isin(found)), [len(rows) for rows in found.values()])
        names = self.cells[[*KEYS, *self.axes]].iloc[owners].reset_index(drop=True)
        return pd.concat([names, numbers], axis=1).astype({"round": int})[[*ROUND_COLUMNS, *self.axes]]

    def states(self) -> dict[str, str]:
        """Each cell's state, one of `STATES`."""
        return {cell: stored.state for cell, stored in self._stored.items()}

    def weights(self, cell: str) -> pd.DataFrame | None:
        """A cell's `round`, `client`, `malicious` and `weight`; None if they were not recorded.

        Args:
            cell: A name from the column `cell`.
        """
        table = self._cell(cell).table(store.WEIGHTS)
        return None if table is None else table.astype({"malicious": bool})

    def by_class(self, cell: str) -> pd.DataFrame | None:
        """The final model's `recall` on the test examples of each `label`; None if it was not stored.

        Args:
            cell: A name from the column `cell`.
        """
        return self._cell(cell).table(store.RECALL)

    def by_client(self, cell: str) -> pd.DataFrame | None:
        """The final model's `accuracy` for each `client`; None if it was not stored.

        Args:
            cell: A name from the column `cell`.
        """
        return self._cell(cell).table(store.CLIENT_ACCURACY)

    def model(self, cell: str, model: Any = None) -> "Predictor":
        """A done cell's final model.

        Args:
            cell: A name from the column `cell`.
            model: Needed if the study was given a live module, or if its plugin has moved.
        """
        from fljax.results.predictor import load_predictor

        stored = self._cell(cell)
        if stored.state != "done" or not (stored.folder.path / store.MODEL).exists():
            raise InputError(f"cell {cell} has no final model: it is {stored.state}, {stored.provenance}.")
        return load_predictor(stored.folder, stored.config["settings"], model)

    def _cell(self, cell: str) -> _Stored:
        if cell not in self._stored:
            raise InputError(f"{self.path} has no cell '{cell}'. {suggest(cell, list(self._stored)[:20])}")
        return self._stored[cell]

    def _class_mix(self, cell: str) -> np.ndarray | None:
        table = self._cell(cell).table(store.CLIENTS)
        return None if table is None else table.filter(like="class_").to_numpy()

    def data(self, rounds: bool = True) -> "StudyData":
        """What the functions of `fljax.report` take.

        Args:
            rounds: Whether to read each cell's rounds too.
        """
        rows = [stored.facts() for stored in self._stored.values()]
        facts = pd.DataFrame(rows, index=pd.Index(self._stored, name="cell"), columns=list(FACT_COLUMNS))
        by_round = self.rounds if rounds else pd.DataFrame(columns=[*ROUND_COLUMNS, *self.axes])
        return _report().StudyData(self.name, self.cells, by_round, facts, self.axes, self._class_mix, self.weights)

    def report(self, versus: str | None = None) -> Path:
        """Write `report/` in the result folder, and return the path of its `index.html`.

        Args:
            versus: A rule to compare all others with.
        """
        return _report().write_report(self.data(), self.path / "report", versus=versus)

    def __repr__(self) -> str:
        tables = _report().headline(self.data(rounds=False))
        return "\n\n".join(
            [f"Results in {self.path}", *(f"{caption}\n{table.to_string()}" for caption, table in tables)]
        )

    def _repr_html_(self) -> str:
        tables = _report().headline(self.data(rounds=False))
        parts = [f"<p>{html.escape(caption)}</p>{table.to_html()}" for caption, table in tables]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _last_study(folder: Store) -> dict[str, Any]:
    try:
        study = folder.study()
    except Damaged as error:
        raise InputError(f"{folder.root}: {error}. Run the study again to restore it, or use --all.") from None
    if study is None:
        raise InputError(f"{folder.root}: {store.STUDY} is missing. Run the study again to restore it, or use --all.")
    return study


def _named(entries: list[dict[str, Any]], folder: Store) -> list[dict[str, Any]]:
    if any(entry["cell"] is None for entry in entries):  # their data was not loaded when the study was recorded
        ids = {config["key"]: config["cell"] for config in _configs(folder)}
        entries = [{**entry, "cell": entry["cell"] or ids.get(entry["key"], entry["key"])} for entry in entries]
    return entries


def load(path: str | os.PathLike[str], *, all: bool = False) -> Results:
    """Open stored results.

    Args:
        path: The folder that `fljax run` wrote.
        all: Take every cell in the folder, not only the study last run.
    """
    return Results(path, all=all)
