"""Chooses which figures a study gets. Their number is bounded, however large the study is."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from matplotlib.figure import Figure

from fljax.report.faceting import VARIANT, Facet, with_facts
from fljax.report.figures import clients, rules
from fljax.report.figures.drawing import Picture, Styles, house_style, rule_styles, saved
from fljax.report.inputs import StudyData
from fljax.report.statistics.curves import by_round

MOST_OF_A_KIND = 6
Drawing = Callable[[], Figure | None]


@dataclass
class Series:
    """Figures of one kind, and how many more the study could have had."""

    caption: str
    pictures: list[Picture] = field(default_factory=list)
    omitted: int = 0


def _series(name: str, drawings: list[Drawing], caption: str) -> Series:
    series = Series(caption)
    for index, draw in enumerate(drawings):
        if len(series.pictures) == MOST_OF_A_KIND:
            series.omitted = len(drawings) - index
            break
        if (figure := draw()) is not None:
            series.pictures.append(saved(figure, f"{name}_{index + 1}" if len(drawings) > 1 else name))
    return series


def _heading(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def _learning(data: StudyData, facets: list[Facet], styles: Styles) -> tuple[list[Drawing], list[Drawing]]:
    """The curves of each facet, and those of each task where a facet has several."""
    history = {metric: by_round(data.rounds, metric) for metric in ("accuracy", "asr", "ttlr")}
    draw = partial(rules.learning, history=history, styles=styles)
    overall: list[Drawing] = []
    by_task: list[Drawing] = []
    for facet in facets if len(history["accuracy"]) else []:
        groups = facet.cells.groupby(["dataset", "model"], sort=False)
        tasks = {f"{model} on {dataset}": cells for (dataset, model), cells in groups}
        where = f"mean of {len(tasks)} tasks" if len(tasks) > 1 else next(iter(tasks))
        overall.append(partial(draw, facet.cells, _heading(where, facet.name)))
        if len(tasks) > 1:
            by_task += [partial(draw, cells, _heading(task, facet.name)) for task, cells in tasks.items()]
    return overall, by_task


def _along_axes(facets: list[Facet], styles: Styles) -> list[Drawing]:
    lines = defaultdict(list)
    for facet in facets:
        for axis in [axis for axis in facet.settings if axis != VARIANT]:
            rest = {name: value for name, value in facet.settings.items() if name != axis}
            lines[axis, Facet(rest, facet.cells).name].append(facet)
    # The first figure of every axis comes before the second of any.
    turns: dict[str, int] = defaultdict(int)
    drawings = []
    for (axis, heading), line in lines.items():
        if len(line) > 1:
            turns[axis] += 1
            drawings.append((turns[axis], partial(rules.along_axis, axis, line, heading, styles)))
    return [draw for _, draw in sorted(drawings, key=lambda entry: entry[0])]


def _weights(data: StudyData, facets: list[Facet]) -> list[Drawing]:
    drawings: list[Drawing] = []
    for facet in facets:
        learned = facet.cells[facet.cells["seen_in_fitting"].notna() & facet.cells["status"].isin(["done", "diverged"])]
        for (dataset, model, rule), cells in learned.groupby(["dataset", "model", "aggregator"], sort=False):
            seed = cells["seed"].value_counts(sort=False).idxmax()
            heading = _heading(rule, f"{model} on {dataset}, seed {seed}", facet.name)
            drawings.append(partial(clients.client_weights, data, cells[cells["seed"] == seed], heading))
    return drawings


def draw_all(data: StudyData, facets: list[Facet]) -> dict[str, Series]:
    styles = rule_styles(with_facts(data))
    overall, by_task = _learning(data, facets, styles)
    kinds: dict[str, tuple[list[Drawing], str]] = {
        "heat_map": (
            [partial(rules.heat_map, facet) for facet in facets],
            "The accuracies of the table above, with its marks; brighter is better.",
        ),
        "learning": (
            overall,
            "Test results by round, for the cells that the table compares. Bands are 95% intervals over seeds, where "
            "there are several. From the round in which a cell diverges it counts as chance accuracy.",
        ),
        "task_learning": (by_task, "Learning curves of single tasks."),
        "along_axis": (
            _along_axes(facets, styles),
            "Final results at each value of an axis, evenly spaced. Bars are 95% intervals over seeds, where there are "
            "several.",
        ),
        "class_mix": (
            [partial(clients.class_mix, data, facets)],
            f"Training examples of each class held by each client, for one seed and at most "
            f"{clients.MOST_MIXES} partitions.",
        ),
        "worst_case": (
            [partial(rules.worst_case, facet, styles) for facet in facets],
            "Each rule under its worst attack. Bars are 95% intervals over seeds, where there are several.",
        ),
        "backdoor": (
            [partial(rules.backdoor_scatter, facet, styles) for facet in facets],
            "The attack's success against accuracy: a point per rule and task, averaged over the seeds that did not "
            "diverge. A good defence lies at the lower right.",
        ),
        "weights": (
            _weights(data, facets),
            "The weight that a learned rule gave each client in each round. Attackers are the rows above the orange "
            "line; white means that the client did not take part.",
        ),
    }
    with house_style():
        return {name: _series(name, drawings, caption) for name, (drawings, caption) in kinds.items()}
