"""The tables that depend on the cells' final metrics alone, and so survive `export` and `import`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import pandas as pd

from fljax.report import wording
from fljax.report.faceting import Facet
from fljax.report.main_metric import R2
from fljax.report.statistics import final as statistics
from fljax.report.statistics.intervals import MOST_SEEDS
from fljax.report.statistics.standings import under_worst_attack
from fljax.report.tables.formats import DIVERGED, INTERVAL, Caption, Table
from fljax.report.tables.summary import PERSONAL, headline_table, mean_entry
from fljax.report.wording import NOTHING, marked, number, percent

Parts = list[tuple[str, pd.DataFrame]]
Layout = Callable[[pd.DataFrame, pd.DataFrame], Parts]
"""From a statistic's numbers and the cells that they came from to the printed parts."""
Entry = Callable[[Any], str]
OVER_SEEDS = (INTERVAL, "± is a 95% interval over seeds.")


def faceted(
    facets: list[Facet], name: str, title: str, statistic: Callable[..., pd.DataFrame], layout: Layout, caption: Caption
) -> Table:
    """A statistic of every facet: one frame of numbers that begins with the axes, and printed parts for each."""
    numbers, settings, parts = [], [], []
    for facet in facets:
        if len(table := statistic(facet.cells)):
            spent = wording.privacy(facet.cells).rstrip(".") if len(facets) > 1 else ""
            numbers.append(table)
            settings += [facet.settings] * len(table)
            parts += [
                ("; ".join(filter(None, [facet.name, text, spent])), part) for text, part in layout(table, facet.cells)
            ]
    whole = pd.concat(numbers, ignore_index=True) if numbers else pd.DataFrame()
    cells = pd.concat([facet.cells[["cell", "status"]] for facet in facets]).drop_duplicates()
    whole = pd.concat([pd.DataFrame(settings, dtype=object), whole], axis=1)
    return Table(name, title, caption, whole, parts).remark(wording.unfinished(cells))


