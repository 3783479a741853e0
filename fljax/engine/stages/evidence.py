"""How the clients' models behave, for a rule that asks."""

from typing import Self

import jax
import jax.numpy as jnp

from fljax.aggregators import Evidence
from fljax.engine.planning.population import Splits
from fljax.engine.round import Round, Setup, Stage
from fljax.engine.stages.evaluate import Examples, hits
from fljax.engine.task import Task
from fljax.inputs import Input


def score(task: Task, splits: Splits, model: jax.Array, client: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A model's probabilities on the anchor set, and its accuracy on its client's evaluation split."""
    fixed, read = task.forward(jax.lax.stop_gradient(model)), Examples.stored(task, "train").read
    start, end = splits.starts[client], splits.starts[client + 1]

    def add_hits(chunk: jax.Array, so_far: jax.Array) -> jax.Array:
        places = start + chunk * task.chunk + jnp.arange(task.chunk)
        inputs, labels = read(splits.held_out[jnp.minimum(places, end - 1)])
        counts = hits(task, task.objective.outcome(fixed(inputs), labels), labels)
        return so_far + jnp.sum(counts, axis=0, where=(places < end)[:, None], dtype=jnp.int32)

    right, scored = jax.lax.fori_loop(0, -(-(end - start) // task.chunk), add_hits, jnp.zeros(2, jnp.int32))
    return jax.nn.softmax(task.answers(model, splits.anchor)), right / jnp.maximum(scored, 1)


def evidence(task: Task, splits: Splits, models: jax.Array, clients: jax.Array) -> Evidence:
    """The models are taken in turn, since a chunk of examples is work enough."""
    probs, accuracy = jax.lax.map(lambda pair: score(task, splits, *pair), (models, clients))
    return Evidence(probs, task.questions(splits.anchor)[1], accuracy)


class ReportEvidence(Stage):
    """Of the local models, before any attack on updates."""

    reads = frozenset({"cohort", "local_models"})

    splits: Splits

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        return cls(cell.splits) if Input.REPORTED_EVIDENCE in cell.settings.defence.needs else None

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        assert round.local_models is not None
        found = evidence(round.task, self.splits, round.local_models, round.cohort.clients)
        return None, round._replace(reported_evidence=found, local_models=None)


class GatherEvidence(Stage):
    """Of the models that the server has received."""

    reads = frozenset({"model", "cohort", "updates", "statistics"})

    splits: Splits

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        return cls(cell.splits) if Input.EVIDENCE in cell.settings.defence.needs else None

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        found = evidence(round.task, self.splits, round.submitted_models, round.cohort.clients)
        return None, round._replace(evidence=found)

    def again(self, round: Round, before: Round) -> Round:
        """`step` for an attacker's probe, which scores only the rows that are not as they were `before`."""
        assert before.evidence is not None

        def one(row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            changed, model, client, *known = row
            return jax.lax.cond(changed, lambda: score(round.task, self.splits, model, client), lambda: tuple(known))

        models, known = jax.lax.stop_gradient(round.submitted_models), before.evidence
        changed = round.cohort.malicious | jnp.any(round.updates != before.updates, axis=1)
        probs, accuracy = jax.lax.map(
            one, (changed, models, round.cohort.clients, known.anchor_probs, known.local_accuracy)
        )
        return round._replace(evidence=known._replace(anchor_probs=probs, local_accuracy=accuracy))
