"""The server's side of a round: aggregate the updates, and step the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fljax import metrics, tree
from fljax.aggregators import Aggregate, Evidence
from fljax.aggregators.defence import Defence
from fljax.aggregators.inspector import Inspector
from fljax.engine.optimizers import Optimizer
from fljax.engine.packing import Packed
from fljax.engine.planning.plan import Cast
from fljax.engine.planning.streams import Stream, as_key
from fljax.engine.task import Layout, Task
from fljax.errors import InputError
from fljax.recording import PREFIX, REJECTED, RESTART, Records
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied, Update, Updates

ROUNDING = 1e-6
"""A running variance no further below zero than this is rounding in a sum of updates, and harms no output."""

Diagnostics = dict[str, jax.Array]


class Received(NamedTuple):
    """What the server has in hand when it aggregates. Whatever the defence does not ask for is None."""

    cast: Cast
    updates: jax.Array
    statistics: jax.Array
    """Each client's own batch-norm statistics, where they are kept apart; otherwise (n, 0)."""
    root_update: jax.Array | None = None
    evidence: Evidence | None = None
    reported_evidence: Evidence | None = None
    client_lr: ArrayLike | None = None

    def models(self, model: jax.Array) -> jax.Array:
        """The models that the updates describe."""
        return jnp.concatenate([self.statistics, model[self.statistics.shape[1] :] + self.updates], axis=1)


class ServerState(NamedTuple):
    model: jax.Array
    optimizer: optax.OptState
    rule: PyTree
    first_model: jax.Array | None = None


def strongly_typed(state: PyTree) -> PyTree:
    """A state without weak types, which would change from one round to the next."""
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda x: x.astype(x.dtype) if getattr(x, "weak_type", False) else x, arrays)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Server:
    """A cell's defence and optimiser, over the engine's `(n, d)` matrices."""

    defence: Defence
    optimizer: Configured[Optimizer]
    lr: ArrayLike
    layout: Layout = field(metadata={"static": True})
    f: int = field(metadata={"static": True})
    num_clients: int = field(metadata={"static": True})
    honest_only: bool = field(metadata={"static": True})
    anchor: np.ndarray | None = None
    """Positions of the anchor set, for a defence that asks for `inspector`."""
    rounds: int | None = field(default=None, metadata={"static": True})
    """Only for a rule that asks, since it compiles for each number."""

    def hidden(self, cast: Cast) -> jax.Array:
        """Rows that the defence must treat as invalid: the attackers' for the oracle, and otherwise none."""
        return jnp.logical_and(cast.malicious, self.honest_only)

    def _inspector(self, task: Task, model: jax.Array, anchor: np.ndarray) -> Inspector:
        anchors, labels = task.questions(anchor)

        def infer(update: Update, inputs: jax.Array) -> jax.Array:
            updated = model + jnp.pad(tree.ravel(update), (len(model) - self.layout.size, 0))
            return task.answers(updated, anchor) if inputs is anchors else task.inference(updated)(inputs)

        def noise(key: jax.Array, count: int) -> jax.Array:
            return task.form.noise(key, (count, *anchors.shape[1:]))

        return Inspector(infer, task.losses, anchors, labels, noise)

    def _arguments(self, task: Task, model: jax.Array, received: Received, stream: Stream) -> tuple[Updates, Supplied]:
        view, cast = self.layout.view(self.defence.flat), received.cast
        supplied = {
            "f": self.f,
            "num_clients": self.num_clients,
            "valid": jnp.isfinite(received.statistics).all(axis=1) & ~self.hidden(cast),
            "num_samples": cast.num_samples,
            "client_ids": cast.clients,
            "key": as_key(cast.key_bits(stream)),
            "global_params": view(model[-self.layout.size :]),
            "trainable": self.layout.trainable_mask() if self.defence.flat else self.layout.trainable,
            "root_update": None if received.root_update is None else view(received.root_update),
            "evidence": received.evidence,
            "reported_evidence": received.reported_evidence,
            "round": cast.round,
            "rounds": self.rounds,
            "client_lr": received.client_lr,
            "inspector": None if self.anchor is None else self._inspector(task, model, self.anchor),
        }
        return view(received.updates), {name: value for name, value in supplied.items() if value is not None}

    def first_state(self, task: Task, model: jax.Array, received: Received, stream: Stream = Stream.RULE) -> PyTree:
        """What the rule's `init` makes of the first round's updates."""
        rows, supplied = self._arguments(task, model, received, stream)
        return strongly_typed(self.defence.initial_state(rows, **supplied))

    def rule_state(self, task: Task, state: ServerState, received: Received, stream: Stream) -> PyTree:
        """The state that the rule is given in this round."""
        if not self.defence.rule.component.init:
            return None
        return first_or_kept(received.cast, lambda: self.first_state(task, state.model, received, stream), state.rule)

    def aggregate(
        self, task: Task, model: jax.Array, rule_state: PyTree, received: Received, stream: Stream
    ) -> tuple[Aggregate, Records]:
        rows, supplied = self._arguments(task, model, received, stream)
        (update, weights, state), records = self.defence.run(rows, supplied | {"state": rule_state})
        weights = None if weights is None else weights.astype(jnp.float32)
        return Aggregate(tree.ravel(update), weights, None if rule_state is None else strongly_typed(state)), records


