"""The properties of partitions, samplers, client transforms, client algorithms and metrics."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fljax.check import samples
from fljax.check.samples import CLASSES, CLIENTS, finite, nest, require, require_close, unnest
from fljax.clients.algorithms import Algorithm
from fljax.clients.samplers import Sampler
from fljax.clients.transforms import Transform
from fljax.data.partitions import Partition
from fljax.example_metrics import Metric
from fljax.registry import C, same_shapes
from fljax.tree import PyTree, Update

Properties = dict[str, Callable[[], None]]


@dataclass
class _Trial(Generic[C]):
    component: C
    options: Mapping[str, PyTree]


class PartitionTrial(_Trial[Partition]):
    def properties(self) -> Properties:
        return {"uneven classes": functools.partial(self.runs, np.arange(600) ** 2 * CLASSES // 600**2)}

    def runs(self, labels: np.ndarray | None = None) -> None:
        """A call refuses an answer that is no partition, or that is not the same twice."""
        labels = np.arange(600) % CLASSES if labels is None else labels
        given = {"num_clients": CLIENTS, "rng": np.random.default_rng(0), "client_ids": np.arange(600) % CLIENTS}
        shares = self.component(labels, **given, **self.options)
        require(all(map(len, shares)), "It leaves a client without examples.")


class SamplerTrial(_Trial[Sampler]):
    def properties(self) -> Properties:
        return {"every client": self.every_client, "all at once": functools.partial(self.runs, CLIENTS)}

    def _call(self, round: int, count: int) -> np.ndarray:
        known = {
            "num_clients": CLIENTS,
            "num_samples": 50 + 10 * np.arange(CLIENTS),
            "rng": np.random.default_rng(round),
        }
        return self.component(round=round, per_round=count, **known, **self.options)

    def runs(self, count: int = 5) -> None:
        self._call(1, count)

    def every_client(self) -> None:
        seen = np.unique([self._call(round, 5) for round in range(1, 201)])
        require(len(seen) == CLIENTS, f"Only {len(seen)} of {CLIENTS} clients take part in 200 rounds.")


class TransformTrial(_Trial[Transform]):
    def properties(self) -> Properties:
        return {"jit": self.jit, "vmap": self.vmap, "zero update": self.zero_update, "fresh noise": self.fresh_noise}

    def _call(self, update: Update, seed: int = 0) -> PyTree:
        """Two rounds, so that a state is passed on."""
        known = {name: samples.per_round(seed)[name] for name in ("key", "round", "global_params")}
        given = {**known, "num_samples": 100.0, **self.options}
        return self.component.run(update, given | {"state": self.component.run(update, given)[1]})

    def runs(self) -> None:
        self.rows = samples.honest_rows(2, 0)
        self.result = self._call(nest(self.rows[0]))
        require(finite(self.result), "The result for an ordinary update is not finite.")

    def jit(self) -> None:
        require_close(jax.jit(self._call)(nest(self.rows[0])), self.result, "jit")

    def vmap(self) -> None:
        require_close(jax.tree.map(lambda leaf: leaf[0], jax.vmap(self._call)(nest(self.rows))), self.result, "vmap")

    def zero_update(self) -> None:
        require(finite(self._call(nest(0 * self.rows[0]))), "The result for an update of zeros is not finite.")

    def fresh_noise(self) -> None:
        first, second = (unnest(self._call(nest(0 * self.rows[0]), seed)[0]) for seed in (1, 2))
        repeats = np.ptp(first) > 0 and np.array_equal(first, second) and "global_params" not in self.component.needs
        require(not repeats, "It adds the same noise in every round. Take `key`, and draw from that.")


class AlgorithmTrial(_Trial[Algorithm]):
    """Clients who each seek a point of their own, under the plain mean."""

    CLIENTS, STEPS, ROUNDS, LR = 4, 3, 40, 0.05

    def properties(self) -> Properties:
        return {"learns": self.learns}

    def _hook(self, name: str, *data: PyTree, **known: PyTree) -> PyTree:
        present = getattr(self.component, name)
        return self.component.hook(name, self.options, *data, **known) if present else (*data, None)[0]

    def _client(self, aim: Update, state: PyTree, known: dict[str, PyTree]) -> tuple[Update, PyTree]:
        algorithm, start = self.component, known["global_params"]
        params, seen = start, self._hook("begin", state=state, **known) if algorithm.begin else state
        for step in range(1, known["steps"] + 1):
            now = {"global_params": start, "state": seen, "key": jax.random.key(step), "round": known["round"]}
            now |= {"step": step, "last": step == known["steps"]}

            def loss(params: Update, now: dict[str, PyTree] = now) -> jax.Array:
                plain = optax.tree.norm(optax.tree.sub(params, aim), squared=True) / 2
                return self._hook("loss", plain, loss=plain, params=params, **self._batch(params), **now)

            gradient = self._hook("gradient", jax.grad(loss)(params), params=params, loss=loss, **now)
            params = optax.tree.add_scale(params, -self.LR, same_shapes(str(algorithm), gradient, params))
        update = optax.tree.sub(params, start)
        sent, kept = (
            algorithm.changed("send", self.options, update, "state", state=state, **known)
            if algorithm.send
            else (update, None)
        )
        return sent, state if kept is None else kept

    def _batch(self, params: Update) -> dict[str, PyTree]:
        """What a `loss` may ask about the examples."""
        inspector = samples.inspector()

        def model(inputs: jax.Array, params: Update = params) -> jax.Array:
            return samples.apply(params, inputs)

        batch = {"images": inspector.inputs, "labels": inspector.labels, "count": len(inspector.labels)}
        return batch | {"model": model, "logits": model(inspector.inputs), "losses": inspector.losses}

    def _round(self, carry: tuple[Update, PyTree, PyTree], round: jax.Array) -> tuple[tuple, None]:
        (params, states, server_state), algorithm = carry, self.component
        steps, valid = 1 if algorithm.one_batch else self.STEPS, jnp.ones(self.CLIENTS, bool)
        shared = {"global_params": params, "server_state": server_state, "round": round, "lr": self.LR}
        shared |= {"num_clients": self.CLIENTS, "mean_effective_steps": float(steps)}
        each = {"num_samples": 100.0, "steps": steps, "effective_steps": float(steps)}
        updates, states = jax.vmap(lambda aim, state: self._client(aim, state, shared | each))(self.aims, states)
        aggregate = jax.tree.map(lambda rows: rows.mean(axis=0), updates)
        if algorithm.serve:
            rows = {name: jnp.full(self.CLIENTS, value) for name, value in each.items()}
            rows |= {"updates": updates, "valid": valid, "state": states}
            aggregate, new = algorithm.changed("serve", self.options, aggregate, "server_state", **shared, **rows)
            server_state = server_state if new is None else new

        def keep(state: PyTree, update: Update) -> PyTree:
            return self._hook("keep", state, state=state, update=update, valid=True, **shared, **each)

        return (optax.tree.add(params, aggregate), jax.vmap(keep)(states, updates), server_state), None

    def runs(self) -> None:
        self.aims, self.start = (
            nest(samples.honest_rows(self.CLIENTS, 0, spread=1)),
            samples.per_round(0)["global_params"],
        )
        state, server_state = (
            getattr(self.component, name) and self._hook(name, self.start) for name in ("init", "init_server")
        )
        states = jax.tree.map(lambda leaf: jnp.stack([leaf] * self.CLIENTS), state)
        (self.end, *_), _ = jax.lax.scan(self._round, (self.start, states, server_state), 1 + jnp.arange(self.ROUNDS))
        require(finite(self.end), "The model is not finite after ordinary rounds.")

    def learns(self) -> None:
        before, after = (np.linalg.norm(unnest(x) - unnest(self.aims).mean(axis=0)) for x in (self.start, self.end))
        require(after < before / 2, f"It takes the distance from the best model from {before:.3g} to {after:.3g}.")


class MetricTrial(_Trial[Metric]):
    def properties(self) -> Properties:
        return {"jit": self.jit, "by example": self.by_example, "confident": self.confident}

    def _call(self, logits: PyTree, labels: PyTree) -> jax.Array:
        return self.component(jnp.asarray(logits), jnp.asarray(labels), **self.options)

    def runs(self) -> None:
        self.batch = np.random.default_rng(0).normal(size=(32, CLASSES)).astype(np.float32), np.arange(32) % CLASSES
        self.result = self._call(*self.batch)
        require(finite(self.result), "Its values for ordinary logits are not finite.")

    def jit(self) -> None:
        require_close(jax.jit(self._call)(*self.batch), self.result, "jit")

    def by_example(self) -> None:
        """A test set is measured in chunks, whose size differs from device to device."""
        require_close(self._call(*(part[5:12] for part in self.batch)), self.result[5:12], "Leaving out other examples")

    def confident(self) -> None:
        require(finite(self._call(200 * self.batch[0], self.batch[1])), "Its values for large logits are not finite.")
