"""The files of a cell that has ended."""

from collections.abc import Iterator, Sequence

import numpy as np

from fljax.engine import checkpoint
from fljax.engine.federation import Federation
from fljax.engine.planning.accounting import Ledger
from fljax.engine.planning.population import Population
from fljax.engine.round import State
from fljax.engine.stages.trigger import learned_states
from fljax.engine.task import flat_network
from fljax.results import store
from fljax.results.attempt import Content
from fljax.results.history import Record, number_table
from fljax.runner.lockstep import Trajectory
from fljax.study.cells import Cell
from fljax.study.execution import Execution
from fljax.study.seen import trained_on

SHOWN = 6
"""Test inputs that are stored with and without a backdoor's trigger."""


def clients_table(cell: Cell) -> str:
    """Who the clients are: whether each is malicious, and its training examples by class."""
    population = Population.draw(cell.settings, cell.source.dataset)
    malicious = np.isin(np.arange(len(population.train)), [] if cell.settings.clean else population.malicious)
    mix = population.class_mix(cell.source.dataset)
    header = ["client", "malicious", *(f"class_{label}" for label in range(mix.shape[1]))]
    return number_table(header, np.column_stack([np.arange(len(malicious)), malicious, mix]).tolist())


def spending(cell: Cell) -> dict[int, Record]:
    """By evaluated round, the privacy and the bytes that a cell has spent by then."""
    settings = cell.settings
    if settings.privacy.level == "none" and not settings.clients.send:
        return {}
    ledger = Ledger(settings, cell.source.dataset)
    spent: dict[str, Sequence[float]] = {}
    rounds = [*range(settings.eval.every, settings.rounds, settings.eval.every), settings.rounds]
    if settings.privacy.level != "none":
        noise = ledger.noise()
        spent |= {"epsilon": ledger.epsilons(rounds, noise), "noise_multiplier": [noise] * len(rounds)}
        spent |= {"delta": [settings.privacy.delta] * len(rounds)}
    if settings.clients.send:
        spent["bytes_sent"] = ledger.bytes_sent(rounds, flat_network(cell.network))
    return {round: {name: values[place] for name, values in spent.items()} for place, round in enumerate(rounds)}


def with_spending(cell: Cell, history: Sequence[Record]) -> list[Record]:
    spent = spending(cell)
    return [record | spent.get(record["round"], {}) for record in history]


def model_arrays(federation: Federation, state: State) -> checkpoint.Arrays:
    return checkpoint.by_name(federation.task.net.whole.unflatten_on_host(np.asarray(state.model)))


def final_files(
    cell: Cell, trajectory: Trajectory, state: State, execution: Execution
) -> Iterator[tuple[str, Content]]:
    """Those of a done cell, by name."""
    assert trajectory.final is not None
    dataset, federation = cell.source.dataset, trajectory.federation
    for name, header, shares in (
        (store.RECALL, ("label", "recall"), trajectory.final.get("recall")),
        (store.CLIENT_ACCURACY, ("client", "accuracy"), trajectory.final.get("client_accuracy")),
    ):
        if shares:
            yield name, number_table(header, enumerate(round(share, 6) for share in shares))
    yield store.MODEL, (model_arrays(federation, state), dataset.notes() | trained_on(cell))
    if cell.settings.backdoor:
        pair = (dataset.show(np.asarray(part)) for part in federation.triggered(state, SHOWN))
        shown: Record = dict(zip(("clean", "stamped"), pair, strict=True))
        yield store.TRIGGER, ({}, shown) if isinstance(shown["clean"], list) else (shown, None)
    if learned := learned_states(state):
        yield store.LEARNED, (checkpoint.by_name(learned), None)
    # With this and the final model, a cell of more rounds goes on from here.
    rest = {name: array for name, array in checkpoint.to_arrays(state).items() if name != checkpoint.MODEL}
    if execution.keeps(sum(array.nbytes for array in rest.values())):
        yield store.STATE, (rest, trajectory.history)
