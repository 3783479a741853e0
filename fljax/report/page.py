"""Writes a report: the page, and its tables and figures as files."""

import base64
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

import fljax
from fljax.errors import InputError, suggest
from fljax.report import wording
from fljax.report.faceting import facets
from fljax.report.folder import replace_report
from fljax.report.inputs import StudyData
from fljax.report.main_metric import reworded
from fljax.report.names import proper
from fljax.report.notes import notes, overview
from fljax.report.statistics.final import require_rule
from fljax.report.tables import audit, backdoors, final, formats, metrics, sweeps, tuning

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def write_report(data: StudyData, folder: Path, *, versus: str | None = None) -> Path:
    """Write `index.html`, `tables/` and `figures/` in the folder, and return the page's path.

    Args:
        data: From `Results.data`.
        folder: Where to write. What an earlier report wrote there is replaced, unless it has been edited.
        versus: A rule to compare all others with.
    """
    from fljax.report.figures.gallery import draw_all  # matplotlib is slow to import, and `headline` does without it

    _require_cells(data)
    if versus is not None:
        require_rule(data.cells, versus)
    parts = facets(data)
    groups = {
        "accuracy": final.accuracy_tables(parts),
        "tuning": tuning.tuning_tables(data),
        "metrics": metrics.metric_tables(parts, data.metrics),
        "sweeps": sweeps.sweep_tables(data),
        "backdoor": backdoors.backdoor_tables(data, parts),
        "comparison": final.comparison_tables(parts, versus),
        "detail": final.detail_tables(parts),
        "attackers": [metrics.detection_table(parts), *audit.attacker_tables(data, parts)],
        "provenance": audit.provenance_tables(data, parts),
    }
    groups = {name: [table for table in group if len(table.numbers)] for name, group in groups.items()}
    for table in (table for group in groups.values() for table in group):
        table.remark(wording.privacy(data.cells)).reword(lambda text: reworded(text, data.cells))
    gallery = draw_all(data, parts)

    files: dict[str, str | bytes] = {}
    for table in (table for group in groups.values() for table in group):
        files |= {f"tables/{name}": text for name, text in formats.as_files(table).items()}
    for picture in (picture for series in gallery.values() for picture in series.pictures):
        files[f"figures/{picture.name}.png"] = picture.png
        files[f"figures/{picture.name}.pdf"] = picture.pdf
    files["index.html"] = _template().render(
        title=data.title,
        overview=overview(data.cells),
        notes=notes(data, parts),
        tables=groups,
        figures=gallery,
        version=fljax.__version__,
    )
    replace_report(Path(folder), files)
    return Path(folder) / "index.html"


def figure(data: StudyData, name: str, panel: str | int | None = None) -> "Figure":
    """One of the report's figures, which a notebook displays, and which can be changed and saved as any other.

    Args:
        data: From `Results.data`.
        name: Its file's name in `figures/` without the suffix, such as `heat_map` or `learning_2`. Without the
            number, it is the first of its kind. Those that the page leaves out can be had too.
        panel: The title or the number, from 1, of the only panel to keep.
    """
    from fljax.report.figures.gallery import draw_one

    _require_cells(data)
    return draw_one(data, name, panel)


def client_figure(clients: "pd.DataFrame", column: str, rule: str, attack: str) -> "Figure":
    """A column of one cell's rows of `Results.clients`, by client and round."""
    from fljax.report.figures import drawing
    from fljax.report.figures.clients import by_client_and_round

    known = [name for name in clients.columns[4:] if clients[name].notna().any()]
    if column not in known:
        raise InputError(f"This cell of {rule} has no values of '{column}' for its clients. {suggest(column, known)}")
    with drawing.house_style():
        figure = by_client_and_round({f"{proper(rule)}; {proper(attack)}": clients}, column, "")
        figure.draw_without_rendering()
    return figure


def _require_cells(data: StudyData) -> None:
    if data.cells.empty:
        raise InputError(f"'{data.title}' has no cells to report. Run or import a study first.")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "rows": formats.text_rows,
        "bold": formats.bold,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    return environment.from_string(resources.files("fljax.report").joinpath("page.html").read_text("utf-8"))
