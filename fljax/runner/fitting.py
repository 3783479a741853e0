"""Fitting the attention rule: the server simulates the task on its anchor set, where it knows who attacks."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fljax import aggregators, tree
from fljax.aggregators.defence import Defence
from fljax.aggregators.learned.attention import Fitting
from fljax.aggregators.learned.encoder import Encoder
from fljax.aggregators.learned.features import features_of, pca_width, trainable_tensors
from fljax.aggregators.learned.training import Passes, Rounds, detection, train_encoder
from fljax.arrays import read_arrays, write_arrays
from fljax.data import PARTITIONS
from fljax.data.base import subset
from fljax.engine.population import server_sets
from fljax.engine.settings import Attackers, Eval, Settings
from fljax.engine.simulation import Simulation
from fljax.engine.task import Layout
from fljax.errors import Damaged, InputError
from fljax.files import fingerprint
from fljax.registry import Configured
from fljax.runner.progress import Progress
from fljax.study.cells import Cell
from fljax.study.entries import Entry
from fljax.study.execution import Allocation

RUNS = 3
"""Of each scenario. The last is for validation."""
SEEDS = 2**62
"""Simulations take seeds from here up, far from any that a study would use."""


class Form(NamedTuple):
    """What decides the features, as `features_of` takes it."""

    components: int
    shared: bool
    profiled: bool


def task_identity(cell: Cell) -> dict[str, Any]:
    """What the simulations depend on: not the cell's seed, attack, attackers, rounds or evaluation."""
    kept = {key: cell.hashed.get(key) for key in ("engine", "dataset", "model", "precision", "partition", "clients")}
    return kept | {"server": {key: value for key, value in cell.hashed["server"].items() if key != "f"}}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _features(layout: Layout, form: Form, updates: jax.Array) -> tuple[jax.Array, jax.Array]:
    valid = tree.valid_rows(updates)
    tensors = trainable_tensors(layout.unflatten(tree.keep(updates, valid)), layout.trainable)
    return features_of(tensors, valid, *form), valid


def _stages(attack: Entry, num_classes: int) -> dict[str, Any]:
    """The attack for the engine. Where the dataset lacks the default labels of a directed flip, 0 becomes 1."""
    stages = attack.stages
    flip = stages["data_attack"]
    if flip and flip.options == {"mode": "directed"} and flip.value("target_label") >= num_classes:
        stages["data_attack"] = Configured(flip.component, {"mode": "directed", "source_label": 0, "target_label": 1})
    return stages


class _Simulator:
    """Runs of the cell's task among pretend clients. Their features are kept in `folder`, if there is one."""

    def __init__(self, cell: Cell, allocation: Allocation, form: Form, rounds: int, folder: Path | None) -> None:
        self.cell, self.form, self.rounds, self.folder = cell, form, rounds, folder
        dataset = cell.source.dataset
        anchor = subset(dataset, server_sets(dataset, cell.settings.server)[0], None)
        clients, devices = cell.settings.clients.per_round, len(allocation.devices)
        lanes = min(allocation.lanes, clients + -clients % devices)
        self.trainer = replace(allocation, lanes=lanes).trainer(cell, anchor)

    def _settings(self, attack: Entry | None, attackers: int, run: int, seed: int) -> Settings:
        real = self.cell.settings
        natural = "client_ids" in real.partition.needs
        changes = {
            "seed": seed,
            "rounds": self.rounds,
            "partition": Configured(PARTITIONS.find("dirichlet")) if natural else real.partition,
            "clients": real.clients.model_copy(update={"total": real.clients.per_round}),
            "attackers": Attackers(count=attackers),
            "server": real.server.model_copy(update={"root_size": 0, "anchor_size": 0, "f": 0}),
            "eval": Eval(every=self.rounds),
            "defence": Defence(Configured(aggregators.fedavg)),
            # Runs alternate between a model that attackers never reached and one that they shaped freely, since a
            # real run lies in between, and an encoder that knows only the first is lost after its first mistake.
            "honest_only": (run + attackers) % 2 == 0,
            "data_attack": None,
            "update_attack": None,
        }
        return real.model_copy(update=changes | (_stages(attack, self.cell.source.info.num_classes) if attack else {}))

    def features(self, attack: Entry | None, attackers: int, run: int, advance: Callable[[], None]) -> Rounds:
        scenario = [attack and attack.identity, attackers, run]
        name = fingerprint([task_identity(self.cell), self.form, self.rounds, aggregators.attention.revision, scenario])
        path = self.folder and self.folder / f"{name}.safetensors"
        if path and path.exists():
            try:
                return Rounds(**read_arrays(path)[0])
            except Damaged:
                path.unlink()
        seed = SEEDS + int(fingerprint([attack and attack.name, attackers, run], 12), 16)
        examples: list[Rounds] = []

        def observe(updates: jax.Array, malicious: np.ndarray) -> None:
            features, valid = _features(simulation.layout, self.form, updates)
            examples.append(Rounds(features, valid, ~malicious))

        simulation = Simulation(self._settings(attack, attackers, run, seed), self.trainer.task, observe)
        while not simulation.finished:
            simulation.run_round(self.trainer)
            simulation.read(spare=1)
            advance()
        rounds = Rounds(*map(np.stack, zip(*jax.device_get(examples), strict=True)))
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_arrays(path, rounds._asdict())
        return rounds


