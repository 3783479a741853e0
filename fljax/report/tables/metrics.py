"""The tables of metrics other than accuracy and success rates, each for the studies that measured it."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fljax.columns import DETECTION
from fljax.report.faceting import Facet
from fljax.report.statistics.backdoors import detection_rates
from fljax.report.statistics.final import macro_means
from fljax.report.statistics.pairing import measured
from fljax.report.tables.final import OVER_SEEDS, Entry, as_grid, as_list, faceted
from fljax.report.tables.formats import DIVERGED, Table
from fljax.report.tables.summary import mean_entry
from fljax.report.wording import estimate, marked, percent

_LEFT_OUT = DIVERGED, "Diverged cells are left out."
_METRICS = {
    "balanced_accuracy": (
        "Balanced accuracy",
        "The mean of the classes' recalls, in percent. With C classes, one answer for everything scores 100/C, "
        "however large its class is.",
        (DIVERGED, "So does a diverged cell."),
    ),
    "macro_f1": ("Macro F1", "The mean of the classes' F1 scores, in percent.", _LEFT_OUT),
    "auc": ("AUC", "The area under the ROC curve, in percent, on tasks with two classes. Chance is 50.", _LEFT_OUT),
    "perplexity": ("Perplexity", "The exponential of the test loss. Lower is better.", _LEFT_OUT),
}
_OF_SOME = {
    "worst_node_accuracy": ("The worst node", "The lowest test accuracy of an honest node's model, in percent."),
    "consensus_distance": (
        "Consensus distance",
        "The mean squared distance of the honest nodes' models from their mean.",
    ),
    "personal_accuracy": ("Personal accuracy", "An honest client's accuracy on its own held-out examples, in percent."),
    "personal_asr": ("Personal ASR", "The attack's success rate on an honest client's own model, in percent."),
    "rmse": ("RMSE", "The root of the mean squared error on the test set, in the label's units. Lower is better."),
    "mae": ("MAE", "The mean absolute error on the test set, in the label's units. Lower is better."),
    "r2": (
        "R²",
        "The share of the test labels' variance that the model explains. Other tables count one below 0 as 0.",
    ),
}
_SPENT = {
    "epsilon": ("Privacy spent", "The ε of the client or example that is worst off, as a mean over seeds."),
    "noise_multiplier": ("Noise", "The deviation of the noise, as a multiple of `privacy.clip`."),
    "bytes_sent": ("Bytes sent", "What all clients together have uploaded."),
}


def _perplexity_entry(row: Any) -> str:
    return marked(estimate(row.mean, row.margin, ".4g", 1, np.inf), row)


def _beyond_accuracy(cells: pd.DataFrame, metric: str) -> pd.DataFrame:
    """The metric's means, unless it was not measured or repeats the accuracy to the printed digit."""
    differs = np.abs(measured(cells, metric) - measured(cells, "accuracy")) >= 5e-4
    return macro_means(cells, metric) if differs.any() else pd.DataFrame()


def _number_entry(row: Any) -> str:
    return marked(estimate(row.mean, row.margin, ".4g", -np.inf, np.inf), row)


def _further_table(facets: list[Facet], metric: str) -> Table:
    title, caption, entry = metric, f"The final {metric} on the test set.", _number_entry
    if metric in _OF_SOME:
        (title, caption), entry = _OF_SOME[metric], mean_entry if metric.endswith(("accuracy", "asr")) else entry
    elif metric in _SPENT:
        title, caption = _SPENT[metric]
    elif group := re.fullmatch(r"asr(_unattacked)?_(\d+)", metric):
        title, entry = f"ASR of group {group[2]}{', unattacked' * bool(group[1])}", mean_entry
        caption = f"The success rate (%) of that group's attack{' on a model that was not poisoned' * bool(group[1])}."

    def statistic(cells: pd.DataFrame) -> pd.DataFrame:
        finite = np.isfinite(measured(cells, metric))
        return (
            macro_means(cells[cells["attack"].isin(cells["attack"][finite])], metric)
            if finite.any()
            else pd.DataFrame()
        )

    diverged = (
        (DIVERGED, "A diverged cell counts as chance.") if metric in _OF_SOME and "accuracy" in metric else _LEFT_OUT
    )
    layout = as_grid(entry, best=metric if metric in _OF_SOME else None)
    return faceted(facets, f"metric_{metric}", title, statistic, layout, [caption, OVER_SEEDS, diverged])


def metric_tables(facets: list[Facet], further: Sequence[str] = ()) -> list[Table]:
    added = [
        _further_table(facets, metric) for metric in further if not metric.startswith("val_") and metric != "delta"
    ]
    usual = [
        faceted(
            facets,
            metric,
            title,
            functools.partial(_beyond_accuracy, metric=metric),
            as_grid(_perplexity_entry if metric == "perplexity" else mean_entry, best=metric),
            [caption, diverged, OVER_SEEDS],
        )
        for metric, (title, caption, diverged) in _METRICS.items()
    ]
    return usual + added


def detection_table(facets: list[Facet]) -> Table:
    def rate(name: str) -> Entry:
        def entry(row: Any) -> str:
            mean, margin, dropped = (getattr(row, name + part) for part in ("", "_margin", "_dropped"))
            absent = "unpaired" if dropped > row.diverged else "undefined"
            return marked(absent if pd.isna(mean) else percent(mean, margin), row)

        return entry

    def statistic(cells: pd.DataFrame) -> pd.DataFrame:
        table = detection_rates(cells)
        return table if table[list(DETECTION)].notna().any(axis=None) else pd.DataFrame()

    return faceted(
        facets,
        "detection",
        "Attackers and honest clients rejected",
        statistic,
        as_list({"TPR": rate("tpr"), "FPR": rate("fpr"), "FPR without attack": rate("clean_fpr")}, by=["attack"]),
        [
            "In percent. TPR is the share of attackers' updates that a rule rejected, and FPR that of honest updates, "
            "each pooled over a cell's rounds of attack. The last column is the FPR of its other rounds.",
            OVER_SEEDS,
            (
                "undefined",
                "A rate is undefined where the rule gives no verdict on clients, or there was nothing to count.",
            ),
            _LEFT_OUT,
        ],
    )
