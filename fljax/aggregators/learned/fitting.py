"""Fitting the attention rule: the server simulates the task on its anchor set, where it knows who attacks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from fljax import tree
from fljax.aggregators.learned.encoder import Encoder
from fljax.aggregators.learned.features import features_of, pca_width, trainable_tensors
from fljax.aggregators.learned.training import Fitting, Passes, Rounds, detection, train_encoder
from fljax.aggregators.preparation import KnownAttack, Option, Outline, Preparation, Workshop
from fljax.arrays import read_arrays, write_arrays
from fljax.errors import Damaged, InputError
from fljax.files import fingerprint
from fljax.tree import PyTree, Updates

REVISION = 2
RUNS = 3
"""Of each scenario. The last is for validation."""
SEEDS = 2**62
"""Simulations take seeds from here up, far from any that a study would use."""


class Form(NamedTuple):
    """What decides the features, as `features_of` takes it."""

    components: int
    shared: bool
    profiled: bool

    def examples(self, updates: Updates, trainable: PyTree, malicious: jax.Array) -> Rounds:
        valid = tree.valid_rows(tree.flatten(updates))
        tensors = trainable_tensors(tree.keep(updates, valid), trainable)
        return Rounds(features_of(tensors, valid, *self), valid, ~malicious)


def _simulated(workshop: Workshop, form: Form, rounds: int, attack: KnownAttack | None, count: int, run: int) -> Rounds:
    """One run's examples, from the workshop's folder if they are there."""
    name = fingerprint([workshop.identity, form, rounds, REVISION, [attack and attack.identity, count, run]])
    path = workshop.folder and workshop.folder / "features" / f"{name}.safetensors"
    if path and path.exists():
        try:
            return Rounds(**read_arrays(path)[0])
        except Damaged:
            path.unlink()
    seed = SEEDS + int(fingerprint([attack and attack.name, count, run], 12), 16)
    # Runs alternate between a model that attackers never reached and one that they shaped freely, since a real run
    # lies in between, and an encoder that knows only the first is lost after its first mistake.
    unreached = (run + count) % 2 == 0
    examples = workshop.simulate(form.examples, attack, count, seed=seed, rounds=rounds, honest_only=unreached)
    simulated = Rounds(*map(np.stack, zip(*jax.device_get(examples), strict=True)))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_arrays(path, simulated._asdict())
    return simulated


def _joined(runs: list[Rounds]) -> Rounds:
    return Rounds(*map(np.concatenate, zip(*runs, strict=True)))


class EncoderFitting(Preparation):
    option = "encoder"

    def load(self, path: Path) -> Encoder:
        return Encoder.load(path)

    def _given(self, option: Option) -> Encoder | None:
        return self.load(given) if isinstance(given := option("encoder"), Path) else given

    def attacks(self, option: Option) -> Sequence[str | dict[str, PyTree]]:
        return option("fit").attacks

    def seen(self, attacks: Sequence[KnownAttack], option: Option) -> list[dict[str, PyTree]]:
        if encoder := self._given(option):
            return encoder.fitted_for.get("attacks", [])
        return super().seen(attacks if option("fit").steps else (), option)

    def check(self, outline: Outline, rows: int, option: Option) -> None:
        n = outline.clients
        if option("layer_sizes"):
            raise InputError("attention takes its tensors from the model in a study. Remove layer_sizes.")
        if encoder := self._given(option):
            encoder.check(rows, outline.tensors, option("components"), option("shared_encoder"))
        elif n < 3:
            raise InputError(
                "fitting attention needs an attacker and an honest majority. Set clients.per_round to 3 or more."
            )
        elif outline.anchor_size < 5 * n:
            raise InputError(
                f"attention is fitted on the anchor set, split among {n} clients. Raise server.anchor_size."
            )
        elif rows != n:
            raise InputError(
                f"attention is fitted for a round's {n} clients, but `pre` leaves it {rows} rows. "
                f"Give it an encoder from `fljax fit STUDY clients.per_round={rows}`."
            )

    def make(self, workshop: Workshop, attacks: Sequence[KnownAttack], option: Option) -> Encoder:
        fit: Fitting = option("fit")
        form = Form(option("components"), option("shared_encoder"), fit.profiles and not option("shared_encoder"))
        outline, n = workshop.outline, workshop.outline.clients
        scenarios = [(None, 0), *((attack, count) for attack in attacks for count in range(1, (n + 1) // 2))]
        training: list[Rounds] = []
        validation: dict[str, list[Rounds]] = {}
        with workshop.progress("fitting attention: simulating", len(scenarios)) as advance:
            for attack, count in scenarios:
                *runs, last = (_simulated(workshop, form, fit.rounds, attack, count, run) for run in range(RUNS))
                training += runs
                validation.setdefault((attack.label or attack.name) if attack else "none", []).append(last)
                advance(1)
        passes = Passes(*map(option, Passes._fields))
        held_out = _joined([run for runs in validation.values() for run in runs])
        with workshop.progress("fitting attention: training", fit.steps) as advance:
            principal = pca_width(outline.tensors, n, form.components)
            weights, loss = train_encoder(_joined(training), held_out, passes, form.shared, fit, advance, principal)
        fitted_for = {
            "dataset": outline.dataset,
            "model": outline.model,
            "clients": n,
            "tensors": outline.tensors,
            "components": form.components,
            "profiles": form.profiled,
            "attacks": [attack.described for attack in attacks] if fit.steps else [],
            "validation_loss": loss,
            "validation": {name: detection(weights, _joined(runs), passes) for name, runs in validation.items()},
        }
        return Encoder(weights, fitted_for)
