"""Fitting an attention rule: which runs are simulated, and what the encoder's file says of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from fljax.aggregators.learned.encoder import SPREAD, Encoder
from fljax.aggregators.learned.features import pca_features
from fljax.aggregators.learned.oddities import oddities, pooled, spread
from fljax.aggregators.learned.options import GeneralFitting, Recipe
from fljax.aggregators.learned.simulating import Run, joined, simulate
from fljax.aggregators.learned.training import Passes, Rounds, Vary, detection, flipped_axes, made_odd, train_encoder
from fljax.aggregators.preparation import KnownAttack, Option, Outline, Preparation, Simulator
from fljax.errors import InputError
from fljax.tree import PyTree

ODDITIES = "oddities 2"
"""Names the stored features of `attention`. Raise it, with the rule's revision, when they change."""
RUNS = 3
"""Of each scenario. The last is for validation."""
SHARES = (0.4, 0.15, 0.3, 0.25)
"""The attackers' share in each run of `attention` under one attack. The last is for validation."""


@dataclass(frozen=True)
class _Components:
    """What `attention_paper` sees."""

    count: int

    def __call__(self, tensors: list[jax.Array], valid: jax.Array) -> jax.Array:
        return pca_features(tensors, self.count)


class _Fitting(Preparation):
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
        if n < 3:
            raise InputError(
                "fitting attention needs an attacker and an honest majority. Set clients.per_round to 3 or more."
            )
        if outline.anchor_size < 5 * n:
            raise InputError(
                f"attention is fitted on the anchor set, split among {n} clients. Raise server.anchor_size."
            )


def _trained(
    simulator: Simulator,
    attacks: Sequence[KnownAttack],
    option: Option,
    examples: tuple[Rounds, dict[str, Rounds]],
    vary: Vary,
    shared: bool = False,
) -> Encoder:
    fit: Recipe = option("fit")
    (training, validation), outline, passes = examples, simulator.outline, Passes(*map(option, Passes._fields))
    with simulator.progress("fitting attention: training", fit.steps) as advance:
        weights, loss = train_encoder(training, joined([*validation.values()]), passes, shared, fit, advance, vary)
    fitted_for = {
        "dataset": outline.dataset,
        "model": outline.model,
        "clients": outline.clients,
        "tensors": outline.tensors,
        "attacks": [attack.described for attack in attacks] if fit.steps else [],
        "validation_loss": loss,
        "validation": {name: detection(weights, rounds, passes) for name, rounds in validation.items()},
    }
    return Encoder(weights, fitted_for)


class PaperEncoderFitting(_Fitting):
    """On principal components, with each attack at every number of attackers."""

    variant = "paper"

    def check(self, outline: Outline, rows: int, option: Option) -> None:
        if option("layer_sizes"):
            raise InputError("attention_paper takes its tensors from the model in a study. Remove layer_sizes.")
        if encoder := self._given(option):
            return encoder.check_paper(rows, outline.tensors, option("components"))
        super().check(outline, rows, option)
        if rows != outline.clients:
            raise InputError(
                f"attention_paper is fitted for a round's {outline.clients} clients, but `pre` leaves it {rows} rows. "
                f"Give it an encoder from `fljax fit STUDY clients.per_round={rows}`."
            )

    def make(self, simulator: Simulator, attacks: Sequence[KnownAttack], option: Option) -> Encoder:
        sight, rounds, n = _Components(option("components")), option("fit").rounds, simulator.outline.clients
        cases = [(None, 0), *((attack, count) for attack in attacks for count in range(1, (n + 1) // 2))]
        # Runs alternate between a model that attackers never reached and one that they shaped freely, since a real run
        # lies in between, and an encoder that knows only the first is lost after its first mistake.
        scenarios = [
            [Run(attack, count, run, rounds, honest_only=(run + count) % 2 == 0) for run in range(RUNS)]
            for attack, count in cases
        ]
        examples = simulate(simulator, sight, f"{sight.count} components", scenarios)
        encoder = _trained(simulator, attacks, option, examples, flipped_axes, shared=True)
        return Encoder(encoder.weights, encoder.fitted_for | {"components": sight.count})


class GeneralEncoderFitting(_Fitting):
    """On oddities, in runs that differ in strength, skew and attackers.

    An attack that probes the rule meets an encoder that was fitted on the others, and then all is trained again.
    """

    variant = "general"

    def check(self, outline: Outline, rows: int, option: Option) -> None:
        if encoder := self._given(option):
            return encoder.check(outline.tensors)
        super().check(outline, rows, option)

    def make(self, simulator: Simulator, attacks: Sequence[KnownAttack], option: Option) -> Encoder:
        fit: GeneralFitting = option("fit")
        counts = [max(round(share * simulator.outline.clients), 1) for share in SHARES]

        def runs(attack: KnownAttack | None, encoder: Encoder | None = None) -> list[Run]:
            own = counts if attack else [0] * 2 * len(counts)
            return [
                Run(attack, count, run, fit.rounds, honest_only=not encoder, varied=True, encoder=encoder)
                for run, count in enumerate(own)
            ]

        blind = [attack for attack in attacks if not attack.probes]
        training, validation = simulate(simulator, oddities, ODDITIES, [runs(one) for one in (None, *blind)])
        encoder = self._learn(simulator, attacks, option, training, validation)
        if probing := [runs(attack, encoder) for attack in attacks if attack.probes]:
            more, judged = simulate(simulator, oddities, ODDITIES, probing)
            encoder = self._learn(simulator, attacks, option, joined([training, more]), validation | judged)
        return encoder

    def _learn(
        self,
        simulator: Simulator,
        attacks: Sequence[KnownAttack],
        option: Option,
        training: Rounds,
        validation: dict[str, Rounds],
    ) -> Encoder:
        usual = spread(training.features[training.benign.all(axis=1, keepdims=True) & training.valid])

        def ready(rounds: Rounds) -> Rounds:
            """Pooled, and without the rounds whose honest clients are no majority."""
            fair = 2 * np.sum(rounds.benign & rounds.valid, axis=1) > np.sum(rounds.valid, axis=1)
            return Rounds(np.asarray(pooled(rounds.features, usual))[fair], rounds.valid[fair], rounds.benign[fair])

        judged = {name: own for name, rounds in validation.items() if len((own := ready(rounds)).valid)}
        vary = functools.partial(made_odd, share=option("fit").exposure)
        encoder = _trained(simulator, attacks, option, (ready(training), judged), vary)
        return Encoder(encoder.weights | {SPREAD: usual}, encoder.fitted_for)
