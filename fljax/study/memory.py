"""Refusing a user's rule or attack that remembers on an object of its own, and not in its `state`.

fljax cannot restart, store or batch such a memory. Trial calls and attackers' probes would enter it, it would pass from
one cell to the next, and in a traced function it would stay as it was at tracing.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from fljax.aggregators import fedavg, host
from fljax.aggregators.defence import Defence
from fljax.engine.parties import map_components
from fljax.engine.rehearsal import rehearse, traceable_options
from fljax.errors import InputError
from fljax.inputs import Input
from fljax.registry import Component, Configured
from fljax.study.cells import Cell
from fljax.study.data_checks import abstract_task, bad_input_only
from fljax.study.identity import TRACED, Fingerprint
from fljax.tree import PyTree


def check_memory(cells: Sequence[Cell]) -> None:
    """Try each of the user's rules and attacks once, in the first cell that has it."""
    first = {part.component: (part, cell) for cell in reversed(cells) for part in _parts(cell)}
    for part, cell in first.values():
        if not part.component.builtin:
            with bad_input_only():
                _refuse_memory(part, cell)


def _parts(cell: Cell) -> list[Configured[PyTree]]:
    settings = cell.settings
    rule = [] if settings.defence.rule.component.prepare else [settings.defence.rule]  # it cannot be called yet
    attacks = settings.data_attack, *settings.training, settings.update_attack
    return [*rule, *settings.defence.pre, *filter(None, attacks)]


def _trace(part: Configured[Component], cell: Cell) -> list[host.Trial]:
    """Trace a copy of the component, so that JAX calls it anew. Returns its trial calls, if it runs on the host."""
    settings, task, fresh = cell.settings, abstract_task(cell), Configured(copy.copy(part.component), part.options)
    if part.component.kind != "attack":
        settings = settings.model_copy(update={"data_attack": None, "training": (), "update_attack": None})
    elif not (settings.update_attack and Input.DEFENCE in settings.update_attack.needs):
        settings = settings.model_copy(update={"defence": Defence(Configured(fedavg))})
    if settings.defence.rule.component.prepare:
        settings = settings.model_copy(update={"defence": replace(settings.defence, rule=Configured(fedavg))})
    settings = map_components(lambda _, own: fresh if own.component is part.component else own, settings)
    with host.trials() as trials:
        rehearse(task, settings, traceable_options(task, settings))
    return [trial for owner, trial in trials if owner is fresh.component]


def _refuse_memory(part: Configured[Component], cell: Cell) -> None:
    """Scratch space, such as an estimator that is fitted anew in each call, changes too, but decides nothing."""

    def held() -> Fingerprint:
        return Fingerprint((part.component, dict(part.options)))

    before, trials, after = held(), _trace(part, cell), held()
    if trials and (after.opaque or after.digest != before.digest):
        first, once, _, again = trials[-1](0), held(), trials[-1](1), trials[-1](0)
        same = jax.tree.map(lambda a, b: np.allclose(a, b, equal_nan=True), first, again)
        remembers = not jax.tree.all(same) or held().digest != once.digest
    elif after.digest != before.digest or after.opaque == TRACED:
        _trace(part, cell)
        remembers = after.opaque == TRACED or held().digest != after.digest
    else:
        remembers = False
    if remembers:
        raise InputError(
            f"{part.component} changes an object of yours from call to call, and that state would pass into other "
            "cells. Take `state`, return it with the result, and declare `init=` to make the first; for random "
            "numbers, take `key`."
        )
