"""The tables that need rounds, provenance or other facts which `export` does not carry."""

from collections.abc import Callable

import pandas as pd

from fljax.columns import KEYS
from fljax.report import wording
from fljax.report.csv_text import plain
from fljax.report.faceting import Facet, with_facts
from fljax.report.inputs import StudyData
from fljax.report.statistics import audit
from fljax.report.statistics.final import macro_means
from fljax.report.tables.final import as_grid, faceted, rank_and_wins
from fljax.report.tables.formats import Table
from fljax.report.tables.summary import mean_entry

LISTED_CELLS = 100
ERROR_LENGTH = 160


def attacker_tables(data: StudyData, facets: list[Facet]) -> list[Table]:
    exposure = audit.attacker_exposure(with_facts(data), data.rounds).set_index("cell")

    def means(metric: str) -> Callable[[pd.DataFrame], pd.DataFrame]:
        def statistic(cells: pd.DataFrame) -> pd.DataFrame:
            attacked = cells[~cells["clean"]]
            table = macro_means(attacked.assign(**{metric: exposure[metric].loc[attacked["cell"]].to_numpy()}), metric)
            return table if table["mean"].notna().any() else pd.DataFrame()

        return statistic

    return [
        faceted(
            facets,
            "attacker_weight",
            "Weight that attackers won",
            means("attacker_weight"),
            as_grid(mean_entry),
            "The attackers' share of the aggregate in percent, averaged over the rounds in which one took part, "
            "without diverged cells. Coordinate-wise rules have no weights.",
        ),
        faceted(
            facets,
            "rounds_over_f",
            "Rounds with more than f attackers",
            means("over_f"),
            as_grid(mean_entry),
            "The percentage of rounds with more attackers than the rule was told to expect, without diverged cells. "
            "No rule's guarantee covers those rounds.",
        ),
        faceted(
            facets,
            "seen_in_fitting",
            "Attacks seen in fitting",
            _seen_in_fitting,
            as_grid(lambda row: "seen" if row.seen == 1 else "not seen" if row.seen == 0 else "seen in part"),
            "Whether a learned rule's encoder was fitted on the attack. Only an attack that it has not seen tests how "
            "far it generalises.",
        ),
    ]


def _seen_in_fitting(cells: pd.DataFrame) -> pd.DataFrame:
    learned = cells[cells["seen_in_fitting"].notna() & ~cells["clean"]]
    seen = learned.assign(seen=learned["seen_in_fitting"].astype(float))
    return seen.groupby(["attack", "aggregator"], sort=False, as_index=False)[["seen"]].mean()


def _listing(name: str, title: str, numbers: pd.DataFrame, shown: pd.DataFrame, caption: str) -> Table:
    text = shown.astype(object).map(lambda value: plain(value) or wording.NOTHING)
    return Table(name, title, caption, numbers, [("", text.set_index(text.columns[0]))] if len(text) else [])


def provenance_tables(data: StudyData, facets: list[Facet]) -> list[Table]:
    cells = with_facts(data)
    by_task = audit.provenance_ledger(cells)
    ledger = cells[list(dict.fromkeys([*KEYS, *data.axes, "status", "provenance", "error", "environment"]))]
    unusual = ledger[(ledger["status"] != "done") | (ledger["provenance"] == "rerun")]
    unusual = unusual.sort_values("status", key=lambda status: status == "incomplete", kind="stable")
    listed = unusual.head(LISTED_CELLS).drop(columns="environment")
    listed = listed.assign(error=[plain(error)[:ERROR_LENGTH] for error in listed["error"]])
    environments = cells.groupby("environment", sort=False).size().reset_index(name="cells")
    return [
        _listing(
            "provenance",
            "Provenance",
            by_task,
            by_task,
            "Cells of each task by class. An original cell is a first attempt, resumed or not; a rerun followed a "
            "failed or damaged attempt; a summary_only cell was imported without a log.",
        ),
        faceted(
            facets,
            "original_ranks",
            "Ranks on wholly original tasks",
            audit.original_ranks,
            as_grid(rank_and_wins),
            "Mean rank and tasks won, on only those tasks whose every cell is original.",
        ),
        _listing(
            "ledger",
            "Diverged, failed, missing and rerun cells",
            ledger,
            listed,
            f"Listed here: {len(listed)} of {wording.counted(len(unusual), 'such cell')}. The CSV file has every cell "
            "of the study, with whole error messages.",
        ),
        _listing("environments", "Environments", environments, environments, "The software and device of the cells."),
    ]
