"""Measuring models: the global one on the test set, and the clients' as evidence for a rule."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax import metrics
from fljax.aggregators import Evidence
from fljax.engine.planning.population import EVALUATION_SHARE, Population
from fljax.engine.poisoning import Backdoor, Learned, triggered
from fljax.engine.settings import Protocol
from fljax.engine.task import Task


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

    @classmethod
    def blank(cls, protocol: Protocol, num_train: int) -> "Splits":
        server, total = protocol.server, protocol.clients.total
        most = int(EVALUATION_SHARE * max(num_train - server.anchor_size - server.root_size, 0)) + total
        return cls(*(np.zeros(size, np.int32) for size in (server.anchor_size, most, total + 1)))

    @classmethod
    def of(cls, protocol: Protocol, num_train: int, population: Population) -> "Splits":
        splits = cls.blank(protocol, num_train)
        splits.anchor[:] = population.anchor
        splits.starts[1:] = np.cumsum([len(own) for own in population.held_out])
        splits.held_out[: splits.starts[-1]] = np.concatenate(population.held_out)
        return splits


def _chunked(positions: jax.Array | np.ndarray, size: int) -> jax.Array:
    return jnp.pad(positions, (0, -len(positions) % size)).reshape(-1, size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Evaluator:
    splits: Splits
    backdoor: Backdoor | None
    flip: tuple[int, int] | None = field(metadata={"static": True})
    """The class that the attackers relabel, and the class that they want it read as."""
    ece_bins: int = field(metadata={"static": True})


@jax.jit
def evaluate(task: Task, evaluator: Evaluator, model: jax.Array, learned: Learned | None = None) -> Measured:
    """The global model's metrics. One loop takes every set of images, so that the network compiles once."""
    splits, backdoor, labels = evaluator.splits, evaluator.backdoor, task.y_test
    test = np.arange(len(labels), dtype=np.int32)
    sets = [
        (lambda positions: task.examples(positions, test=True)[0], test),
        (lambda positions: task.examples(positions)[0], splits.held_out),
    ]
    sets += [(functools.partial(triggered, task, backdoor, learned), backdoor.positions(task))] if backdoor else []
    readers, chunks = [reader for reader, _ in sets], [_chunked(positions, task.chunk) for _, positions in sets]
    counts, infer = [len(own) for own in chunks], task.inference(model)
    which = np.repeat(np.arange(len(sets), dtype=np.int32), counts)
    outputs = jax.lax.map(lambda x: infer(jax.lax.switch(x[0], readers, x[1])), (which, jnp.concatenate(chunks)))
    logits, held_out, *stamped = (
        part.reshape(-1, task.num_classes)[: len(positions)]
        for part, (_, positions) in zip(jnp.split(outputs, np.cumsum(counts)[:-1]), sets, strict=True)
    )
    predictions, loss = logits.argmax(axis=-1), task.losses(logits, labels).mean()
    owners = jnp.searchsorted(splits.starts[1:], jnp.arange(len(held_out)), side="right")
    by_client = _accuracy_by(owners, len(splits.starts) - 1, held_out.argmax(axis=-1), task.y_train[splits.held_out])
    measured = {
        "accuracy": metrics.accuracy(predictions, labels),
        "loss": loss,
        "ece": metrics.ece(jax.nn.softmax(logits), labels, bins=evaluator.ece_bins),
        "worst_client_accuracy": jnp.nanmin(by_client),
    }
    if backdoor:
        target, fooled, true = backdoor.target, stamped[0].argmax(axis=-1), labels[backdoor.positions(task)]
        measured["asr"] = metrics.asr(fooled, true, target_label=target)
        measured["ttlr"] = metrics.ttlr(fooled, target_label=target)
        if learned and backdoor.compares:
            before = task.inference(jnp.where(learned.begun, learned.unattacked, model))
            fooled = jax.lax.map(lambda chunk: before(readers[-1](chunk)).argmax(axis=-1), chunks[-1])
            measured["asr_unattacked"] = metrics.asr(fooled.ravel()[: len(true)], true, target_label=target)
    elif evaluator.flip:
        source, target = evaluator.flip
        measured["asr"] = jnp.mean(predictions == target, where=labels == source)
    recall = _accuracy_by(labels, task.num_classes, predictions, labels)
    return Measured(measured, recall, by_client, jnp.isfinite(logits).all() & jnp.isfinite(loss))


def _accuracy_by(groups: jax.Array, count: int, predictions: jax.Array, labels: jax.Array) -> jax.Array:
    """NaN for a group without examples."""
    correct = (predictions == labels).astype(jnp.int32)
    return jax.ops.segment_sum(correct, groups, count) / jax.ops.segment_sum(jnp.ones_like(correct), groups, count)


def score(task: Task, splits: Splits, model: jax.Array, client: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A model's probabilities on the anchor set, and its accuracy on its client's evaluation split."""
    infer, fixed = task.inference(model), task.inference(jax.lax.stop_gradient(model))
    chunks = _chunked(splits.anchor, min(task.chunk, len(splits.anchor)))
    logits = jax.lax.map(lambda chunk: infer(task.examples(chunk)[0]), chunks).reshape(-1, task.num_classes)
    start, end = splits.starts[client], splits.starts[client + 1]

    def add_hits(chunk: jax.Array, hits: jax.Array) -> jax.Array:
        places = start + chunk * task.chunk + jnp.arange(task.chunk)
        positions = splits.held_out[jnp.minimum(places, end - 1)]
        inputs, labels = task.examples(positions)
        right = fixed(inputs).argmax(axis=-1) == labels
        return hits + jnp.sum(right & (places < end), dtype=jnp.int32)

    hits = jax.lax.fori_loop(0, -(-(end - start) // task.chunk), add_hits, jnp.int32(0))
    return jax.nn.softmax(logits[: len(splits.anchor)]), hits / (end - start)


def evidence(task: Task, splits: Splits, models: jax.Array, clients: jax.Array) -> Evidence:
    """How each client's model behaves. They are taken in turn, since a chunk of images is work enough."""
    probs, accuracy = jax.lax.map(lambda pair: score(task, splits, *pair), (models, clients))
    return Evidence(probs, task.y_train[splits.anchor], accuracy)
