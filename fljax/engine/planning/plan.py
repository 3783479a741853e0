"""A round's plan: who takes part, their batches, the random keys and the lanes, as arrays of fixed shape."""

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike

from fljax.data import Dataset
from fljax.engine.planning.population import Population
from fljax.engine.planning.streams import Stream, as_key, generator, key_bits
from fljax.engine.planning.timetable import Capacity, Timetable, batch_orders, step_counts
from fljax.engine.settings import Settings
from fljax.tree import PyTree

Array: TypeAlias = PyTree
"""NumPy's while the host plans, and JAX's in the round."""
KEYED = (Stream.RULE, Stream.ATTACK, Stream.PROBE, Stream.GRADIENT_MASK, Stream.ADAPT, Stream.OPTIMIZER, Stream.SEND)
"""The streams that give each round a JAX key."""
LOSS_EXAMPLES = 256
"""Examples of the attackers' own on which `attacker_loss` is measured, and a data attack adapts."""


class Cohort(NamedTuple):
    """Who takes part in a cell's round. It has n clients, and the server's root run is one more job."""

    round: Array
    owners: Array
    """(n + 1,): the clients, in the order of the rule's rows, and then `clients.total` for the root run."""
    attacker: Array
    """(n,): each one's number among the malicious clients, or -1 if it does not attack in this round."""
    num_samples: Array
    steps: Array
    """(n + 1,)"""
    lr_factor: Array
    keys: Array
    """The bits of a key for each of `KEYED`."""
    attacker_examples: Array
    """Positions in the training set; empty unless an attack needs them."""

    @property
    def clients(self) -> Array:
        return self.owners[..., :-1]

    @property
    def malicious(self) -> Array:
        return self.attacker >= 0

    def key(self, stream: Stream) -> jax.Array:
        return as_key(self.keys[KEYED.index(stream)])


class Plan(NamedTuple):
    """One round of the cells that share the lanes. Row r of cell c is job c · (n + 1) + r."""

    cohort: Cohort
    """With a leading axis of cells."""
    timetables: tuple[Timetable, ...]
    """One for each batch size. Only root runs can have another than the clients'."""
    places: np.ndarray
    """(cells, n + 1): where each job's model lies among the slots of all timetables and devices."""


