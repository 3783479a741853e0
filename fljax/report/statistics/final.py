"""The statistics of a report, each a function from a DataFrame of cells to a DataFrame.

The cells are those of one facet, in the columns of `fljax export`. They may also have the columns `num_classes`
(needed when a cell diverged), `clean` (by default, the attack is `none`), `backdoor` (by default, an attack with a
TTLR, or with an ASR where no cell has a TTLR) and `reference` (by default, the aggregator is `oracle`).

Rules are compared on the tasks and seeds that all of them finished. A diverged cell ranks last and counts as 1/C in
a mean of accuracy or balanced accuracy; means of other metrics leave it out. Every task weighs the same. `margin` is
half the width of a 95% interval over seeds, and NaN with one seed.
"""

import itertools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from fljax.columns import STATUSES
from fljax.errors import InputError, suggest
from fljax.report.statistics.intervals import more_seeds, t_interval
from fljax.report.statistics.pairing import Paired, flag, measured, pair, scores, shared_runs

_RULE = ["attack", "aggregator"]
_RANK_COLUMNS = ["aggregator", "rank", "wins", "tasks", "diverged"]


def _groups(cells: pd.DataFrame, keys: list[str]) -> dict[tuple[Any, ...], list[int]]:
    groups = defaultdict(list)
    for row, key in enumerate(zip(*(cells[name].tolist() for name in keys), strict=True)):
        groups[key].append(row)
    return groups


def _count(status: np.ndarray) -> list[int]:
    counts = Counter(status)
    return [counts[name] for name in STATUSES]


def task_means(cells: pd.DataFrame, metric: str = "accuracy") -> pd.DataFrame:
    """Each task, condition and rule over all of its own finished seeds, with Student's t interval.

    Args:
        cells: One facet's cells.
        metric: The column to compare.
    """
    keys = ["dataset", "model", *_RULE]
    values, status = scores(cells, metric), cells["status"].to_numpy()
    rows = [(*key, *t_interval(values[at]), *_count(status[at])) for key, at in _groups(cells, keys).items()]
    return pd.DataFrame(rows, columns=[*keys, "mean", "margin", *STATUSES])


def macro_means(cells: pd.DataFrame, metric: str = "accuracy") -> pd.DataFrame:
    """By condition and rule: the mean over tasks of the means over seeds, and `sd`, their sample deviation.

    `runs` counts the tasks and seeds compared, and `dropped` the rule's finished cells that were left out because
    another rule lacks them. The last four columns count all of the rule's cells by status.

    Args:
        cells: One facet's cells.
        metric: The column to compare.
    """
    conditions, status, rows = pair(cells, metric), cells["status"].to_numpy(), []
    finished = (status == "diverged") | ~np.isnan(scores(cells, metric))
    for (attack, rule), at in _groups(cells, _RULE).items():
        paired = conditions.get(attack)
        mean, margin, spread, tasks, runs = np.nan, np.nan, np.nan, 0, 0
        if paired and rule in paired.rules:
            values = paired.values[:, paired.rules.index(rule)]
            mean, margin = paired.estimate(values)
            share = paired.by_task(~np.isnan(values))
            means = paired.by_task(np.nan_to_num(values))[share > 0] / share[share > 0]
            spread, tasks, runs = means.std(ddof=1) if len(means) > 1 else np.nan, len(means), len(values)
        rows.append((attack, rule, mean, margin, spread, tasks, runs, finished[at].sum() - runs, *_count(status[at])))
    return pd.DataFrame(rows, columns=[*_RULE, "mean", "margin", "sd", "tasks", "runs", "dropped", *STATUSES])


