"""Measuring models: the global one on the test set, and the clients' as evidence for a rule."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax import metrics
from fljax.aggregators import Evidence
from fljax.attacks.base import DataAttack
from fljax.engine.planning.population import EVALUATION_SHARE, Population
from fljax.engine.planning.streams import as_key
from fljax.engine.settings import Protocol
from fljax.engine.task import Task, cross_entropy, to_unit
from fljax.registry import Configured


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


def _images(source: jax.Array, positions: jax.Array) -> jax.Array:
    return to_unit(source.at[positions].get(mode="promise_in_bounds"))


@jax.jit
def triggered(task: Task, trigger: Configured[DataAttack], positions: jax.Array) -> jax.Array:
    """These test images, stamped. Each has a key of its own, so that a random trigger does not depend on the chunks."""

    def stamp(image: jax.Array, position: jax.Array) -> jax.Array:
        key = as_key(jnp.array([0, position], jnp.uint32))
        supplied = dict(pixel_mean=task.pixels.mean, pixel_std=task.pixels.std, num_classes=task.num_classes, key=key)
        return jnp.asarray(trigger.component.stamp(image[None], **trigger.keywords(supplied))[0], image.dtype)

    return jax.vmap(stamp)(_images(task.x_test, positions), positions)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Evaluator:
    splits: Splits
    trigger: Configured[DataAttack] | None
    flip: tuple[int, int] | None = field(metadata={"static": True})
    """The class that the attackers relabel, and the class that they want it read as."""
    ece_bins: int = field(metadata={"static": True})


@jax.jit
def evaluate(task: Task, evaluator: Evaluator, model: jax.Array) -> Measured:
    """The global model's metrics. One loop takes every set of images, so that the network compiles once."""
    splits, trigger, labels = evaluator.splits, evaluator.trigger, task.y_test
    test = np.arange(len(labels), dtype=np.int32)
    sets = [
        (functools.partial(_images, task.x_test), test),
        (functools.partial(_images, task.x_train), splits.held_out),
    ]
    sets += [(functools.partial(triggered, task, trigger), test)] if trigger else []
    readers, chunks = [reader for reader, _ in sets], [_chunked(positions, task.chunk) for _, positions in sets]
    counts, infer = [len(own) for own in chunks], task.inference(model)
    which = np.repeat(np.arange(len(sets), dtype=np.int32), counts)
    outputs = jax.lax.map(lambda x: infer(jax.lax.switch(x[0], readers, x[1])), (which, jnp.concatenate(chunks)))
    logits, held_out, *stamped = (
        part.reshape(-1, task.num_classes)[: len(positions)]
        for part, (_, positions) in zip(jnp.split(outputs, np.cumsum(counts)[:-1]), sets, strict=True)
    )
    predictions, loss = logits.argmax(axis=-1), cross_entropy(logits, labels).mean()
    owners = jnp.searchsorted(splits.starts[1:], jnp.arange(len(held_out)), side="right")
    by_client = _accuracy_by(owners, len(splits.starts) - 1, held_out.argmax(axis=-1), task.y_train[splits.held_out])
    measured = {
        "accuracy": metrics.accuracy(predictions, labels),
        "loss": loss,
        "ece": metrics.ece(jax.nn.softmax(logits), labels, bins=evaluator.ece_bins),
        "worst_client_accuracy": jnp.nanmin(by_client),
    }
    if trigger:
        target, fooled = trigger.value("target_label"), stamped[0].argmax(axis=-1)
        measured["asr"] = metrics.asr(fooled, labels, target_label=target)
        measured["ttlr"] = metrics.ttlr(fooled, target_label=target)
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
    logits = jax.lax.map(lambda chunk: infer(_images(task.x_train, chunk)), chunks).reshape(-1, task.num_classes)
    start, end = splits.starts[client], splits.starts[client + 1]

    def add_hits(chunk: jax.Array, hits: jax.Array) -> jax.Array:
        places = start + chunk * task.chunk + jnp.arange(task.chunk)
        positions = splits.held_out[jnp.minimum(places, end - 1)]
        right = fixed(_images(task.x_train, positions)).argmax(axis=-1) == task.y_train[positions]
        return hits + jnp.sum(right & (places < end), dtype=jnp.int32)

    hits = jax.lax.fori_loop(0, -(-(end - start) // task.chunk), add_hits, jnp.int32(0))
    return jax.nn.softmax(logits[: len(splits.anchor)]), hits / (end - start)


def evidence(task: Task, splits: Splits, models: jax.Array, clients: jax.Array) -> Evidence:
    """How each client's model behaves. They are taken in turn, since a chunk of images is work enough."""
    probs, accuracy = jax.lax.map(lambda pair: score(task, splits, *pair), (models, clients))
    return Evidence(probs, task.y_train[splits.anchor], accuracy)
