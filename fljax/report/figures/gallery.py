"""Chooses which figures a study gets. Their number on the page is bounded, however large the study is."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from fljax.errors import InputError, suggest
from fljax.report import wording
from fljax.report.faceting import Facet, facets, first_triggers, numeric_pairs, varied_axes, with_facts
from fljax.report.figures import clients, curves, rules, sweeps, triggers
from fljax.report.figures.cropping import only_panel
from fljax.report.figures.drawing import Picture, add_remark, house_style, rule_styles, saved
from fljax.report.inputs import StudyData
from fljax.report.main_metric import reworded
from fljax.report.names import proper
from fljax.report.statistics.curves import by_round

MOST_OF_A_KIND = 6
Drawing = Callable[[], Figure | None]
_SUCCESS = ("asr", "ttlr")
_BARS = "Bars are 95% intervals over seeds, where there are several."


@dataclass
class Series:
    """Figures of one kind, and how many more the study could have had."""

    caption: str
    pictures: list[Picture] = field(default_factory=list)
    omitted: int = 0


def _heading(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def _tasks(facet: Facet) -> list[tuple[pd.DataFrame, str]]:
    """Each task's cells and heading."""
    groups = facet.cells.groupby(["dataset", "model"], sort=False)
    return [(cells, _heading(f"{model} on {dataset}", facet.name)) for (dataset, model), cells in groups]


def _whole(facet: Facet) -> tuple[pd.DataFrame, str]:
    tasks = _tasks(facet)
    return tasks[0] if len(tasks) == 1 else (facet.cells, _heading(f"mean of {len(tasks)} tasks", facet.name))


def _in_turns(rows: Iterable[list[Drawing]]) -> list[Drawing]:
    """The first figure of every row comes before the second of any."""
    return [draw for turn in itertools.zip_longest(*rows) for draw in turn if draw]


def _swept(data: StudyData, *axes: str) -> list[Facet]:
    return [facet for facet in facets(data, axes) if all(facet.cells[axis].nunique() > 1 for axis in axes)]


def _weights(data: StudyData, parts: list[Facet]) -> list[Drawing]:
    drawings: list[Drawing] = []
    for facet in parts:
        learned = facet.cells[facet.cells["seen_in_fitting"].notna() & facet.cells["status"].isin(["done", "diverged"])]
        for (dataset, model, rule), cells in learned.groupby(["dataset", "model", "aggregator"], sort=False):
            seed = cells["seed"].value_counts(sort=False).idxmax()
            heading = _heading(proper(rule), f"{model} on {dataset}, seed {seed}", facet.name)
            drawings.append(partial(clients.client_weights, data, cells[cells["seed"] == seed], heading))
    return drawings


def _triggers(data: StudyData) -> list[Drawing]:
    pictures = [shown for shown in first_triggers(data) if not isinstance(shown.clean, list)]
    drawings: list[Drawing] = []
    for dataset in dict.fromkeys(shown.cell.dataset for shown in pictures):
        rows, step = [shown for shown in pictures if shown.cell.dataset == dataset], triggers.MOST_ROWS
        drawings += [partial(triggers.triggers, rows[at : at + step], dataset) for at in range(0, len(rows), step)]
    return drawings


