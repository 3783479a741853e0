"""One run's work on one cell: claiming it, resuming it, and writing its checkpoints and its result."""

import contextlib
import shutil
import time
import traceback
import warnings
from collections.abc import Sequence

import numpy as np

from fljax.arrays import read_arrays, write_arrays
from fljax.engine.federation import Federation
from fljax.engine.parties import State
from fljax.engine.planning.population import Population
from fljax.errors import Damaged, InputError, brief, explain, untraceable
from fljax.files import PARTIAL, write_atomically
from fljax.models.tuned.strategies import Choice, from_record
from fljax.results import history, outcomes, provenance, store
from fljax.results.checkpoint import by_name, from_arrays, to_arrays
from fljax.results.columns import DETECTION, METRICS
from fljax.results.store import CellFolder, Claim
from fljax.runner.lockstep import Record, Trajectory, plain
from fljax.runner.reuse import predecessor
from fljax.study.cells import Cell
from fljax.study.execution import Execution
from fljax.study.seen import trained_on

Summary = Record
"""The content of a cell's summary.json."""
SHOWN = 6
"""Test inputs that are stored with and without a backdoor's trigger."""


class Attempt:
    """A claimed cell. Make one with `claim`, and always `release` it."""

    def __init__(self, cell: Cell, lease: Claim, execution: Execution) -> None:
        self.cell, self.folder = cell, lease.folder
        self._lease, self._execution = lease, execution
        self._attempts: list[Record] = []
        self._began = time.monotonic()
        self.stored: tuple[dict[str, np.ndarray], list[Record]] | None = None

    @classmethod
    def claim(cls, cell: Cell, folder: CellFolder, execution: Execution) -> "Attempt | None":
        """None if another run holds the cell."""
        return cls(cell, lease, execution) if (lease := folder.claim()) else None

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

    def begin(self, config: Record, environment: Record, earlier: CellFolder | None) -> None:
        """Set aside a failed or damaged attempt, read the checkpoint of an interrupted one, and record this one.

        Without a checkpoint, the cell goes on from the `earlier` one that is its predecessor.
        """
        path = self.folder.path
        for leftover in path.glob(f".*{PARTIAL}"):
            leftover.unlink(missing_ok=True)
        with contextlib.suppress(Damaged):
            self._attempts = (store.read_record(path / store.PROVENANCE) or {}).get("attempts", [])
        if self._attempts and self._attempts[-1]["outcome"] == "running":
            self._attempts[-1]["outcome"] = "interrupted"
        if fault := self._fault():
            self._set_aside(fault)
        if earlier and not self.stored:
            self._inherit(earlier)
        done = int(self.stored[0]["round"]) if self.stored else 0
        self._attempts.append({"started": provenance.now(), "from_round": done, "outcome": "running", **environment})
        store.write_record(path / store.CONFIG, {k: v for k, v in config.items() if k != predecessor.PREDECESSOR})
        self._write_provenance()
        self.log(f"{'resumed after round ' + str(done) if done else 'started'}: {self.cell}")

    def _inherit(self, earlier: CellFolder) -> None:
        """Take over its rounds, and the record of the attempts that trained them."""
        try:
            attempts = (store.read_record(earlier.path / store.PROVENANCE) or {}).get("attempts", [])
            self.stored = predecessor.inherit(self.cell, earlier)
        except (Damaged, InputError, FileNotFoundError) as error:
            warnings.warn(f"Cell {self.folder.id} trains from round 1, not from {earlier.id}: {error}.", stacklevel=2)
            return
        own = [attempt for attempt in self._attempts if "cell" not in attempt]
        self._attempts = own + [{"cell": earlier.id, **attempt} for attempt in attempts]

    def _fault(self) -> str | None:
        """Why the earlier attempt cannot be continued. If it can, this reads its checkpoint."""
        if problems := self.folder.damage():
            return "damaged: " + "; ".join(problems)
        if summary := self.folder.summary():
            return f"failed: {summary['error']}"
        if (self.folder.path / store.CHECKPOINT).exists():
            try:
                self.stored = read_arrays(self.folder.path / store.CHECKPOINT)
            except Damaged as error:
                return f"damaged: {error}"
        return None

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
        record = {"class": self._class, "data": self.cell.source.dataset.digest, "attempts": self._attempts}
        store.write_record(self.folder.path / store.PROVENANCE, record)

    def end(self, outcome: str) -> None:
        seconds = round(time.monotonic() - self._began, 2)
        self._attempts[-1] |= {"outcome": outcome, "ended": provenance.now(), "seconds": seconds}
        self._write_provenance()

    def resume(self, federation: Federation) -> Trajectory:
        """The cell's course from where its checkpoint left it. This also stores who its clients are."""
        trajectory, dataset = Trajectory(federation, self.cell.settings.rounds), self.cell.source.dataset
        if self.stored:
            (arrays, trajectory.history), self.stored = self.stored, None
            trajectory.start = from_arrays(arrays, federation.first_state())
        population = Population.draw(self.cell.settings, dataset)
        malicious = np.isin(np.arange(len(population.train)), [] if self.cell.settings.clean else population.malicious)
        mix = population.class_mix(dataset)
        table = np.column_stack([np.arange(len(malicious)), malicious, mix])
        header = ["client", "malicious", *(f"class_{label}" for label in range(mix.shape[1]))]
        write_atomically(self.folder.path / store.CLIENTS, history.number_table(header, table.tolist()))
        return trajectory

    def _write_history(self, records: Sequence[Record]) -> bytes:
        """Returns the table of the clients' rounds."""
        self._lease.confirm()
        write_atomically(self.folder.path / store.ROUNDS, history.rounds_csv(records))
        write_atomically(self.folder.path / store.WEIGHTS, clients := history.weights_csv(records).encode())
        return clients

    def checkpoint(self, state: State, records: Sequence[Record]) -> None:
        arrays = to_arrays(state)
        self._write_history(records)
        write_arrays(self.folder.path / store.CHECKPOINT, arrays, records)
        self._lease.checkpointed()

    def _seal(self, status: str, records: Sequence[Record], error: str | None) -> Summary:
        clients = self._write_history(records)
        last = records[-1] | outcomes.detection(history.read_table(clients)) if status == "done" else {}
        summary = {
            "status": status,
            "provenance": self._class,
            "rounds": len(records),
            "metrics": {name: last.get(name) for name in (*METRICS, *DETECTION)},
            "validation": self.cell.source.dataset.val_digest,
            "error": error,
            "environment": provenance.in_one_line(self._attempts[-1]),
        }
        self.end(status)
        self.folder.seal(summary)
        return summary

    def finish(self, trajectory: Trajectory, state: State) -> Summary:
        """Store a cell that is done or has diverged, and return its summary."""
        if trajectory.final is None:
            self.log(f"diverged: {trajectory.divergence}")
            return self._seal("diverged", trajectory.history, trajectory.divergence)
        self.log(f"done after {len(trajectory.history)} rounds")
        for name, header, shares in (
            (store.RECALL, ("label", "recall"), trajectory.final.recall),
            (store.CLIENT_ACCURACY, ("client", "accuracy"), trajectory.final.client_accuracy),
        ):
            rows = enumerate(round(share, 6) for share in plain(np.asarray(shares)))
            write_atomically(self.folder.path / name, history.number_table(header, rows))
        notes = self.cell.source.dataset.notes() | trained_on(self.cell)
        write_arrays(self.folder.path / store.MODEL, model_arrays(trajectory.federation, state), notes)
        self._write_backdoor(trajectory.federation, state)
        predecessor.keep(self.folder, state, trajectory.history, self._execution)
        return self._seal("done", trajectory.history, None)

    def _write_backdoor(self, federation: Federation, state: State) -> None:
        if self.cell.settings.backdoor:
            pair = (self.cell.source.dataset.show(np.asarray(part)) for part in federation.triggered(state, SHOWN))
            shown: Record = dict(zip(("clean", "stamped"), pair, strict=True))
            images, texts = ({}, shown) if isinstance(shown["clean"], list) else (shown, None)
            write_arrays(self.folder.path / store.TRIGGER, images, texts)
        if state.learned:
            write_arrays(self.folder.path / store.LEARNED, by_name({"state": state.learned.state}))

    def fail(self, error: Exception, records: Sequence[Record]) -> Summary:
        self.log("failed:\n" + "".join(traceback.format_exception(error)))
        return self._seal("failed", records, f"it {explain(error)}" if untraceable(error) else brief(error))


def model_arrays(federation: Federation, state: State) -> dict[str, np.ndarray]:
    """The global model's tensors, under names such as `params/hidden/kernel`."""
    return by_name(federation.task.net.whole.unflatten_on_host(np.asarray(state.model)))


def recorded_conv(folder: CellFolder) -> Choice | None:
    """The convolution strategy that a cell has trained under, which whatever goes on from its state keeps."""
    resumable = any(folder.path.glob("checkpoint*")) or (folder.path / store.STATE).exists()
    with contextlib.suppress(Damaged):
        if resumable and (record := store.read_record(folder.path / store.PROVENANCE)):
            return from_record(record["attempts"][-1]["execution"].get("conv", "grouped"))
    return None
