"""Local training: the jobs that a cell hands to the lanes, and the updates that it makes of their models."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fljax import tree
from fljax.clients.algorithms import Algorithm, effective_steps
from fljax.engine.local.jobs import Jobs, Modifier
from fljax.engine.local.program import ClientOptimizer, Rates
from fljax.engine.planning.plan import KEYED, Cohort
from fljax.engine.planning.streams import Stream
from fljax.engine.poisoning import Poisoner, gradient_mask
from fljax.engine.privacy import PrivateSteps
from fljax.engine.round import Round, Setup, Stage, for_each_client, static, strongly_typed
from fljax.engine.task import Layout
from fljax.inputs import Input
from fljax.registry import Configured, asks_for
from fljax.tree import PyTree, Supplied

ALGORITHM = "algorithm"
"""The name of a client algorithm's state."""


class Training(Stage):
    """A stage that trains models. The lanes run its `jobs`, and `step` then finds their results in `local_models`."""

    root: bool = static()
    """Whether the server trains beside the clients, on its root set."""

    def jobs(self, round: Round) -> Jobs:
        raise NotImplementedError


class AlgorithmHooks(NamedTuple):
    """A client algorithm, as the engine calls it."""

    algorithm: Configured[Algorithm]

    @property
    def elementwise(self) -> bool:
        return self.algorithm.component.builtin

    def has(self, *names: str) -> bool:
        return any(getattr(self.algorithm.component, name, None) for name in names)

    def asks_for(self, name: str) -> bool:
        return any(asks_for(fn, name) for fn in (self.algorithm.component.fn, self.algorithm.component.loss) if fn)

    def hooks(self, name: str) -> Iterator[Callable[..., PyTree]]:
        if self.has(name):
            yield functools.partial(self.algorithm.component.hook, name, self.algorithm.options)

    def inputs(self, round: Round, count: int, momentum: ArrayLike, total: int) -> tuple[Supplied, Supplied]:
        """What it may ask for outside its steps, for the first `count` jobs: by job, and the same for all."""
        cohort, net = round.cohort, round.task.net
        sizes, effective = jnp.append(cohort.num_samples, 0)[:count], effective_steps(cohort.steps[:count], momentum)
        by_job = {"state": round.kept(ALGORITHM, count), "num_samples": sizes, "steps": cohort.steps[:count]}
        shared = {
            "server_state": round.stages.get(ALGORITHM),
            "global_params": net.params.view(self.elementwise)(round.model[net.buffers.size :]),
            "mean_effective_steps": jnp.average(effective, weights=sizes),
        }
        shared |= {"round": cohort.round, "lr": round.client_lr, "num_clients": total}
        return by_job | {"effective_steps": effective}, shared


