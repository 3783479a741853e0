"""No server: every node applies the rule to its neighbours' models, minus its own.

The cell's `model` is then the mean of the honest nodes' models. Attackers may know it, and no node does.
"""

from collections.abc import Callable, Collection
from typing import Self

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators import Aggregate
from fljax.aggregators.weighting import normalise
from fljax.attacks.base import Attack
from fljax.engine.planning.graphs import Neighbourhoods
from fljax.engine.planning.streams import Stream
from fljax.engine.round import Round, Setup, static, strongly_typed
from fljax.engine.stages.own_models import OWN
from fljax.engine.stages.server import Aggregation, merge_statistics
from fljax.recording import REJECTED, Records
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied

AT_ONCE = 8
"""The most neighbourhoods under one `vmap`, so that the memory of their rows does not grow with the graph."""


class Gossip(Aggregation):
    """Its state has the rule's for each node."""

    graph: tuple[Neighbourhoods, ...] = ()
    attacks: tuple[Configured[Attack] | None, ...] = ()
    """Each group's, if it sends each neighbour something else."""
    fs: tuple[int, ...] = static(default=())
    """For each size of neighbourhood."""

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        settings, graph = cell.settings, cell.splits.graph
        if not settings.topology:
            return None
        attacks = tuple(chain.update if settings.by_neighbour(chain) else None for chain in settings.attacks)
        fs = tuple(settings.f_among(own.members.shape[1]) for own in graph)
        return cls._for(cell).replace(graph=graph, attacks=attacks, fs=fs)

    def needs(self) -> Collection[str]:
        return {*super().needs(), "start_models"}

    def _by_node(self, fn: Callable[..., PyTree], states: PyTree, round: Round, stream: Stream) -> list[PyTree]:
        """`fn(rows, inputs, state, own model, members' statistics)` for every neighbourhood."""
        order, apart, flat = jnp.argsort(round.cohort.clients), round.statistics.shape[1], self.defence.flat
        view, sent, valid = round.layout.view(flat), round.own_models[order], round.valid[order]
        starts, attacker, shown = (x[order] for x in (round.start_models, round.cohort.attacker, self._shown(round)))  # type: ignore[index]
        shared = {
            name: x for name, x in round.inputs(flat, stream).items() if name in ("round", "trainable", "client_lr")
        }

        def one(f: int, members: jax.Array, weights: jax.Array, state: PyTree) -> PyTree:
            node, size = members[0], len(members)
            own = jnp.where(valid[node], sent[node], starts[node])
            rows, key = (sent[members] - own)[:, apart:], jax.random.fold_in(round.cohort.key(stream), node)
            for group, attack in enumerate(self.attacks):
                if attack:
                    theirs = (attacker[members] >= 0) & (attacker[members] % len(self.attacks) == group)
                    given = {"malicious": theirs, "mixing_weights": weights, "f": f, "round": round.cohort.round}
                    given["key"] = jax.random.fold_in(round.cohort.key(Stream.ATTACK), node)
                    rows = tree.flatten(attack(round.layout.view(attack.component.flat)(rows), **given).updates)
            inputs = shared | {"f": f, "key": key, "num_rounds": self.num_rounds, "gossip": True, "num_clients": size}
            inputs |= {
                "client_ids": jnp.arange(size),
                "num_samples": weights * size,
                "global_params": view(own[apart:]),
            }
            inputs["valid"] = jnp.isfinite(sent[members, :apart]).all(axis=1) & shown[members]
            return fn(view(rows), inputs, state, own, sent[members, :apart])

        def of_size(f: int, hoods: Neighbourhoods, state: PyTree) -> PyTree:
            batch = max(count for count in range(1, AT_ONCE + 1) if len(hoods.members) % count == 0)
            return jax.lax.map(lambda own: one(f, *own), (*hoods, state), batch_size=batch if batch > 1 else None)

        return list(map(of_size, self.fs, self.graph, states or [None] * len(self.graph)))

    def _first_state(self, round: Round, stream: Stream = Stream.RULE) -> PyTree:
        def first(rows: PyTree, inputs: Supplied, *_: object) -> PyTree:
            return strongly_typed(self.defence.initial_state(rows, **inputs))

        return self._by_node(first, None, round, stream)

    def _node(self, rows: PyTree, inputs: Supplied, state: PyTree, own: jax.Array, statistics: jax.Array) -> PyTree:
        (update, weights, after), records = self.defence.run(rows, inputs | {"state": state})
        apart, result = statistics.shape[1], Aggregate(tree.ravel(update), weights)
        merged = merge_statistics(own[:apart], statistics, inputs["valid"], result) if apart else own[:0]
        model = jnp.concatenate([merged, own[apart:] + result.update])
        about_rows = {name: jnp.broadcast_to(value, len(statistics)) for name, value in records.items()}
        return model, weights, about_rows, None if state is None else strongly_typed(after)

    def _gossip(self, state: PyTree, round: Round, stream: Stream) -> tuple[jax.Array, Aggregate, Records]:
        """The nodes' next models, the step of the honest ones' mean, and what their rules say of each client."""
        clients, n = round.cohort.clients, len(round.updates)
        honest = ~round.cohort.malicious[jnp.argsort(clients)]
        models, weights, records, states = zip(*self._by_node(self._node, state, round, stream), strict=True)
        nodes = jnp.concatenate([own.members[:, 0] for own in self.graph])
        senders = jnp.concatenate([own.members.ravel() for own in self.graph])
        judges = jnp.concatenate([jnp.repeat(own.members[:, 0], own.members.shape[1]) for own in self.graph])

        def summed(values: PyTree, counted: jax.Array) -> jax.Array:
            joined = jnp.concatenate([own.ravel() for own in values]).astype(jnp.float32)
            return jax.ops.segment_sum(jnp.where(counted, joined, 0), senders, n)[clients]

        others = honest[judges] & (judges != senders)
        count = summed([jnp.ones(len(senders))], others)
        said = {name: summed([own[name] for own in records], others) / count for name in records[0]}
        said |= {REJECTED: said[REJECTED] > 0.5} if REJECTED in said else {}
        shares = None if weights[0] is None else normalise(summed(weights, honest[judges]))

        new = jnp.concatenate(models)[jnp.argsort(nodes)]
        mean = jnp.mean(new, axis=0, where=honest[:, None])
        # An attacker's own model counts for nothing. It takes up an honest neighbour's, so that its updates fit there.
        beside = jnp.full(n, -1).at[judges].max(jnp.where(honest[senders], senders, -1))
        new = jnp.where((honest | (beside >= 0))[:, None], new[jnp.where(honest, jnp.arange(n), beside)], mean)
        step = (mean - round.model)[round.statistics.shape[1] :]
        return new[clients], Aggregate(step, shares, None if state is None else list(states)), said

    def aggregate(self, state: PyTree, round: Round, stream: Stream) -> tuple[Aggregate, Records]:
        return self._gossip(state, round, stream)[1:]

    def step(self, state: PyTree, round: Round) -> tuple[PyTree, Round]:
        models, result, records = self._gossip(self.current_state(round, Stream.RULE), round, Stream.RULE)
        return self._concluded(round.keeping(OWN, models), result, records)
