"""The headline table, for a terminal, a notebook and the top of the page."""

from typing import Any

import pandas as pd

from fljax.report import wording
from fljax.report.faceting import facets
from fljax.report.inputs import StudyData
from fljax.report.main_metric import reworded
from fljax.report.statistics.final import macro_means, measures, success_metrics
from fljax.report.statistics.pairing import measured
from fljax.report.tables.tuning import tuning_notes

BESIDE = {"personal_accuracy": ", personal", "worst_node_accuracy": ", worst node"}
"""Accuracies that only some studies have, and what their columns are called after the attack's name."""
PERSONAL = "Personal is an honest client's accuracy on its own held-out examples."


def headline(data: StudyData) -> list[tuple[str, pd.DataFrame]]:
    """A caption and a table of text for each facet: a row per aggregator (the index) and a column per attack.

    Entries are final accuracy in percent, with a 95% interval when there are several seeds. An attack with a
    success rate adds a column for it. The caption has any warning about tuning or unfinished cells.

    Args:
        data: From `Results.data`.
    """
    tables = []
    for facet in facets(data) if len(data.cells) else []:
        table, caption = headline_table(facet.cells), describe(facet.cells)
        caption += wording.legend(table.to_numpy().ravel())
        remarks = [
            wording.privacy(facet.cells),
            wording.floor_note(facet.cells),
            wording.unfinished(facet.cells),
            *tuning_notes(data, facet.settings),
        ]
        caption = " ".join(filter(None, [caption, *remarks]))
        tables.append((f"{facet.name}. {caption}" if facet.name else caption, table))
    return tables


def mean_entry(row: Any) -> str:
    entry = wording.marked(wording.percent(row.mean, row.margin), row)
    return "unpaired" if entry == wording.NOTHING and getattr(row, "dropped", False) else entry


def headline_table(cells: pd.DataFrame) -> pd.DataFrame:
    rules = wording.rule_labels(cells)
    table = wording.grid(macro_means(cells), rules, mean_entry)
    success = [
        wording.grid(macro_means(part, column), rules, mean_entry).add_suffix(f" {name}")
        for metric, part in measures(cells)[1:]
        for column, name in [(metric, metric.upper()), ("asr_unattacked", "ASR, unattacked")]
        if column == metric or pd.notna(measured(part, column)).any()
    ]
    beside = {name: suffix for name, suffix in BESIDE.items() if name in cells}
    success += [wording.grid(macro_means(cells, name), rules, mean_entry).add_suffix(beside[name]) for name in beside]
    table = pd.concat([table, *(part.reindex(table.index, fill_value=wording.NOTHING) for part in success)], axis=1)
    table.attrs[wording.BEST] = wording.best(cells, "accuracy")
    for name, suffix in beside.items():
        table.attrs[wording.BEST] |= wording.best(cells, name, f"{{}}{suffix}".format)
    for metric, part in measures(cells)[1:]:
        table.attrs[wording.BEST] |= wording.best(part, metric, f"{{}} {metric.upper()}".format)
    return table


def describe(cells: pd.DataFrame) -> str:
    """What the headline table of these cells shows."""
    tasks, means = cells[["dataset", "model"]].drop_duplicates(), macro_means(cells)
    where = f"of {tasks.iat[0, 1]} on {tasks.iat[0, 0]}" if len(tasks) == 1 else f"averaged over {len(tasks)} tasks"
    seeds = cells.groupby(["dataset", "model"])["seed"].nunique().max()
    spread = f"± is a 95% interval over {seeds} seeds."
    if means["margin"].isna().all():
        spread = f"{'One seed' if seeds == 1 else 'Too few seeds finished'}: descriptive, with no interval."
    sentences = [reworded("Final test accuracy (%) ", cells) + f"{where}.", spread]
    for metric in sorted(set(success_metrics(cells).values())):
        sentences.append(f"{metric.upper()} is the attack's success rate (%); lower is better.")
    if pd.notna(measured(cells, "asr_unattacked")).any():
        sentences.append("Unattacked is its floor: the same trigger's ASR on a model that was not poisoned.")
    if "personal_accuracy" in cells:
        sentences.append(PERSONAL)
    if means["diverged"].any():
        sentences.append(reworded("A diverged cell counts as chance accuracy.", cells))
    if dropped := means["dropped"].sum():
        sentences.append(
            f"Left out, because another rule lacks that task and seed: {wording.counted(dropped, 'cell')}."
        )
    return " ".join(sentences)
