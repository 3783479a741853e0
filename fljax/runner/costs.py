"""A cell's work, roughly, for estimates of time. The unit is a byte of activations in a training step."""

from fljax.engine.task import flat_network
from fljax.inputs import Input
from fljax.study.cells import Cell

PER_WEIGHT, PER_STEP = 36, 375_000
"""What a step costs beside its activations. They are fitted to the leaderboard's three small tasks on a CPU."""
PROBES, PER_PROBE = 20, 20 * PER_STEP
"""How often an attack tries the defence in a round, and what a try costs beside its rows."""


def round_cost(cell: Cell) -> float:
    clients, weights = cell.settings.clients, PER_WEIGHT * flat_network(cell.network).params.size
    examples = cell.source.info.num_train / clients.total * (1 - clients.holdout) * clients.epochs
    steps = clients.steps or clients.algorithm.component.one_batch or examples / clients.batch_size
    step = cell.settings.batch_rows * cell.network.activation_bytes(1) + weights + PER_STEP
    probes = PROBES if Input.DEFENCE in cell.settings.attack_needs else 0
    return clients.per_round * steps * step + probes * (clients.per_round * weights + PER_PROBE)


def cell_cost(cell: Cell) -> float:
    return round_cost(cell) * cell.settings.rounds
