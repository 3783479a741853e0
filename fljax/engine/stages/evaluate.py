"""Measuring the global model: on the test set, on the clients' evaluation splits, and under a trigger."""

import operator
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax import metrics
from fljax.engine.objectives import Outcome, Regression
from fljax.engine.planning.population import Splits
from fljax.engine.poisoning import Backdoor, triggered
from fljax.engine.round import LEARNED, Round, Setup, Stage, static
from fljax.engine.task import Part, Task, chunked
from fljax.example_metrics import Metric
from fljax.recording import Records
from fljax.registry import Configured
from fljax.tree import PyTree

DETAILS = ("recall", "client_accuracy", "outputs_finite")
"""What an evaluation records beside its metrics: a share for each class, one for each client, and a sign of health."""


class Examples(NamedTuple):
    """What a model is measured on."""

    read: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    """Embedded inputs and their labels, by position."""
    positions: np.ndarray

    @classmethod
    def stored(cls, task: Task, part: Part, positions: np.ndarray | None = None) -> Self:
        labels = task.labels(part)
        every = np.arange(len(labels), dtype=np.int32)
        return cls(lambda chunk: (task.stored(chunk, part), labels[chunk]), every if positions is None else positions)

    @classmethod
    def stamped(cls, task: Task, backdoor: Backdoor, state: PyTree) -> Self:
        """Test inputs with the trigger on them, and the labels that the attacker wants."""

        def read(chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
            inputs = triggered(task, backdoor, state, chunk)
            return task.embed(inputs), task.objective.aims(inputs, backdoor.target)

        return cls(read, backdoor.positions(task))


class Scored(NamedTuple):
    """What a model has made of a set."""

    outcome: Outcome
    labels: jax.Array
    values: tuple[jax.Array, ...]
    """For each of the study's further metrics, a value for each label."""


def hits(task: Task, outcome: Outcome, labels: jax.Array) -> jax.Array:
    """`(m, 2)`: how many of each example's labels are predicted, and how many are scored."""
    counted = jnp.stack([outcome.predictions == labels, task.objective.scored(labels)], axis=-1)
    return counted.reshape(len(labels), -1, 2).sum(axis=1, dtype=jnp.int32)


def _share(hits: jax.Array) -> jax.Array:
    """NaN where nothing is scored."""
    return hits[..., 0] / hits[..., 1]


class Evaluate(Stage):
    reads = frozenset({"model", LEARNED})

    splits: Splits
    backdoors: tuple[Backdoor | None, ...]
    further: tuple[Configured[Metric], ...]
    flips: tuple[tuple[int, int] | None, ...] = static()
    """Like `backdoors`, for each group of attackers: the class that it relabels, and the one that it wants read."""
    ece_bins: int = static()

    @classmethod
    def of(cls, cell: Setup) -> "Evaluate | None":
        return None if cell.settings.personal or cell.settings.topology else evaluation_of(cell)

    def _values(self, logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, ...]:
        rows = logits.reshape(labels.size, -1), jnp.maximum(labels.ravel(), 0)
        return tuple(metric(*rows).reshape(labels.shape) for metric in self.further)

    def _scored(self, task: Task, model: jax.Array, sets: dict[str, Examples]) -> dict[str, Scored]:
        """One loop takes all sets, so that the network compiles once."""
        readers, forward = [examples.read for examples in sets.values()], task.forward(model)
        chunks = [chunked(examples.positions, task.chunk) for examples in sets.values()]
        counts = list(map(len, chunks))

        def one(which_and_chunk: tuple[jax.Array, jax.Array]) -> Scored:
            inputs, labels = jax.lax.switch(which_and_chunk[0], readers, which_and_chunk[1])
            logits = forward(inputs)
            return Scored(task.objective.outcome(logits, labels), labels, self._values(logits, labels))

        which = np.repeat(np.arange(len(sets), dtype=np.int32), counts)
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.lax.map(one, (which, jnp.concatenate(chunks))))
        starts = dict(zip(sets, task.chunk * np.cumsum([0, *counts]), strict=False))
        places = {name: slice(start, start + len(sets[name].positions)) for name, start in starts.items()}
        return {name: jax.tree.map(operator.itemgetter(place), rows) for name, place in places.items()}

    def _means(self, task: Task, scored: Scored, counted: jax.Array, prefix: str = "") -> Records:
        """The further metrics of a set, in which only some examples count."""
        counted = task.objective.scored(scored.labels) & jnp.expand_dims(counted, range(1, scored.labels.ndim))
        return {
            prefix + metric.component.name: metric.component.mean(values, scored.labels, counted, task.num_classes)
            for metric, values in zip(self.further, scored.values, strict=True)
        }

    def _owners(self) -> jax.Array:
        return jnp.searchsorted(self.splits.starts[1:], jnp.arange(len(self.splits.held_out)), side="right")

    def _validation(self, found: dict[str, Scored]) -> tuple[Scored, jax.Array]:
        """A set, and which of its examples count. Without one, the honest clients' evaluation splits stand in."""
        if "val" in found:
            return found["val"], jnp.ones(len(found["val"].labels), bool)
        return found["held out"], jnp.append(self.splits.honest, False)[self._owners()]

    def _sets(self, task: Task) -> dict[str, Examples]:
        sets = {"test": Examples.stored(task, "test"), "held out": Examples.stored(task, "train", self.splits.held_out)}
        return sets | ({} if task.y_val is None else {"val": Examples.stored(task, "val")})

    def _on_clients(self, task: Task, found: dict[str, Scored]) -> Records:
        by_client = jax.ops.segment_sum(hits(task, *found["held out"][:2]), self._owners(), len(self.splits.honest))
        val, counted = self._validation(found)
        return self._means(task, val, counted, "val_") | {
            "val_accuracy": _share(jnp.sum(hits(task, *val[:2]), axis=0, where=counted[:, None])),
            "client_accuracy": _share(by_client),
            "worst_client_accuracy": jnp.nanmin(_share(by_client)),
        }

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        task, groups = round.task, round.stages.get(LEARNED) or [None] * len(self.backdoors)
        sets = self._sets(task)
        for group, (backdoor, learned) in enumerate(zip(self.backdoors, groups, strict=True)):
            sets |= (
                {f"stamped {group}": Examples.stamped(task, backdoor, learned and learned.state)} if backdoor else {}
            )
        found = self._scored(task, round.model, sets)
        predictions, labels = found["test"].outcome.predictions.ravel(), task.y_test.ravel()
        usual, finite = task.objective.metrics(found["test"].outcome, task.y_test, self.ece_bins)
        measured = self._means(task, found["test"], jnp.ones(len(task.y_test), bool)) | usual
        measured |= self._on_clients(task, found) | {"outputs_finite": finite}
        measured["recall"] = metrics.accuracy_by(labels, predictions, labels, count=task.num_classes)
        successes = [self._success(round, group, learned, sets, found) for group, learned in enumerate(groups)]
        for name in {name for success in successes for name in success}:
            # The attackers succeed as far as their best group does.
            measured[name] = jnp.max(jnp.stack([success[name] for success in successes if name in success]))
        if len(successes) > 1:
            measured |= {
                f"{name}_{group}": x
                for group, success in enumerate(successes, 1)
                for name, x in success.items()
                if name != "ttlr"
            }
        return None, round.recording(measured)

    def _success(
        self, round: Round, group: int, learned: PyTree, sets: dict[str, Examples], found: dict[str, Scored]
    ) -> Records:
        task, backdoor, name = round.task, self.backdoors[group], f"stamped {group}"
        if not backdoor:
            predictions, labels, flip = (
                found["test"].outcome.predictions.ravel(),
                task.y_test.ravel(),
                self.flips[group],
            )
            return {"asr": jnp.mean(predictions == flip[1], where=labels == flip[0])} if flip else {}
        (fooled, aims, _), true = found[name], task.y_test[backdoor.positions(task)]
        success = task.objective.success(fooled.predictions, aims, true)
        if learned and backdoor.compares:
            before = jnp.where(learned.begun, learned.unattacked, round.model)
            fooled = self._scored(task, before, {name: sets[name]})[name].outcome
            success["asr_unattacked"] = task.objective.success(fooled.predictions, aims, true)["asr"]
        return success


class EvaluateRegression(Evaluate):
    """Errors are in the label's own units."""

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        task, unit = round.task, round.task.form.target.deviation  # type: ignore[attr-defined]
        found = self._scored(task, round.model, self._sets(task))
        measured, finite = task.objective.metrics(found["test"].outcome, task.y_test, self.ece_bins)
        val, counted = self._validation(found)
        measured["val_rmse"] = jnp.sqrt(jnp.mean(jnp.square(val.outcome.predictions - val.labels), where=counted))
        measured |= {name: unit * measured[name] for name in ("rmse", "mae", "val_rmse")}
        return None, round.recording(measured | {"outputs_finite": finite})


def evaluation_of(cell: Setup) -> Evaluate:
    """What measures one model."""
    settings, groups = cell.settings, cell.by_group() or [cell]
    backdoors, flips = tuple(map(Backdoor.of, groups)), tuple(group.settings.attack.flip for group in groups)
    kind = EvaluateRegression if isinstance(cell.task.objective, Regression) else Evaluate
    return kind(cell.splits, backdoors, settings.metrics, flips, settings.eval.ece_bins)
