"""What clients do to their updates before they send them: add noise, and apply the transforms of `clients.send`."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fljax import tree
from fljax.clients.transforms import Transform
from fljax.engine.planning.streams import Stream
from fljax.engine.privacy import privatised
from fljax.engine.round import Round, Setup, Stage, for_each_client, static
from fljax.registry import Configured
from fljax.tree import PyTree


class LocalNoise(Stage):
    """Privacy at the level `local`. Attackers keep no promise, and add none."""

    reads = frozenset({"cohort", "updates"})

    clip: ArrayLike
    noise: ArrayLike

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        privacy = cell.settings.privacy
        return cls(privacy.clip, privacy.noise) if privacy.level == "local" else None  # type: ignore[arg-type]

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(round.cohort.key(Stream.PRIVACY), round.cohort.clients)
        # A diverged update counts as zeros, since to be seen to diverge would reveal something of the data.
        finite = tree.keep(round.updates, tree.valid_rows(round.updates))
        noisy = jax.vmap(privatised, (0, 0, None, None))(finite, keys, self.clip, self.noise)
        return None, round._replace(updates=tree.where(round.cohort.malicious, round.updates, noisy))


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

    def _transformed(self, round: Round, states: list[PyTree] | None, conform: bool) -> tuple[jax.Array, list[PyTree]]:
        """Every row after the transforms, and the clients' next states. Without states, each starts afresh."""
        key = jax.random.fold_in(round.cohort.key(Stream.SEND), conform)

        def one(update: PyTree, states: list[PyTree], client: jax.Array, size: jax.Array) -> tuple[jax.Array, list]:
            kept: list[PyTree] = []
            for position, (transform, state) in enumerate(zip(self.transforms, states, strict=True)):
                view = round.layout.view(transform.component.flat)
                given = {"round": round.cohort.round, "global_params": view(round.global_params), "num_samples": size}
                given |= {"key": jax.random.fold_in(jax.random.fold_in(key, position), client), "state": state}
                sent, state = transform.component.run(view(update), transform.keywords(given), conform)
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
        sent, kept = self._transformed(round, states, conform=False)
        return None, round._replace(updates=sent).keeping(self.name, kept)


class Conform(Send):
    """An attack on updates may make any row, but the server takes only compressed ones."""

    name = ""

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        settings = cell.settings
        compressions = tuple(transform for transform in settings.clients.send if transform.component.bits)
        return cls(compressions, 0) if compressions and any(attack.update for attack in settings.attacks) else None

    def init_clients(self, round: Round) -> None:
        return None

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        """An attacker's search gets the gradient of its rows as they were, since rounding has none."""
        rows, fixed = round.updates, jax.lax.stop_gradient(round.updates)
        formed = self._transformed(round._replace(updates=fixed), None, conform=True)[0] + (rows - fixed)
        return None, round._replace(updates=tree.where(round.cohort.malicious & tree.valid_rows(rows), formed, rows))
