"""A round's plan: who takes part, their batches, the random keys and the lanes, as arrays of fixed shape."""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from fljax.data import Dataset
from fljax.engine.planning.draws import LOSS_EXAMPLES, Draws
from fljax.engine.planning.streams import Stream, as_key, key_bits
from fljax.engine.planning.timetable import Capacity, Timetable
from fljax.engine.settings import Settings
from fljax.tree import PyTree

Array: TypeAlias = PyTree
"""NumPy's while the host plans, and JAX's in the round."""
KEYED = (
    Stream.RULE,
    Stream.ATTACK,
    Stream.PROBE,
    Stream.GRADIENT_MASK,
    Stream.ADAPT,
    Stream.OPTIMIZER,
    Stream.SEND,
    Stream.PRIVACY,
)
"""The streams that give each round a JAX key."""


class Cohort(NamedTuple):
    """Who takes part in a cell's round. It has n clients, and the server's root run is one more job."""

    round: Array
    owners: Array
    """(n + 1,): the clients, in the order of the rule's rows, and then `clients.total` for the root run."""
    attacker: Array
    """(n,): each one's number among the malicious clients, or -1 if it does not attack in this round."""
    num_samples: Array
    staleness: Array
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
    def present(self) -> Array:
        """False for the rows that a Poisson sample leaves empty, whose owner is beyond `clients.total`."""
        return self.clients <= self.owners[..., -1:]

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


class Workload:
    """The jobs of cells with one dataset and one size of cohort, on whatever lanes."""

    def __init__(self, cells: Sequence[Settings], dataset: Dataset) -> None:
        distinct = {Draws.key(settings): settings for settings in cells}
        shared = {key: Draws(settings, dataset) for key, settings in distinct.items()}
        self.draws = [shared[Draws.key(settings)] for settings in cells]
        self._alike = not any(settings.starts_apart for settings in cells)
        self.work: dict[int, list[tuple[int, bool]]] = {}
        """By batch size: a cell, and whether its root run or its clients are meant."""
        for cell, settings in enumerate(cells):
            self.work.setdefault(settings.batch_rows, []).append((cell, False))
            if settings.trains_root:
                self.work.setdefault(settings.root_batch_size, []).append((cell, True))

    def capacity(self, work: list[tuple[int, bool]], devices: int, lanes: int) -> Capacity:
        distinct = {(self.draws[cell], root) for cell, root in work}
        most = {(draws, root): draws.most_steps(root) for draws, root in distinct}
        longest = [(cell, steps) for cell, root in work for steps in most[self.draws[cell], root]]
        (cells, lengths), orders = zip(*longest, strict=True), sum(map(sum, most.values()))
        if max(lengths) == 1:
            return Capacity.of_single_steps(list(Counter(cells).values()), orders, devices, lanes, self._alike)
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
                draws = self._draws[cell]
                if (draws, round, root) not in drawn:
                    steps = draws.steps(round, root)
                    drawn[draws, round, root] = steps, sum(map(len, orders)) + np.cumsum(steps) - steps
                    orders += draws.orders(round, root, self._statistics)
                rows = slice(n, None) if root else slice(len(drawn[draws, round, root][0]))
                (cohort.steps[cell, rows], firsts[cell, rows]), given[cell, rows] = drawn[draws, round, root], True
            numbers = np.flatnonzero(given)
            jobs = np.column_stack([numbers, firsts[given], cohort.steps[given], numbers // (n + 1)])
            timetable, slots = capacity.timetable(np.concatenate(orders), jobs)
            places[given] = before + slots
            before += capacity.devices * capacity.slots
            timetables.append(timetable)
        return Plan(cohort, tuple(timetables), places)

    def _cohort(self, rounds: Sequence[int | None]) -> Cohort:
        cohort = blank_cohort(self._cells[0].cohort_size, any(self._with_examples), len(rounds))
        alike = defaultdict(list)
        for cell, (kind, round) in enumerate(zip(self._kinds, rounds, strict=True)):
            if round is not None:
                alike[kind, round].append(cell)
        for (first, round), cells in alike.items():
            settings, draws = self._cells[first], self._draws[first]
            (clients, _, staleness), total = draws.answering(round), settings.clients.total
            rows, cohort.round[cells] = slice(len(clients)), round
            cohort.keys[cells] = np.stack([key_bits(settings.seed, stream, round) for stream in KEYED])
            cohort.owners[cells, :-1], cohort.owners[cells, -1] = total + 1, total
            cohort.owners[cells, rows], cohort.staleness[cells, rows] = clients, staleness
            cohort.num_samples[cells, rows] = draws.sizes[clients]
            cohort.lr_factor[cells] = settings.clients.schedule(round=round, rounds=settings.rounds)
            if not settings.clean and settings.attackers.active(round):
                cohort.attacker[cells, rows] = draws.attacker[clients]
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
        staleness=full(0, np.int32, n),
        steps=full(1, np.int32, n + 1),
        lr_factor=full(1, np.float32),
        keys=full(0, np.uint32, len(KEYED), 2),
        attacker_examples=full(0, np.int32, LOSS_EXAMPLES * sampled),
    )
