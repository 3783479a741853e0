"""What makes a cell impossible or meaningless once its dataset is known, found before anything trains."""

import re
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from fljax.aggregators import fedavg
from fljax.aggregators.requires import TooManyAttackers
from fljax.columns import TAKEN
from fljax.engine.rehearsal import rehearse, traceable_options
from fljax.engine.task import flat_network
from fljax.errors import InputError, explain
from fljax.files import fingerprint
from fljax.inputs import Input
from fljax.registry import Configured
from fljax.study.cells import Cell
from fljax.study.data_checks import (
    abstract_task,
    bad_input_only,
    check_data_attack,
    check_partition,
    check_rounds,
    check_sizes,
    check_trigger,
)
from fljax.study.entries import under
from fljax.study.memory import check_memory
from fljax.study.privacy_checks import check_privacy
from fljax.study.seen import check_unseen
from fljax.study.setting_checks import check_personal, check_regression, check_topology
from fljax.study.start import ModelFile
from fljax.study.study import Study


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
    if settings.num_malicious < len(settings.attacks):
        raise InputError(f"{name} has {len(settings.attacks)} groups, but too few attackers, since {share}. Raise it.")
    if attackers.start > settings.rounds:
        raise InputError(f"{name} would start in round {attackers.start} of {settings.rounds}. Lower attackers.start.")


def _defence(cell: Cell) -> None:
    if (settings := cell.settings).topology:  # its neighbourhoods have been checked
        return
    rows = flat_network(cell.network).shared(settings.server.buffers).stacked(settings.cohort_size)
    if settings.defence.flat or not settings.defence.pre:
        rows = jax.ShapeDtypeStruct((settings.cohort_size, 8), jnp.float32)
    count = settings.cohort_size
    try:
        with bad_input_only():
            count = settings.defence.check(rows, settings.f, settings.clients.total, settings.rounds)
    except TooManyAttackers as error:
        less = ", less those who drop out" * bool(settings.dropped)
        raise InputError(f"{error} Set server.f, or give the rule its own f; n is clients.per_round{less}.") from None
    if preparation := settings.defence.rule.component.prepare:
        preparation.check(cell.outline, count, settings.defence.rule.value)


def _inspection(cell: Cell) -> None:
    """What a rule asks of the model and of the anchor set shows only when it is traced."""
    if Input.INSPECTOR in cell.settings.defence.needs:
        alone = cell.settings.with_attacks()
        task = abstract_task(cell)
        with bad_input_only():
            rehearse(task, alone, traceable_options(task, alone))


def _metrics(cell: Cell) -> None:
    names = [metric.component.name for metric in cell.settings.metrics]
    for metric in (metric.component for metric in cell.settings.metrics):
        if names.count(metric.name) > 1:
            raise InputError(f"{metric} is listed twice, but has one column. To compare its options, use a matrix.")
        if not metric.builtin and (metric.name in TAKEN or not re.fullmatch(r"(?!val_|class_|asr_)\w+", metric.name)):
            raise InputError(f"{metric} needs another `name`: one word that is no other column's.")


def _tunable(cell: Cell) -> None:
    if cell.tuned and not cell.settings.clients.holdout and cell.source.loaded and cell.source.dataset.x_val is None:
        raise InputError(
            f"clients.holdout is 0 and {cell.labels['dataset']} has no validation set, so there is nothing to choose "
            "by. Raise clients.holdout."
        )


def _start(cell: Cell) -> None:
    if isinstance(cell.start, ModelFile):
        cell.start.check(cell.network, cell.source.dataset if cell.source.loaded else None)


def _users_functions(cell: Cell) -> None:
    settings, task = cell.settings, abstract_task(cell)
    if settings.defence.rule.component.prepare:  # it cannot be called yet
        settings = settings.under(replace(settings.defence, rule=Configured(fedavg)))
    try:
        rehearse(task, settings, traceable_options(task, settings))
    except InputError:
        raise
    except Exception as error:  # from a user's rule or attack
        raise InputError(f"{cell.labels['aggregator']} under {cell.labels['attack']} {explain(error)}") from error