def leaders(cells: pd.DataFrame, metric: str = "accuracy") -> dict[str, list[str]]:
    """By condition, the rule with the best mean, and those whose paired difference from it has 0 in its 95% interval.

    Reference rules do not compete. Nor does a rule that has no value for a diverged cell.
    """
    found = {}
    for attack, paired in pair(cells, metric).items():
        rivals = paired.competitors()
        merit = rivals.values if rivals.higher_is_better else -rivals.values
        whole = {rule: own for rule, own in zip(rivals.rules, merit.T, strict=True) if not np.isnan(own).any()}
        if whole and len(rivals.rules) > 1:
            best = max(whole.values(), key=lambda own: rivals.estimate(own).mean)
            gaps = {rule: rivals.estimate(best - own) for rule, own in whole.items()}
            found[attack] = [rule for rule, gap in gaps.items() if gap.mean <= np.nan_to_num(gap.margin) + 1e-12]
    return found


def _ranks(merit: np.ndarray) -> np.ndarray:
    """Ranks along the last axis: 1 is the best, and ties share."""
    own, others = merit[..., :, None], merit[..., None, :]
    return (others > own).sum(-1) + ((others == own).sum(-1) + 1) / 2


def _rank_rows(paired: Paired) -> list[tuple[Any, ...]]:
    rivals = paired.competitors()
    if not rivals.rules or not rivals.runs:
        return []
    merit = rivals.task_merit
    best = (merit == merit.max(1, keepdims=True)) & np.isfinite(merit)
    wins = (best / np.maximum(best.sum(1, keepdims=True), 1)).sum(0)
    ranks = rivals.by_task(_ranks(rivals.merit)).mean(0)
    return list(zip(rivals.rules, ranks, wins, itertools.repeat(len(merit)), rivals.diverged.sum(0), strict=False))


def mean_ranks(cells: pd.DataFrame, metric: str = "accuracy") -> pd.DataFrame:
    """By condition and rule: the rank within a task and seed, averaged over seeds and then tasks, and the tasks won.

    Ties share a rank. The best mean over seeds wins a task, and a tie splits the win. Reference rules are not ranked.

    Args:
        cells: One facet's cells.
        metric: The column to compare.
    """
    rows = [(attack, *row) for attack, paired in pair(cells, metric).items() for row in _rank_rows(paired)]
    return pd.DataFrame(rows, columns=["attack", *_RANK_COLUMNS])


def _ranks_of_parts(cells: pd.DataFrame, by: str, *, keep: bool) -> pd.DataFrame:
    if by not in ("dataset", "model"):
        raise InputError(f"Tasks cannot be grouped by '{by}'. Choose from: dataset, model.")
    place, rows = ["dataset", "model"].index(by), []
    for attack, paired in pair(cells).items():
        for value in cells[by].unique():
            part = paired.only([run for run in paired.runs if (run[place] == value) == keep], paired.rules)
            rows += [(attack, value, *row) for row in _rank_rows(part)]
    return pd.DataFrame(rows, columns=["attack", by if keep else "without", *_RANK_COLUMNS])


def ranks_by(cells: pd.DataFrame, by: Literal["dataset", "model"]) -> pd.DataFrame:
    """`mean_ranks` of accuracy within each dataset, or within each architecture.

    Args:
        cells: One facet's cells.
        by: What groups the tasks.
    """
    return _ranks_of_parts(cells, by, keep=True)


def leave_one_out(cells: pd.DataFrame, by: Literal["dataset", "model"]) -> pd.DataFrame:
    """`mean_ranks` of accuracy `without` each dataset, or each architecture, in turn.

    Args:
        cells: One facet's cells.
        by: What groups the tasks.
    """
    return _ranks_of_parts(cells, by, keep=False)


def attack_change(cells: pd.DataFrame) -> pd.DataFrame:
    """Accuracy under attack minus accuracy when clean, matched by rule, task and seed, as a macro mean.

    Args:
        cells: One facet's cells.
    """
    conditions, rows = pair(cells), []
    clean = [attack for attack in cells["attack"][flag(cells, "clean")].unique() if attack in conditions]
    for attack in [attack for attack in conditions if clean and attack not in clean]:
        both = [conditions[attack], conditions[clean[0]]]
        runs, rules = shared_runs(both), [rule for rule in both[0].rules if rule in both[1].rules]
        attacked, baseline = (paired.only(runs, rules) for paired in both)
        change, diverged = attacked.values - baseline.values, attacked.diverged.sum(0) + baseline.diverged.sum(0)
        rows += [(attack, r, *attacked.estimate(change[:, i]), len(runs), diverged[i]) for i, r in enumerate(rules)]
    return pd.DataFrame(rows, columns=[*_RULE, "mean", "margin", "runs", "diverged"])