def as_diagnostics(records: Records, verdict: bool) -> Diagnostics:
    if REJECTED in records and not verdict:
        raise InputError(f"an attack records '{REJECTED}', which is the name of a rule's verdict. Choose another.")
    return {name if name == REJECTED else PREFIX + name: value for name, value in records.items()}


def first_or_kept(cast: Cast, first: Callable[[], PyTree], kept: PyTree) -> PyTree:
    """A state's `init` needs a round's updates, so until the first round the state only has the right shapes."""

    def begin() -> PyTree:  # a count that starts as 0 may have become a float
        return jax.tree.map(lambda new, old: new if new.dtype == old.dtype else new.astype(old.dtype), first(), kept)

    return jax.lax.cond(cast.round == 1, begin, lambda: kept)


def optimise(
    optimizer: Configured[Optimizer], lr: ArrayLike, update: jax.Array, state: optax.OptState
) -> tuple[jax.Array, optax.OptState]:
    """The server's step for an aggregate."""
    direction, state = optimizer().update(-update, state)
    return -(lr * direction), state


def merge_statistics(old: jax.Array, statistics: jax.Array, valid: jax.Array, result: Aggregate) -> jax.Array:
    """The clients' statistics under the rule's weights, or their median. Neither can make a variance negative."""
    if result.weights is None:
        merged = jnp.nanmedian(jnp.where(valid[:, None], statistics, jnp.nan), axis=0)
        return jnp.where(valid.any() & result.update.any(), merged, old)
    weights = jnp.where(valid, result.weights, 0)
    merged = tree.weighted_sum(tree.keep(statistics, valid), weights) / weights.sum()
    return jnp.where((weights.sum() > 0) & result.update.any(), merged, old)


class Served(NamedTuple):
    state: ServerState
    step: jax.Array
    heeded: jax.Array
    """The rows that were valid and not hidden."""
    diagnostics: Packed


@jax.jit
def serve(task: Task, server: Server, state: ServerState, received: Received) -> Served:
    """The next global model, and what the round records."""
    cast, statistics, malicious = received.cast, received.statistics, received.cast.malicious
    rule_state = server.rule_state(task, state, received, Stream.RULE)
    result, records = server.aggregate(task, state.model, rule_state, received, Stream.RULE)
    valid = tree.valid_rows(received.updates) & jnp.isfinite(statistics).all(axis=1)
    kept, shared = jnp.split(state.model, [statistics.shape[1]])
    step, optimizer_state = optimise(server.optimizer, server.lr, result.update, state.optimizer)
    model = jnp.concatenate([merge_statistics(kept, statistics, valid, result) if len(kept) else kept, shared + step])
    if state.first_model is not None and RESTART in records:
        first = state.first_model, server.optimizer().init(jnp.zeros_like(step))
        model, optimizer_state = optax.tree.where(jnp.any(records[RESTART]), first, (model, optimizer_state))
    variances = task.net.buffers.ravel_on_host(task.net.network.variances, bool)
    diagnostics = {
        "clients": cast.clients,
        "malicious": malicious,
        "attackers": jnp.sum(malicious),
        "invalid_rows": jnp.sum(~valid),
        "model_finite": jnp.isfinite(model).all(),
        "variances_positive": ~jnp.any(variances & (model[: len(variances)] < -ROUNDING)),
        "honest_alive": malicious.all() | jnp.any(valid & ~malicious),
        "update_norm": tree.norms(received.updates),
        **as_diagnostics(records, verdict=True),
    }
    if REJECTED in diagnostics:
        diagnostics[REJECTED] |= ~valid | server.hidden(cast)
    if result.weights is not None:
        diagnostics["weights"] = result.weights
        diagnostics["attacker_weight"] = jnp.sum(jnp.where(malicious, result.weights, 0))
        diagnostics["weight_entropy"] = metrics.weight_entropy(result.weights)
    return Served(
        ServerState(model, optimizer_state, result.state), step, valid & ~server.hidden(cast), Packed.of(diagnostics)
    )
