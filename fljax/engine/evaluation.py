"""Inference in chunks of one size, so that it compiles once for a task: test metrics, and evidence for rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fljax import metrics
from fljax.aggregators import Evidence
from fljax.attacks.base import DataAttack
from fljax.engine.population import Population
from fljax.engine.streams import as_key
from fljax.engine.task import SPLIT, WHOLE, FlatNetwork, Pixels, Task, to_unit
from fljax.registry import Configured

Trigger = Configured[DataAttack]


def chunk_size(platform: str) -> int:
    """Examples that one device infers at once. A CPU does best with activations that fit its cache."""
    return 128 if platform == "cpu" else 1024


def stamp(trigger: Trigger, num_classes: int, pixels: Pixels, images: jax.Array, bits: Any) -> jax.Array:
    supplied = dict(pixel_mean=pixels.mean, pixel_std=pixels.std, num_classes=num_classes, key=as_key(bits))
    return trigger.component.stamp(images, **trigger.keywords(supplied))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _inputs(
    mesh: Mesh, trigger: Trigger | None, num_classes: int, pixels: Pixels, source: jax.Array, positions: jax.Array
) -> jax.Array:
    def on_device(pixels: Pixels, source: jax.Array, positions: jax.Array) -> jax.Array:
        images = to_unit(source.at[positions].get(mode="promise_in_bounds"))
        if trigger:  # each image has a key of its own, so that a random trigger does not depend on the chunks
            bits = jnp.stack([jnp.zeros_like(positions), positions], axis=1).astype(jnp.uint32)
            images = jax.vmap(functools.partial(stamp, trigger, num_classes, pixels))(images[:, None], bits)[:, 0]
        return pixels.normalise(images)

    program = jax.shard_map(on_device, mesh=mesh, in_specs=(WHOLE, WHOLE, SPLIT), out_specs=SPLIT, check_vma=False)
    return program(pixels, source, positions)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _logits(mesh: Mesh, net: FlatNetwork, model: jax.Array, images: jax.Array) -> jax.Array:
    return jax.shard_map(net.logits, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False)(
        model, images
    )


@functools.partial(jax.jit, static_argnames="bins")
def _test_metrics(chunks: list[jax.Array], labels: jax.Array, bins: int) -> dict[str, jax.Array]:
    logits = jnp.concatenate(chunks)[: len(labels)]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return {
        "accuracy": metrics.accuracy(logits.argmax(axis=-1), labels),
        "loss": loss,
        "ece": metrics.ece(jax.nn.softmax(logits), labels, bins=bins),
        "outputs_finite": jnp.isfinite(logits).all() & jnp.isfinite(loss),
    }


@functools.partial(jax.jit, static_argnames="target")
def _backdoor_metrics(chunks: list[jax.Array], labels: jax.Array, target: int) -> dict[str, jax.Array]:
    predictions = jnp.concatenate(chunks)[: len(labels)].argmax(axis=-1)
    return {
        "asr": metrics.asr(predictions, labels, target_label=target),
        "ttlr": metrics.ttlr(predictions, target_label=target),
    }


@functools.partial(jax.jit, static_argnames="total")
def _worst_client(chunks: list[jax.Array], labels: jax.Array, owners: jax.Array, total: int) -> jax.Array:
    return metrics.worst_client_accuracy(jnp.concatenate(chunks).argmax(axis=-1), labels, owners, num_clients=total)


@jax.jit
def _add_hits(hits: jax.Array, logits: jax.Array, labels: jax.Array) -> jax.Array:
    return hits + jnp.sum(logits.argmax(axis=-1) == labels)


@jax.jit
def _evidence(chunks: list[list[jax.Array]], labels: jax.Array, hits: list[jax.Array], sizes: jax.Array) -> Evidence:
    logits = jnp.stack([jnp.concatenate(own)[: len(labels)] for own in chunks])
    return Evidence(jax.nn.softmax(logits), labels, jnp.stack(hits) / sizes)


class Evaluator:
    """Measures models of one task on one population. Results stay on the device until somebody reads them."""

    def __init__(self, task: Task, population: Population) -> None:
        self.task = task
        self.population = population
        self.chunk = chunk_size(task.home.platform) * task.mesh.size
        self._zero = task.at_home(np.int32(0))

    def _chunked(self, values: np.ndarray, filler: int) -> np.ndarray:
        padded = np.full(len(values) + -len(values) % self.chunk, filler, np.int32)
        padded[: len(values)] = values
        return padded.reshape(-1, self.chunk)

    def _infer(
        self, model: jax.Array, source: jax.Array, positions: np.ndarray, trigger: Trigger | None = None
    ) -> list[jax.Array]:
        task = self.task
        make = functools.partial(_inputs, task.mesh, trigger, task.dataset.num_classes, task.pixels, source)
        return task.at_home([_logits(task.mesh, task.net, model, make(part)) for part in self._chunked(positions, 0)])

    def test(self, model: jax.Array, trigger: Trigger | None, bins: int) -> dict[str, jax.Array]:
        """The metrics of the global model. ASR and TTLR are among them if there is a trigger."""
        task, data, held_out = self.task, self.task.dataset, self.population.held_out
        model, everything = task.everywhere(model), np.arange(len(data.y_test))
        measured = _test_metrics(self._infer(model, task.x_test, everything), data.y_test, bins=bins)
        positions = np.concatenate(held_out)
        owners = np.repeat(np.arange(len(held_out)), [len(own) for own in held_out])
        measured["worst_client_accuracy"] = _worst_client(
            self._infer(model, task.x_train, positions),
            self._chunked(data.y_train[positions], -1).ravel(),
            self._chunked(owners, len(held_out)).ravel(),
            total=len(held_out),
        )
        if trigger:
            triggered = self._infer(model, task.x_test, everything, trigger)
            measured |= _backdoor_metrics(triggered, data.y_test, target=trigger.value("target_label"))
        return measured

    def evidence(self, models: Sequence[jax.Array], clients: np.ndarray) -> Evidence:
        """Each model's outputs on the anchor set, and its accuracy on its client's evaluation split."""
        task, anchor, labels = self.task, self.population.anchor, self.task.dataset.y_train
        splits = [self.population.held_out[client] for client in clients]
        chunks, hits = [], []
        for model, own in zip(models, splits, strict=True):
            outputs = self._infer(task.everywhere(model), task.x_train, np.concatenate([anchor, own]))
            answers = self._chunked(np.concatenate([np.full(len(anchor), -1), labels[own]]), -1)
            correct = self._zero
            for position in range(len(anchor) // self.chunk, len(outputs)):
                correct = _add_hits(correct, outputs[position], answers[position])
            chunks.append(outputs[: -(-len(anchor) // self.chunk)])
            hits.append(correct)
        return _evidence(chunks, labels[anchor], hits, np.array([len(own) for own in splits], np.float32))
