"""The server's side of a round, as jitted programs: collect the updates, aggregate them, and step the model.

Each program is compiled for what it alone depends on, so a study compiles each rule once and not once per attack.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax import metrics, tree
from fljax.aggregators import Aggregate, Evidence
from fljax.aggregators.defence import Defence
from fljax.engine.algorithms import LocalSgd, Work
from fljax.engine.optimizers import Optimizer
from fljax.engine.streams import as_key
from fljax.engine.task import FlatNetwork, Layout
from fljax.registry import Configured

ROUNDING = 1e-6
"""A running variance no further below zero than this is rounding in a sum of updates, and harms no output."""


class Collected(NamedTuple):
    updates: jax.Array
    statistics: jax.Array
    """Each client's own batch-norm statistics, where they are kept apart; otherwise (n, 0)."""
    root_update: jax.Array | None
    algorithm_state: Any


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def collect(
    net: FlatNetwork,
    layout: Layout,
    algorithm: LocalSgd,
    n: int,
    model: jax.Array,
    trained: Sequence[jax.Array],
    state: Any,
    work: Work,
) -> Collected:
    """Honest updates from n local models and, after them, the root run's if there is one."""
    apart, b = len(model) - layout.size, net.buffers.size
    local = jnp.stack(trained)
    updates, state = algorithm.submit(state, local[:, b:] - model[b:], work)
    updates = jnp.concatenate([local[:, apart:b] - model[apart:b], updates], axis=1)
    return Collected(updates[:n], local[:n, :apart], updates[n] if len(trained) > n else None, state)


@jax.jit
def submitted_models(model: jax.Array, updates: jax.Array, statistics: jax.Array) -> list[jax.Array]:
    """The models that the submitted updates describe."""
    return list(jnp.concatenate([statistics, model[statistics.shape[1] :] + updates], axis=1))


class Inputs(NamedTuple):
    """What a defence may be given in a round. Whatever it does not ask for is None."""

    model: jax.Array
    client_ids: Any
    num_samples: Any
    hidden: Any
    """Rows that the defence must treat as invalid: the attackers' for the oracle, and otherwise none."""
    statistics: jax.Array
    key_bits: Any
    root_update: jax.Array | None = None
    evidence: Evidence | None = None
    reported_evidence: Evidence | None = None
    state: Any = None


def firm(state: Any) -> Any:
    """A state without weak types, which would make its second round compile again."""
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda x: x.astype(x.dtype) if getattr(x, "weak_type", False) else x, arrays)


@dataclass(frozen=True)
class Guard:
    """A cell's defence, over the engine's `(n, d)` matrices."""

    defence: Defence
    layout: Layout
    f: int
    num_clients: int

    def _arguments(self, updates: jax.Array, inputs: Inputs) -> tuple[Any, dict[str, Any]]:
        view = (lambda flat: flat) if self.defence.flat else self.layout.unflatten
        supplied = {
            "f": self.f,
            "num_clients": self.num_clients,
            "valid": jnp.isfinite(inputs.statistics).all(axis=1) & ~inputs.hidden,
            "num_samples": inputs.num_samples,
            "client_ids": inputs.client_ids,
            "key": as_key(inputs.key_bits),
            "global_params": view(inputs.model[-self.layout.size :]),
            "trainable": self.layout.trainable_mask() if self.defence.flat else self.layout.trainable,
            "root_update": None if inputs.root_update is None else view(inputs.root_update),
            "evidence": inputs.evidence,
            "reported_evidence": inputs.reported_evidence,
            "state": inputs.state,
        }
        return view(updates), {name: value for name, value in supplied.items() if value is not None}

    def __call__(self, updates: jax.Array, inputs: Inputs) -> Aggregate:
        rows, supplied = self._arguments(updates, inputs)
        update, weights, state = self.defence(rows, **supplied)
        return Aggregate(tree.ravel(update), None if weights is None else weights.astype(jnp.float32), firm(state))

    @functools.partial(jax.jit, static_argnums=0)
    def initial_state(self, updates: jax.Array, inputs: Inputs) -> Any:
        rows, supplied = self._arguments(updates, inputs)
        return firm(self.defence.initial_state(rows, **supplied))

    @functools.partial(jax.jit, static_argnums=0)
    def aggregate(self, updates: jax.Array, inputs: Inputs) -> tuple[Aggregate, jax.Array]:
        """The defence's result, and which rows were valid."""
        return self(updates, inputs), tree.valid_rows(updates) & jnp.isfinite(inputs.statistics).all(axis=1)


def optimise(optimizer: Configured[Optimizer], lr: Any, update: jax.Array, state: Any) -> tuple[jax.Array, Any]:
    """The server's step for an aggregate."""
    direction, state = optimizer().update(-update, state)
    return -lr * direction, state


def merge_statistics(old: jax.Array, statistics: jax.Array, valid: jax.Array, result: Aggregate) -> jax.Array:
    """The clients' statistics under the rule's weights, or their median. Neither can make a variance negative."""
    if result.weights is None:
        merged = jnp.nanmedian(jnp.where(valid[:, None], statistics, jnp.nan), axis=0)
        return jnp.where(valid.any() & result.update.any(), merged, old)
    weights = jnp.where(valid, result.weights, 0)
    merged = tree.weighted_sum(tree.keep(statistics, valid), weights) / weights.sum()
    return jnp.where((weights.sum() > 0) & result.update.any(), merged, old)


class Stepped(NamedTuple):
    model: jax.Array
    step: jax.Array
    optimizer_state: Any
    diagnostics: dict[str, jax.Array]


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply(
    net: FlatNetwork,
    optimizer: Configured[Optimizer],
    lr: jax.Array,
    model: jax.Array,
    state: Any,
    result: Aggregate,
    statistics: jax.Array,
    valid: jax.Array,
    malicious: jax.Array,
) -> Stepped:
    """The next global model, and what the round records."""
    kept, shared = jnp.split(model, [statistics.shape[1]])
    step, state = optimise(optimizer, lr, result.update, state)
    model = jnp.concatenate([merge_statistics(kept, statistics, valid, result) if len(kept) else kept, shared + step])
    variances = net.buffers.ravel_on_host(net.network.variances, bool)
    diagnostics = {
        "invalid_rows": jnp.sum(~valid),
        "model_finite": jnp.isfinite(model).all(),
        "variances_positive": ~jnp.any(variances & (model[: len(variances)] < -ROUNDING)),
        "honest_alive": malicious.all() | jnp.any(valid & ~malicious),
    }
    if result.weights is not None:
        diagnostics["weights"] = result.weights
        diagnostics["attacker_weight"] = jnp.sum(jnp.where(malicious, result.weights, 0))
        diagnostics["weight_entropy"] = metrics.weight_entropy(result.weights)
    return Stepped(model, step, state, diagnostics)


@functools.partial(jax.jit, static_argnums=(0, 1))
def settle(net: FlatNetwork, algorithm: LocalSgd, state: Any, updates: jax.Array, valid: jax.Array, work: Work) -> Any:
    """The client algorithm's state after the round."""
    own = jax.tree.map(lambda column: column[: len(updates)] if column.ndim else column, work)
    return algorithm.settle(state, updates[:, -net.params.size :], valid, own)
