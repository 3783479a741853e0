"""Examples for an encoder: the server simulates the task on its anchor set, where it knows who attacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from fljax import tree
from fljax.aggregators.learned.encoder import Encoder
from fljax.aggregators.learned.features import trainable_tensors
from fljax.aggregators.learned.training import Rounds
from fljax.aggregators.preparation import KnownAttack, Simulator
from fljax.arrays import read_arrays, write_arrays
from fljax.errors import Damaged
from fljax.files import fingerprint
from fljax.tree import PyTree, Updates

SEEDS = 2**62
"""Simulations take seeds from here up, far from any that a study would use."""


Sight = Callable[[list[jax.Array], jax.Array], jax.Array]
"""A rule's features, from a round's trainable tensors and its valid rows."""


@dataclass(frozen=True)
class _Observer:
    sight: Sight

    def __call__(self, updates: Updates, trainable: PyTree, malicious: jax.Array) -> Rounds:
        valid = tree.valid_rows(tree.flatten(updates))
        return Rounds(self.sight(trainable_tensors(tree.keep(updates, valid), trainable), valid), valid, ~malicious)


class Run(NamedTuple):
    """One simulation, in the terms of `Simulator.simulate`. Runs that differ only in `number` differ in their seed."""

    attack: KnownAttack | None
    attackers: int
    number: int
    rounds: int
    honest_only: bool
    varied: bool = False
    encoder: Encoder | None = None


def _simulated(simulator: Simulator, sight: Sight, revision: str, run: Run) -> Rounds:
    """From the simulator's folder if it is there."""
    attack = run.attack
    name = fingerprint([simulator.identity, revision, attack and attack.identity, run[1:-1]])
    path = simulator.folder / "features" / f"{name}.safetensors" if simulator.folder and not run.encoder else None
    if path and path.exists():
        try:
            return Rounds(**read_arrays(path)[0])
        except Damaged:
            path.unlink()
    seed = SEEDS + int(fingerprint([attack and attack.name, run.attackers, run.number], 12), 16)
    examples = simulator.simulate(
        _Observer(sight),
        attack,
        run.attackers,
        seed=seed,
        rounds=run.rounds,
        honest_only=run.honest_only,
        varied=run.varied,
        product=run.encoder,
    )
    simulated = Rounds(*map(np.stack, zip(*jax.device_get(examples), strict=True)))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_arrays(path, simulated._asdict())
    return simulated


def joined(runs: Sequence[Rounds]) -> Rounds:
    return Rounds(*map(np.concatenate, zip(*runs, strict=True)))


def simulate(
    simulator: Simulator, sight: Sight, revision: str, scenarios: Sequence[Sequence[Run]]
) -> tuple[Rounds, dict[str, Rounds]]:
    """Rounds to train on, and by attack those to validate on: each scenario's last run. `revision` names the sight."""
    training: list[Rounds] = []
    validation: dict[str, list[Rounds]] = {}
    with simulator.progress("fitting attention: simulating", len(scenarios)) as advance:
        for scenario in scenarios:
            *runs, last = (_simulated(simulator, sight, revision, run) for run in scenario)
            training += runs
            attack = scenario[-1].attack
            validation.setdefault((attack.label or attack.name) if attack else "none", []).append(last)
            advance(1)
    return joined(training), {name: joined(runs) for name, runs in validation.items()}