class Train(Training):
    name = ALGORITHM

    rates: Rates
    attacker_lr: ArrayLike
    optimizer: Configured[ClientOptimizer]
    algorithm: AlgorithmHooks
    poisoners: tuple[Poisoner | None, ...]
    """One for each group of attackers."""
    private: PrivateSteps | None
    layout: Layout = static()
    total: int = static()
    batch_size: int = static()
    attacked: bool = static()
    """Only where steps are private, since attackers then take other steps than the rest."""
    poisson: bool = static()
    reports: bool = static()
    """Whether the local models are kept, for `reported_evidence`."""
    fewest: int = static()
    """A client with fewer training examples leaves the model as it is."""

    @classmethod
    def of(cls, cell: Setup) -> Self:
        settings, clients, net = cell.settings, cell.settings.clients, cell.task.net
        poisoners, privacy = tuple(map(Poisoner.of, cell.by_group())), settings.privacy
        return cls(
            root=settings.trains_root,
            rates=Rates(clients.lr, clients.momentum, clients.weight_decay),
            attacker_lr=clients.lr if settings.attackers.lr is None else settings.attackers.lr,
            optimizer=clients.optimizer,
            algorithm=AlgorithmHooks(clients.algorithm),
            poisoners=poisoners if any(poisoners) else (),
            private=PrivateSteps(privacy.clip, privacy.noise) if privacy.level == "example" else None,  # type: ignore[arg-type]
            batch_size=clients.batch_size,
            attacked=privacy.level == "example" and not settings.clean,
            layout=net.shared(settings.server.buffers),
            total=clients.total,
            poisson=privacy.level == "client",
            reports=Input.REPORTED_EVIDENCE in settings.defence.needs,
            fewest=settings.fewest_examples(net.statistics),
        )

    def needs(self) -> Collection[str]:
        states = (name for poisoner in self.poisoners if poisoner for name in poisoner.needs)
        return {"model", "cohort", "start_models", "local_models", *states}

    def _first(self, hook: str, round: Round) -> PyTree:
        net = round.task.net
        params = net.params.view(self.algorithm.elementwise)(round.model[net.buffers.size :])
        return next((strongly_typed(init(params)) for init in self.algorithm.hooks(hook)), None)

    def init(self, round: Round) -> PyTree:
        return self._first("init_server", round)

    def init_clients(self, round: Round) -> PyTree:
        """The root run has the last row. Where the server has a state to correct the clients' drift, it needs none."""
        return for_each_client(self._first("init", round), self.total + (not self.algorithm.has("init_server")))

    def _with_rate(self, round: Round) -> Round:
        return round._replace(client_lr=self.rates.lr * round.cohort.lr_factor)

    def _algorithm(self, round: Round) -> Modifier:
        count = len(round.cohort.steps)
        by_job, shared = self.algorithm.inputs(self._with_rate(round), count, self.rates.momentum, self.total)
        state = by_job["state"]
        for begin in self.algorithm.hooks("begin"):
            state = jax.vmap(lambda own, begin=begin: begin(**own, **shared))(by_job)
            if self.algorithm.has("init_server"):
                state = tree.keep(state, round.cohort.owners < self.total)
        return Modifier(self.algorithm, None, {"state": state})

    def _attack(self, round: Round, poisoner: Poisoner) -> Modifier:
        attacker = jnp.append(round.cohort.attacker, -1)
        mask = gradient_mask(poisoner, round) if poisoner.has("gradient_mask") else None
        return Modifier(poisoner, attacker >= 0, {"attacker_index": jnp.maximum(attacker, 0)}, mask)

    def jobs(self, round: Round) -> Jobs:
        cohort, modifiers = round.cohort, {}
        lr = jnp.where(jnp.append(cohort.malicious, False), self.attacker_lr, self.rates.lr) * cohort.lr_factor
        lr = jnp.where(jnp.append(cohort.num_samples < self.fewest, False), 0, lr)
        if self.algorithm.has("gradient", "loss"):
            modifiers["algorithm"] = self._algorithm(round)
        for group, (poisoner, view) in enumerate(zip(self.poisoners, round.by_group(len(self.poisoners)), strict=True)):
            modifiers |= {f"attack {group}": self._attack(view, poisoner.knowing(view))} if poisoner else {}
        if self.private:  # for honest clients alone: attackers keep no promise, and the server's examples are public
            applies = jnp.append(~cohort.malicious, False) if self.root or self.attacked else None
            expected = jnp.minimum(jnp.append(cohort.num_samples, 1), self.batch_size)
            modifiers["privacy"] = Modifier(self.private, applies, {"expected": expected})
        apart = round.start_models is not None
        return Jobs(
            models=round.start_models if apart else round.model[None],  # type: ignore[arg-type]
            start=jnp.arange(len(lr), dtype=jnp.int32) * apart,
            optimizer=self.optimizer,
            rates=jnp.stack(jnp.broadcast_arrays(lr, *self.rates[1:]), axis=1),
            steps=cohort.steps,
            round=cohort.round,
            noise=None if self.optimizer.component.builtin else _noise(cohort),
            modifiers=modifiers,
        )

    def _sent(self, round: Round, changes: jax.Array) -> tuple[jax.Array, PyTree]:
        """What the algorithm sends for these changes of the parameters, and what its clients keep."""
        algorithm, view = self.algorithm.algorithm, round.task.net.params.view(self.algorithm.elementwise)
        by_job, shared = self.algorithm.inputs(round, len(changes), self.rates.momentum, self.total)

        def send(update: PyTree, own: Supplied) -> tuple[PyTree, PyTree]:
            return algorithm.component.changed("send", algorithm.options, update, "state", **own, **shared)

        sent, kept = jax.vmap(send)(view(changes), by_job)
        return tree.flatten(sent), kept

    def step(self, state: PyTree, round: Round) -> tuple[PyTree, Round]:
        local = round.local_models
        assert local is not None
        round, model, n = self._with_rate(round), round.model, len(round.cohort.clients)
        apart, first = len(model) - self.layout.size, round.task.net.buffers.size
        starts = model[None] if round.start_models is None else round.start_models[: len(local)]
        changes = local[:, first:] - starts[:, first:]
        if self.algorithm.has("send"):
            changes, kept = self._sent(round, changes)
            round = round.keeping(ALGORITHM, kept)
        updates = jnp.concatenate([local[:, apart:first] - starts[:, apart:first], changes], axis=1)
        # The empty rows of a Poisson sample are invalid, so that no attack and no rule takes them for updates.
        sent = jnp.where(round.cohort.present[:, None], updates[:n], jnp.nan) if self.poisson else updates[:n]
        round = round._replace(updates=sent, statistics=local[:n, :apart])
        return state, round._replace(
            root_update=updates[n] if self.root else None, local_models=local[:n] if self.reports else None
        )


def _noise(cohort: Cohort) -> jax.Array:
    """`(n + 1, 3)`: words that differ by seed, round and client. The root run is client -1."""
    clients = jnp.append(cohort.clients, -1).astype(jnp.uint32)
    bits = jnp.broadcast_to(cohort.keys[KEYED.index(Stream.OPTIMIZER)], (len(clients), 2))
    return jnp.concatenate([bits, clients[:, None]], axis=-1)
