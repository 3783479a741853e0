"""Small studies for the report's tests."""

import numpy as np
import pandas as pd
import pytest

from fljax.columns import CELL_COLUMNS, FACT_COLUMNS, FIGURES, KEYS, METRICS, ROUND_COLUMNS
from fljax.report import StudyData


def check(table, **columns):
    for name, expected in columns.items():
        assert table[name].tolist() == pytest.approx(expected, abs=1e-4, nan_ok=True), (name, table[name].tolist())


def cells(results, *, attack="none", dataset="mnist", model="mlp", metric="accuracy", **columns):
    """Cells of one task from `{rule: [a value or a status for each seed]}`."""
    rows = []
    for rule, values in results.items():
        for seed, value in enumerate(values, 1):
            outcome = {"status": value} if isinstance(value, str) else {"accuracy": 0.5, metric: value, **columns}
            axes = {name: setting for name, setting in columns.items() if name not in FIGURES}
            labels = dict(dataset=dataset, model=model, aggregator=rule, attack=attack, seed=seed)
            fixed = dict(status="done", provenance="original", rounds=4, num_classes=10)
            rows.append(dict.fromkeys(FIGURES, np.nan) | labels | fixed | axes | outcome)
    return pd.DataFrame(rows)


def sweep(accuracy, *, fractions=(0.1, 0.2, 0.4), **axes):
    """Frames from `{rule: {attack: [an outcome for each fraction]}}`. The attack `none` has one, at fraction 0."""
    return [
        cells({rule: [value]}, attack=attack, **{"attackers.fraction": fraction}, **axes)
        for rule, by_attack in accuracy.items()
        for attack, values in by_attack.items()
        for fraction, value in zip([0] if attack == "none" else fractions, values, strict=True)
        if value is not None
    ]


def join(*frames):
    table = pd.concat(frames, ignore_index=True)
    return table.assign(cell=[f"c{row}" for row in table.index])


def study(*frames, axes=(), rounds=True, **callbacks):
    """A study of four rounds, evaluated in the second (at half the final value) and the fourth."""
    table = join(*frames)
    facts = table.reindex(columns=["cell", *FACT_COLUMNS]).set_index("cell").assign(f=1)
    facts["clean"] = (table["clean"].eq(True) if "clean" in table else table["attack"] == "none").to_numpy()
    facts["backdoor"] = (table["attack"] == "badnets").to_numpy()
    facts["reference"] = (table["aggregator"] == "oracle").to_numpy()
    history = [
        {key: cell[key] for key in KEYS}
        | {name: cell[name] * number / 4 for name in METRICS if number % 2 == 0}
        | dict(round=number, attackers=number - 1, attacker_weight=(number - 1) / 10)
        for cell in table.to_dict("records")
        for number in range(1, {"done": 5, "diverged": 2}.get(cell["status"], 0) if rounds else 0)
    ]
    history = pd.DataFrame(history, columns=list(ROUND_COLUMNS))
    return StudyData("A study", table[[*CELL_COLUMNS, *axes]], history, facts, list(axes), **callbacks)