def pairwise(cells: pd.DataFrame, versus: str | None = None) -> pd.DataFrame:
    """Accuracy of each rule minus that of each `other` rule, or of the rule `versus`, with seeds paired.

    `wins`, `ties` and `losses` count tasks. `probability` is the chance that the rule beats the other on a task and
    seed drawn from the study; a tie counts as a half. A reference rule takes part only as `versus`. `more_seeds`
    estimates the further seeds that would take the interval off 0; it is infinite where 100 in all would not.

    Args:
        cells: One facet's cells.
        versus: The one rule to compare with; by default, every pair is compared.
    """
    if versus is not None:
        require_rule(cells, versus)
    rows = []
    for attack, paired in pair(cells).items():
        merit, task_merit = paired.merit, paired.task_merit
        rivals = [index for index, line in enumerate(paired.reference) if not line]
        others = rivals if versus is None else [index for index, rule in enumerate(paired.rules) if rule == versus]
        for a, b in [(a, b) for a in rivals for b in others if a != b]:
            difference = paired.estimate(paired.values[:, a] - paired.values[:, b])
            record = [beats(task_merit[:, a], task_merit[:, b]).sum() for beats in (np.greater, np.equal, np.less)]
            chance = paired.by_task((merit[:, a] > merit[:, b]) + (merit[:, a] == merit[:, b]) / 2).mean()
            diverged = paired.diverged[:, [a, b]].sum()
            needed = more_seeds(difference, np.bincount(paired.task).min(), len(task_merit))
            rows.append((attack, paired.rules[a], paired.rules[b], *difference, *record, chance, diverged, needed))
    figures = ["mean", "margin", "wins", "ties", "losses", "probability", "diverged", "more_seeds"]
    return pd.DataFrame(rows, columns=[*_RULE, "other", *figures])


def require_rule(cells: pd.DataFrame, rule: str) -> None:
    rules = cells["aggregator"].unique().tolist()
    if rule not in rules:
        raise InputError(f"--versus: the study has no aggregator '{rule}'. {suggest(rule, rules)}")


def worst_case(cells: pd.DataFrame) -> pd.DataFrame:
    """Each rule's accuracy under the attack that hurts it most on each task, as a macro mean; the best rule first.

    `attack` is the one that is worst on most tasks. Tasks may differ in their attacks; a seed counts if it is finished
    under all of its task's. A rule that lacks one of the `attacks` has no `rank`, and nor has a reference rule.

    Args:
        cells: One facet's cells.
    """
    cells, rows = cells[~flag(cells, "clean")], []
    attacked, tasks = pair(cells), _groups(cells, ["attack", "dataset", "model"])
    places = {attack: {run: row for row, run in enumerate(paired.runs)} for attack, paired in attacked.items()}
    runs = [
        run
        for run in dict.fromkeys(run for own in places.values() for run in own)
        if all(run in own or (attack, *run[:2]) not in tasks for attack, own in places.items())
    ]
    for rule in cells["aggregator"].unique() if runs else []:
        met = {attack: paired.only(paired.runs, [rule]) for attack, paired in attacked.items() if rule in paired.rules}
        if not met:
            continue
        first = replace(next(iter(met.values())), runs=runs)
        at = {attack: [places[attack].get(run, -1) for run in runs] for attack in met}  # -1: not on that task
        values = np.column_stack([np.append(own.values, np.nan)[at[attack]] for attack, own in met.items()])
        diverged = np.column_stack([np.append(own.diverged, False)[at[attack]] for attack, own in met.items()])
        worst = np.nan_to_num(first.by_task(values), nan=np.inf).argmin(1)
        chosen = np.arange(len(runs)), worst[first.task]
        mean, margin = first.estimate(values[chosen])
        merit = -np.inf if diverged[chosen].all() else round(mean, 12)
        ranked = len(met) == len(attacked) and not first.reference[0]
        attack = list(met)[np.bincount(worst).argmax()]
        rows.append((rule, merit if ranked else np.nan, mean, margin, attack, len(met), len(runs), diverged.sum()))
    table = pd.DataFrame(
        rows, columns=["aggregator", "rank", "mean", "margin", "attack", "attacks", "runs", "diverged"]
    )
    table["rank"] = table["rank"].astype(float).rank(ascending=False)
    return table.sort_values("rank", kind="stable", ignore_index=True)


