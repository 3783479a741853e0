"""Ditto (Li et al., ICML 2021): each client also trains a model of its own, which is pulled towards the global one."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax.engine.local.jobs import Jobs, Modifier
from fljax.engine.round import Round, Setup, for_each_client
from fljax.engine.stages.train import Train
from fljax.tree import PyTree

PERSONAL = "personal_models"


class Pull(NamedTuple):
    """The gradient of (λ/2)·‖θ − global‖², as a hook of local training."""

    lam: ArrayLike

    @property
    def elementwise(self) -> bool:
        return True

    def has(self, *names: str) -> bool:
        return "gradient" in names

    def asks_for(self, name: str) -> bool:
        return False

    def hooks(self, name: str) -> Iterator[Callable[..., PyTree]]:
        yield from [self._pulled] if self.has(name) else []

    def _pulled(self, gradient: PyTree, *, params: PyTree, towards: PyTree, **rest: PyTree) -> PyTree:
        return optax.tree.add_scale(gradient, self.lam, optax.tree.sub(params, towards))


class TrainPersonal(Train):
    """It takes the batches of the round's other training, and no attack."""

    name = PERSONAL

    @classmethod
    def of(cls, cell: Setup) -> Self | None:  # type: ignore[override]
        return super().of(cell).replace(root=False, poisoners=()) if cell.settings.ditto else None

    def needs(self) -> Collection[str]:
        return {"model", "cohort", "local_models"}

    def init(self, round: Round) -> None:
        return None

    def init_clients(self, round: Round) -> jax.Array:
        return for_each_client(round.model, self.total)

    def jobs(self, round: Round) -> Jobs:
        count, params = len(round.cohort.steps), round.model[round.task.net.buffers.size :]
        jobs = super().jobs(
            round._replace(start_models=jnp.concatenate([round.kept(PERSONAL, count - 1), round.model[None]]))
        )
        pull = Pull(jnp.float32(self.algorithm.algorithm.value("lam")))
        return jobs._replace(
            modifiers=jobs.modifiers | {"pull": Modifier(pull, None, {"towards": jnp.tile(params, (count, 1))})}
        )

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        return None, round.keeping(PERSONAL, round.local_models)._replace(local_models=None)
