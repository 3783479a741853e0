"""What makes a cell impossible or meaningless once its dataset is known, found before anything trains."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fljax
from fljax.aggregators import fedavg
from fljax.aggregators.requires import TooManyAttackers
from fljax.engine.evaluation import Splits, triggered
from fljax.engine.parties import Parties
from fljax.engine.planning.population import EVALUATION_SHARE, Population
from fljax.engine.rehearsal import rehearse, rehearse_poisoning, traceable_options
from fljax.engine.task import Pixels, Task, flat_network
from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.inputs import Input
from fljax.registry import Configured
from fljax.study.cells import Cell
from fljax.study.entries import under
from fljax.study.study import Study
from fljax.tree import PyTree

FEW_EXAMPLES = 2
FAINT = 0.02
"""A trigger that moves no pixel of an image by more than this share of the range is as good as absent from it."""
TRIGGER_SAMPLE = 256


@contextlib.contextmanager
def _bad_input_only() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception:  # from a user's rule or attack, which fails its own cells when they run, and stops no others
        return


def _task(cell: Cell) -> Task:
    return Task.abstract(cell.source.info, cell.network, cell.augmentation)


def _sizes(cell: Cell) -> None:
    server, needs, total = cell.settings.server, cell.settings.defence.needs, cell.source.info.num_train
    if server.root_size + server.anchor_size >= total:
        raise InputError(
            f"root_size {server.root_size} and anchor_size {server.anchor_size} leave the clients none of "
            f"{cell.labels['dataset']}'s {total:,} training examples. Lower server.root_size and server.anchor_size."
        )
    if Input.ROOT_UPDATE in needs and not server.root_size:
        raise InputError(f"{cell.labels['aggregator']} needs a root update. Set server.root_size above 0.")
    if needs & {Input.EVIDENCE, Input.REPORTED_EVIDENCE} and not server.anchor_size:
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
        sizes = np.array([len(own) for own in Population.draw(settings, cell.source.dataset).train])
    else:
        labels = np.arange(info.num_train - settings.server.root_size - settings.server.anchor_size) % info.num_classes
        rng = np.random.default_rng(0)
        shares = settings.partition(labels, num_clients=settings.clients.total, rng=rng, client_ids=None)
        sizes = np.array([len(share) - max(1, round(EVALUATION_SHARE * len(share))) for share in shares])
    if (starved := np.sum(sizes <= FEW_EXAMPLES)) > len(sizes) / 10:
        warnings.warn(
            f"{'' if cell.source.loaded else 'About '}{starved} of {len(sizes)} clients train on one or two examples "
            f"of {cell.labels['dataset']}, so their updates are mostly noise. Make the partition more even (a higher "
            "alpha), or lower clients.total.",
            stacklevel=2,
        )


def _defence(cell: Cell) -> None:
    settings = cell.settings
    rows = flat_network(cell.network).shared(settings.server.buffers).stacked(settings.clients.per_round)
    if settings.defence.flat or not settings.defence.pre:
        rows = jax.ShapeDtypeStruct((settings.clients.per_round, 8), jnp.float32)
    count = settings.clients.per_round
    try:
        with _bad_input_only():
            count = settings.defence.check(rows, settings.f, settings.clients.total)
    except TooManyAttackers as error:
        raise InputError(f"{error} Set server.f, or give the rule its own f; n is clients.per_round.") from None
    if preparation := settings.defence.rule.component.prepare:
        preparation.check(cell.outline, count, settings.defence.rule.value)


def _data_attack(cell: Cell) -> None:
    settings, attack, info = cell.settings, cell.settings.data_attack, cell.source.info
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
    task = _task(cell)
    with _bad_input_only():
        options = traceable_options(task, settings)
        rehearse_poisoning(task, Parties.of(settings, options, task, Splits.blank(settings, info.num_train)), settings)


def _trigger(cell: Cell) -> None:
    """A trigger that changes nothing would read as a backdoor that the defence has stopped."""
    attack = cell.settings.data_attack
    if not (attack and cell.settings.backdoor and cell.source.loaded):
        return
    data = cell.source.dataset
    images = data.x_test[:: -(-len(data.x_test) // TRIGGER_SAMPLE)]
    arrays: list[PyTree] = [None, None, images, None, Pixels(data.mean, data.std)]
    sample = Task(*arrays, flat_network(cell.network), data.num_classes)  # type: ignore[arg-type, call-arg]
    change = np.ones(1)
    with _bad_input_only():
        stamped = np.asarray(triggered(sample, attack, np.arange(len(images), dtype=np.int32)))
        change = np.abs(stamped - images / 255).reshape(len(images), -1).max(axis=1)
    if (unchanged := np.mean(change <= FAINT)) >= 0.25:
        problem = (
            f"{cell.labels['attack']}'s trigger leaves {unchanged:.0%} of {cell.labels['dataset']}'s test images as "
            "good as unchanged, so a low ASR would not mean that the backdoor was stopped. Give it a colour that "
            "stands out from them, as with `patch_value: 0` on white."
        )
        if attack.component.builtin and change.max() < 0.5 / 255:
            raise InputError(problem)
        warnings.warn(problem, stacklevel=2)


def _users_functions(cell: Cell) -> None:
    settings, task = cell.settings, _task(cell)
    if settings.defence.rule.component.prepare:  # it cannot be called yet
        settings = settings.model_copy(update={"defence": replace(settings.defence, rule=Configured(fedavg))})
    try:
        rehearse(task, settings, traceable_options(task, settings))
    except InputError:
        raise
    except Exception as error:  # from a user's rule or attack
        raise InputError(f"{cell.labels['aggregator']} under {cell.labels['attack']} {_failure(error)}") from error


def _failure(error: Exception) -> str:
    libraries = tuple(str(Path(module.__file__ or "").parent) + os.sep for module in (fljax, jax, np))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    where = f" in {own[-1].name} ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"fails{where}: {type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"


def _update_attack(cell: Cell) -> None:
    attack, n = cell.settings.update_attack, cell.settings.clients.per_round
    if attack is None or not attack.component.flat or Input.DEFENCE in attack.needs:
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
    ("attack", _trigger, ("attack", "dataset")),
    ("attack", _update_attack, ("attack", "clients")),
]
"""The key to blame, the check, and the settings that it depends on."""


def check_study(study: Study, load: bool, rehearse_users: bool = False) -> None:
    """Refuse a study with a cell that cannot run.

    Args:
        study: The study.
        load: Check against the real data, and not its description.
        rehearse_users: Also refuse a user's rule or attack that raises. A run only fails that function's own cells.
    """
    users: list[Check] = [("matrix", _users_functions, ("aggregator", "attack", "dataset", "model", "clients"))]
    with under(study.origin):
        if load:
            with under("dataset"):
                _load(study)
        for blame, check, depends in _CHECKS + users * rehearse_users:
            distinct = {repr([cell.described[key] for key in depends]): cell for cell in reversed(study.cells)}
            with under(blame):
                for cell in reversed(distinct.values()):
                    check(cell)


def _load(study: Study) -> None:
    owners: dict[str, Cell] = {}
    for cell in study.cells:
        name = fingerprint([cell.identity, cell.source.dataset.digest, cell.augmentation])
        if (other := owners.setdefault(name, cell)) is not cell:
            names = f"{other.labels['dataset']} and {cell.labels['dataset']}"
            raise InputError(f"{names} hold the same data. Remove one from the matrix.")
