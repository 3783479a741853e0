"""Stored results as tables. Reading them needs no JAX."""

import functools
import html
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fljax.columns import (
    CELL_COLUMNS,
    CHOSEN,
    CLIENT_COLUMNS,
    FACT_COLUMNS,
    FIGURES,
    HISTORY_COLUMNS,
    KEYS,
    RECORDED,
    ROUND_COLUMNS,
)
from fljax.errors import Damaged, InputError, suggest
from fljax.results import outcomes, pooling, store
from fljax.results.store import Store
from fljax.results.stored import StoredCell
from fljax.results.tuning import Trial, choose
from fljax.study.flat import TRIAL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fljax.report import StudyData
    from fljax.results.predictor import Predictor

STATES = ("done", "running", "diverged", "failed", "missing", "interrupted", "damaged")
Shown = np.ndarray | list[str]
"""Inputs as a person reads them: uint8 images, or text."""


def _report() -> ModuleType:
    """The one import against the layers: `Results` reports and displays itself."""
    from fljax import report

    return report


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
        metrics: The names of the columns that only some studies have, such as those of the key `metrics`.
        tuning: Under `tune:`, a DataFrame with a row for each task, rule and tuned key; otherwise None. `cells` and
            `rounds` then have the column `chosen` and one for each tuned key. Rejected candidates show only their
            validation figures, such as `val_accuracy`.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, all: bool = False, listing: dict[str, Any] | None = None
    ) -> None:
        folder = Store.existing(path)
        self.path = folder.root
        if all:
            self.name = folder.root.resolve().name
            self.axes, entries = pooling.every_cell(folder)
        else:
            study = listing or _last_study(folder)
            self.name, self.axes, entries = study["name"], list(study["axes"]), _named(study["cells"], folder)
        self._stored = {entry["cell"]: StoredCell(entry, folder.cell(entry["cell"])) for entry in entries}
        for cell, stored in self._stored.items():
            if stored.problem:
                warnings.warn(
                    f"Cell {cell} is damaged ({stored.problem}) and counts as incomplete. `fljax run` redoes it.",
                    stacklevel=2,
                )
        rows = [stored.row() for stored in self._stored.values()]
        tuned = list(dict.fromkeys(key for entry in entries for key in entry.get("tuned", {})))
        self._settings = list(dict.fromkeys([*self.axes, CHOSEN, *tuned] if tuned else self.axes))
        self.tuning: pd.DataFrame | None = None
        self._lost: set[str] = set()
        if tuned:
            pairs = zip(self._stored.values(), rows, strict=True)
            trials = [Trial(stored.entry, row) for stored, row in pairs]
            self._lost, self.tuning = choose(trials, self.axes)
            self._lost |= {entry["cell"] for entry in entries if entry.get("role") == TRIAL}
            rows = [row | {CHOSEN: row["cell"] not in self._lost} for row in rows]
        known = {*CELL_COLUMNS, *self._settings}
        self.metrics = sorted({name for row in rows for name in row} - known)
        cells = pd.DataFrame(rows, columns=[*CELL_COLUMNS, *self.metrics, *self._settings])
        self.cells = self._veiled(
            cells.astype(dict.fromkeys((*FIGURES, *self.metrics), float) | {"lifespan_censored": "boolean"})
        )

    def _veiled(self, table: pd.DataFrame) -> pd.DataFrame:
        """Without the test figures of candidates that were not chosen, which would invite choosing by them."""
        lost = table["cell"].isin(self._lost)
        hidden = [name for name in (*FIGURES, *self.metrics) if name in table and not name.startswith("val_")]
        return table.assign(**{name: table[name].mask(lost) for name in hidden})

    def _tables(self, name: str, without: Collection[str] = ()) -> tuple[np.ndarray, pd.DataFrame]:
        """Every cell's file of this name as one table, and for each row its cell's place in `cells`."""
        tables = [None if cell in without else stored.table(name) for cell, stored in self._stored.items()]
        owners = np.repeat(np.arange(len(tables)), [0 if table is None else len(table) for table in tables])
        return owners, pd.concat([pd.DataFrame(), *(own for own in tables if own is not None)], ignore_index=True)

    @functools.cached_property
    def rounds(self) -> pd.DataFrame:
        """A DataFrame with a row per cell and round. Metrics are empty between evaluations."""
        owners, numbers = self._tables(store.ROUNDS)
        numbers = numbers.reindex(columns=[*HISTORY_COLUMNS, *self.metrics]).astype(float).astype({"round": int})
        names = self.cells[[*KEYS, *self._settings]].iloc[owners].reset_index(drop=True)
        return self._veiled(pd.concat([names, numbers], axis=1)[[*ROUND_COLUMNS, *self.metrics, *self._settings]])

    @functools.cached_property
    def clients(self) -> pd.DataFrame:
        """A DataFrame with a row per cell, round and client that took part.

        Its columns are `cell`, `round`, `client`, `malicious`, `weight`, `rejected` and `update_norm`, and then what
        rules and attacks recorded. Under `tune:` it holds only the chosen candidates; `weights` has the others'.
        """
        owners, table = self._tables(store.WEIGHTS, without=self._lost)
        recorded = [name for name in table if name.startswith(RECORDED)]
        table = table.reindex(columns=[*CLIENT_COLUMNS, *recorded]).astype(float)
        table = table.assign(rejected=outcomes.verdicts(table))
        table = table.astype({"round": int, "client": int, "malicious": bool, "rejected": "boolean"})
        table.insert(0, "cell", self.cells["cell"].iloc[owners].reset_index(drop=True))
        return table.rename(columns=lambda name: name.removeprefix(RECORDED))

    def states(self) -> dict[str, str]:
        """Each cell's state, one of `STATES`."""
        return {cell: stored.state for cell, stored in self._stored.items()}

    def weights(self, cell: str) -> pd.DataFrame | None:
        """A cell's `round`, `client`, `malicious` and `weight`; None if they were not recorded.

        Args:
            cell: A name from the column `cell`.
        """
        table = self._cell(cell).table(store.WEIGHTS)
        return None if table is None else table[["round", "client", "malicious", "weight"]].astype({"malicious": bool})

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

    def trigger(self, cell: str) -> tuple[Shown, Shown] | None:
        """Some test inputs, clean and under a done backdoor cell's final trigger; None if they were not stored.

        Args:
            cell: A name from the column `cell`.
        """
        shown = self._cell(cell).arrays(store.TRIGGER)
        return (shown["clean"], shown["stamped"]) if shown else None

    def learned(self, cell: str) -> dict[str, np.ndarray] | None:
        """The final state of a data attack that has one, under names such as `state/pattern`; otherwise None.

        Args:
            cell: A name from the column `cell`.
        """
        return self._cell(cell).arrays(store.LEARNED)

    def model(self, cell: str, model: Any = None) -> "Predictor":
        """A done cell's final model.

        Args:
            cell: A name from the column `cell`.
            model: The model that was trained, which is taken on trust. Needed if the study was given a live module,
                or if the model's plugin has moved or been edited.
        """
        from fljax.results.predictor import load_predictor

        stored = self._cell(cell)
        if stored.state != "done" or not (stored.folder.path / store.MODEL).exists():
            raise InputError(f"cell {cell} has no final model: it is {stored.state}, {stored.provenance}.")
        return load_predictor(stored.folder, stored.config, model)

    def _cell(self, cell: str) -> StoredCell:
        if cell not in self._stored:
            raise InputError(f"{self.path} has no cell '{cell}'. {suggest(cell, list(self._stored)[:20])}")
        return self._stored[cell]

    def _class_mix(self, cell: str) -> np.ndarray | None:
        table = self._cell(cell).table(store.CLIENTS)
        return None if table is None else table.filter(like="class_").to_numpy()

    def data(self, rounds: bool = True) -> "StudyData":
        """What the functions of `fljax.report` take. Under `tune:` it holds only the chosen candidates.

        Args:
            rounds: Whether to read each cell's rounds too.
        """

        def chosen(table: pd.DataFrame, columns: tuple[str, ...]) -> pd.DataFrame:
            return table.loc[~table["cell"].isin(self._lost), [*columns, *self.metrics, *self.axes]].reset_index(
                drop=True
            )

        main = _report().main_metric.with_main_metric
        cells = main(chosen(self.cells, CELL_COLUMNS))
        by_round = (
            main(chosen(self.rounds, ROUND_COLUMNS)) if rounds else pd.DataFrame(columns=[*ROUND_COLUMNS, *self.axes])
        )
        rows = [self._stored[cell].facts() for cell in cells["cell"]]
        facts = pd.DataFrame(rows, index=pd.Index(cells["cell"], name="cell"), columns=list(FACT_COLUMNS))
        tables = self.name, cells, by_round, facts, self.axes, self._class_mix, self.weights
        return _report().StudyData(*tables, trigger=self.trigger, tuning=self.tuning, metrics=self.metrics)

    def errors(self) -> dict[str, str]:
        """Why a cell failed, diverged or is damaged, for each one that did or is."""
        return {cell: why for cell, stored in self._stored.items() if (why := stored.facts()["error"])}

    def figure(self, name: str, panel: str | int | None = None) -> "Figure":
        """One of the report's figures, as a matplotlib figure.

        Args:
            name: Its file's name in `report/figures`, without the suffix, such as `heat_map` or `learning_2`.
            panel: The title or the number, from 1, of the only panel to keep. It fits one column of a paper.
        """
        return _report().figure(self.data(), name, panel)

    def client_figure(self, cell: str, column: str = "weight") -> "Figure":
        """A figure of one cell's clients by round, with the attackers on top.

        Args:
            cell: A name from the column `cell`.
            column: One of `clients`, such as `rejected`, `update_norm`, or a value that the rule recorded.
        """
        labels, own = self._cell(cell).entry["labels"], self.clients[self.clients["cell"] == cell]
        return _report().page.client_figure(own, column, labels["aggregator"], labels["attack"])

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
        ids = {config["key"]: config["cell"] for config in pooling.configs(folder)}
        entries = [{**entry, "cell": entry["cell"] or ids.get(entry["key"], entry["key"])} for entry in entries]
    return entries


def load(path: str | os.PathLike[str], *, all: bool = False) -> Results:
    """Open stored results.

    Args:
        path: The folder that `fljax run` wrote.
        all: Take every cell in the folder, not only the study last run.
    """
    return Results(path, all=all)