def _update_attack(cell: Cell) -> None:
    attack, n = cell.settings.attack.update, cell.settings.cohort_size
    if attack is None or not attack.component.flat or Input.DEFENCE in attack.needs:
        return
    with bad_input_only():
        jax.eval_shape(lambda: attack(jnp.zeros((n, 8)), malicious=jnp.ones(n, bool), key=jax.random.key(0)))


Check = tuple[str, Callable[[Cell], object], tuple[str, ...]]

_CHECKS: list[Check] = [
    ("dataset", lambda cell: cell.source.info, ("dataset",)),
    ("model", lambda cell: cell.network, ("dataset", "model", "precision")),
    ("start_from", _start, ("start_from", "dataset", "model")),
    ("dataset", check_regression, ("dataset", "aggregator", "attack", "clients", "metrics", "eval")),
    (
        "topology",
        check_topology,
        ("topology", "aggregator", "attack", "attackers", "clients", "server", "privacy", "seed", "model"),
    ),
    ("clients", check_personal, ("clients", "eval", "aggregator", "attack", "dataset", "model")),
    ("server", check_sizes, ("dataset", "server", "aggregator", "clients")),
    (
        "privacy",
        check_privacy,
        (
            "privacy",
            "aggregator",
            "attack",
            "attackers",
            "dataset",
            "model",
            "partition",
            "clients",
            "server",
            "start_from",
            "rounds",
        ),
    ),
    ("tune", _tunable, ("dataset", "clients")),
    ("attackers", _attackers, ("attack", "attackers", "clients", "rounds")),
    ("partition", check_partition, ("dataset", "model", "partition", "clients", "attackers", "server")),
    ("clients", check_rounds, ("dataset", "partition", "clients", "rounds", "seed")),
    ("metrics", _metrics, ("metrics",)),
    ("start_from", check_unseen, ("start_from", "dataset", "partition", "clients", "server", "seed")),
    ("aggregator", _defence, ("topology", "aggregator", "clients", "server", "dataset", "model", "rounds")),
    ("aggregator", _inspection, ("aggregator", "server", "dataset", "model")),
    ("attack", check_data_attack, ("attack", "dataset", "model", "clients")),
    ("attack", check_trigger, ("attack", "dataset", "model")),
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
    users: list[Check] = [
        (
            "matrix",
            _users_functions,
            ("aggregator", "attack", "dataset", "model", "clients", "server", "metrics", "topology"),
        )
    ]
    with under(study.origin):
        if load:
            with under("dataset"):
                _load(study)
        check_memory(study.cells)
        for blame, check, depends in _CHECKS + users * rehearse_users:
            distinct = {repr([cell.described[key] for key in depends]): cell for cell in reversed(study.cells)}
            with under(blame):
                for cell in reversed(distinct.values()):
                    for part in cell.by_group() if blame == "attack" else [cell]:
                        check(part)
        if len({cell.source.info.regression for cell in study.cells}) > 1:
            raise InputError("dataset: a study's tables have one main metric, so regression needs a study of its own.")
        if load:
            _distinct(study)


def _distinct(study: Study) -> None:
    if len({cell.id for cell in study.cells}) < len(study.cells):
        raise InputError(
            "clients.last_batch: `auto` is `full` for a model with batch-norm and `short` for any other, so two cells "
            "are the same. Compare `full` and `short`."
        )


def _load(study: Study) -> None:
    owners: dict[str, Cell] = {}
    for cell in study.cells:
        name = fingerprint([cell.identity, cell.source.dataset.digest, cell.augmentation])
        if (other := owners.setdefault(name, cell)) is not cell:
            names = f"{other.labels['dataset']} and {cell.labels['dataset']}"
            raise InputError(f"{names} hold the same data. Remove one from the matrix.")
