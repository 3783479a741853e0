"""Measuring models: the global one on the test set, and the clients' as evidence for a rule."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax import metrics
from fljax.aggregators import Evidence
from fljax.engine.objectives import Outcome
from fljax.engine.planning.population import Population
from fljax.engine.poisoning import Backdoor, Learned, triggered
from fljax.engine.settings import Protocol
from fljax.engine.task import Part, Task, chunked


class Measured(NamedTuple):
    metrics: dict[str, jax.Array]
    """By the names of their columns."""
    recall: jax.Array
    """By class; NaN for one that the test set lacks."""
    client_accuracy: jax.Array
    outputs_finite: jax.Array


class Splits(NamedTuple):
    """The training examples that models are measured on, by position. The shapes do not depend on the seed."""

    anchor: np.ndarray
    held_out: np.ndarray
    """Every client's evaluation split, one after another, and then filler."""
    starts: np.ndarray
    """Where each client's split starts, and where the last one ends."""
    honest: np.ndarray
    """For each client, whether it is honest. A clean cell leaves out the same clients as an attacked one."""

    @classmethod
    def blank(cls, protocol: Protocol, num_train: int) -> "Splits":
        server, total = protocol.server, protocol.clients.total
        dealt = max(num_train - server.anchor_size - server.root_size, 0) * math.ceil(total / protocol.num_shares)
        most = int(protocol.clients.holdout * dealt) + total
        anchor, held_out, starts = (np.zeros(size, np.int32) for size in (server.anchor_size, most, total + 1))
        return cls(anchor, held_out, starts, np.zeros(total, bool))

    @classmethod
    def of(cls, protocol: Protocol, num_train: int, population: Population) -> "Splits":
        splits = cls.blank(protocol, num_train)
        splits.anchor[:] = population.anchor
        splits.starts[1:] = np.cumsum([len(own) for own in population.held_out])
        splits.held_out[: splits.starts[-1]] = np.concatenate(population.held_out)
        splits.honest[population.honest] = True
        return splits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Evaluator:
    splits: Splits
    backdoor: Backdoor | None
    flip: tuple[int, int] | None = field(metadata={"static": True})
    """The class that the attackers relabel, and the class that they want it read as."""
    ece_bins: int = field(metadata={"static": True})


class _Set(NamedTuple):
    """Examples that a model is measured on."""

    read: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    """Embedded inputs and their labels, by position."""
    positions: np.ndarray

    @classmethod
    def stored(cls, task: Task, part: Part, positions: np.ndarray | None = None) -> "_Set":
        labels = task.labels(part)
        every = np.arange(len(labels), dtype=np.int32)
        return cls(lambda chunk: (task.stored(chunk, part), labels[chunk]), every if positions is None else positions)

    @classmethod
    def stamped(cls, task: Task, backdoor: Backdoor, learned: Learned | None) -> "_Set":
        """Test inputs with the trigger on them, and the labels that the attacker wants."""

        def read(chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
            inputs = triggered(task, backdoor, learned, chunk)
            return task.embed(inputs), task.objective.aims(inputs, backdoor.target)

        return cls(read, backdoor.positions(task))


def _outcomes(task: Task, model: jax.Array, sets: dict[str, _Set]) -> dict[str, tuple[Outcome, jax.Array]]:
    """Each set's outcome and labels. One loop takes them all, so that the network compiles once."""
    readers, forward = [own.read for own in sets.values()], task.forward(model)
    chunks = [chunked(own.positions, task.chunk) for own in sets.values()]
    counts = [len(own) for own in chunks]

    def one(which_and_chunk: tuple[jax.Array, jax.Array]) -> tuple[Outcome, jax.Array]:
        inputs, labels = jax.lax.switch(which_and_chunk[0], readers, which_and_chunk[1])
        return task.objective.outcome(forward(inputs), labels), labels

    which = np.repeat(np.arange(len(sets), dtype=np.int32), counts)
    joined = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.lax.map(one, (which, jnp.concatenate(chunks))))
    starts = task.chunk * np.cumsum([0, *counts])
    places = {name: slice(start, start + len(sets[name].positions)) for name, start in zip(sets, starts, strict=False)}
    return {name: jax.tree.map(operator.itemgetter(place), joined) for name, place in places.items()}


