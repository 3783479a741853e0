"""Reads a CSV in the columns of `fljax export`."""

import math
import re
import unicodedata
from pathlib import Path
from typing import Any

from fljax.columns import CELL_COLUMNS, CHOSEN, FACT_COLUMNS, FIGURES, SPENDING, STATUSES
from fljax.errors import InputError, suggest
from fljax.files import sha256
from fljax.interop.cell import ForeignCell
from fljax.interop.sheet import Row, Sheet, read_sheet
from fljax.study.flat import ROUNDS_AXIS

_LABELS = ("dataset", "model", "aggregator", "attack")
_FLAGS = ("clean", "backdoor", "reference", "seen_in_fitting", "server_data")
_KNOWN = (*CELL_COLUMNS, *FACT_COLUMNS, "round", CHOSEN)
_COUNTS = {"num_classes": 2, "f": 0, "attack_start": 1, "attack_stop": 1, "attack_every": 1, "eval_every": 1}
"""The facts that are whole numbers, with the least of each."""
_DOES_NOT_APPLY = ("", "NA", "N/A", "#N/A", "NaN", "nan")
_RATES = [name for name in FIGURES if name not in ("loss", "perplexity", "lifespan", "lifespan_censored")]
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TRUTH |= {"1.0": True, "0.0": False}


def read_exported(path: Path) -> list[ForeignCell]:
    sheet = read_sheet(path, (*_LABELS, "accuracy"), _KNOWN, FIGURES)
    if "round" in sheet.columns:
        raise InputError(f"{path} has a row per round. Import takes a row per cell: export without --rounds.")
    if CHOSEN in sheet.columns:  # a tuned study: the tuned keys, which follow that column, are no axes
        sheet.rows = [row for row in sheet.rows if _flag(row, CHOSEN) is not False]
        sheet.columns = sheet.columns[: sheet.columns.index(CHOSEN)] + [n for n in sheet.columns if n in _KNOWN]
    if not sheet.rows:
        raise InputError(f"{path} has a header but no rows. Add a row for each cell.")
    _require_one_unit(sheet)
    source = {"file": path.name, "sha256": sha256(path)}
    cells = [_cell(row, dict(source)) for row in sheet.rows]
    for column in [name for name in sheet.columns if name not in _KNOWN]:
        if not _is_metric(sheet, column):
            _add_axis(sheet, column, cells)
            continue
        for row, cell in zip(sheet.rows, cells, strict=True):
            value = math.inf if row.text(column) == "inf" else row.number(column)
            cell.metrics[column] = value if cell.status == "done" else None
    _require_one_spelling(sheet, cells)
    lines: dict[tuple[Any, ...], int] = {}
    for row, cell in zip(sheet.rows, cells, strict=True):
        if (first := lines.setdefault(cell.identity, row.line)) != row.line:
            raise InputError(
                f"{path}, line {row.line}: the cell {', '.join(map(str, cell.labels.values()))} is on line {first} "
                "too. Remove one, or give them different seeds or a column in which they differ."
            )
    return cells


def _is_metric(sheet: Sheet, column: str) -> bool:
    """One of a study's `metrics` comes with its twin for the validation data."""
    name = column.removeprefix("val_")
    twins = name in sheet.columns and f"val_{name}" in sheet.columns
    spent = column in SPENDING and (column == "bytes_sent" or "noise_multiplier" in sheet.columns)
    return twins or spent or bool(re.fullmatch(r"asr(_unattacked)?_\d+", column))


def _add_axis(sheet: Sheet, column: str, cells: list[ForeignCell]) -> None:
    """Among numbers, `NA` means that the axis does not apply; among words it is a word."""
    stated = [row for row in sheet.rows if row.text(column) not in _DOES_NOT_APPLY]
    blank = _DOES_NOT_APPLY if all(row.is_number(column) for row in stated) else ("",)
    is_setting = "." in column or column in (ROUNDS_AXIS, "partition")
    needed = len({cell.identity for cell in cells}) < len(cells)
    if not is_setting and not needed and len({row.text(column) for row in stated}) == len(cells) > 1:
        raise InputError(
            f"{sheet.path}: the column '{column}' differs in every row, so as an axis it would leave no two cells to "
            "compare. Remove it, or if it is a setting, give it a dotted name such as partition.alpha."
        )
    for row, cell in zip(sheet.rows, cells, strict=True):
        if row.text(column) not in blank:
            cell.axes[column] = _axis_value(row, column)


def _require_one_spelling(sheet: Sheet, cells: list[ForeignCell]) -> None:
    """`Krum` and `krum` are two rules only if they meet in some task, condition and seed."""

    def folded(label: Any) -> str:
        return unicodedata.normalize("NFKC", str(label)).casefold()

    if len({(*map(folded, cell.labels.values()), cell.identity[-1]) for cell in cells}) < len(cells):
        return
    for column in _LABELS:
        first_rows: dict[str, Row] = {}
        for row in sheet.rows:
            first = first_rows.setdefault(folded(row.text(column)), row)
            if first.text(column) != row.text(column):
                row.refuse(column, f", but '{first.text(column)}' on line {first.line}. Spell it in one way.")


def _require_one_unit(sheet: Sheet) -> None:
    """Beside `85%`, a bare `0.9` may be 90% or 0.9%."""
    for column in _RATES:
        signed = [row for row in sheet.rows if row.text(column).endswith("%")]
        for row in sheet.rows if signed and column not in sheet.percent_columns else []:
            if not row.text(column).endswith("%") and row.rate(column):
                row.refuse(column, f", but line {signed[0].line} has a percent sign. Use one unit in a column.")


def _flag(row: Row, column: str) -> bool | None:
    if row.text(column) and row.text(column).lower() not in _TRUTH:
        row.refuse(column, ", but must be true, false or empty.")
    return _TRUTH.get(row.text(column).lower())


def _cell(row: Row, source: dict[str, Any]) -> ForeignCell:
    labels: dict[str, Any] = {name: row.text(name) for name in _LABELS}
    labels["seed"] = row.whole("seed") if "seed" in row.sheet.columns else 1
    for name, label in labels.items():
        if label in ("", None):
            row.refuse(name, ", but every row needs one. Fill it in, or remove the row if it is not a result.")
    readers = dict.fromkeys(_RATES, Row.rate) | {"lifespan_censored": _flag}
    metrics = {name: readers.get(name, Row.number)(row, name) for name in FIGURES}
    if metrics["lifespan"] is not None and metrics["lifespan_censored"] is None:
        row.refuse("lifespan", ", but lifespan_censored does not say whether the backdoor fell. Give true or false.")
    status = row.text("status").lower().replace("missing", "incomplete") or "done"
    if status not in STATUSES:
        row.refuse("status", f". {suggest(status, STATUSES)}")
    if status == "done" and metrics["accuracy"] is None:
        row.refuse("accuracy", ". Fill it in, or give the row a status: diverged, failed or incomplete.")
    facts: dict[str, Any] = {name: row.whole(name, least) for name, least in _COUNTS.items()}
    facts |= {name: row.rate(name) for name in ("lifespan_threshold", "majority_share")}
    facts |= {name: row.text(name) or None for name in ("error", "environment")}
    facts |= {name: _flag(row, name) for name in _FLAGS}
    return ForeignCell(
        labels=labels,
        axes={},
        status=status,
        rounds=row.whole("rounds"),
        metrics=metrics if status == "done" else dict.fromkeys(FIGURES),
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
