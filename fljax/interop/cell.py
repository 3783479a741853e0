"""A result made elsewhere."""

from dataclasses import dataclass
from typing import Any


@dataclass
class ForeignCell:
    labels: dict[str, Any]
    """`dataset`, `model`, `aggregator`, `attack` and `seed`."""
    axes: dict[str, Any]
    """The other axes that apply to this cell."""
    status: str
    rounds: int | None
    metrics: dict[str, float | None]
    """Of `FIGURES`, with None for what was not measured."""
    history: list[dict[str, Any]]
    """`round`, `METRICS` and `DIAGNOSTICS` for each round, where these are known."""
    facts: dict[str, Any]
    """Those of `FACT_COLUMNS` that are known."""
    source: dict[str, Any]
    """The `file` read and its `sha256`, and the `config` of a run folder."""

    @property
    def identity(self) -> tuple[Any, ...]:
        return (*self.labels.values(), frozenset(self.axes.items()))
