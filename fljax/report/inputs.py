"""What a report is made from."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd


@dataclass
class StudyData:
    """A study's results as tables. What was not measured is NaN."""

    title: str
    cells: pd.DataFrame
    """`CELL_COLUMNS` and then the axes: a row per cell of the study, in its order. A missing cell is `incomplete`."""
    rounds: pd.DataFrame
    """`ROUND_COLUMNS` and then the axes: a row per cell and round, from 1. Metrics are NaN between evaluations."""
    facts: pd.DataFrame
    """`FACT_COLUMNS`, indexed by cell.

    `clean`: there is no attack. `backdoor`: the attack has a trigger. `reference`: the aggregator is a reference line,
    not a competitor. `seen_in_fitting`: whether a learned rule was fitted on the cell's attack; None for other rules.
    `error`: why the cell failed or diverged. `environment`: versions, commit and device in one line.
    """
    axes: list[str] = field(default_factory=list)
    """The other axes' columns. NaN there means that the axis does not apply, so the cell belongs to every facet."""
    class_mix: Callable[[str], np.ndarray | None] = lambda cell: None
    """A cell's training examples by client and class."""
    client_weights: Callable[[str], pd.DataFrame | None] = lambda cell: None
    """A cell's `round`, `client`, `malicious` and `weight`, a row per round and client present."""
