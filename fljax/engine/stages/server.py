"""The server's side of a round: aggregate the updates, step the model, and note what happened."""

from collections.abc import Collection
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fljax import metrics, recording, tree
from fljax.aggregators import Aggregate
from fljax.aggregators.base import Aggregator
from fljax.aggregators.defence import Defence
from fljax.aggregators.inspector import Inspector
from fljax.engine import optimizers
from fljax.engine.planning.streams import Stream
from fljax.engine.poisoning import Poisoner
from fljax.engine.privacy import private_mean
from fljax.engine.round import Round, Setup, Stage, first_or_kept, static, strongly_typed, zeros
from fljax.inputs import Input
from fljax.recording import PREFIX, REJECTED, RESTART, Records
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied, Update, Updates

ROUNDING = 1e-6
"""A running variance no further below zero than this is rounding in a sum of updates, and harms no output."""


class Aggregation(Stage):
    """The pre-aggregators and the rule."""

    name = "rule"

    defence: Defence
    anchor: np.ndarray | None
    """Positions of the anchor set, for a defence that asks for `inspector`."""
    f: int = static()
    num_clients: int = static()
    num_rounds: int | None = static()
    """Only for a rule that asks, since it compiles for each number."""
    honest_only: bool = static()
    discount: bool = static(default=False)
    """Whether stale updates are scaled down."""
    sizes_known: bool = static(default=True)
    """Under local privacy the server must not learn how many examples a client has."""

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        return None if cell.settings.topology else cls._for(cell)

    @classmethod
    def _for(cls, cell: Setup) -> Self:
        settings, needs = cell.settings, cell.settings.defence.needs
        anchor = cell.splits.anchor if Input.INSPECTOR in needs else None
        rounds = settings.rounds if Input.NUM_ROUNDS in needs else None
        defence, clients, privacy = settings.defence, settings.clients, settings.privacy
        if privacy.level == "client":
            expected = clients.per_round * (1 - clients.dropout * (1 - settings.num_malicious / clients.total))
            values = {"clip": privacy.clip, "noise": privacy.noise, "cohort": np.float32(expected)}
            defence = Defence(Configured(private_mean).with_traced(values))
        flags = settings.honest_only, clients.delay.discount and clients.delay.max > 0, privacy.level != "local"
        return cls(defence, anchor, settings.f, clients.total, rounds, *flags)

    def needs(self) -> Collection[str]:
        return {"model", "cohort", "updates", "statistics", *self.defence.needs}

    def _inspector(self, round: Round, anchor: np.ndarray) -> Inspector:
        task, model = round.task, round.model
        anchors, labels = task.questions(anchor)

        def infer(update: Update, inputs: jax.Array) -> jax.Array:
            updated = model + jnp.pad(tree.ravel(update), (len(model) - round.layout.size, 0))
            return task.answers(updated, anchor) if inputs is anchors else task.inference(updated)(inputs)

        def noise(key: jax.Array, count: int) -> jax.Array:
            return task.form.noise(key, (count, *anchors.shape[1:]))

        return Inspector(infer, task.losses, anchors, labels, noise)

    def _shown(self, round: Round) -> jax.Array:
        """The rows that the rule may see: for the oracle, the honest ones alone."""
        return ~jnp.logical_and(round.cohort.malicious, self.honest_only)

    def _arguments(self, round: Round, stream: Stream) -> tuple[Updates, Supplied]:
        flat = self.defence.flat
        inputs = {name: value for name, value in round.inputs(flat, stream).items() if name in Aggregator.supplied}
        inputs |= {"f": self.f, "num_clients": self.num_clients, "num_rounds": self.num_rounds}
        inputs |= {"valid": jnp.isfinite(round.statistics).all(axis=1) & self._shown(round)}
        inputs |= {} if self.anchor is None else {"inspector": self._inspector(round, self.anchor)}
        inputs |= {} if self.sizes_known else {"num_samples": jnp.ones(len(round.updates))}
        rows = tree.scale(round.updates, (1.0 + round.cohort.staleness) ** -0.5) if self.discount else round.updates
        return round.layout.view(flat)(rows), inputs

    def _first_state(self, round: Round, stream: Stream = Stream.RULE) -> PyTree:
        rows, inputs = self._arguments(round, stream)
        return strongly_typed(self.defence.initial_state(rows, **inputs))

    def init(self, round: Round) -> PyTree:
        return (
            zeros(jax.eval_shape(type(self)._first_state, self, round)) if Input.STATE in self.defence.needs else None
        )

    def current_state(self, round: Round, stream: Stream) -> PyTree:
        """The state that the rule is given in this round."""
        kept = round.stages.get(self.name)
        return None if kept is None else first_or_kept(round.cohort, lambda: self._first_state(round, stream), kept)

    def aggregate(self, state: PyTree, round: Round, stream: Stream) -> tuple[Aggregate, Records]:
        rows, inputs = self._arguments(round, stream)
        (update, weights, after), records = self.defence.run(rows, inputs | {"state": state})
        weights = None if weights is None else weights.astype(jnp.float32)
        return Aggregate(tree.ravel(update), weights, None if state is None else strongly_typed(after)), records

    def step(self, state: PyTree, round: Round) -> tuple[PyTree, Round]:
        return self._concluded(round, *self.aggregate(self.current_state(round, Stream.RULE), round, Stream.RULE))

    def _concluded(self, round: Round, result: Aggregate, records: Records) -> tuple[PyTree, Round]:
        accepted, records = round.valid & self._shown(round), recording.as_columns(records, by_rule=True)
        if REJECTED in records:
            records[REJECTED] |= ~accepted
        return result.state, round._replace(aggregate=result._replace(state=None), accepted=accepted).recording(records)


