"""The attack on updates: what the attackers know, and the rows that they send."""

from collections.abc import Callable, Collection
from typing import Self

import jax
import jax.numpy as jnp

from fljax import recording, tree
from fljax.aggregators import Aggregate
from fljax.aggregators.weighting import normalise
from fljax.attacks import Attacked
from fljax.attacks.base import Attack
from fljax.engine.planning.streams import Stream
from fljax.engine.poisoning import Poisoner, if_present, poisoned_loss
from fljax.engine.round import ATTACK, LEARNED, Round, Setup, Stage, first_or_kept, static, strongly_typed, zeros
from fljax.engine.stages.evidence import GatherEvidence
from fljax.engine.stages.gossip import Gossip
from fljax.engine.stages.send import Conform
from fljax.engine.stages.server import Aggregation, ServerStep
from fljax.inputs import LOSSES, Input
from fljax.recording import REJECTED, Records
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied, Update, Updates

FOR_INIT = frozenset({Input.KEY, Input.GLOBAL_PARAMS, Input.F})
"""What an attack's `init` may ask for, though the attack itself does not."""


class AttackUpdates(Stage):
    """It holds the server's stages only if it asks to try them, so that most attacks compile once for all rules."""

    name = ATTACK

    attack: Configured[Attack]
    conform: Conform | None
    evidence: GatherEvidence | None
    aggregation: Aggregation | None
    server_step: ServerStep | None
    poisoner: Poisoner | None
    traced: Supplied
    constants: tuple[tuple[str, PyTree], ...] = static()
    """These two hold inputs that come from the settings."""

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        settings, attack = cell.settings, cell.settings.attack.update
        if attack is None or settings.by_neighbour(settings.attack):
            return None
        needs, probes = _wanted(attack), Input.DEFENCE in attack.needs
        given = {"f": settings.assumed_f, "num_rounds": settings.rounds, "server_lr": settings.server_lr}
        given = {name: value for name, value in given.items() if name in needs}
        traced = {name: given.pop(name) for name in ["server_lr"] if name in given and "server.lr" in cell.traced}
        poisoner = Poisoner.of(cell) if Input.BACKDOOR_LOSS in needs and settings.attack.data else None
        return cls(
            attack,
            Conform.of(cell) if probes else None,
            GatherEvidence.of(cell) if probes else None,
            (Aggregation.of(cell) or Gossip.of(cell)) if probes else None,
            ServerStep.of(cell).replace(first_model=None) if LOSSES & needs else None,
            poisoner and poisoner._replace(training=()),
            traced,
            tuple(given.items()),
        )

    def needs(self) -> Collection[str]:
        found = {"model", "cohort", "updates", *self.attack.needs, *([LEARNED] if self.poisoner else [])}
        found |= {self.server_step.name} if self.server_step else set()
        return found | (
            {self.aggregation.name, *self.aggregation.needs()} - {"evidence"} if self.aggregation else set()
        )

    def _defence(self, round: Round) -> Callable[[jax.Array], Aggregate]:
        """The real defence's aggregate for any rows, under a key that is not the server's."""
        assert self.aggregation is not None
        aggregation, honest = self.aggregation, self.evidence.step(None, round)[1] if self.evidence else round
        state = aggregation.current_state(honest, Stream.PROBE)

        def aggregate(rows: jax.Array) -> Aggregate:
            tried = honest._replace(updates=rows)
            tried = self.conform.step(None, tried)[1] if self.conform else tried
            tried = self.evidence.again(tried, honest) if self.evidence else tried
            result, records = aggregation.aggregate(state, tried, Stream.PROBE)
            if result.weights is None and REJECTED in records:
                return result._replace(weights=normalise(~records[REJECTED]))
            return result

        return aggregate

    def _arguments(self, round: Round) -> tuple[Updates, Supplied]:
        flat, task, cohort = self.attack.component.flat, round.task, round.cohort
        view, probe = round.layout.view(flat), self._defence(round) if self.aggregation else None
        on_poisoned = self.poisoner and poisoned_loss(task, self.poisoner.knowing(round), cohort)

        def defence(rows: Updates) -> Aggregate:
            assert probe is not None
            result = probe(tree.flatten(rows))
            return result._replace(update=view(result.update))

        def after(update: Update) -> jax.Array:
            """The global model, once the server has applied this aggregate."""
            assert self.server_step is not None
            step = self.server_step.step_for(tree.ravel(update), round)[0]
            return round.model + jnp.pad(step, (len(round.model) - len(step), 0))

        inputs = round.inputs(flat, Stream.ATTACK) | self.traced | dict(self.constants)
        inputs |= {
            "defence": defence,
            "attacker_loss": lambda update: task.mean_loss(after(update), cohort.attacker_examples),
            "backdoor_loss": (lambda update: on_poisoned(after(update))) if on_poisoned else None,
        }
        asked = {name: value for name, value in inputs.items() if name in _wanted(self.attack)}
        return view(round.updates), {**asked, "malicious": cohort.malicious, **self.attack.options}

    def _first_state(self, rows: Updates, given: Supplied) -> PyTree:
        return strongly_typed(self.attack.component.initial_state(rows, **given))

    def _first_of(self, round: Round) -> PyTree:
        return self._first_state(*self._arguments(round))

    def init(self, round: Round) -> PyTree:
        return zeros(jax.eval_shape(AttackUpdates._first_of, self, round)) if self.attack.component.init else None

    def step(self, state: PyTree, round: Round) -> tuple[PyTree, Round]:
        """An attack without state is not run in a round without attackers."""
        attack, cohort = self.attack.component, round.cohort

        def attacked() -> tuple[Attacked, Records]:
            rows, given = self._arguments(round)
            if attack.init:
                given["state"] = first_or_kept(cohort, lambda: self._first_state(rows, given), state)
            (sent, after), records = attack.run(rows, given)
            return Attacked(tree.flatten(sent), strongly_typed(after) if attack.init else None), records

        unchanged = Attacked(round.updates)
        (sent, after), records = attacked() if attack.init else if_present(cohort.malicious.any(), attacked, unchanged)
        return after, round._replace(updates=sent).recording(recording.as_columns(records, by_rule=False))


def _wanted(attack: Configured[Attack]) -> set[str]:
    return attack.needs | (FOR_INIT if attack.component.init else set())
