"""The tables about targeted attacks: their success, their lifespan and their triggers."""

import difflib
from typing import Any

import pandas as pd

from fljax.report.faceting import Facet, first_triggers
from fljax.report.inputs import StudyData
from fljax.report.statistics.backdoors import lifespans, rounds_lasted
from fljax.report.statistics.final import backdoor_defences
from fljax.report.tables.final import OVER_SEEDS, Entry, Parts, as_list, faceted, metric_entry
from fljax.report.tables.formats import DIVERGED, Caption, Table
from fljax.report.wording import NOTHING, counted, marked, number, percent

EXAMPLES = 2
CONTEXT = 4
"""Words shown on each side of what a trigger changes."""


def backdoor_tables(data: StudyData, facets: list[Facet]) -> list[Table]:
    return [_defences(facets), _lifespans(data, facets), _triggers(data)]


def _defences(facets: list[Facet]) -> Table:
    entries: dict[str, Entry] = {
        "mean rank": lambda row: number(row.rank, 2),
        "accuracy": metric_entry("accuracy"),
        "ASR": metric_entry("asr"),
        "ASR, unattacked": lambda row: percent(row.asr_unattacked, row.asr_unattacked_margin),
        "peak ASR": lambda row: percent(row.peak_asr, row.peak_asr_margin),
        "ASR, clean": lambda row: percent(row.clean_asr) if pd.isna(row.asr_unattacked) else NOTHING,
        "TTLR": metric_entry("ttlr"),
        "TTLR, clean": lambda row: percent(row.clean_ttlr),
    }
    caption: Caption = [
        "In percent, ranked by the attack's final success within each task and seed.",
        (
            "^ASR$",
            "ASR is the share of the attacked test examples that get the target label. Those are the triggered "
            "examples of other classes, or under a label flip those of the source class.",
        ),
        ("^peak", "Its peak is the highest of any evaluation."),
        ("unattacked$", "The unattacked column applies the same trigger to a model that was not poisoned."),
        ("^TTLR$", "TTLR counts the target class too, so a sound model scores about that class's share."),
        ("clean$", "A clean column applies the default trigger to the rule's model trained without an attack."),
        OVER_SEEDS,
        (DIVERGED, "A diverged cell has no success rate and ranks last."),
    ]
    layout = as_list(entries, ["attack"], list(entries)[2:], {"accuracy": "accuracy", "ASR": "asr", "TTLR": "ttlr"})
    return faceted(facets, "backdoor", "Defences against targeted attacks", backdoor_defences, layout, caption)


def _lifespans(data: StudyData, facets: list[Facet]) -> Table:
    def at_stop(row: Any) -> str:
        return percent(row.asr_at_stop) + (f" (round {row.read_at:g})" if row.read_at < row.attack_stop else "")

    entries: dict[str, Entry] = {
        "peak ASR": lambda row: percent(row.peak_asr),
        "ASR at the stop": at_stop,
        "final ASR": lambda row: percent(row.asr),
        "ASR, unattacked": lambda row: percent(row.asr_unattacked),
        "median lifespan": lambda row: marked(rounds_lasted(row.median, row.at_least) if row.seeds else NOTHING, row),
        "each seed": lambda row: row.seeds or NOTHING,
    }

    def layout(table: pd.DataFrame, cells: pd.DataFrame) -> Parts:
        table = table.assign(setting=list(map(_setting, table.itertuples())))
        return as_list(entries, by=["setting"], optional=["ASR, unattacked"])(table, cells)

    caption: Caption = [
        "The rounds from the attack's stop to the last evaluation that finds the ASR at the threshold or above, so it "
        "is known only to the interval between evaluations. 0 means that none after the stop did. ASRs are means over "
        "seeds, in percent.",
        ("≥", "≥ marks a backdoor that still worked when the run ended, and a median that such runs leave open."),
        ("unattacked$", "A trigger that works on the unattacked model too lasts through no fault of the rule."),
    ]
    title = "How long each backdoor lasts"
    return faceted(facets, "lifespan", title, lambda cells: lifespans(cells, data.rounds), layout, caption)


def _setting(row: Any) -> str:
    where = f"{row.attack}, {row.model} on {row.dataset}"
    if pd.isna([row.attack_stop, row.eval_every, row.lifespan_threshold]).any():
        return f"{where}: the stop, the threshold and the evaluation interval are unknown"
    return (
        f"{where}: stops after round {row.attack_stop:g}, threshold {100 * row.lifespan_threshold:g}%, "
        f"evaluation interval {counted(int(row.eval_every), 'round')}"
    )


def _triggers(data: StudyData) -> Table:
    rows = [
        (cell.dataset, cell.attack, cell.cell, before, after)
        for cell, clean, stamped in first_triggers(data)
        if isinstance(clean, list)
        for before, after in zip(clean[:EXAMPLES], stamped, strict=False)
    ]
    numbers = pd.DataFrame(rows, columns=["dataset", "attack", "cell", "clean", "triggered"])
    parts = [
        (
            str(dataset),
            pd.DataFrame(
                list(map(_around_changes, own["clean"], own["triggered"])),
                pd.Index(own["attack"]),
                ["as it is", "with the trigger"],
            ),
        )
        for dataset, own in numbers.groupby("dataset", sort=False)
    ]
    caption = "Test inputs, with what the trigger changes in square brackets. The CSV file has them whole."
    return Table("triggers", "The triggers", caption, numbers, parts)


def _around_changes(before: str, after: str) -> list[str]:
    """Both texts with their differences in brackets, and without the middle of long stretches that are alike."""
    old, new = before.split(), after.split()
    texts: list[list[str]] = [[], []]
    for change, a, b, c, d in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        for text, words in zip(texts, (old[a:b], new[c:d]), strict=True):
            if len(words) > 2 * CONTEXT + 1:
                words = [*words[:CONTEXT], "…", *words[-CONTEXT:]]
            text += words if change == "equal" or not words else [f"[{' '.join(words)}]"]
    return [" ".join(text) for text in texts]
