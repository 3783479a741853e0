"""Measuring the clients' own models: those of nodes, of private layers, and of Ditto."""

from collections.abc import Collection
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp

from fljax.engine.round import Round, Setup, Stage, static
from fljax.engine.stages.ditto import PERSONAL
from fljax.engine.stages.evaluate import Evaluate, evaluation_of
from fljax.engine.stages.own_models import OWN, OwnModels
from fljax.recording import Records
from fljax.tree import PyTree


class EvaluateClients(Stage):
    """Where no global model is whole, the usual metrics are means over the honest clients' models.

    In a `personal` cell, the first half of a client's evaluation split gives `personal_accuracy`, and the second half
    the validation metrics. So tuning never chooses by the examples that are reported on.
    """

    usual: Evaluate
    own: OwnModels | None
    ditto: bool = static()
    personal: bool = static()

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        settings = cell.settings
        if not (settings.personal or settings.topology):
            return None
        return cls(evaluation_of(cell), OwnModels.of(cell), settings.ditto, settings.personal)

    def needs(self) -> Collection[str]:
        return {*self.usual.needs(), OWN, PERSONAL}

    def _measured(self, round: Round, model: jax.Array, validating: PyTree) -> Records:
        """Of one model, with the validation data of some clients. `client_accuracy` is on the reported halves."""
        if not self.personal:
            return self.usual.step(None, round._replace(model=model))[1].records
        splits: PyTree = self.usual.splits
        middles = (splits.starts[:-1] + splits.starts[1:] + 1) // 2
        starts = jnp.append(jnp.stack([splits.starts[:-1], middles], axis=1), splits.starts[-1])
        halves = splits._replace(starts=starts, honest=jnp.stack([validating & False, validating], axis=1).ravel())
        task = replace(round.task, x_val=None, y_val=None)
        found = self.usual.replace(splits=halves).step(None, round._replace(task=task, model=model))[1].records
        return found | {"client_accuracy": found["client_accuracy"][::2]}

    def _of_clients(self, round: Round) -> Records:
        """Each metric's mean over the honest clients' models."""
        honest = self.usual.splits.honest
        clients, table = jnp.arange(len(honest)), round.clients[PERSONAL if self.ditto else OWN]

        def one(client: jax.Array) -> Records:
            model = self.own.completed(round.model, table[client]) if self.own else table[client]
            return self._measured(round, model, clients == client)

        each = jax.lax.map(one, clients)
        counted = {name: jnp.expand_dims(honest, range(1, x.ndim)) for name, x in each.items()}
        found = {name: jnp.nanmean(x, axis=0, where=counted[name]) for name, x in each.items()}
        found["outputs_finite"] = jnp.all(each["outputs_finite"], where=honest)
        found |= {"client_accuracy": jnp.diagonal(each["client_accuracy"])} if "client_accuracy" in each else {}
        if self.own and self.own.places is None:
            distances = jnp.sum(jnp.square(table - jnp.mean(table, axis=0, where=honest[:, None])), axis=1)
            found["consensus_distance"] = jnp.mean(distances, where=honest)
            if "accuracy" in each:
                found["worst_node_accuracy"] = jnp.min(each["accuracy"], where=honest, initial=1)
        return found

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        honest = self.usual.splits.honest
        found = self._of_clients(round) if self.own else self._measured(round, round.model, honest)
        theirs = self._of_clients(round) if self.ditto else found
        if "client_accuracy" in theirs:
            by_client = theirs["client_accuracy"]
            found |= {
                "client_accuracy": by_client,
                "worst_client_accuracy": jnp.nanmin(jnp.where(honest, by_client, jnp.nan)),
            }
        if self.personal:
            found |= {name: value for name, value in theirs.items() if name.startswith("val_")}
            found |= {"personal_asr": theirs["asr"]} if "asr" in theirs else {}
            found["personal_accuracy"] = jnp.nanmean(theirs["client_accuracy"], where=honest)
            found["outputs_finite"] &= theirs["outputs_finite"]
        return None, round.recording(found)
