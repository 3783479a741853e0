"""How many lanes a round's clients keep busy. With a lane for each client, all would wait for the longest."""

from collections.abc import Sequence

from fljax.data import Dataset
from fljax.engine.planning.plan import Workload
from fljax.engine.planning.timetable import BUSY
from fljax.engine.settings import Settings

ROUNDS, GROUPS = 64, 4
"""The rounds that are sampled, and the most groups of cells that they are spread over.

They are the first rounds, however many a cell has, so that raising `rounds` changes no lanes.
"""


class Occupancy:
    """The clients' lengths in a sample of rounds, for cells of one task that train `together` at a time."""

    def __init__(self, cells: Sequence[Settings], together: int, dataset: Dataset, devices: int) -> None:
        starts = range(0, len(cells), together)
        starts = starts[:: -(-len(starts) // GROUPS)]
        workloads = [Workload(cells[start : start + together], dataset) for start in starts]
        # A user's sampler may know no round after the last.
        known = min(ROUNDS if cell.clients.sampler.component.builtin else cell.rounds for cell in cells)
        rounds = range(1, min(ROUNDS // len(workloads), known) + 1)
        self._devices = devices
        self._samples = [
            (workload, work, [workload.jobs(work, round) for round in rounds])
            for workload in workloads
            for work in workload.work.values()
        ]
        self._working = sum(int(lengths.sum()) for *_, jobs in self._samples for lengths, _ in jobs)

    def share(self, lanes: int) -> float:
        """The share of lane-steps in which a lane trains a client."""
        taken = 0
        for workload, work, jobs in self._samples:
            capacity = workload.capacity(work, self._devices, lanes)
            taken += capacity.lanes * sum(
                (capacity.place(lengths, cells)[1] + lengths).max(initial=0) for lengths, cells in jobs
            )
        return self._working / taken

    def most_lanes(self, limit: int) -> int:
        """The most lanes, up to the limit, that stay `BUSY`; or else one on each device."""
        # No round ends before its longest client, which rules out most numbers without packing them.
        longest = sum(
            int(lengths.max(initial=0))
            for _, work, jobs in self._samples
            for lengths, _ in jobs
            if not all(root for _, root in work)
        )
        lanes = min(limit, int(self._working / (BUSY * longest))) // self._devices
        while lanes > 1 and self.share(lanes * self._devices) < BUSY:
            lanes -= 1 + lanes // 64
        return max(lanes, 1) * self._devices
