"""A cell's random draws on the host: who takes part in each round, how long each trains, and on which batches."""

import functools
import sys
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fljax.data import Dataset
from fljax.engine.planning.population import Population
from fljax.engine.planning.streams import Stream, generator
from fljax.engine.planning.timetable import batch_orders, poisson_orders, step_counts, widened
from fljax.engine.settings import Settings, share_of

LOSS_EXAMPLES = 256
"""Examples of the attackers' own on which `attacker_loss` is measured, and a data attack adapts."""


class Answering(NamedTuple):
    """The clients that answer in a round."""

    clients: np.ndarray
    steps: np.ndarray
    staleness: np.ndarray


class Draws:
    """Cells with the same `key` share these."""

    def __init__(self, settings: Settings, dataset: Dataset) -> None:
        self.settings, self.population = settings, Population.draw(settings, dataset)
        self.sizes = self.population.sizes
        self.attacker = np.full(settings.clients.total, -1, np.int32)
        self.attacker[self.population.malicious] = np.arange(len(self.population.malicious))
        self.one_batch = settings.clients.algorithm.component.one_batch
        usual = round(self._lengths(self.sizes, settings.clients.batch_size, self.epochs(False)).mean())
        batches = max(-(-len(self.population.root) // settings.root_batch_size), 1)
        self.root_training = settings.root_batch_size, settings.root_epochs or usual / batches
        """The root run's batch size and epochs."""
        self.answering = functools.lru_cache(maxsize=1)(self._answering)

    @staticmethod
    def key(settings: Settings) -> Hashable:
        clients, server, level = settings.clients, settings.server, settings.privacy.level
        sizes = clients.total, clients.per_round, clients.batch_size, clients.epochs, clients.steps, clients.last_batch
        attackers = settings.num_malicious, settings.malicious_per_round, settings.attackers.sampling
        apart = settings.attackers.epochs or level == "example"  # attackers then have batches of their own kind
        attacking = apart and not settings.clean and settings.attackers, settings.withholding
        root = server.anchor_size, server.root_size, settings.root_batch_size, settings.root_epochs
        dealing = settings.partition, clients.sampler, clients.holdout, settings.attackers.data
        faults = clients.dropout, clients.stragglers, clients.delay
        return (
            settings.seed,
            dealing,
            sizes,
            attackers,
            attacking,
            root,
            clients.algorithm.component.one_batch,
            faults,
            level,
        )

    def attacks(self, round: int) -> bool:
        return not self.settings.clean and self.settings.attackers.active(round)

    def epochs(self, attacked: bool) -> np.ndarray:
        """Each client's, in a round with or without an attack."""
        settings, clients = self.settings, self.settings.clients
        usual = clients.steps / np.ceil(self.sizes / clients.batch_size) if clients.steps else clients.epochs
        special = settings.attackers.epochs if attacked and not settings.clean else None
        return np.where(self.attacker >= 0, special or usual, usual)

    def _lengths(self, sizes: ArrayLike, batch_size: int, epochs: ArrayLike) -> np.ndarray:
        return np.minimum(step_counts(sizes, batch_size, epochs), 1 if self.one_batch else sys.maxsize)

    def _unlucky(self, clients: np.ndarray, share: float, count: int | None, rng: np.random.Generator) -> np.ndarray:
        """A mask of that share of the honest clients among these, or of `count` of them."""
        honest, luck = self.attacker[clients] < 0, rng.random(self.settings.clients.total)[clients]
        if self.settings.privacy.level == "client":  # no client's fate may depend on which others were sampled
            return honest & (luck < share)
        ranks = np.argsort(np.lexsort((luck, ~honest)))
        return ranks < (share_of(share, int(honest.sum())) if count is None else count)

    def _answering(self, round: int) -> Answering:
        settings, faults = self.settings, self.settings.clients
        clients, rng = self.population.sample(settings, round), functools.partial(generator, settings.seed, round=round)
        if faults.dropout:
            clients = clients[~self._unlucky(clients, faults.dropout, settings.dropped, rng(Stream.DROPOUT))]
        steps = self._lengths(self.sizes, faults.batch_size, self.epochs(self.attacks(round)))[clients]
        if faults.stragglers:
            slow = self._unlucky(clients, faults.stragglers, None, draws := rng(Stream.STRAGGLERS))
            steps = np.where(slow, 1 + (draws.random(faults.total)[clients] * (steps - 1)).astype(int), steps)
        staleness = np.zeros(len(clients), int)
        if most := faults.delay.max:
            drawn = rng(Stream.DELAY).integers(most * (faults.delay.name == "constant"), most + 1, faults.total)
            staleness = np.minimum(drawn[clients], round - 1)
        return Answering(clients, steps, staleness)

    def steps(self, round: int, root: bool) -> np.ndarray:
        """Each of the round's clients', or the root run's."""
        return self._lengths([len(self.population.root)], *self.root_training) if root else self.answering(round).steps

    def orders(self, round: int, root: bool, statistics: bool) -> list[np.ndarray]:
        """The batches of each of the round's clients, or those of the root run."""
        settings, attacks = self.settings, self.attacks(round)
        stream = functools.partial(generator, settings.seed, Stream.BATCHES, round)
        size, full, epochs = settings.clients.batch_size, settings.fills_batches(statistics), self.epochs(attacks)
        if root:
            orders = batch_orders(self.population.root, *self.root_training, stream(settings.clients.total), full)
            return [orders[: 1 if self.one_batch else None]]

        def of_client(client: int, steps: int) -> np.ndarray:
            examples = self.population.train[client]
            if settings.privacy.level == "example" and not (attacks and self.attacker[client] >= 0):
                return poisson_orders(examples, size, settings.batch_rows, steps, stream(client))
            return widened(
                batch_orders(examples, size, epochs[client], stream(client), full)[:steps], settings.batch_rows
            )

        clients, steps, _ = self.answering(round)
        return list(map(of_client, clients.tolist(), steps.tolist()))

    def most_steps(self, root: bool) -> list[int]:
        """The lengths of the longest jobs that a round can have."""
        if root:
            return self.steps(1, root).tolist()
        epochs = np.maximum(self.epochs(False), self.epochs(True))
        most = self._lengths(self.sizes, self.settings.clients.batch_size, epochs)
        return np.sort(most)[-self.settings.cohort_size :].tolist()

    def attacker_examples(self, round: int) -> np.ndarray:
        theirs = np.concatenate([self.population.train[client] for client in self.population.malicious])
        return np.resize(generator(self.settings.seed, Stream.ATTACKER_DATA, round).permutation(theirs), LOSS_EXAMPLES)