class _Draws:
    """The draws that cells share when they have one seed and one population."""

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
        self.sampled = functools.lru_cache(maxsize=1)(self._sampled)

    @staticmethod
    def key(settings: Settings) -> Hashable:
        clients, server = settings.clients, settings.server
        sizes = clients.total, clients.per_round, clients.batch_size, clients.epochs, clients.steps, clients.last_batch
        attackers = settings.num_malicious, settings.malicious_per_round, settings.attackers.sampling
        own = settings.attackers.epochs and not settings.clean and settings.attackers, settings.withholding
        root = server.anchor_size, server.root_size, settings.root_batch_size, settings.root_epochs
        dealing = settings.partition, clients.sampler, clients.holdout, settings.attackers.data
        return settings.seed, dealing, sizes, attackers, own, root, clients.algorithm.component.one_batch

    def epochs(self, attacked: bool) -> np.ndarray:
        """Each client's, in a round with or without an attack."""
        settings, clients = self.settings, self.settings.clients
        usual = clients.steps / np.ceil(self.sizes / clients.batch_size) if clients.steps else clients.epochs
        own = settings.attackers.epochs if attacked and not settings.clean else None
        return np.where(self.attacker >= 0, own or usual, usual)

    def _lengths(self, sizes: ArrayLike, batch_size: int, epochs: ArrayLike) -> np.ndarray:
        return np.minimum(step_counts(sizes, batch_size, epochs), 1 if self.one_batch else sys.maxsize)

    def steps(self, round: int, root: bool) -> np.ndarray:
        """Each of the round's clients', or the root run's."""
        if root:
            return self._lengths([len(self.population.root)], *self.root_training)
        epochs = self.epochs(self.settings.attackers.active(round))
        return self._lengths(self.sizes, self.settings.clients.batch_size, epochs)[self.sampled(round)[0]]

    def _sampled(self, round: int) -> tuple[np.ndarray, np.ndarray]:
        keys = np.stack([key_bits(self.settings.seed, stream, round) for stream in KEYED])
        return self.population.sample(self.settings, round), keys

    def orders(self, round: int, root: bool, statistics: bool) -> np.ndarray:
        """The batches of the round's clients, one after another, or those of the root run."""
        settings, clients = self.settings, self.settings.clients
        stream = functools.partial(generator, settings.seed, Stream.BATCHES, round)
        most, full = 1 if self.one_batch else None, settings.fills_batches(statistics)
        if root:
            return batch_orders(self.population.root, *self.root_training, stream(clients.total), full)[:most]
        size, epochs, train = clients.batch_size, self.epochs(settings.attackers.active(round)), self.population.train
        chosen = self.sampled(round)[0].tolist()
        return np.concatenate([batch_orders(train[c], size, epochs[c], stream(c), full)[:most] for c in chosen])

    def most_steps(self, root: bool) -> list[int]:
        """The lengths of the longest jobs that a round can have."""
        if root:
            return self.steps(1, root).tolist()
        epochs = np.maximum(self.epochs(False), self.epochs(True))
        most = self._lengths(self.sizes, self.settings.clients.batch_size, epochs)
        return np.sort(most)[-self.settings.clients.per_round :].tolist()

    def attacker_examples(self, round: int) -> np.ndarray:
        own = np.concatenate([self.population.train[client] for client in self.population.malicious])
        return np.resize(generator(self.settings.seed, Stream.ATTACKER_DATA, round).permutation(own), LOSS_EXAMPLES)


class Workload:
    """The jobs of cells with one dataset and one `clients.per_round`, on whatever lanes."""

    def __init__(self, cells: Sequence[Settings], dataset: Dataset) -> None:
        distinct = {_Draws.key(settings): settings for settings in cells}
        shared = {key: _Draws(settings, dataset) for key, settings in distinct.items()}
        self.draws = [shared[_Draws.key(settings)] for settings in cells]
        self.work: dict[int, list[tuple[int, bool]]] = {}
        """By batch size: a cell, and whether its root run or its clients are meant."""
        for cell, settings in enumerate(cells):
            self.work.setdefault(settings.clients.batch_size, []).append((cell, False))
            if settings.trains_root:
                self.work.setdefault(settings.root_batch_size, []).append((cell, True))

    def capacity(self, work: list[tuple[int, bool]], devices: int, lanes: int) -> Capacity:
        distinct = {(self.draws[cell], root) for cell, root in work}
        most = {(draws, root): draws.most_steps(root) for draws, root in distinct}
        longest = [(cell, steps) for cell, root in work for steps in most[self.draws[cell], root]]
        (cells, lengths), orders = zip(*longest, strict=True), sum(map(sum, most.values()))
        if max(lengths) == 1:
            return Capacity.of_single_steps(list(Counter(cells).values()), orders, devices, lanes)
        only_roots = all(root for _, root in work)
        return Capacity.of(
            lengths, orders, devices, min(lanes, len(work) + -len(work) % devices) if only_roots else lanes
        )

    def jobs(self, work: list[tuple[int, bool]], round: int) -> tuple[np.ndarray, np.ndarray]:
        """Each job's length and cell."""
        steps = functools.cache(lambda draws, root: draws.steps(round, root))
        lengths = [steps(self.draws[cell], root) for cell, root in work]
        return np.concatenate(lengths), np.repeat([cell for cell, _ in work], list(map(len, lengths)))


