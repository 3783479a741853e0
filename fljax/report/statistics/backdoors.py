"""How long a backdoor outlives its attack, and how well rules tell attackers from honest clients."""

import numpy as np
import pandas as pd

from fljax.columns import DETECTION, STATUSES
from fljax.report.statistics.final import macro_means
from fljax.report.statistics.pairing import measured

_SETTINGS = ["attack_stop", "eval_every", "lifespan_threshold"]
_RATES = ["peak_asr", "asr_at_stop", "asr", "asr_unattacked"]


def detection_rates(cells: pd.DataFrame) -> pd.DataFrame:
    """By condition and rule: macro means of `tpr`, `fpr` and `clean_fpr`, which are NaN where they are undefined.

    Each is followed by its `_margin`, and by the cells that were `_dropped` because another rule lacks them.

    Args:
        cells: One facet's cells.
    """
    cells = cells.assign(**{name: measured(cells, name) for name in DETECTION})
    table = macro_means(cells, "tpr")[["attack", "aggregator", *STATUSES]]
    for name in DETECTION:
        table[[name, f"{name}_margin", f"{name}_dropped"]] = macro_means(cells, name)[["mean", "margin", "dropped"]]
    return table


def lifespans(cells: pd.DataFrame, rounds: pd.DataFrame) -> pd.DataFrame:
    """By task, attack and rule: the `median` lifespan over the rule's own finished seeds, and each of the `seeds`.

    A backdoor that never fell has only a lower bound, which the `censored` cells count. The median is `at_least` its
    value where it would grow if they had lasted longer. `asr_at_stop` is the mean ASR at the last evaluation up to the
    attack's last round, and `read_at` is that evaluation's round.

    Args:
        cells: One facet's cells, as `facets` gives them.
        rounds: Their rounds, as in `Results.rounds`.
    """
    keys = ["dataset", "model", "attack", *_SETTINGS, "aggregator"]
    names = [*_SETTINGS, "lifespan", "peak_asr", "asr", "asr_unattacked"]
    cells = cells.assign(**{name: measured(cells, name) for name in names})
    cells = cells.assign(censored=measured(cells, "lifespan_censored") == 1)
    cells = cells[cells["attack"].isin(cells["attack"][cells["lifespan"].notna()])]
    rounds = rounds.loc[rounds["asr"].notna(), ["cell", "round", "asr"]].merge(cells[["cell", "attack_stop"]])
    before = rounds[rounds["round"] <= rounds["attack_stop"]]
    last = before.sort_values("round").drop_duplicates("cell", keep="last").set_index("cell").reindex(cells["cell"])
    cells = cells.assign(asr_at_stop=measured(last, "asr"), read_at=measured(last, "round"))
    rows = []
    for key, own in cells.groupby(keys, sort=False, dropna=False):
        done = own[(own["status"] == "done") & own["lifespan"].notna()]
        median, longest = done["lifespan"].median(), done["lifespan"].mask(done["censored"], np.inf).median()
        seeds = ", ".join(map(rounds_lasted, done["lifespan"], done["censored"]))
        rates = [*done[_RATES].mean(), done["read_at"].min()]
        counts = [own["status"].eq(status).sum() for status in STATUSES]
        rows.append((*key, median, longest > median, done["censored"].sum(), seeds, *rates, *counts))
    figures = ["median", "at_least", "censored", "seeds", *_RATES, "read_at"]
    return pd.DataFrame(rows, columns=[*keys, *figures, *STATUSES])


def rounds_lasted(rounds: float, at_least: bool) -> str:
    return f"≥ {rounds:g}" if at_least else f"{rounds:g}"