def _split(table: pd.DataFrame, cells: pd.DataFrame, by: Sequence[str]) -> list[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Each part's subtitle, numbers and cells."""
    groups = table.groupby(list(by), sort=False) if by else [((), table)]
    keys = [key for key in by if key in cells]
    return [(" / ".join(key), part, cells.merge(part[keys].head(1)) if keys else cells) for key, part in groups]


def as_grid(entry: Entry, across: str = "attack", by: Sequence[str] = (), best: str | None = None) -> Layout:
    """Rules down and `across` across, in one part for each value of `by`. The leaders in the metric `best` are bold."""

    def layout(table: pd.DataFrame, cells: pd.DataFrame) -> Parts:
        rules, parts = wording.rule_labels(cells), []
        if across == "other":
            table = table.sort_values("other", key=lambda other: other.map(list(rules).index), kind="stable")
        for text, part, own in _split(table, cells, by):
            shown = wording.grid(part, rules, entry, across)
            shown.attrs[wording.BEST] = wording.best(own, best) if best else set()
            parts.append((text, shown))
        return parts

    return layout


def as_list(
    entries: dict[str, Entry], by: Sequence[str] = (), optional: Sequence[str] = (), best: dict[str, str] | None = None
) -> Layout:
    """A row for each of the statistic's rows, in one part for each value of `by`. Empty `optional` columns go.

    `best` names the metric of each column whose leaders are bold.
    """

    def layout(table: pd.DataFrame, cells: pd.DataFrame) -> Parts:
        rules, parts = wording.rule_labels(cells), []
        for text, part, own in _split(table, cells, by):
            rows = [[entry(row) for entry in entries.values()] for row in part.itertuples()]
            shown = pd.DataFrame(rows, pd.Index(part["aggregator"].map(rules)), list(entries))
            shown = shown.drop(columns=[name for name in optional if shown[name].eq(NOTHING).all()])
            leading = ((column, wording.best(own, metric)) for column, metric in (best or {}).items() if metric in own)
            shown.attrs[wording.BEST] = {(rule, column) for column, found in leading for rule, _ in found}
            parts.append((text, shown))
        return parts

    return layout


def metric_entry(name: str) -> Entry:
    return lambda row: marked(percent(getattr(row, name), getattr(row, f"{name}_margin")), row)


def _rank(row: Any) -> str:
    return marked(number(row.rank, 2), row)


def rank_and_wins(row: Any) -> str:
    return marked(f"{row.rank:.2f} ({round(row.wins, 2):g} of {row.tasks})", row)


def _change(row: Any) -> str:
    return marked(percent(row.mean, row.margin, signed=True), row)


def _record(row: Any) -> str:
    return f"{row.wins}–{row.ties}–{row.losses}"


def _difference(row: Any) -> str:
    return marked(f"{percent(row.mean, row.margin, signed=True)} ({_record(row)})", row)


def _verdict(row: Any) -> str:
    if pd.isna(row.margin):
        return "no interval"
    return "within the seeds' spread" if abs(row.mean) <= row.margin else "better" if row.mean > 0 else "worse"


def _more_seeds(row: Any) -> str:
    return f"over {MOST_SEEDS} in all" if row.more_seeds > MOST_SEEDS else number(row.more_seeds, 0)


def _each_seed(cells: pd.DataFrame) -> pd.DataFrame:
    return cells[["dataset", "model", "attack", "aggregator", "seed", "status", "accuracy"]].reset_index(drop=True)


def _seed_entry(row: Any) -> str:
    return percent(row.accuracy) if row.status == "done" else row.status.replace("incomplete", "missing")


def _spread(row: Any) -> str:
    return marked(NOTHING if pd.isna(row.mean) else f"{percent(row.mean)} ({percent(row.sd)})", row)


def _coverage(row: Any) -> str:
    counts = [(row.runs, "compared"), (row.dropped, "left out"), (row.failed, "failed"), (row.incomplete, "missing")]
    text = ", ".join(f"{count} {word}" for count, word in counts if count) or "not measured"
    return f"{text} †{row.diverged}" if row.diverged else text


def _when(test: Callable[[pd.DataFrame], Any], statistic: Callable[..., pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    """A statistic that is empty for the cells of which it would say nothing."""
    return lambda cells: statistic(cells) if test(cells) else pd.DataFrame()


def _several(*columns: str) -> Callable[[pd.DataFrame], bool]:
    return lambda cells: len(cells[list(columns)].drop_duplicates()) > 1


def _worst_case_layout(table: pd.DataFrame, cells: pd.DataFrame) -> Parts:
    entries: dict[str, Entry] = {
        "rank": lambda row: NOTHING if pd.isna(row.rank) else f"{row.rank:g}",
        "accuracy": mean_entry,
        "worst attack": lambda row: row.attack,
        "attacks met": lambda row: str(row.attacks),
    }
    [(_, shown)] = parts = as_list(entries)(table, cells)
    shown.attrs[wording.BEST] = best_worst_case(table, cells, "accuracy")
    return parts


def best_worst_case(table: pd.DataFrame, cells: pd.DataFrame, column: str) -> set[tuple[str, str]]:
    """The leaders among the rules that `worst_case` has ranked."""
    ranked = under_worst_attack(cells[cells["aggregator"].isin(table["aggregator"][table["rank"].notna()])])
    return wording.best(ranked.assign(attack=column), "accuracy")


def accuracy_tables(facets: list[Facet]) -> list[Table]:
    table, several_tasks = functools.partial(faceted, facets), _several("dataset", "model")
    return [
        table(
            "accuracy",
            "Final test accuracy",
            statistics.macro_means,
            lambda _, cells: [("", headline_table(cells))],
            [
                "Accuracy in percent after the last round"
                + (
                    ", averaged over seeds and then over tasks."
                    if any(several_tasks(own.cells) for own in facets)
                    else "."
                ),
                OVER_SEEDS,
                (DIVERGED, "A diverged cell counts as chance accuracy, and has no other figure."),
                (" ASR$", "ASR is the attack's success rate in percent; lower is better."),
                (" TTLR$", "TTLR is the share of all triggered inputs that get the target label; lower is better."),
                ("personal$", PERSONAL),
                ("unattacked$", "Unattacked is the same trigger's ASR on a model that was not poisoned."),
            ],
        ),
        table(
            "worst_case",
            "Worst case over attacks",
            statistics.worst_case,
            _worst_case_layout,
            [
                "Accuracy in percent under the attack that hurts each rule most"
                + (
                    " on each task, averaged over tasks. The attack named is the worst on most tasks."
                    if any(several_tasks(own.cells) for own in facets)
                    else "."
                ),
                OVER_SEEDS,
                (f"^{NOTHING}$", "A rule that has not met every attack is not ranked."),
            ],
        ),
        table(
            "attack_change",
            "What each attack costs",
            statistics.attack_change,
            as_grid(_change),
            [
                "Accuracy under attack minus the same rule's clean accuracy on the same task and seed, in points.",
                OVER_SEEDS,
            ],
        ),
        table(
            "ranks",
            "Mean rank and tasks won",
            _when(_several("aggregator"), statistics.mean_ranks),
            as_grid(rank_and_wins),
            [
                "Mean rank by accuracy within a task and seed (1 is best), and in brackets the tasks won. Ties share.",
                (DIVERGED, "A diverged cell ranks last."),
            ],
        ),
        table(
            "task_spread",
            "Spread across tasks",
            _when(several_tasks, statistics.macro_means),
            as_grid(_spread),
            "Macro-mean accuracy in percent, and in brackets the standard deviation of the tasks' means. It shows how "
            "much the tasks differ, not how certain the mean is.",
        ),
    ]


def comparison_tables(facets: list[Facet], versus: str | None) -> list[Table]:
    table = functools.partial(faceted, facets)
    record = "wins, ties and losses over tasks"
    tables = [
        table(
            "pairwise",
            "Pairwise differences",
            statistics.pairwise,
            as_grid(_difference, "other", ["attack"]),
            [
                f"The row's accuracy minus the column's, in points, with seeds paired; in brackets its {record}.",
                (INTERVAL, "The 95% intervals are not corrected for the number of comparisons."),
            ],
        ),
        table(
            "probability",
            "Probability that one rule beats another",
            lambda cells: statistics.pairwise(cells)[["attack", "aggregator", "other", "probability", "diverged"]],
            as_grid(lambda row: marked(f"{row.probability:.2f}", row), "other", ["attack"]),
            "The chance that the row's rule is more accurate than the column's on a task and seed drawn from this "
            "study. A tie counts as a half.",
        ),
    ]
    if versus is None:
        return tables
    entries: dict[str, Entry] = {
        "difference": _change,
        "tasks": _record,
        "probability": lambda row: f"{row.probability:.2f}",
        "verdict": _verdict,
        "more seeds needed": _more_seeds,
    }
    against = table(
        "versus",
        f"Every rule against {versus}",
        _when(lambda cells: cells["aggregator"].eq(versus).any(), lambda cells: statistics.pairwise(cells, versus)),
        as_list(entries, by=["attack"]),
        f"Each rule's accuracy minus that of {versus}, in points, with seeds paired; its {record}; and the chance that "
        "it is ahead on one task and seed. The verdict says whether the 95% interval excludes zero. The last "
        "column is a rough plan: the seeds to add for it to do so, if the difference and its spread held.",
    )
    return [against, *tables]


def detail_tables(facets: list[Facet]) -> list[Table]:
    table = functools.partial(faceted, facets)
    entries = {
        "accuracy": metric_entry("accuracy"),
        "ECE": metric_entry("ece"),
        "worst client": metric_entry("worst_client_accuracy"),
    }
    tables = [
        table(
            "calibration_fairness",
            "Calibration and the worst client",
            _when(lambda cells: R2 not in cells, statistics.beside_accuracy),
            as_list(
                entries,
                by=["attack"],
                best={"accuracy": "accuracy", "ECE": "ece", "worst client": "worst_client_accuracy"},
            ),
            [
                "Accuracy, expected calibration error (lower is better) and accuracy on the worst-served client, in "
                "percent.",
                OVER_SEEDS,
                (DIVERGED, "The last two leave out diverged cells."),
            ],
        ),
        table(
            "tasks",
            "Accuracy on each task",
            statistics.task_means,
            as_grid(mean_entry, by=["dataset", "model"], best="accuracy"),
            ["Accuracy in percent over every seed that the rule itself finished.", OVER_SEEDS],
        ),
        table(
            "seeds",
            "Accuracy of each seed",
            _when(_several("seed"), _each_seed),
            as_grid(_seed_entry, "seed", by=["dataset", "model", "attack"]),
            "Accuracy in percent, with a column for each seed. With few seeds, these say more than an interval.",
        ),
    ]
    nouns: dict[Literal["dataset", "model"], str] = {"dataset": "dataset", "model": "architecture"}
    for by, noun in nouns.items():
        tables += [
            table(
                f"ranks_by_{by}",
                f"Ranks by {noun}",
                _when(_several(by), functools.partial(statistics.ranks_by, by=by)),
                as_grid(_rank, by, ["attack"]),
                f"Mean rank by accuracy on the tasks of each {noun}; 1 is best.",
            ),
            table(
                f"leave_one_{by}_out",
                f"Leaving one {noun} out",
                _when(_several(by), functools.partial(statistics.leave_one_out, by=by)),
                as_grid(_rank, "without", ["attack"]),
                f"Mean rank by accuracy without the column's {noun}. An order that holds in every column does not "
                f"rest on one {noun}.",
            ),
        ]
    coverage = table(
        "coverage",
        "Cells behind each mean",
        lambda cells: statistics.macro_means(cells).drop(columns=["mean", "margin", "sd"]),
        as_grid(_coverage),
        "A failed or missing cell leaves its task and seed out of every rule's mean under that condition. A rule with "
        "no finished cell under a condition is not compared there.",
    )
    return [*tables, coverage]
