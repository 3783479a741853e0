"""Runs of a task among pretend clients who share the server's anchor set, for rules that are fitted on them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import numpy as np

from fljax import aggregators
from fljax.aggregators.defence import Defence
from fljax.aggregators.preparation import KnownAttack, Product
from fljax.clients.samplers import uniform
from fljax.data import PARTITIONS, Dataset
from fljax.data.base import subset
from fljax.data.labels import MIN_EXAMPLES
from fljax.engine.federation import federate
from fljax.engine.local.loops import Lanes
from fljax.engine.planning.accounting import Ledger
from fljax.engine.planning.population import server_sets
from fljax.engine.settings import AttackChain, Attackers, Eval
from fljax.engine.task import Layout, Task
from fljax.registry import Configured
from fljax.runner.allocation import Allocation
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.progress import Progress
from fljax.study.cells import Cell
from fljax.study.entries import Entry
from fljax.tree import PyTree, Updates

T = TypeVar("T")
STRENGTHS = {"scale": np.inf, "std": np.inf, "tau": np.inf, "poison_fraction": 1.0}
"""The options that say how strong an attack is, and the most that each may be."""


def task_identity(cell: Cell) -> dict[str, PyTree]:
    """What a simulation depends on: not the cell's seed, attack, attackers, rounds or evaluation."""
    kept = {key: cell.hashed.get(key) for key in ("engine", "dataset", "model", "precision", "partition", "clients")}
    kept |= {key: cell.hashed[key] for key in ("jax", "privacy") if key in cell.hashed}
    kept |= {"noise": Ledger(cell.settings, cell.source.dataset).noise()} if cell.settings.privacy.epsilon else {}
    return kept | {"server": {key: value for key, value in cell.hashed["server"].items() if key != "f"}}


def with_product(rule: Configured[PyTree], product: Product) -> Configured[PyTree]:
    """A rule, given what it prepares."""
    return Configured(rule.component, {**rule.options, rule.component.prepare.option: product})


@functools.partial(jax.jit, static_argnums=(0, 1))
def _observed(observe: Callable[[Updates, PyTree, jax.Array], T], layout: Layout, *rows: jax.Array) -> T:
    updates, attacker = rows
    return observe(layout.unflatten(updates[0]), layout.trainable, attacker[0] >= 0)


def _scaled(part: Any, limits: dict[str, float], factor: float) -> Any:
    """A component with these of its options multiplied. Anything else passes as it is."""
    if not isinstance(part, Configured):
        return part
    changed = {key: min(factor * value, limits[key]) for key, value in part.float_options().items() if key in limits}
    return Configured(part.component, {**part.options, **changed})


class AnchorSimulator:
    """What a `Preparation` gets to simulate a cell's task with."""

    def __init__(
        self, cell: Cell, rule: Entry, allocation: Allocation, progress: Progress, folder: Path | None
    ) -> None:
        self.outline, self.identity, self.folder = cell.outline, task_identity(cell), folder
        self.progress, self._cell, self._allocation = progress.side_task, cell, allocation
        self._noise = Ledger(cell.settings, cell.source.dataset).noise()
        self._placed, self._rule = functools.cache(self._place), rule.configured

    def _place(self, varied: bool) -> tuple[Dataset, Task, Lanes]:
        dataset, settings = self._cell.source.dataset, self._cell.settings
        anchor, _, pool = server_sets(dataset, settings.server)
        if varied:
            share = min(len(pool) // settings.clients.total, len(anchor))
            anchor = np.resize(anchor, 2 * settings.cohort_size * max(share, MIN_EXAMPLES))
        own = subset(dataset, anchor, None)
        return own, *self._allocation.place(self._cell, dataset=own)

    def _weighted(self, attack: AttackChain, strength: float) -> AttackChain:
        """At another strength. Where the dataset lacks the default labels of a directed flip, 0 becomes 1."""
        data, classes = attack.data, self._cell.source.info.num_classes
        if data and data.options == {"mode": "directed"} and data.value("target_label") >= classes:
            data = Configured(data.component, {**data.options, "source_label": 0, "target_label": 1})
        return attack._replace(
            data=_scaled(data, STRENGTHS, strength), update=_scaled(attack.update, STRENGTHS, strength)
        )

    def simulate(
        self,
        observe: Callable[[Updates, PyTree, jax.Array], T],
        attack: KnownAttack | None,
        attackers: int,
        *,
        seed: int,
        rounds: int,
        honest_only: bool,
        varied: bool = False,
        product: Product | None = None,
    ) -> list[T]:
        real, (dataset, task, lanes), crowd = self._cell.settings, self._placed(varied), 2 if varied else 1
        partition = Configured(PARTITIONS.find("dirichlet")) if real.partition.component.fixed else real.partition
        strength, skew = (3 ** np.random.default_rng(seed).uniform(-1, 1, 2)).tolist() if varied else (1.0, 1.0)
        changes = {
            "seed": seed,
            "rounds": rounds,
            "partition": _scaled(partition, {"alpha": np.inf}, skew),
            "clients": real.clients.model_copy(
                update={
                    "total": crowd * real.cohort_size,
                    "per_round": real.cohort_size,
                    "sampler": Configured(uniform),
                    "dropout": 0.0,
                }
            ),
            "attackers": Attackers(count=crowd * attackers, sampling="random" if varied else "fixed"),
            "server": real.server.model_copy(update={"root_size": 0, "anchor_size": 0, "f": 0}),
            "eval": Eval(every=rounds + 1),
            "defence": Defence(with_product(self._rule, product) if product else Configured(aggregators.fedavg)),
            "privacy": real.privacy.model_copy(update={"noise": self._noise, "epsilon": None}),
            "metrics": (),
            "honest_only": honest_only,
            "attacks": tuple(
                self._weighted(chain, strength) for chain in (cast(Entry, attack).chains if attack else ())
            ),
            "starts_trained": False,
        }
        federation = federate(real.model_copy(update=changes), dataset, task, lanes)
        layout, seen = task.net.shared(real.server.buffers), list[T]()
        lockstep = Lockstep(lanes, [Trajectory(federation, rounds + 1)])  # so that no evaluation is ever due
        while lockstep.running and len(seen) < rounds:
            [round] = lockstep.advance()
            seen.append(_observed(observe, layout, round.updates, round.cohort.attacker))
            lockstep.read(spare=1)
        return seen