def _hits(task: Task, outcome: Outcome, labels: jax.Array) -> jax.Array:
    """`(m, 2)`: how many of each example's labels are predicted, and how many are scored."""
    counted = jnp.stack([outcome.predictions == labels, task.objective.scored(labels)], axis=-1)
    return counted.reshape(len(labels), -1, 2).sum(axis=1, dtype=jnp.int32)


def _share(hits: jax.Array) -> jax.Array:
    """NaN where nothing is scored."""
    return hits[..., 0] / hits[..., 1]


@jax.jit
def evaluate(task: Task, evaluator: Evaluator, model: jax.Array, learned: Learned | None = None) -> Measured:
    """The global model's metrics."""
    splits, backdoor, objective = evaluator.splits, evaluator.backdoor, task.objective
    sets = {"test": _Set.stored(task, "test"), "held out": _Set.stored(task, "train", splits.held_out)}
    sets |= {} if task.y_val is None else {"val": _Set.stored(task, "val")}
    sets |= {"stamped": _Set.stamped(task, backdoor, learned)} if backdoor else {}
    found = _outcomes(task, model, sets)
    predictions, labels = found["test"][0].predictions.ravel(), task.y_test.ravel()
    measured, finite = objective.metrics(found["test"][0], task.y_test, evaluator.ece_bins)

    owners = jnp.searchsorted(splits.starts[1:], jnp.arange(len(splits.held_out)), side="right")
    by_client = jax.ops.segment_sum(_hits(task, *found["held out"]), owners, len(splits.honest))
    validated = _hits(task, *found["val"]) if "val" in found else by_client * splits.honest[:, None]
    measured |= {"worst_client_accuracy": jnp.nanmin(_share(by_client)), "val_accuracy": _share(validated.sum(axis=0))}

    if backdoor:
        (fooled, aims), true = found["stamped"], task.y_test[backdoor.positions(task)]
        measured |= objective.success(fooled.predictions, aims, true)
        if learned and backdoor.compares:
            before = jnp.where(learned.begun, learned.unattacked, model)
            fooled = _outcomes(task, before, {"stamped": sets["stamped"]})["stamped"][0]
            measured["asr_unattacked"] = objective.success(fooled.predictions, aims, true)["asr"]
    elif evaluator.flip:
        source, target = evaluator.flip
        measured["asr"] = jnp.mean(predictions == target, where=labels == source)
    recall = metrics.accuracy_by(labels, predictions, labels, count=task.num_classes)
    return Measured(measured, recall, _share(by_client), finite)


def score(task: Task, splits: Splits, model: jax.Array, client: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A model's probabilities on the anchor set, and its accuracy on its client's evaluation split."""
    fixed, read = task.forward(jax.lax.stop_gradient(model)), _Set.stored(task, "train").read
    start, end = splits.starts[client], splits.starts[client + 1]

    def add_hits(chunk: jax.Array, hits: jax.Array) -> jax.Array:
        places = start + chunk * task.chunk + jnp.arange(task.chunk)
        inputs, labels = read(splits.held_out[jnp.minimum(places, end - 1)])
        own = _hits(task, task.objective.outcome(fixed(inputs), labels), labels)
        return hits + jnp.sum(own, axis=0, where=(places < end)[:, None], dtype=jnp.int32)

    right, scored = jax.lax.fori_loop(0, -(-(end - start) // task.chunk), add_hits, jnp.zeros(2, jnp.int32))
    return jax.nn.softmax(task.answers(model, splits.anchor)), right / jnp.maximum(scored, 1)


def evidence(task: Task, splits: Splits, models: jax.Array, clients: jax.Array) -> Evidence:
    """How each client's model behaves. They are taken in turn, since a chunk of examples is work enough."""
    probs, accuracy = jax.lax.map(lambda pair: score(task, splits, *pair), (models, clients))
    return Evidence(probs, task.questions(splits.anchor)[1], accuracy)