def _kinds(data: StudyData, parts: list[Facet]) -> dict[str, tuple[list[Drawing], str]]:
    """Every figure that the study may have, not yet drawn, and each kind's caption."""
    styles = rule_styles(with_facts(data))
    history = {metric: by_round(data.rounds, metric) for metric in ("accuracy", *_SUCCESS)}
    logged = parts if len(history["accuracy"]) else []
    lines = partial(curves.by_round, history=history, styles=styles)
    single_tasks = [task for facet in logged if len(tasks := _tasks(facet)) > 1 for task in tasks]
    return {
        "heat_map": (
            [partial(rules.heat_map, facet) for facet in parts],
            "The accuracies of the table above, with its marks; brighter is better.",
        ),
        "learning": (
            [partial(lines, *_whole(facet), metrics=("accuracy",)) for facet in logged],
            "Test accuracy by round, for the cells that the table compares. Bands are 95% intervals over seeds, where "
            "there are several. From the round in which a cell diverges it counts as chance accuracy. An attack that "
            "lasts for only a part of the run is shaded.",
        ),
        "task_learning": (
            [partial(lines, *task, metrics=("accuracy", *_SUCCESS)) for task in single_tasks],
            "Learning curves of single tasks.",
        ),
        "unfinished": (
            [partial(curves.unfinished, facet, history, styles) for facet in logged],
            "The cells that have begun and have no result yet, a line for each, as far as their last checkpoints.",
        ),
        "along_axis": (
            _in_turns(
                [partial(sweeps.along_axis, axis, facet, styles) for facet in _swept(data, axis)]
                for axis in varied_axes(data)
            ),
            f"Final results at each value of an axis at which cells ran. {_BARS} With no attackers, each accuracy "
            "curve starts from the rule's clean cell. A line without points is a rule that lacks the axis.",
        ),
        "worst_by_axes": (
            _in_turns(
                [partial(sweeps.worst_by_axes, pair, facet) for facet in _swept(data, *pair)]
                for pair in numeric_pairs(data)
            ),
            "Each rule's accuracy under the attack that hurts it most on each task; without attackers, its clean "
            "accuracy. Brighter is better, and grey has no result. The marks are those of the tables.",
        ),
        "class_mix": (
            [partial(clients.class_mix, data, parts)],
            f"Training examples of each class held by each client, for one seed and at most "
            f"{clients.MOST_MIXES} partitions.",
        ),
        "worst_case": (
            [partial(rules.worst_case, facet, styles) for facet in parts],
            f"Each rule under its worst attack. {_BARS}",
        ),
        "asr": (
            [partial(lines, *_whole(facet), metrics=_SUCCESS) for facet in logged],
            "Each attack's success by round, with the trigger as it then stood. The rounds of attack are shaded, and "
            "a dotted grey line is the threshold of the lifespan. Bands are 95% intervals over seeds.",
        ),
        "backdoor": (
            [partial(rules.backdoor_scatter, facet, styles) for facet in parts],
            "The attack's success against accuracy: a point per rule and task, averaged over the seeds that did not "
            "diverge. A good defence lies at the lower right.",
        ),
        "triggers": (
            _triggers(data),
            "Test inputs as they are and with each attack's trigger, as it stood at the end of the cell named. The "
            "last column is the first input's change, stretched to full contrast.",
        ),
        "weights": (
            _weights(data, parts),
            "The weight that a learned rule gave each client in each round. Attackers are the rows above the orange "
            "line; white means that the client did not take part.",
        ),
    }


def _named(kind: str, drawings: list[Drawing]) -> dict[str, Drawing]:
    return {f"{kind}_{place + 1}" if len(drawings) > 1 else kind: draw for place, draw in enumerate(drawings)}


def _drawn(data: StudyData, draw: Drawing) -> Figure | None:
    figure = draw()
    for axis in (axis for axes in (figure.axes if figure else ()) for axis in (axes.xaxis, axes.yaxis)):
        axis.label.set_text(reworded(axis.label.get_text(), data.cells))
    if figure is not None and (remark := wording.unfinished(data.cells)):
        add_remark(figure, remark)
    return figure


def draw_all(data: StudyData, parts: list[Facet]) -> dict[str, Series]:
    gallery = {}
    with house_style():
        for kind, (drawings, caption) in _kinds(data, parts).items():
            series = gallery[kind] = Series(reworded(caption, data.cells))
            for place, (name, draw) in enumerate(_named(kind, drawings).items()):
                if len(series.pictures) == MOST_OF_A_KIND:
                    series.omitted = len(drawings) - place
                    break
                if (figure := _drawn(data, draw)) is not None:
                    series.pictures.append(saved(figure, name))
    return gallery


def draw_one(data: StudyData, name: str, panel: str | int | None = None) -> Figure:
    """The figure of this file name. A kind's name alone gives the first of that kind."""
    kinds = {kind: drawings for kind, (drawings, _) in _kinds(data, facets(data)).items()}
    names = {file: [draw] for kind, drawings in kinds.items() for file, draw in _named(kind, drawings).items()} | kinds
    if name not in names:
        raise InputError(f"The report has no figure '{name}'. {suggest(name, names)}")
    with house_style():
        for draw in names[name]:
            if (figure := _drawn(data, draw)) is not None:
                figure = figure if panel is None else only_panel(figure, panel)
                figure.draw_without_rendering()  # ticks are made on first use, in the style that then holds
                return figure
    raise InputError(f"'{data.title}' has nothing to draw in the figure '{name}'.")
