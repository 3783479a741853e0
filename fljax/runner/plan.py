"""What a study will do, worked out without training."""

from collections import defaultdict
from collections.abc import Iterable

from fljax.engine.population import share_of_rounds_over
from fljax.engine.task import flat_network
from fljax.study.cells import Cell
from fljax.study.checks import check_study
from fljax.study.execution import allocate, describe_devices
from fljax.study.study import Study


def by_task(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Cells in the groups that share one compiled training step, and so can train together."""
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.source, cell.network, cell.augmentation, cell.settings.clients.batch_size].append(cell)
    return list(groups.values())


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _compilations(tasks: list[list[Cell]]) -> str:
    steps, rules, attacks = set(), set(), set()
    for cell in (cell for cells in tasks for cell in cells):
        settings, network = cell.settings, cell.network
        clients, attack = settings.clients, settings.update_attack
        algorithm = clients.algorithm()
        extras = bool(algorithm.proximal), algorithm.corrected, settings.masked
        steps.add((network, clients.batch_size, extras))
        if "root_update" in settings.defence.needs:
            steps.add((network, settings.server.root_batch_size or clients.batch_size, extras))
        shape = network, settings.server.buffers, clients.per_round
        rule = *shape, settings.defence, settings.f, clients.total
        rules.add(rule)
        if attack:
            attacks.add((attack, rule if "defence" in attack.needs else shape))
    counts = (
        _count(len(steps), "training step"),
        _count(len(rules), "aggregator"),
        _count(len(attacks), "update attack"),
    )
    return f"Compilations: {', '.join(counts)}"


def _exposure(cells: list[Cell]) -> list[str]:
    shares = defaultdict(set)
    for settings in (cell.settings for cell in cells if not cell.settings.clean):
        clients = settings.clients
        who = f"{settings.num_malicious} of {clients.total} malicious, {clients.per_round} a round"
        key = f"f = {settings.assumed_f}, {who}, {settings.attackers.sampling} sampling"
        shares[key].add(share_of_rounds_over(settings, settings.assumed_f))
    return [
        f"Rounds with more than f attackers: {', '.join(f'{share:.1%}' for share in sorted(own))} ({key})"
        for key, own in shares.items()
    ]


def describe_plan(study: Study) -> tuple[list[str], list[dict[str, str]]]:
    """Validate every cell. Returns lines of text, and a row for each task."""
    check_study(study, load=False)
    tasks, rows, lines = by_task(study.cells), [], []
    for cells in tasks:
        allocation = allocate(study.execution, cells)
        rows.append(
            {
                "dataset": cells[0].labels["dataset"],
                "model": cells[0].labels["model"],
                "parameters": f"{flat_network(cells[0].network).params.size:,}",
                "cells": str(len(cells)),
                "at once": str(allocation.cells),
                "lanes": str(allocation.lanes),
                "memory": f"{allocation.bytes / 1e9:.2f} GB",
            }
        )
        if allocation.bytes > allocation.available:
            lines.append(
                f"{rows[-1]['model']} on {rows[-1]['dataset']} may not fit in {allocation.available / 1e9:.2f} GB of "
                "device memory. Lower clients.batch_size, clients.per_round or execution.lanes."
            )
    rounds = sum(cell.settings.rounds for cell in study.cells)
    summary = f"{study.name}: {_count(len(study.cells), 'cell')}, {rounds:,} rounds in all, on {describe_devices()}"
    return [summary, _compilations(tasks), *_exposure(study.cells), *lines], rows
