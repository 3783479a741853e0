"""Writes a report: the page, and its tables and figures as files."""

import base64
from importlib import resources
from pathlib import Path

import jinja2
import pandas as pd

import fljax
from fljax.errors import InputError
from fljax.files import write_atomically
from fljax.report.csv_text import plain, to_csv
from fljax.report.faceting import Facet, facets, shared_baselines, varied_axes, with_facts
from fljax.report.inputs import StudyData
from fljax.report.statistics.final import macro_means, require_rule
from fljax.report.tables import audit, final, formats
from fljax.report.wording import counted

_SUFFIXES = {"tables": (".csv", ".md", ".tex"), "figures": (".pdf", ".png")}


def write_report(data: StudyData, folder: Path, *, versus: str | None = None) -> Path:
    """Write `index.html`, `tables/` and `figures/` in the folder, and return the page's path.

    Args:
        data: From `Results.data`.
        folder: Where to write. Tables and figures that an earlier report left there are removed.
        versus: A rule to compare all others with.
    """
    from fljax.report.figures.gallery import draw_all  # matplotlib is slow to import, and `headline` does without it

    if data.cells.empty:
        raise InputError(f"'{data.title}' has no cells to report. Run or import a study first.")
    if versus is not None:
        require_rule(data.cells, versus)
    parts = facets(data)
    groups = {
        "accuracy": final.accuracy_tables(parts),
        "backdoor": final.backdoor_tables(parts),
        "comparison": final.comparison_tables(parts, versus),
        "detail": final.detail_tables(parts),
        "attackers": audit.attacker_tables(data, parts),
        "provenance": audit.provenance_tables(data, parts),
    }
    groups = {name: [table for table in group if len(table.numbers)] for name, group in groups.items()}
    gallery = draw_all(data, parts)

    files: dict[str, str | bytes] = {}
    for table in (table for group in groups.values() for table in group):
        files[f"tables/{table.name}.csv"] = to_csv(table.numbers)
        files[f"tables/{table.name}.md"] = formats.to_markdown(table)
        files[f"tables/{table.name}.tex"] = formats.to_latex(table)
    for picture in (picture for series in gallery.values() for picture in series.pictures):
        files[f"figures/{picture.name}.png"] = picture.png
        files[f"figures/{picture.name}.pdf"] = picture.pdf
    files["index.html"] = _template().render(
        title=data.title,
        overview=_overview(data.cells),
        notes=_notes(data, parts),
        tables=groups,
        figures=gallery,
        version=fljax.__version__,
    )
    _store(files, Path(folder))
    return Path(folder) / "index.html"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"rows": formats.text_rows, "base64": lambda content: base64.b64encode(content).decode()}
    return environment.from_string(resources.files("fljax.report").joinpath("page.html").read_text("utf-8"))


def _store(files: dict[str, str | bytes], folder: Path) -> None:
    for name in _SUFFIXES:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    for name, suffixes in _SUFFIXES.items():
        for path in list((folder / name).iterdir()):
            if path.suffix in suffixes and path.is_file() and f"{name}/{path.name}" not in files:
                path.unlink()


def _overview(cells: pd.DataFrame) -> str:
    sizes = [
        counted(len(cells[["dataset", "model"]].drop_duplicates()), "task"),
        counted(cells["aggregator"].nunique(), "rule"),
        counted(cells["attack"].nunique(), "condition"),
        counted(cells["seed"].nunique(), "seed"),
    ]
    status = cells["status"].replace("incomplete", "missing").value_counts()
    counts = ", ".join(
        f"{status[name]:,} {name}" for name in ("done", "diverged", "failed", "missing") if name in status
    )
    datasets, models = (", ".join(cells[key].unique()) for key in ("dataset", "model"))
    return f"{', '.join(sizes)}. {counted(len(cells), 'cell')}: {counts}. Data: {datasets}. Models: {models}."


def _notes(data: StudyData, parts: list[Facet]) -> list[str]:
    """What a reader must know before trusting the first table."""
    cells, axes = with_facts(data), varied_axes(data)
    means = pd.concat([macro_means(facet.cells) for facet in parts])
    bare = means["mean"].notna() & means["margin"].isna()
    notes = []
    if not cells["status"].isin(["done", "diverged"]).any():
        notes.append("No cell has finished yet.")
    elif cells.groupby(["dataset", "model"])["seed"].nunique().max() == 1:
        notes.append("With one seed this report is descriptive: it has no intervals, and a difference may be chance.")
    elif bare.any():
        notes.append("A mean without an interval is descriptive: one of its tasks has only one seed to compare.")
    if means["dropped"].any():
        notes.append(
            "Rules are compared on the tasks and seeds that all of them finished, which leaves out some finished "
            "cells. “Cells behind each mean” counts them, and “Accuracy on each task” includes them."
        )
    if axes:
        notes.append(f"Results are given apart for each value of {' and '.join(axes)}.")
    for axis, value in shared_baselines(cells, axes).items():
        notes.append(f"Clean cells were run only at {axis} = {plain(value)}; they are the baseline at every value.")
    if by_task := [axis for axis in data.axes if axis not in axes and cells[axis].nunique() > 1]:
        notes.append(f"The tasks also differ in {' and '.join(by_task)}, of which each task has one value.")
    return notes
