"""What a report is made from."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

Shown = np.ndarray | list[str]
"""Inputs for the eye: uint8 pictures (count, height, width, channels), or a string for each."""


@dataclass
class StudyData:
    """A study's results as tables. What was not measured is NaN.

    Args:
        title: The study's name.
        cells: `CELL_COLUMNS` and then the axes: a row per cell of the study, in order. A missing cell is `incomplete`.
        rounds: `ROUND_COLUMNS` and then the axes: a row per cell and round. Metrics are NaN between evaluations.
        facts: `FACT_COLUMNS`, indexed by cell. `clean`: there is no attack. `backdoor`: the attack has a trigger.
            `reference`: the aggregator is a reference line, not a competitor. `seen_in_fitting`: whether a learned rule
            was fitted on the cell's attack; None for other rules. `error`: why the cell failed or diverged.
            `environment`: versions, commit and device in one line. `server_data`: the rule reads the server's examples.
        axes: The other axes' columns. NaN there means that the axis does not apply, so the cell is in every facet.
        class_mix: Gives a cell's training examples by client and class.
        client_weights: Gives a cell's `round`, `client`, `malicious` and `weight`, a row per round and client present.
        trigger: Gives a few test inputs of a cell with a backdoor: as they are, and with its final trigger.
        tuning: A row per task, rule and tuned key: `dataset`, `model`, any axes, `aggregator`, `key`, the chosen
            `value`, the list of `candidates`, the chosen one's worst `val_accuracy` over the attacks, whether it lies
            `at_edge` of a range, and whether the candidates' cells are `complete`. `cells` has the chosen ones only.
        metrics: Further columns of `cells` and `rounds`, such as those of the study's key `metrics`.
    """

    title: str
    cells: pd.DataFrame
    rounds: pd.DataFrame
    facts: pd.DataFrame
    axes: list[str] = field(default_factory=list)
    class_mix: Callable[[str], np.ndarray | None] = lambda cell: None
    client_weights: Callable[[str], pd.DataFrame | None] = lambda cell: None
    trigger: Callable[[str], tuple[Shown, Shown] | None] = lambda cell: None
    tuning: pd.DataFrame | None = None
    metrics: list[str] = field(default_factory=list)
