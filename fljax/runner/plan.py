"""What a study will do, and how long it will take."""

import time
from collections import defaultdict
from datetime import timedelta

import jax

from fljax.backend import describe_devices
from fljax.engine.chain import first_state
from fljax.engine.federation import federate
from fljax.engine.options import float_options, structure
from fljax.engine.planning.population import share_of_rounds_over
from fljax.engine.rehearsal import blank_setup, traceable_options
from fljax.engine.task import flat_network
from fljax.inputs import SLOW, Input
from fljax.runner import floors
from fljax.runner.allocation import Allocation, allocate, by_task, occupancy, within_limit
from fljax.runner.calibration import calibrated, for_timing
from fljax.runner.costs import round_cost
from fljax.runner.lockstep import Lockstep, Trajectory
from fljax.runner.reuse.prefix import prefixes
from fljax.study.cells import Cell
from fljax.study.checks import check_study
from fljax.study.data_checks import abstract_task
from fljax.study.flat import RESULT
from fljax.study.study import Study


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _compilations(tasks: list[tuple[list[Cell], Allocation]]) -> str:
    steps, rules, attacks = set(), set(), set()
    for cells, allocation in tasks:
        network, optimizer = cells[0].network, cells[0].settings.clients.optimizer
        bare = [structure(cell.settings, float_options(cell.settings)[0]) for cell in cells]
        for group in (bare[start : start + allocation.cells] for start in range(0, len(bare), allocation.cells)):
            poisons = {attack.data for settings in group for attack in settings.attacks if attack.data}
            inside = {attack for attack in poisons if allocation.loop == "device" or attack.component.gradient_mask}
            algorithms = {settings.clients.algorithm for settings in group}
            sizes = {s.root_batch_size for s in group if s.trains_root} | {group[0].clients.batch_size}
            steps |= {(network, size, frozenset(inside), frozenset(algorithms), optimizer) for size in sizes}
        for settings in bare:
            shape = network, settings.server.buffers, settings.cohort_size
            rules.add(rule := (*shape, settings.defence, settings.f, settings.clients.total))
            for attack in filter(None, (chain.update for chain in settings.attacks)):
                attacks.add((attack, rule if Input.DEFENCE in attack.needs else shape))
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


def _state_bytes(cell: Cell) -> int:
    """What a done cell would keep for going on, but for its history."""
    settings, task = for_timing(cell.settings), abstract_task(cell)
    state = first_state(blank_setup(task, settings, traceable_options(task, settings)))
    return sum(leaf.nbytes for leaf in jax.tree.leaves((state.stages, state.clients)))


def _reuse(study: Study, before: list[Cell]) -> list[str]:
    lines = []
    if before:
        rounds = sum(prefix.settings.rounds for prefix in before)
        lines.append(f"Clean prefixes: {len(before)}, of {rounds:,} rounds in all. Each is trained once, and shared.")
    if extra := floors.extra_runs(study, floors.unpoisoned(study), study.cells):
        lines.append(
            f"Floors of the ASRs: {_count(len(extra), 'clean run')} of FedAvg more, since the study has no "
            "`attack: none`. See execution.floors."
        )
    if candidates := sum(bool(cell.tuned) and cell.role != RESULT for cell in study.cells):
        lines.append(f"Tuning: {_count(candidates, 'cell')} of candidates. Tables show each rule's best.")
    known: dict[object, int] = {}
    sizes = []
    for cell in study.cells if study.execution.keeps(0) else ():
        kind = cell.network, structure(cell.settings, float_options(cell.settings)[0])
        sizes.append(known[kind] if kind in known else known.setdefault(kind, _state_bytes(cell)))
    kept = list(filter(study.execution.keeps, sizes))
    return [
        *lines,
        f"State kept for raising rounds: {sum(kept) / 1e6:,.1f} MB, and a copy of the history, for {len(kept)} of "
        f"{_count(len(study.cells), 'cell')}. See execution.keep_state, and `fljax prune`.",
    ]


