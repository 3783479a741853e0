"""What tuning chose, and the warnings that go with its choices."""

from typing import Any

import pandas as pd

from fljax.report.csv_text import plain
from fljax.report.inputs import StudyData
from fljax.report.tables.formats import Table
from fljax.report.wording import percent


def _choices(data: StudyData, settings: dict[str, Any]) -> pd.DataFrame:
    choices = pd.DataFrame() if data.tuning is None else data.tuning
    for axis in settings.keys() & set(choices):
        choices = choices[choices[axis].isna() | (choices[axis] == settings[axis])]
    return choices


def tuning_notes(data: StudyData, settings: dict[str, Any]) -> list[str]:
    """Sentences about the choices made at these values of the axes."""
    choices = _choices(data, settings)
    if choices.empty:
        return []
    notes = [f"Each rule is shown at the {' and '.join(choices['key'].unique())} that validation chose for it."]
    for key, edges in choices[choices["at_edge"].astype(bool)].groupby("key", sort=False):
        rules = edges.groupby(edges["value"].map(plain), sort=False)["aggregator"].unique()
        where = "; ".join(f"{value} for {', '.join(names)}" for value, names in rules.items())
        notes.append(f"Warning: {key} was chosen at the edge of its range ({where}). A better value may lie beyond.")
    if len(waiting := choices["aggregator"][~choices["complete"].astype(bool)].unique()):
        notes.append(f"The choice is provisional for {', '.join(waiting)}: some candidates have no result.")
    return notes


def tuning_tables(data: StudyData) -> list[Table]:
    choices = _choices(data, {})
    if choices.empty:
        return []
    choices = choices.assign(candidates=[", ".join(map(plain, values)) for values in choices["candidates"]])
    axes = [axis for axis in data.axes if axis in choices]
    column = next(name for name in choices if name.startswith("val_"))
    metric = column.removeprefix("val_")
    shown_as = percent if metric.endswith("accuracy") else "{:.4g}".format
    parts: dict[str, list[tuple[str, ...]]] = {}
    for row in choices.to_dict("records"):
        place = [f"{axis} = {plain(row[axis])}" for axis in axes if plain(row[axis])]
        remarks = ["at the edge"] * bool(row["at_edge"]) + ["provisional"] * (not row["complete"])
        chosen = plain(row["value"]) + (f" ({', '.join(remarks)})" if remarks else "")
        entries = row["aggregator"], row["key"], chosen, row["candidates"], shown_as(row[column])
        parts.setdefault("; ".join([f"{row['model']} on {row['dataset']}", *place]), []).append(entries)
    header = ["aggregator", "setting", "chosen", "tried", f"validation {metric}"]
    caption = (
        f"For each task and rule, the candidate with the best validation {metric}{' (%)' * (shown_as is percent)} "
        "under its worst condition. The test set played no part in the choice, and the other candidates' test results "
        "are in no table."
    )
    shown = [(title, pd.DataFrame(rows, columns=header).set_index("aggregator")) for title, rows in parts.items()]
    return [Table("tuning", "The settings that tuning chose", caption, choices, shown)]
