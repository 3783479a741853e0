"""Rules with `prepare=`: checking them, doing their work once for each task, and finding it again."""

import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

import jax

from fljax import aggregators
from fljax.aggregators.defence import Defence
from fljax.aggregators.preparation import KnownAttack, Product
from fljax.data import PARTITIONS
from fljax.data.base import subset
from fljax.engine.federation import federate
from fljax.engine.planning.population import server_sets
from fljax.engine.server import Received
from fljax.engine.settings import Attackers, Eval, Settings
from fljax.engine.task import Layout
from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.registry import Configured
from fljax.runner.allocation import Allocation, allocate
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.progress import Progress
from fljax.study.cells import Cell
from fljax.study.entries import Entry, Resolver
from fljax.study.study import StudySource, load_study
from fljax.tree import PyTree, Updates

T = TypeVar("T")


def _task_identity(cell: Cell) -> dict[str, PyTree]:
    """What a simulation depends on: not the cell's seed, attack, attackers, rounds or evaluation."""
    kept = {key: cell.hashed.get(key) for key in ("engine", "dataset", "model", "precision", "partition", "clients")}
    kept |= {key: cell.hashed[key] for key in ("jax",) if key in cell.hashed}
    return kept | {"server": {key: value for key, value in cell.hashed["server"].items() if key != "f"}}


def _name(cell: Cell, rule: Entry) -> str:
    own = {key: value for key, value in rule.identity.items() if key not in ("name", "options", "pre")}
    return fingerprint([_task_identity(cell), {**rule.identity["options"], **own}])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _observed(observe: Callable[[Updates, PyTree, jax.Array], T], layout: Layout, received: Received) -> T:
    return observe(layout.unflatten(received.updates[0]), layout.trainable, received.cast.malicious[0])


class _Workshop:
    """Runs of a cell's task among pretend clients, who share the anchor set."""

    def __init__(self, cell: Cell, allocation: Allocation, progress: Progress, folder: Path | None) -> None:
        self.outline, self.identity, self.folder = cell.outline, _task_identity(cell), folder
        self.progress, self._real = progress.side_task, cell.settings
        dataset = cell.source.dataset
        self._anchor = subset(dataset, server_sets(dataset, cell.settings.server)[0], None)
        self._task, self._lanes = allocation.place(cell, dataset=self._anchor)

    def _stages(self, attack: Entry) -> dict[str, object]:
        """The attack for the engine. Where the dataset lacks the default labels of a directed flip, 0 becomes 1."""
        stages = attack.stages
        flip = stages["data_attack"]
        if flip and flip.options == {"mode": "directed"} and flip.value("target_label") >= self._task.num_classes:
            stages["data_attack"] = Configured(flip.component, {**flip.options, "source_label": 0, "target_label": 1})
        return stages

    def simulate(
        self,
        observe: Callable[[Updates, PyTree, jax.Array], T],
        attack: KnownAttack | None,
        attackers: int,
        *,
        seed: int,
        rounds: int,
        honest_only: bool,
    ) -> list[T]:
        real = self._real
        natural = "client_ids" in real.partition.needs
        changes = {
            "seed": seed,
            "rounds": rounds,
            "partition": Configured(PARTITIONS.find("dirichlet")) if natural else real.partition,
            "clients": real.clients.model_copy(update={"total": real.clients.per_round}),
            "attackers": Attackers(count=attackers),
            "server": real.server.model_copy(update={"root_size": 0, "anchor_size": 0, "f": 0}),
            "eval": Eval(every=rounds),
            "defence": Defence(Configured(aggregators.fedavg)),
            "honest_only": honest_only,
            "data_attack": None,
            "training": (),
            "starts_trained": False,
            "update_attack": None,
        }
        settings = real.model_copy(update=changes | (self._stages(cast(Entry, attack)) if attack else {}))
        federation = federate(settings, self._anchor, self._task, self._lanes)
        layout, seen = self._task.net.shared(settings.server.buffers), []
        lockstep = Lockstep(self._lanes, [Trajectory(federation, rounds)])
        while lockstep.running:
            lockstep.advance(lambda received: seen.append(_observed(observe, layout, received)))
            lockstep.read(spare=1)
        return seen


def _make(cell: Cell, rule: Entry, allocation: Allocation, progress: Progress, folder: Path | None) -> Product:
    attacks, configured = [a for a in rule.fitted_on if a.component and cell.source.fits(a)], rule.configured
    return configured.component.prepare.make(_Workshop(cell, allocation, progress, folder), attacks, configured.value)


def seen_in_fitting(cell: Cell) -> bool | None:
    """Whether the rule was prepared against the cell's attack, at whatever strength. None if it needs no preparing."""
    rule = cell.settings.defence.rule
    if not rule.component.prepare:
        return None

    def kind(attack: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in attack.items() if isinstance(value, str | dict)}

    seen = rule.component.prepare.seen(cell.entries["aggregator"].fitted_on, rule.value)
    return cell.settings.clean or kind(cell.entries["attack"].described) in map(kind, seen)


def prepared(cell: Cell, allocation: Allocation, root: Path | None, progress: Progress) -> Settings:
    """The cell's settings, with what its rule prepares. That is kept in the result folder `root`, if there is one."""
    entry, rule = cell.entries["aggregator"], cell.settings.defence.rule
    if not (preparation := rule.component.prepare):
        return cell.settings
    product = rule.value(preparation.option)
    if product is None and root is None:
        product = _make(cell, entry, allocation, progress, None)
    elif product is None and root:
        product = root / f"{preparation.option}s" / f"{_name(cell, entry)}.safetensors"
        try:
            preparation.load(product)
        except InputError:
            progress.note(f"Fitting {entry.name} for {cell.labels['model']} on {cell.labels['dataset']}.", always=True)
            product.parent.mkdir(exist_ok=True)
            _make(cell, entry, allocation, progress, product.parent).save(product)
    loaded = preparation.load(product) if isinstance(product, Path) else product
    rule = Configured(rule.component, {**rule.options, preparation.option: loaded})
    return cell.settings.model_copy(update={"defence": replace(cell.settings.defence, rule=rule)})


def prepare_study(name: str, source: StudySource, overrides: Mapping[str, object], out: Path) -> Product:
    """Prepare the named rule for a study's one task, under the options of its entry there if it has one."""
    default = Resolver(Path.cwd()).resolve("aggregator", name)
    preparation = default.configured.component.prepare
    try:  # the study may already name the file that is about to be made
        study = load_study(source, {**overrides, f"aggregator.{preparation.option}": None})
    except InputError:
        study = load_study(source, overrides)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file's name, such as {preparation.option}.safetensors.")
    own: Sequence[Cell] = [cell for cell in study.cells if cell.entries["aggregator"].component is default.component]
    pairs = [(cell, cell.entries["aggregator"]) for cell in own] or [(cell, default) for cell in study.cells]
    distinct = {_name(*pair): pair for pair in pairs}
    if len(distinct) > 1:
        raise InputError(
            f"{study.origin} needs {len(distinct)} {preparation.option}s, one for each task and each {name} entry. "
            f"Narrow it to one, as in `dataset=mnist model=lenet aggregator={name}`."
        )
    [(cell, rule)] = distinct.values()
    preparation.check(cell.outline, cell.settings.clients.per_round, rule.configured.value)
    with Progress(0) as progress:
        product = _make(cell, rule, allocate(study.execution, [cell]), progress, None)
    product.save(out)
    return product
