"""The floor of each ASR: what the same trigger does to a model that was not poisoned.

It is measured after training and stored beside the cells, since which clean model there is depends on the study.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fljax import aggregators, attacks
from fljax.aggregators.defence import Defence
from fljax.arrays import read_arrays
from fljax.engine.checkpoint import from_names
from fljax.engine.federation import federate
from fljax.engine.local.loops import Lanes
from fljax.engine.settings import Attackers
from fljax.engine.stages.own_models import OWN
from fljax.engine.stages.trigger import learned_states, with_learned_states
from fljax.engine.task import Task
from fljax.errors import Damaged
from fljax.files import fingerprint
from fljax.registry import Configured
from fljax.results.store import LEARNED, MODEL, STATE, CellFolder, Store
from fljax.runner.allocation import allocate, by_task
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.study.cells import Cell
from fljax.study.entries import NONE, Resolver
from fljax.study.flat import TRIAL
from fljax.study.start import ModelFile, model_vector
from fljax.study.study import Study

Reference = CellFolder | ModelFile
"""Where the unpoisoned model is, or will be."""


def _wants_floor(cell: Cell) -> bool:
    """A trigger that is learned against a trained model is tried on that very model, in every evaluation."""
    settings = cell.settings
    learned = [settings.warm and attack.backdoor and attack.data.component.init for attack in settings.attacks]  # type: ignore[union-attr]
    wanted = (
        not tried and (attack.backdoor or attack.flip) for attack, tried in zip(settings.attacks, learned, strict=True)
    )
    return any(wanted) and cell.role != TRIAL


def _but_for_attack(cell: Cell) -> str:
    server = {key: value for key, value in cell.identity["server"].items() if key != "f"}
    blank = {"attack": None, "attackers": None, "server": server, "dataset": cell.entries["dataset"].identity}
    return fingerprint(cell.identity | blank)


def _clean_fedavg(cell: Cell) -> Cell:
    """The cell without attackers and under FedAvg, which all its rules and attacks share."""
    resolver, nobody = (
        Resolver(Path()),
        Attackers(count=0, sampling="random" if cell.settings.samples_freely else "fixed"),
    )
    own = {
        "aggregator": resolver.resolve("aggregator", aggregators.fedavg),
        "attack": resolver.resolve("attack", NONE),
    }
    changes = {"defence": Defence(Configured(aggregators.fedavg)), "honest_only": False, "attackers": nobody}
    changes |= {"server": cell.settings.server.model_copy(update={"f": 0}), "attacks": ()}
    server = {key: value for key, value in cell.identity["server"].items() if key != "root_steps"} | {"f": 0}
    identity = cell.identity | {"attackers": {"count": 0}, "server": server}
    described = cell.described | {"attackers": nobody.model_dump(), "server": cell.described["server"] | {"f": 0}}
    return Cell(
        cell.settings.model_copy(update=changes),
        cell.source,
        cell.entries | own,
        described | {key: entry.described for key, entry in own.items()},
        identity | {key: entry.identity for key, entry in own.items()},
        labels=cell.labels | {key: entry.name for key, entry in own.items()},
    )


def unpoisoned(study: Study, store: Store | None = None) -> dict[Cell, Cell | ModelFile]:
    """For each cell with an ASR: the same cell without its attack, or else its starting model, or else clean FedAvg.

    A clean cell counts if the study runs it, or if `store` has it from a run of the whole study, unless it diverged.
    """
    asked, clean = {cell.key for cell in study.cells}, defaultdict(list)
    for cell in (*study.cells, *(study.whole.cells if study.whole else ())):
        if cell.settings.clean:
            clean[_but_for_attack(cell)].append(cell)

    def usable(cell: Cell) -> bool:
        if store and store.cell(cell.id).settled():
            return _summary(store.cell(cell.id)) is not None
        return cell.key in asked

    def among_clean(like: Cell) -> Cell | None:
        twins = sorted(clean[_but_for_attack(like)], key=lambda own: own.settings.attackers != like.settings.attackers)
        return next(filter(usable, twins), None)

    found: dict[Cell, Cell | ModelFile] = {}
    extra: dict[str, Cell] = {}
    for cell in filter(_wants_floor, study.cells):
        if own := among_clean(cell) or cell.start or among_clean(fedavg := _clean_fedavg(cell)):
            found[cell] = own
        elif study.execution.floors:
            found[cell] = extra.setdefault(fedavg.key, fedavg)
    return found


def extra_runs(study: Study, references: dict[Cell, Cell | ModelFile], cells: Sequence[Cell]) -> list[Cell]:
    """The clean runs that these cells need for their floors, and that the study does not have."""
    known = {own for cell in (*study.cells, *(study.whole.cells if study.whole else ())) for own in (cell, cell.start)}
    needed = dict.fromkeys(references[cell] for cell in cells if cell in references)
    return [own for own in needed if isinstance(own, Cell) and own not in known]


def _summary(folder: CellFolder) -> dict | None:
    """Of a done cell."""
    with contextlib.suppress(Damaged):
        return summary if (summary := folder.summary()) and summary["status"] == "done" else None
    return None


def measure(study: Study, store: Store, references: dict[Cell, Reference]) -> None:
    """Store the floor of each done cell whose unpoisoned model is there."""
    todo = {}
    for cell, reference in references.items():
        folder, name = store.cell(cell.id), reference.digest if isinstance(reference, ModelFile) else reference.id
        summary = {"metrics": {}} if isinstance(reference, ModelFile) else _summary(reference)
        with contextlib.suppress(Damaged):
            summary = None if (folder.floor() or {}).get("model") == name else summary
        if not (summary and _summary(folder)):
            continue
        if [attack.data for attack in cell.settings.attacks] == [Configured(attacks.badnets)] and summary[
            "metrics"
        ].get("asr") is not None:
            folder.write_floor({"asr": summary["metrics"]["asr"]}, name)  # a clean cell is measured under this trigger
        else:
            todo[cell] = name
    for cells in by_task(todo):
        task, lanes = allocate(study.execution, cells).place(cells[0])
        for cell in cells:
            folder, reference = store.cell(cell.id), references[cell]
            if isinstance(reference, ModelFile):
                model = reference.vector(cell.network)
            else:
                model = model_vector(reference.path / MODEL, task.net.whole)
            if (own := _own_models(cell, reference)) is not None:
                folder.write_floor(_success(cell, folder, model, own, task, lanes), todo[cell])


def _own_models(cell: Cell, reference: Reference) -> dict[str, np.ndarray] | None:
    """The clients' own weights in the unpoisoned run, if it had any. None if private layers were not kept."""
    if isinstance(reference, ModelFile) or (cell.prefix and cell.prefix.id == reference.id):
        return {}
    if (cell.settings.clients.private or cell.settings.topology) and (reference.path / STATE).exists():
        return {OWN: read_arrays(reference.path / STATE)[0][f"{OWN}.0"]}
    return None if cell.settings.clients.private else {}


def _success(
    cell: Cell, folder: CellFolder, model: np.ndarray, own: dict[str, np.ndarray], task: Task, lanes: Lanes
) -> dict[str, float]:
    """The ASR of a done cell's final trigger on another model; with groups of attackers, that of each too."""
    alone = cell.settings.under().with_attacks(*(attack._replace(update=None) for attack in cell.settings.attacks))
    federation = federate(alone, cell.source.dataset, task, lanes)
    state = replace(federation, first_model=model).first_state()  # type: ignore[arg-type]
    state = state._replace(clients=state.clients | own)
    if learned := learned_states(state):
        state = with_learned_states(state, from_names(read_arrays(folder.path / LEARNED)[0], learned))
    [measured] = Lockstep(lanes, [Trajectory(federation, 1, start=state)]).evaluate()
    return {name: value for name, value in measured.items() if re.fullmatch(r"asr(_\d+)?", name)}
