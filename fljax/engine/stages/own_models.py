"""Weights that stay with their client: the whole model under a topology, or its private layers."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax.engine.round import Round, Setup, Stage, for_each_client, static
from fljax.engine.task import FlatNetwork, tensor_name
from fljax.errors import InputError, suggest

OWN = "own_models"


def private_places(net: FlatNetwork, names: Sequence[str], num_classes: int) -> np.ndarray:
    """Where these layers lie in a model. Unless a layer has the name, `head` is the last and `norm` each batch norm."""
    shapes = {f"/{tensor_name(path[1:])}/": x.shape for path, x in jax.tree.leaves_with_path(net.whole.shapes)}

    def layer(tensor: str) -> str:
        return tensor.removeprefix("/batch_stats").rsplit("/", 2)[0] + "/"

    heads = {layer(name) for name, shape in shapes.items() if len(shape) > 1 and shape[-1] == num_classes}
    norms = {layer(name) for name in list(shapes)[: len(jax.tree.leaves(net.buffers.shapes))]}
    usual, private = {"head": heads if len(heads) == 1 else set(), "norm": norms}, set()
    for name in names:
        found = {tensor for tensor in shapes if f"/{name.replace('.', '/')}/" in tensor}
        if not (found := found or {tensor for tensor in shapes if layer(tensor) in usual.get(name, ())}):
            layers = list(dict.fromkeys(layer(tensor).strip("/") for tensor in shapes))
            raise InputError(f"private: the model has no layer '{name}'. {suggest(name, layers)}")
        private |= found
    places = np.flatnonzero(
        np.repeat([name in private for name in shapes], [np.prod(x, dtype=int) for x in shapes.values()])
    )
    if np.sum(places >= net.buffers.size) == net.params.size:
        raise InputError("private: that is every layer, which leaves nothing to aggregate. Name fewer.")
    return places.astype(np.int32)


class OwnModels(Stage):
    """Each client starts from its own weights."""

    name = OWN
    reads = frozenset({"model", "cohort", "start_models"})

    places: np.ndarray | None
    """None for all."""
    total: int = static()

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        clients, task = cell.settings.clients, cell.task
        if clients.private:
            return cls(private_places(task.net, clients.private, task.num_classes), clients.total)
        return cls(None, clients.total) if cell.settings.topology else None

    def init_clients(self, round: Round) -> jax.Array:
        return for_each_client(round.model if self.places is None else round.model[self.places], self.total)

    def completed(self, model: jax.Array, own: jax.Array) -> jax.Array:
        return own if self.places is None else model.at[self.places].set(own)

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        n = len(round.cohort.clients)
        starts = jnp.tile(round.model, (n + 1, 1)) if round.start_models is None else round.start_models
        own = jax.vmap(self.completed)(starts[:n], round.kept(OWN, n))
        return None, round._replace(start_models=jnp.concatenate([own, starts[n:]]))


class HidePrivate(Stage):
    """An update is zero in the private layers, whatever noise or an attack has put there."""

    reads = frozenset({"model", "updates", "statistics", "root_update"})

    places: np.ndarray

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        names, task = cell.settings.clients.private, cell.task
        return cls(private_places(task.net, names, task.num_classes)) if names else None

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        apart = round.statistics.shape[1]
        among_statistics, private = jnp.split(jnp.zeros(len(round.model), bool).at[self.places].set(True), [apart])
        return None, round._replace(
            updates=jnp.where(private, 0, round.updates),
            statistics=jnp.where(among_statistics, round.model[:apart], round.statistics),
            root_update=None if round.root_update is None else jnp.where(private, 0, round.root_update),
        )


class KeepPrivate(HidePrivate):
    """A client keeps what it has trained of them, unless it has diverged."""

    name = OWN
    reads = HidePrivate.reads | {"cohort", "start_models"}

    def step(self, state: None, round: Round) -> tuple[None, Round]:
        kept = jnp.where(round.valid[:, None], round.own_models[:, self.places], round.kept(OWN, len(round.updates)))
        return super().step(None, round.keeping(OWN, kept))
