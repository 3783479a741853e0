"""Refusing a user's rule or attack that remembers on an object of its own, and not in its `state`.

fljax cannot restart, store or batch such a memory. Trial calls and attackers' probes would enter it, it would pass from
one cell to the next, and in a traced function it would stay as it was at tracing.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from fljax.aggregators import fedavg, host
from fljax.aggregators.host import Hostable
from fljax.engine.options import map_components
from fljax.engine.rehearsal import rehearse, traceable_options
from fljax.inputs import Input
from fljax.registry import Configured
from fljax.study.cells import Cell
from fljax.study.data_checks import abstract_task
from fljax.study.identity import TRACED, Fingerprint
from fljax.tree import PyTree


def check_memory(cells: Sequence[Cell]) -> None:
    """Try each of the user's rules and attacks once, in the first cell that has it, before anything else calls it."""
    first = {part.component: (part, cell) for cell in reversed(cells) for part in _parts(cell)}
    for part, cell in first.values():
        try:
            remembers = not part.component.builtin and _remembers(part, cell)
        except host.LostState:
            raise
        except Exception:  # the other checks name bad input, and a fault in the function fails its own cells
            continue
        if remembers:
            raise host.LostState(
                f"{part.component} changes an object of yours from call to call, and that state would pass into other "
                "cells. Take `state`, return it with the result, and declare `init=` to make the first; for random "
                "numbers, take `key`. A rule with host=True may be a class instead, whose object fljax keeps."
            )


def _parts(cell: Cell) -> list[Configured[PyTree]]:
    settings = cell.settings
    rule = [] if settings.defence.rule.component.prepare else [settings.defence.rule]  # it cannot be called yet
    attacks = (part for attack in settings.attacks for part in attack.parts)
    return [*rule, *settings.defence.pre, *attacks, settings.clients.algorithm, *settings.clients.send]


def _trace(part: Configured[Hostable], cell: Cell, anew: bool) -> list[host.Trial]:
    """Trace the component, or `anew` a copy that JAX has not seen. Returns its trial calls, if it runs on the host."""
    settings, task = cell.settings, abstract_task(cell)
    fresh: Configured[PyTree] = Configured(copy.copy(part.component), part.options) if anew else part
    if part.component.kind != "attack":
        settings = settings.with_attacks()
    elif Input.DEFENCE not in settings.attack_needs:
        settings = settings.under()
    if settings.defence.rule.component.prepare:
        settings = settings.under(replace(settings.defence, rule=Configured(fedavg)))
    settings = map_components(lambda _, own: fresh if own.component is part.component else own, settings)
    with host.trials() as trials:
        rehearse(task, settings, traceable_options(task, settings))
    return [trial for owner, trial in trials if owner is fresh.component]


def _remembers(part: Configured[Hostable], cell: Cell) -> bool:
    """Scratch space, such as an estimator that is fitted anew in each call, changes too, but decides nothing."""

    def held() -> Fingerprint:
        return Fingerprint((part.component, dict(part.options)))

    before, trials, after = held(), _trace(part, cell, anew=bool(getattr(part.component, "host", None))), held()
    if trials:
        first, once, _, other, again = trials[-1](0), held(), trials[-1](1), held(), trials[-1](0)
        same = jax.tree.all(jax.tree.map(functools.partial(np.allclose, equal_nan=True), first, again))
        return held().digest != once.digest or (not same and bool(other.opaque or other.digest != once.digest))
    if after.digest != before.digest and not after.opaque:
        _trace(part, cell, anew=True)
        return held().digest != after.digest
    return after.opaque == TRACED
