"""Settings as the names and values of table columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Plain = dict[str, Any]
"""Nested settings as a study file holds them, before they are validated."""
Scalar = int | float | str
"""A setting's value in a table."""

ROUNDS_AXIS = "rounds_planned"
"""The column of an axis `rounds`, since that name is already the column of rounds done."""
TRIAL, RESULT = "trial", "result"
"""Roles under `tune.under`: a cell that only helps to choose settings, and one that only takes the chosen ones."""


class Criterion(NamedTuple):
    """The metric by which tuning chooses."""

    metric: str = "accuracy"
    lower_is_better: bool = False

    @property
    def column(self) -> str:
        return f"val_{self.metric}"


def flatten(settings: Mapping[str, object], prefix: str = "") -> Plain:
    """Nested settings under dotted keys."""
    flat: Plain = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def compact(value: object) -> str:
    """A setting's value as short text."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {compact(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(compact, value)) + "]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def scalar(value: object) -> Scalar:
    """A number as it is, and anything else as text."""
    return value if isinstance(value, int | float) and not isinstance(value, bool) else compact(value)


def column(axis: str) -> str:
    """An axis's column."""
    return ROUNDS_AXIS if axis == "rounds" else axis