class Planner:
    """Plans the rounds of a workload on some lanes. It keeps no state between rounds.

    `statistics` says whether the model has batch statistics.
    """

    def __init__(
        self, cells: Sequence[Settings], dataset: Dataset, devices: int, lanes: int, statistics: bool = False
    ) -> None:
        workload, self._statistics = Workload(cells, dataset), statistics
        self._cells, self._draws, self._work = cells, workload.draws, workload.work
        self.populations = [draws.population for draws in self._draws]
        self._with_examples = [settings.samples_attackers for settings in cells]
        kinds = [
            (draws, own.clients.schedule, own.rounds, own.clean or own.attackers, sampled)
            for own, draws, sampled in zip(cells, self._draws, self._with_examples, strict=True)
        ]
        self._kinds = list(map(kinds.index, kinds))
        """For each cell, the first that has the same cohorts."""
        self._capacities = [workload.capacity(work, devices, lanes) for work in self._work.values()]

    def plan(self, rounds: Sequence[int | None]) -> Plan:
        """The plan for each cell's given round. A cell with None has ended, and gets no lane."""
        cohort = self._cohort(rounds)
        n, timetables, before = cohort.clients.shape[1], [], 0
        places = np.zeros(cohort.steps.shape, np.int32)
        for (batch_size, work), capacity in zip(self._work.items(), self._capacities, strict=True):
            orders, firsts, given = [np.ones((0, batch_size + 3), np.uint32)], np.zeros_like(places), places < 0
            drawn: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
            for cell, root in work:
                if (round := rounds[cell]) is None:
                    continue
                draws, rows = self._draws[cell], slice(n, None) if root else slice(n)
                if (draws, round, root) not in drawn:
                    steps = draws.steps(round, root)
                    drawn[draws, round, root] = steps, sum(map(len, orders)) + np.cumsum(steps) - steps
                    orders.append(draws.orders(round, root, self._statistics))
                (cohort.steps[cell, rows], firsts[cell, rows]), given[cell, rows] = drawn[draws, round, root], True
            numbers = np.flatnonzero(given)
            jobs = np.column_stack([numbers, firsts[given], cohort.steps[given], numbers // (n + 1)])
            timetable, slots = capacity.timetable(np.concatenate(orders), jobs)
            places[given] = before + slots
            before += capacity.devices * capacity.slots
            timetables.append(timetable)
        return Plan(cohort, tuple(timetables), places)

    def _cohort(self, rounds: Sequence[int | None]) -> Cohort:
        cohort = blank_cohort(self._cells[0].clients.per_round, any(self._with_examples), len(rounds))
        alike = defaultdict(list)
        for cell, (kind, round) in enumerate(zip(self._kinds, rounds, strict=True)):
            if round is not None:
                alike[kind, round].append(cell)
        for (first, round), cells in alike.items():
            settings, draws = self._cells[first], self._draws[first]
            clients, cohort.keys[cells] = draws.sampled(round)
            cohort.round[cells], cohort.num_samples[cells] = round, draws.sizes[clients]
            cohort.owners[cells] = np.append(clients, settings.clients.total)
            cohort.lr_factor[cells] = settings.clients.schedule(round=round, rounds=settings.rounds)
            if not settings.clean and settings.attackers.active(round):
                cohort.attacker[cells] = draws.attacker[clients]
            if self._with_examples[first]:
                cohort.attacker_examples[cells] = draws.attacker_examples(round)
        return cohort


def blank_cohort(n: int, sampled: bool, *cells: int) -> Cohort:
    """A cohort of the right shapes, in which nobody attacks."""

    def full(value: float, dtype: type, *shape: int) -> np.ndarray:
        return np.full((*cells, *shape), value, dtype)

    return Cohort(
        round=full(0, np.int32),
        owners=full(0, np.int32, n + 1),
        attacker=full(-1, np.int32, n),
        num_samples=full(1, np.float32, n),
        steps=full(1, np.int32, n + 1),
        lr_factor=full(1, np.float32),
        keys=full(0, np.uint32, len(KEYED), 2),
        attacker_examples=full(0, np.int32, LOSS_EXAMPLES * sampled),
    )
