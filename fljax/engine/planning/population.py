"""Who holds which examples, who is malicious, and who takes part in each round."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import bdtrc

from fljax.data import Dataset
from fljax.data.labels import MIN_EXAMPLES, TOPICS, place_among_own
from fljax.data.partitions import Indices
from fljax.engine.planning.graphs import Neighbourhoods, neighbourhoods
from fljax.engine.planning.streams import Stream, generator
from fljax.engine.settings import Protocol, Server, Settings
from fljax.errors import InputError


def server_sets(dataset: Dataset, server: Server) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions of the anchor set, the root set and the clients' data.

    They do not depend on the seed, so a rule fitted once on the anchor set has seen no client's data in any cell.
    """
    order = generator(0, Stream.SERVER_SETS).permutation(len(dataset.y_train))
    if dataset.client_ids is not None:  # a natural client's first examples go last, so that no client is emptied
        order = order[np.argsort(place_among_own(dataset.client_ids, order)[order] < MIN_EXAMPLES, kind="stable")]
    anchor, root, rest = np.split(order, np.cumsum([server.anchor_size, server.root_size]))
    return anchor, root, np.sort(rest)


def _shares(protocol: Protocol, dataset: Dataset, pool: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    listed = protocol.partition.value("indices")
    ids = listed.client_ids(len(dataset.y_train)) if isinstance(listed, Indices) else dataset.client_ids
    ids = None if ids is None else ids[pool]
    try:
        return protocol.partition(dataset.groups[pool], num_clients=protocol.num_shares, rng=rng, client_ids=ids)
    except InputError as error:
        if copies := protocol.clients.total - protocol.num_shares:
            raise InputError(f"{error} Add the {copies} attackers to that, since their data is copied.") from None
        raise


def _without(taken: np.ndarray, shares: list[np.ndarray]) -> list[np.ndarray]:
    """A share that would be emptied keeps one example."""
    left = [own[~np.isin(own, taken)] for own in shares]
    return [rest if len(rest) else own[:1] for rest, own in zip(left, shares, strict=True)]


def identities(protocol: Protocol) -> list[np.ndarray]:
    """The malicious clients, and the honest ones."""
    order = generator(protocol.seed, Stream.IDENTITIES).permutation(protocol.clients.total)
    return np.split(order, [protocol.num_malicious])


@dataclass(frozen=True)
class Population:
    """Positions in the training set, and the malicious clients' identities."""

    anchor: np.ndarray
    root: np.ndarray
    train: list[np.ndarray]
    held_out: list[np.ndarray]
    malicious: np.ndarray
    honest: np.ndarray
    withheld: tuple[np.ndarray, np.ndarray] | None = None
    """The training examples that an attack keeps from the clients, and the test examples that it is measured on."""

    @classmethod
    def draw(cls, protocol: Settings, dataset: Dataset) -> "Population":
        anchor, root, pool = server_sets(dataset, protocol.server)
        rng, holdout = generator(protocol.seed, Stream.PARTITION), protocol.clients.holdout
        train, held_out = [], []
        for share in _shares(protocol, dataset, pool, rng):
            examples = pool[rng.permutation(share)]
            kept = min(max(holdout > 0, round(holdout * len(examples))), len(examples) - 1)
            held_out.append(examples[:kept])
            train.append(examples[kept:])
        malicious, honest = identities(protocol)
        if protocol.attackers.data == "copied":  # the honest take the shares in turn, and the attackers begin again
            owned = np.argsort([*np.sort(honest), *malicious]) % len(train)
            train, held_out = ([shares[number] for number in owned] for shares in (train, held_out))
        withheld = None
        if attack := protocol.withholding:
            withheld = attack.component.withheld(dataset, attack.options)
            train, held_out = (_without(withheld[0], shares) for shares in (train, held_out))
        return cls(anchor, root, train, held_out, malicious, honest, withheld)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """Each client's training examples."""
        return np.array([len(own) for own in self.train])

    def sample(self, protocol: Protocol, round: int) -> np.ndarray:
        """A round's clients. Their order tells a rule nothing, since the attackers' numbers are random."""
        rng, size = generator(protocol.seed, Stream.SCHEDULE, round), protocol.clients.per_round

        def draw(among: np.ndarray, count: int) -> np.ndarray:
            known = {"num_clients": len(among), "num_samples": self.sizes[among], "round": round, "rng": rng}
            return among[protocol.clients.sampler(per_round=count, **known)].astype(np.int32)

        if protocol.privacy.level == "client":  # Poisson sampling, on which the accounting rests
            return np.flatnonzero(rng.random(protocol.clients.total) < size / protocol.clients.total).astype(np.int32)
        if protocol.attackers.sampling == "random":
            return draw(np.arange(protocol.clients.total), size)
        attackers = draw(self.malicious, protocol.malicious_per_round)
        return rng.permutation(np.concatenate([attackers, draw(self.honest, size - len(attackers))]))

    def shifted(self, protocol: Protocol, dataset: Dataset) -> np.ndarray:
        """The stored training examples, with each client's under a feature shift of its own."""
        stored, strength = np.array(dataset.x_train), protocol.partition.value("feature_shift")
        for client, parts in enumerate(zip(self.train, self.held_out, strict=True)):
            rng, rows = generator(protocol.seed, Stream.FEATURE_SHIFT, client=client), np.concatenate(parts)
            stored[rows] = dataset.form.shifted(dataset.x_train[rows], strength, rng)
        return stored

    def class_mix(self, dataset: Dataset) -> np.ndarray:
        """Training examples by client and class; by topic or by tenth of the amounts where there are none."""
        count = TOPICS if dataset.info.next_token or dataset.info.regression else dataset.num_classes
        return np.stack([np.bincount(dataset.groups[own], minlength=count) for own in self.train])


class Splits(NamedTuple):
    """What the device knows of a population: examples by their positions, in shapes that do not depend on the seed."""

    anchor: np.ndarray
    held_out: np.ndarray
    """Every client's evaluation split, one after another, and then filler."""
    starts: np.ndarray
    """Where each client's split starts, and where the last one ends."""
    honest: np.ndarray
    """For each client, whether it is honest. A clean cell leaves out the same clients as an attacked one."""
    withheld: tuple[np.ndarray, np.ndarray] | None
    """As in `Population`."""
    graph: tuple[Neighbourhoods, ...] = ()

    @classmethod
    def blank(cls, settings: Settings, num_train: int) -> Self:
        server, total = settings.server, settings.clients.total
        dealt = max(num_train - server.anchor_size - server.root_size, 0) * math.ceil(total / settings.num_shares)
        most = int(settings.clients.holdout * dealt) + total
        anchor, held_out, starts, one = (np.zeros(n, np.int32) for n in (server.anchor_size, most, total + 1, 1))
        withheld, graph = (
            (one, one) if settings.withholding else None,
            neighbourhoods(settings, identities(settings)[0]),
        )
        return cls(anchor, held_out, starts, np.zeros(total, bool), withheld, graph)

    @classmethod
    def of(cls, settings: Settings, num_train: int, population: Population) -> Self:
        splits = cls.blank(settings, num_train)
        splits.anchor[:] = population.anchor
        splits.starts[1:] = np.cumsum(list(map(len, population.held_out)))
        splits.held_out[: splits.starts[-1]] = np.concatenate(population.held_out)
        splits.honest[population.honest] = True
        return splits._replace(withheld=population.withheld)


def share_of_rounds_over(protocol: Protocol, f: int) -> float:
    """The expected share of rounds with more than f attackers."""
    total, size, bad = protocol.clients.total, protocol.clients.per_round, protocol.num_malicious
    active = sum(map(protocol.attackers.active, range(1, protocol.rounds + 1)))
    if protocol.attackers.sampling == "fixed":
        chance = float(protocol.malicious_per_round > f)
    elif protocol.privacy.level == "client":
        chance = float(bdtrc(min(f, bad), bad, size / total))
    else:
        ways = sum(math.comb(bad, k) * math.comb(total - bad, size - k) for k in range(f + 1, min(bad, size) + 1))
        chance = ways / math.comb(total, size)
    return chance * active / protocol.rounds