def merge_statistics(old: jax.Array, statistics: jax.Array, valid: jax.Array, result: Aggregate) -> jax.Array:
    """The clients' statistics under the rule's weights, or their median. Neither can make a variance negative."""
    if result.weights is None:
        merged = jnp.nanmedian(jnp.where(valid[:, None], statistics, jnp.nan), axis=0)
        return jnp.where(valid.any() & result.update.any(), merged, old)
    weights = jnp.where(valid, result.weights, 0)
    merged = tree.weighted_sum(tree.keep(statistics, valid), weights) / weights.sum()
    return jnp.where((weights.sum() > 0) & result.update.any(), merged, old)


class ServerStep(Stage):
    """The server's optimiser, which turns the aggregate into the next model."""

    name = "optimizer"
    reads = frozenset({"model", "updates", "statistics", "aggregate", "records"})

    optimizer: Configured[optimizers.Optimizer]
    lr: ArrayLike
    first_model: jax.Array | None
    """What a rule that restarts training goes back to."""

    @classmethod
    def of(cls, cell: Setup) -> Self:
        settings, restarts = cell.settings, cell.settings.defence.rule.component.restarts
        lr = settings.server_lr if "server.lr" in cell.traced else np.float32(settings.server_lr)
        return cls(settings.server.optimizer, lr, cell.first_model if restarts else None)

    def init(self, round: Round) -> optax.OptState:
        return strongly_typed(optimizers.first_state(self.optimizer, self.lr, round.layout, round.global_params))

    def step_for(self, aggregate: jax.Array, round: Round) -> tuple[jax.Array, optax.OptState]:
        state = round.stages[self.name]
        return optimizers.optimise(self.optimizer, self.lr, round.layout, round.global_params, aggregate, state)

    def step(self, state: optax.OptState, round: Round) -> tuple[optax.OptState, Round]:
        assert round.aggregate is not None
        step, state = self.step_for(round.aggregate.update, round)
        statistics = round.model[: round.statistics.shape[1]]
        if len(statistics):
            statistics = merge_statistics(statistics, round.statistics, round.valid, round.aggregate)
        model = jnp.concatenate([statistics, round.global_params + step])
        if self.first_model is not None and (restart := round.records.get(PREFIX + RESTART)) is not None:
            first = self.first_model, self.init(round._replace(model=self.first_model))
            model, state = optax.tree.where(jnp.any(restart), first, (model, state))
        return state, round._replace(model=model, step=step)


class Diagnose(Stage):
    """What every round records."""

    reads = frozenset({"model", "cohort", "updates", "statistics", "aggregate", "accepted"})

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        assert round.aggregate is not None
        net, model, valid, malicious = round.task.net, round.model, round.valid, round.cohort.malicious
        present = round.cohort.present
        variances = net.buffers.ravel_on_host(net.network.variances, bool)
        records = {
            "clients": jnp.where(present, round.cohort.clients, -1),
            "malicious": malicious,
            "attackers": jnp.sum(malicious),
            "invalid_rows": jnp.sum(present & ~valid),
            "model_finite": jnp.isfinite(model).all(),
            "variances_positive": ~jnp.any(variances & (model[: len(variances)] < -ROUNDING)),
            "honest_alive": jnp.all(malicious | ~present) | jnp.any(valid & ~malicious),
            "update_norm": tree.norms(round.updates),
        }
        if (weights := round.aggregate.weights) is not None:
            records |= {"weights": weights, "attacker_weight": jnp.sum(jnp.where(malicious, weights, 0))}
            records["weight_entropy"] = metrics.weight_entropy(weights)
        # No later program needs the aggregate, so it need not be written to memory.
        return None, round._replace(aggregate=None, accepted=None).recording(records)


class RememberStep(Stage):
    """Keeps the server's step for an attack that asks for it. It is apart so that no rule compiles again for that."""

    name = "previous_update"
    reads = frozenset({"updates", "step"})

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        masked = any(poisoner and cls.name in poisoner.needs for poisoner in map(Poisoner.of, cell.by_group()))
        return cls() if masked or cls.name in cell.settings.attack_needs else None

    def init(self, round: Round) -> np.ndarray:
        return np.zeros(round.layout.size, np.float32)

    def step(self, state: jax.Array, round: Round) -> tuple[jax.Array | None, Round]:
        return round.step, round