def beside_accuracy(cells: pd.DataFrame, metrics: tuple[str, ...] = ("ece", "worst_client_accuracy")) -> pd.DataFrame:
    """Macro means of accuracy and of other metrics side by side, each followed by its `_margin`.

    Args:
        cells: One facet's cells.
        metrics: The other columns.
    """
    table = macro_means(cells)[[*_RULE, "dropped", *STATUSES]]
    for metric in ("accuracy", *metrics):
        table[[metric, f"{metric}_margin"]] = macro_means(cells, metric)[["mean", "margin"]]
    return table


def backdoor_defences(cells: pd.DataFrame) -> pd.DataFrame:
    """Under each attack with a success rate: accuracy, ASR and TTLR, the clean baseline, and the mean `rank` by ASR.

    A diverged cell has no success rate and ranks last. Where only TTLR was measured, the rank is `ranked_by` that.
    The clean cells measure a trigger, so an attack without one, such as a directed label flip, has no baseline. Nor
    has one whose own floor, `asr_unattacked`, shows that it has another trigger.
    `peak_asr` and `asr_unattacked` are NaN where they were not measured.

    Args:
        cells: One facet's cells.
    """
    clean, metrics = cells[flag(cells, "clean")], success_metrics(cells)
    later = {name: measured(cells, name) for name in ("peak_asr", "asr_unattacked")}
    table = beside_accuracy(cells.assign(**later)[cells["attack"].isin(metrics)], ("asr", "ttlr", *later))
    triggered = table["attack"].isin(cells["attack"][flag(cells, "backdoor")])
    for metric in ("asr", "ttlr"):
        baseline = macro_means(clean, metric).drop_duplicates("aggregator").set_index("aggregator")["mean"]
        table[f"clean_{metric}"] = table["aggregator"].map(baseline).where(triggered)
    table.loc[(table["asr_unattacked"] - table["clean_asr"]).abs() > 1e-6, ["clean_asr", "clean_ttlr"]] = np.nan
    ranks = {
        (row.attack, row.aggregator): row.rank
        for attack, metric in metrics.items()
        for row in mean_ranks(cells[cells["attack"] == attack], metric).itertuples()
    }
    table["rank"] = [ranks.get(key, np.nan) for key in zip(table["attack"], table["aggregator"], strict=True)]
    table = table.assign(ranked_by=table["attack"].map(metrics), order=pd.factorize(table["attack"])[0])
    return table.sort_values(["order", "rank"], ignore_index=True).drop(columns="order")


def success_metrics(cells: pd.DataFrame) -> dict[str, str]:
    """Each attack that has a trigger or a success rate, and its measure: `asr`, or `ttlr` where that is all it has."""
    attacked = ~flag(cells, "clean")
    asr, ttlr = (set(cells["attack"][attacked & cells[metric].notna()]) for metric in ("asr", "ttlr"))
    targeted = asr | ttlr | set(cells["attack"][flag(cells, "backdoor")])
    return {name: "ttlr" if name in ttlr - asr else "asr" for name in cells["attack"].unique() if name in targeted}


def measures(cells: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Accuracy with all cells, and then the measure and the cells of each attack of `success_metrics`."""
    success = [(metric, cells[cells["attack"] == attack]) for attack, metric in success_metrics(cells).items()]
    return [("accuracy", cells), *success]
