"""Training a stored cell again, to see whether its numbers come back."""

import io
from dataclasses import replace

import jax
import numpy as np
import pandas as pd

from fljax.arrays import read_arrays
from fljax.columns import CLIENT_COLUMNS, HISTORY_COLUMNS, SPENDING
from fljax.engine.federation import federate
from fljax.errors import InputError
from fljax.results import history, provenance, store
from fljax.results.verification import Verdict
from fljax.runner.allocation import allocate
from fljax.runner.fitted.preparing import prepared
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.outputs import model_arrays
from fljax.runner.progress import Progress
from fljax.runner.reuse.prefix import started
from fljax.study.cells import Cell, jax_settings
from fljax.study.execution import Execution
from fljax.study.study import load_study

TOLERANCE = 0.02
"""Off the CPU, how far a rate or a weight may move, or a loss, norm or recorded value as a share of itself."""
HORIZON = 3
"""Off the CPU, rounds are compared up to the first evaluation from this one on. Later, training amplifies rounding."""
EXACTLY, CLOSELY = "to the bit", f"within {TOLERANCE} up to an early evaluation"
WRITERS = {store.ROUNDS: history.rounds_csv, store.WEIGHTS: history.weights_csv}


class Differs(Exception):
    """A replay did not give the stored result. The message says what differs first."""


def _table(text: str) -> pd.DataFrame:
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


def _difference(stored: pd.DataFrame, replayed: pd.DataFrame, tolerance: float) -> str | None:
    """A figure that an earlier release did not measure is no difference."""
    if len(stored) != len(replayed):
        return "it is not among the stored rounds"
    for column in stored.columns.drop(list(SPENDING), errors="ignore"):
        unbounded = column in ("loss", "perplexity", "update_norm") or column not in HISTORY_COLUMNS + CLIENT_COLUMNS
        for old, new in zip(stored[column], replayed.get(column, [""] * len(stored)), strict=True):
            room = tolerance * max(abs(float(old or 0)), 1) if unbounded else tolerance
            if old and old != new and not (new and abs(float(old) - float(new)) < room):
                return f"{column} was {old} and is now {new or 'empty'}"
    return None


def _rebuilt(config: store.Document, folder: store.CellFolder) -> Cell:
    try:
        [cell] = load_study(config["settings"]).cells
        changed = [key for key in cell.hashed | config["hashed"] if cell.hashed.get(key) != config["hashed"].get(key)]
    except InputError as error:
        raise Differs(f"cannot be replayed: {error}") from None
    if cell.id != folder.id:
        raise Differs(
            f"cannot be replayed: the code or data of its {' and '.join(changed)} has changed, or was a live object"
        )
    return cell


def replay(folder: store.CellFolder, progress: Progress) -> str:
    """Train an intact cell again, on the lanes that it had, and say how closely it was compared. Raises `Differs`."""
    config, record = (store.read_record(folder.path / name) or {} for name in (store.CONFIG, store.PROVENANCE))
    cell, attempt = _rebuilt(config, folder), record["attempts"][-1]
    had, devices = attempt["execution"], tuple(jax.local_devices()[: attempt["execution"]["devices"]])
    allocation = allocate(Execution(loop=had.get("loop"), conv=had.get("conv", "grouped")), [cell])
    allocation = replace(allocation, places=(devices,), lanes=had["lanes"] // had["devices"] * len(devices))
    task, lanes = allocation.place(cell)
    results = store.Store(folder.path.parents[1])
    federation = federate(prepared(cell, allocation, results.root, progress), cell.source.dataset, task, lanes)
    trajectory = Trajectory(started(federation, cell, results, Execution(), progress), cell.settings.rounds)
    exact = {devices[0].device_kind, *(earlier["device"] for earlier in record["attempts"])} == {"cpu"}
    then = provenance.in_one_line(attempt)
    now = provenance.in_one_line(
        {**provenance.software(), "jax_settings": jax_settings(), "device": devices[0].device_kind}
    )
    elsewhere = "" if now == then else f" (stored: {then}; now: {now})"
    stored = {name: _table((folder.path / name).read_text("utf-8")) for name in WRITERS}
    lockstep = Lockstep(lanes, [trajectory])
    for _ in lockstep.rounds():
        last = trajectory.history[-1]
        progress.advance(1, f"replaying {folder.id}, round {last['round']}")
        for name, write in WRITERS.items():
            own = stored[name][stored[name]["round"] == str(last["round"])]
            if found := _difference(own, _table(write([last])), 0 if exact else TOLERANCE):
                raise Differs(f"round {last['round']} is the first that differs: {found}{elsewhere}")
        if not exact and last["round"] >= HORIZON and "loss" in last:
            return CLOSELY
    if len(trajectory.history) != len(stored[store.ROUNDS]):
        raise Differs(f"round {len(trajectory.history)} is the first that differs: {trajectory.divergence}{elsewhere}")
    if exact and (folder.path / store.MODEL).exists():
        old = read_arrays(folder.path / store.MODEL)[0]
        new = model_arrays(trajectory.federation, lockstep.state_of(trajectory))
        if old.keys() != new.keys() or not all(np.array_equal(old[name], new[name]) for name in old):
            raise Differs(f"every round's numbers agree, but the final model differs{elsewhere}")
    return EXACTLY if exact else CLOSELY


def replay_all(verdict: Verdict) -> None:
    """Replay a verified folder's cells, and add what is found to its verdict."""
    verdict.replayed[EXACTLY] = 0
    with Progress(sum(verdict.trained.values())) as progress:
        for folder in verdict.trained:
            try:
                verdict.replayed[replay(folder, progress)] += 1
            except Differs as problem:
                verdict.problems.append(f"cell {folder.id}: {problem}")