def _joined(runs: list[Rounds]) -> Rounds:
    return Rounds(*map(np.concatenate, zip(*runs, strict=True)))


def tensor_shapes(cell: Cell) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(cell.network.shapes[0])]


def check_fitting(cell: Cell) -> None:
    n, anchor = cell.settings.clients.per_round, cell.settings.server.anchor_size
    if n < 3:
        raise InputError(
            "fitting attention needs an attacker and an honest majority. Set clients.per_round to 3 or more."
        )
    if anchor < 5 * n:
        raise InputError(f"attention is fitted on the anchor set, split among {n} clients. Raise server.anchor_size.")


def fit_encoder(cell: Cell, rule: Entry, allocation: Allocation, progress: Progress, folder: Path | None) -> Encoder:
    """An encoder for the cell's task, under the options of the attention entry `rule`."""
    value, n = rule.configured.value, cell.settings.clients.per_round
    fit: Fitting = value("fit")
    form = Form(value("components"), value("shared_encoder"), fit.profiles and not value("shared_encoder"))
    tensors = tensor_shapes(cell)
    simulator = _Simulator(cell, allocation, form, fit.rounds, folder)
    attacks = [attack for attack in rule.fitted_on if attack.component]
    scenarios = [(None, 0), *((attack, count) for attack in attacks for count in range(1, (n + 1) // 2))]
    training: list[Rounds] = []
    validation: dict[str, list[Rounds]] = {}
    with progress.side_task("fitting attention: simulating", len(scenarios) * RUNS * fit.rounds) as advance:
        for attack, count in scenarios:
            *runs, last = (simulator.features(attack, count, run, lambda: advance(1)) for run in range(RUNS))
            training += runs
            validation.setdefault((attack.label or attack.name) if attack else "none", []).append(last)
    passes = Passes(*map(value, Passes._fields))
    held_out = _joined([run for runs in validation.values() for run in runs])
    with progress.side_task("fitting attention: training", fit.steps) as advance:
        principal = pca_width(tensors, n, form.components)
        weights, loss = train_encoder(_joined(training), held_out, passes, form.shared, fit, advance, principal)
    fitted_for = {
        "dataset": cell.labels["dataset"],
        "model": cell.labels["model"],
        "clients": n,
        "tensors": tensors,
        "components": form.components,
        "profiles": form.profiled,
        "attacks": [attack.described for attack in attacks] if fit.steps else [],
        "validation_loss": loss,
        "validation": {name: detection(weights, _joined(runs), passes) for name, runs in validation.items()},
    }
    return Encoder(weights, fitted_for)
