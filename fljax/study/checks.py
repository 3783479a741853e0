"""What makes a cell impossible or meaningless once its dataset is known, found before anything trains."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.engine.population import Population
from fljax.engine.step import Batch, poison_batch
from fljax.engine.task import Pixels, flat_network
from fljax.errors import InputError
from fljax.runner import learned
from fljax.study.cells import Cell
from fljax.study.entries import under
from fljax.study.study import Study


@contextlib.contextmanager
def _bad_input_only() -> Iterator[None]:
    """Any other fault in a user's function fails its own cells when they run, and stops no others."""
    try:
        yield
    except InputError:
        raise
    except Exception:
        return


def _sizes(cell: Cell) -> None:
    server, needs, total = cell.settings.server, cell.settings.defence.needs, cell.source.info.num_train
    if server.root_size + server.anchor_size >= total:
        raise InputError(
            f"root_size {server.root_size} and anchor_size {server.anchor_size} leave the clients none of "
            f"{cell.labels['dataset']}'s {total:,} training examples. Lower server.root_size and server.anchor_size."
        )
    if "root_update" in needs and not server.root_size:
        raise InputError(f"{cell.labels['aggregator']} needs a root update. Set server.root_size above 0.")
    if needs & {"evidence", "reported_evidence"} and not server.anchor_size:
        raise InputError(f"{cell.labels['aggregator']} needs an anchor set. Set server.anchor_size above 0.")


def _attackers(cell: Cell) -> None:
    settings, name = cell.settings, cell.labels["attack"]
    clients, attackers = settings.clients, settings.attackers
    key = "attackers.fraction" if attackers.count is None else "attackers.count"
    share = f"{key} is {attackers.fraction if attackers.count is None else attackers.count}"
    if settings.clean:
        return
    if not settings.num_malicious:
        raise InputError(f"{name} has no attacker among the {clients.total} clients, since {share}. Raise it.")
    if attackers.sampling == "fixed" and not settings.malicious_per_round:
        raise InputError(
            f"{name} has no attacker among a round's {clients.per_round} clients, since {share}. "
            "Raise it, or set attackers.sampling to random."
        )
    if attackers.start > settings.rounds:
        raise InputError(f"{name} would start in round {attackers.start} of {settings.rounds}. Lower attackers.start.")


def _partition(cell: Cell) -> None:
    settings, info = cell.settings, cell.source.info
    if cell.source.loaded:
        Population.draw(settings, cell.source.dataset)
    else:
        labels = np.arange(info.num_train - settings.server.root_size - settings.server.anchor_size) % info.num_classes
        settings.partition(labels, num_clients=settings.clients.total, rng=np.random.default_rng(0), client_ids=None)


def _defence(cell: Cell) -> None:
    settings = cell.settings
    rows = flat_network(cell.network).shared(settings.server.buffers).stacked(settings.clients.per_round)
    if settings.defence.flat or not settings.defence.pre:
        rows = jax.ShapeDtypeStruct((settings.clients.per_round, 8), jnp.float32)
    count = settings.clients.per_round
    try:
        with _bad_input_only():
            count = settings.defence.check(rows, settings.f, settings.clients.total)
    except InputError as error:
        remedy = " Set server.f, or give the rule its own f; n is clients.per_round." if "legal" in str(error) else ""
        raise InputError(f"{error}{remedy}") from None
    learned.check(cell, count)


def _data_attack(cell: Cell) -> None:
    attack, info, size = cell.settings.data_attack, cell.source.info, cell.settings.clients.batch_size
    if attack is None:
        return
    for option in ("target_label", "source_label"):
        value = attack.value(option)
        used = option in attack.options or (option == "target_label" and cell.settings.backdoor)
        if used and isinstance(value, int) and not 0 <= value < info.num_classes:
            raise InputError(
                f"{attack.component}: {option} is {value}, but the labels of {cell.labels['dataset']} run from 0 to "
                f"{info.num_classes - 1}."
            )

    def trace() -> Any:
        pixels = Pixels(jnp.zeros(info.image_shape[2]), jnp.ones(info.image_shape[2]))
        batch = Batch(jnp.zeros((size, *info.image_shape)), jnp.zeros(size, int), jnp.int32(1), jnp.zeros(2, "uint32"))
        return poison_batch(attack, info.num_classes, pixels, batch, jnp.ones(3, int))

    with _bad_input_only():
        jax.eval_shape(trace)


def _update_attack(cell: Cell) -> None:
    attack, n = cell.settings.update_attack, cell.settings.clients.per_round
    if attack is None or not attack.component.flat or "defence" in attack.needs:
        return
    with _bad_input_only():
        jax.eval_shape(lambda: attack(jnp.zeros((n, 8)), malicious=jnp.ones(n, bool), key=jax.random.key(0)))


Check = tuple[str, Callable[[Cell], object], tuple[str, ...]]

_CHECKS: list[Check] = [
    ("dataset", lambda cell: cell.source.info, ("dataset",)),
    ("model", lambda cell: cell.network, ("dataset", "model", "precision")),
    ("server", _sizes, ("dataset", "server", "aggregator")),
    ("attackers", _attackers, ("attack", "attackers", "clients", "rounds")),
    ("partition", _partition, ("dataset", "partition", "clients", "server")),
    ("aggregator", _defence, ("aggregator", "clients", "server", "dataset", "model")),
    ("attack", _data_attack, ("attack", "dataset", "clients")),
    ("attack", _update_attack, ("attack", "clients")),
]
"""The key to blame, the check, and the settings that it depends on."""


def check_study(study: Study, load: bool) -> None:
    """Refuse a study with a cell that cannot run. With `load`, against the real data and not its description."""
    with under(study.origin):
        if load:
            with under("dataset"):
                _load(study)
        for blame, check, depends in _CHECKS:
            distinct = {repr([cell.described[key] for key in depends]): cell for cell in reversed(study.cells)}
            with under(blame):
                for cell in reversed(distinct.values()):
                    check(cell)
    if any("unversioned" in str(cell.identity) for cell in study.cells) and load:
        warnings.warn(
            "Cells of live functions and modules are trained again in each run, unless given a version=.", stacklevel=2
        )


def _load(study: Study) -> None:
    owners: dict[str, Cell] = {}
    for cell in study.cells:
        if (other := owners.setdefault(cell.id, cell)) is not cell:
            names = f"{other.labels['dataset']} and {cell.labels['dataset']}"
            raise InputError(f"{names} hold the same data. Remove one from the matrix.")
