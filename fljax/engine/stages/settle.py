"""After the rule: a client algorithm's work on the server, and the store of what clients keep."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fljax import tree
from fljax.engine.round import Round, Setup, Stage, static
from fljax.engine.stages.train import ALGORITHM, AlgorithmHooks
from fljax.registry import same_shapes
from fljax.tree import PyTree, Supplied


class SettleAlgorithm(Stage):
    """The algorithm's `keep` and `serve`. Both see the updates as they arrived, and the states from before either."""

    name = ALGORITHM
    reads = frozenset({"model", "cohort", "updates", "client_lr", "aggregate", "accepted"})

    algorithm: AlgorithmHooks
    momentum: ArrayLike
    total: int = static()

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        clients = cell.settings.clients
        hooks = AlgorithmHooks(clients.algorithm)
        return cls(hooks, clients.momentum, clients.total) if hooks.has("keep", "serve") else None

    def step(self, state: PyTree, round: Round) -> tuple[PyTree, Round]:
        algorithm, params, result = self.algorithm.algorithm, round.task.net.params, round.aggregate
        assert result is not None
        n, view = len(round.updates), params.view(self.algorithm.elementwise)
        by_job, shared = self.algorithm.inputs(round, n, self.momentum, self.total)
        states, updates = by_job["state"], view(round.updates[:, -params.size :])
        by_job |= {"state": jax.tree.map(lambda rows: rows[:n], states), "valid": round.accepted}

        def keep(own: Supplied) -> PyTree:
            new = algorithm.component.hook("keep", algorithm.options, own["state"], **own, **shared)
            return same_shapes(f"{algorithm.component}: `keep`", new, own["state"])

        if self.algorithm.has("keep"):
            kept = jax.vmap(keep)(by_job | {"update": updates})
            round = round.keeping(
                ALGORITHM, jax.tree.map(lambda new, old: jnp.concatenate([new, old[n:]]), kept, states)
            )
        if self.algorithm.has("serve"):
            statistics, aggregate = jnp.split(result.update, [len(result.update) - params.size])
            given = by_job | shared | {"updates": updates}
            aggregate, new = algorithm.component.changed(
                "serve", algorithm.options, view(aggregate), "server_state", **given
            )
            state, update = state if new is None else new, jnp.concatenate([statistics, tree.ravel(aggregate)])
            round = round._replace(aggregate=result._replace(update=update))
        return state, round


class Settle(Stage):
    """Writes the round's rows into the clients' store. No other stage changes it."""

    reads = frozenset({"cohort", "clients", "to_keep"})

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        def written(table: jax.Array, rows: jax.Array) -> jax.Array:
            return table.at[round.cohort.owners[: len(rows)]].set(rows, mode="drop")

        # Every table comes back, since the program has used them all up.
        tables = {
            name: jax.tree.map(jnp.copy, table) for name, table in round.clients.items() if name not in round.to_keep
        }
        tables |= {name: jax.tree.map(written, round.clients[name], rows) for name, rows in round.to_keep.items()}
        return None, round._replace(clients=tables)