def _seconds(cells: list[Cell], allocation: Allocation) -> float:
    """The time that these cells will take, from two rounds of one group of them."""
    group, locksteps = cells[:: -(-len(cells) // allocation.cells)], []
    for place in range(len(allocation.places)):
        task, lanes = allocation.place(group[0], place)
        federations = [federate(for_timing(cell.settings), cell.source.dataset, task, lanes) for cell in group]
        locksteps.append(Lockstep(lanes, [Trajectory(federation, rounds=3) for federation in federations]))
    marks = [time.perf_counter()]
    for _ in range(2):
        for action in (Lockstep.advance, Lockstep.read):
            for lockstep in locksteps:
                action(lockstep)
        marks.append(time.perf_counter())
        for lockstep in locksteps:
            lockstep.evaluate()
        marks.append(time.perf_counter())
    training, evaluating = (marks[3] - marks[2]) / sum(map(round_cost, group)), (marks[4] - marks[3]) / len(group)
    work = sum(
        training * round_cost(cell) * cell.settings.rounds
        + evaluating * -(-cell.settings.rounds // cell.settings.eval.every)
        for cell in cells
    )
    compiling = max(2 * marks[2] - marks[0] - marks[4], 0)
    return work / len(locksteps) + compiling


def _hours(cells: list[Cell], allocation: Allocation) -> float:
    """Where cells train one by one, each kind that asks for something costly is timed apart."""
    kinds = defaultdict(list)
    for cell in cells:
        needs = cell.settings.defence.needs | cell.settings.attack_needs
        kinds[SLOW & needs if allocation.cells == 1 else None].append(cell)
    return sum(_seconds(own, allocation) for own in kinds.values()) / 3600


def _busy(cells: list[Cell], allocation: Allocation) -> str:
    """The share of lane-steps that train a client."""
    share = occupancy(cells, allocation.cells, len(allocation.devices)).share(allocation.lanes)
    return f"{'' if cells[0].source.loaded else '~'}{share:.0%}"


def _advice(allocation: Allocation) -> str:
    if 2 * allocation.footprint.per_client * allocation.cells > allocation.bytes:
        return (
            "Its algorithm or rule keeps a model-sized vector for every client: lower clients.total or execution.cells."
        )
    return "Lower clients.batch_size, clients.per_round or execution.lanes."


def describe_plan(study: Study, timed: bool = False) -> tuple[list[str], list[dict[str, str]]]:
    """Validate every cell and, if `timed`, train two rounds of each task. Returns text, and a row for each task."""
    check_study(study, load=timed, rehearse_users=True)
    choose = calibrated if timed else allocate
    tasks, rows, lines, hours = [], [], [], []
    before = prefixes(study.cells)
    for cells in by_task(before) + by_task(study.cells):
        allocation = within_limit(study.execution, choose(study.execution, cells))
        tasks.append((cells, allocation))
        row = {
            "dataset": cells[0].labels["dataset"],
            "model": cells[0].labels["model"],
            "parameters": f"{flat_network(cells[0].network).params.size:,}",
            "cells": f"{len(cells)} (prefix)" if cells[0] in before else str(len(cells)),
            "at once": str(allocation.cells * len(allocation.places)),
            "lanes": str(allocation.lanes * len(allocation.places)),
            "busy": _busy(cells, allocation),
            "loop": allocation.loop,
            "memory": f"{allocation.peak / 1e9:.2f} GB",
        }
        if allocation.bytes > allocation.available:
            room = f"{allocation.available / 1e9:.2f} GB of device memory"
            lines.append(f"{row['model']} on {row['dataset']} may not fit in {room}. {_advice(allocation)}")
        if timed:
            hours.append(_hours(cells, allocation))
            row["hours"] = f"{hours[-1]:.3g}"
        rows.append(row)
    if timed:
        lines.append(
            f"Estimated time on this machine: {sum(hours):.3g} hours ({timedelta(seconds=round(3600 * sum(hours)))}), "
            "projected from two rounds of each task. Fitting a learned rule is not included."
        )
    rounds = sum(cell.settings.rounds for cell in (*before, *study.cells))
    summary = f"{study.name}: {_count(len(study.cells), 'cell')}, {rounds:,} rounds in all, on {describe_devices()}"
    sources = {cell.source: cell.labels["dataset"] for cell in study.cells}
    remarks = [f"{name}: {remark}" for source, name in sources.items() for remark in source.remarks]
    return [summary, *remarks, _compilations(tasks), *_reuse(study, before), *_exposure(study.cells), *lines], rows
