"""Clients that are late: each starts from the global model of some rounds ago."""

from typing import Self

import jax
import jax.numpy as jnp

from fljax.engine.round import Round, Setup, Stage, for_each_client, static


class Delay(Stage):
    """Its state is the last global models, the newest first."""

    name = "past_models"
    reads = frozenset({"model", "cohort"})

    most: int = static()

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        return cls(most) if (most := cell.settings.clients.delay.max) else None

    def init(self, round: Round) -> jax.Array:
        return for_each_client(round.model, self.most)

    def step(self, past: jax.Array, round: Round) -> tuple[jax.Array, Round]:
        models = jnp.concatenate([round.model[None], past])
        return models[:-1], round._replace(start_models=models[jnp.append(round.cohort.staleness, 0)])
