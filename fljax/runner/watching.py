"""`on_round`: a user's function that gets each row of `Results.rounds` as it is made."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fljax.columns import FIGURES, HISTORY_COLUMNS
from fljax.results.history import Record, further_metrics
from fljax.runner.outputs import spending
from fljax.study.cells import Cell
from fljax.study.flat import RESULT

OnRound = Callable[[dict[str, Any]], object]


class Stopped(Exception):
    """`on_round` has raised, which is the cause of this. The cells are checkpointed."""


class Watcher:
    """Reports the rounds of a study's own cells, and not those of its warm starts and floors."""

    def __init__(self, on_round: OnRound, cells: Sequence[Cell]) -> None:
        self._on_round, self._cells = on_round, set(cells)
        self._spending = functools.cache(spending)

    def report(self, cell: Cell, history: Sequence[Record]) -> None:
        for record in history if cell in self._cells else ():
            record = record | self._spending(cell).get(record["round"], {})
            figures = {name: record.get(name, math.nan) for name in (*HISTORY_COLUMNS, *further_metrics([record]))}
            if cell.tuned and cell.role != RESULT:  # a candidate's test figures would invite choosing by them
                hidden = (*FIGURES, *further_metrics([record]))
                figures |= {name: math.nan for name in figures if name in hidden and not name.startswith("val_")}
            try:
                self._on_round({"cell": cell.id, **cell.labels, **figures, **cell.axes, **cell.tuned})
            except Exception as error:  # from the user's function
                raise Stopped from error
