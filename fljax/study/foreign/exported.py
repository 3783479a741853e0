"""Reads a CSV in the columns of `fljax export`."""

from pathlib import Path
from typing import Any

from fljax.errors import InputError, suggest
from fljax.files import sha256
from fljax.report.inputs import CELL_COLUMNS, METRICS
from fljax.report.statistics import STATUSES
from fljax.study.foreign.cell import ROUNDS_AXIS, ForeignCell
from fljax.study.foreign.sheet import Row, Sheet, read_sheet

_LABELS = ("dataset", "model", "aggregator", "attack")
_FLAGS = ("clean", "backdoor", "reference")
_KNOWN = (*CELL_COLUMNS, *_FLAGS, "num_classes", "f", "round")
_RATES = [metric for metric in METRICS if metric != "loss"]
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_exported(path: Path) -> list[ForeignCell]:
    sheet = read_sheet(path, (*_LABELS, "accuracy"), _KNOWN, METRICS)
    if "round" in sheet.columns:
        raise InputError(f"{path} has a row per round. Import takes a row per cell: export without --rounds.")
    if not sheet.rows:
        raise InputError(f"{path} has a header but no rows. Add a row for each cell.")
    _require_one_unit(sheet)
    source = {"file": path.name, "sha256": sha256(path)}
    cells = [_cell(row, dict(source)) for row in sheet.rows]
    if len({cell.identity for cell in cells}) < len(cells) and all(cell.status == "done" for cell in cells):
        for cell in cells:
            cell.axes |= {ROUNDS_AXIS: cell.rounds} if cell.rounds is not None else {}
    lines: dict[tuple[Any, ...], int] = {}
    for row, cell in zip(sheet.rows, cells, strict=True):
        if (first := lines.setdefault(cell.identity, row.line)) != row.line:
            raise InputError(
                f"{path}, line {row.line}: the cell {', '.join(map(str, cell.labels.values()))} is on line {first} "
                "too. Remove one, or give them different seeds or a column in which they differ."
            )
    return cells


def _require_one_unit(sheet: Sheet) -> None:
    """Beside `85%`, a bare `0.9` may be 90% or 0.9%."""
    for column in _RATES:
        signed = [row for row in sheet.rows if row.text(column).endswith("%")]
        for row in sheet.rows if signed and column not in sheet.percent_columns else []:
            if not row.text(column).endswith("%") and row.rate(column):
                row.refuse(column, f", but line {signed[0].line} has a percent sign. Use one unit in a column.")


def _cell(row: Row, source: dict[str, Any]) -> ForeignCell:
    labels: dict[str, Any] = {name: row.text(name) for name in _LABELS}
    labels["seed"] = row.whole("seed") if "seed" in row.sheet.columns else 1
    for name, label in labels.items():
        if label in ("", None):
            row.refuse(name, ", but every row needs one. Fill it in, or remove the row if it is not a result.")
    metrics = {name: row.rate(name) if name in _RATES else row.number(name) for name in METRICS}
    status = row.text("status").lower().replace("missing", "incomplete") or "done"
    if status not in STATUSES:
        row.refuse("status", f". {suggest(status, STATUSES)}")
    if status == "done" and metrics["accuracy"] is None:
        row.refuse("accuracy", ". Fill it in, or give the row a status: diverged, failed or incomplete.")
    facts: dict[str, Any] = {"num_classes": row.whole("num_classes", 2), "f": row.whole("f")}
    for name in _FLAGS:
        facts[name] = _TRUTH.get(row.text(name).lower())
        if facts[name] is None and row.text(name):
            row.refuse(name, ", but must be true, false or empty.")
    return ForeignCell(
        labels=labels,
        axes={name: _axis_value(row, name) for name in row.sheet.columns if name not in _KNOWN and row.text(name)},
        status=status,
        rounds=row.whole("rounds"),
        metrics=metrics if status == "done" else dict.fromkeys(METRICS),
        history=[],
        facts={name: value for name, value in facts.items() if value is not None},
        source=source,
    )


def _axis_value(row: Row, column: str) -> Any:
    text = row.text(column)
    if text.isdecimal() and row.is_number(column):
        return int(text)
    if row.is_number(column):
        return row.number(column)
    return _TRUTH[text.lower()] if text in ("true", "false", "TRUE", "FALSE") else text
