"""What clients do to their updates before they send them: the transforms of `clients.send`."""

from typing import Self

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.clients.transforms import Transform
from fljax.engine.planning.streams import Stream
from fljax.engine.round import Round, Setup, Stage, for_each_client, static
from fljax.registry import Configured
from fljax.tree import PyTree


class Send(Stage):
    name = "send"
    reads = frozenset({"model", "cohort", "updates"})

    transforms: tuple[Configured[Transform], ...]
    total: int = static()

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        clients = cell.settings.clients
        return cls(clients.send, clients.total) if clients.send else None

    def init_clients(self, round: Round) -> PyTree:
        def first(transform: Configured[Transform]) -> PyTree:
            update = round.layout.view(transform.component.flat)(jnp.zeros(round.layout.size))
            return transform.component.initial_state(update, **transform.options)

        states = list(map(first, self.transforms))
        return for_each_client(states, self.total) if jax.tree.leaves(states) else None

    def transformed(self, round: Round, states: list[PyTree] | None, key: jax.Array) -> tuple[jax.Array, list[PyTree]]:
        """Every row after the transforms, and the clients' next states. Without states, each starts afresh."""

        def one(update: PyTree, states: list[PyTree], client: jax.Array, size: jax.Array) -> tuple[jax.Array, list]:
            kept = []
            for position, (transform, state) in enumerate(zip(self.transforms, states, strict=True)):
                view = round.layout.view(transform.component.flat)
                given = {"round": round.cohort.round, "global_params": view(round.global_params), "num_samples": size}
                given |= {"key": jax.random.fold_in(jax.random.fold_in(key, position), client), "state": state}
                sent, state = transform.component.run(view(update), transform.keywords(given))
                update, kept = tree.ravel(sent), [*kept, state]
            return update, kept

        states = states or [None] * len(self.transforms)
        sent, kept = jax.vmap(one)(round.updates, states, round.cohort.clients, round.cohort.num_samples)
        # A transform could turn a diverged update into a plausible one, and its state would stay spoilt for ever.
        valid = tree.valid_rows(round.updates)
        kept = [new if old is None else tree.where(valid, new, old) for new, old in zip(kept, states, strict=True)]
        return tree.where(valid, sent, round.updates), kept

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        states = round.kept(self.name, len(round.updates))
        sent, kept = self.transformed(round, states, round.cohort.key(Stream.SEND))
        return None, round._replace(updates=sent).keeping(self.name, kept)
