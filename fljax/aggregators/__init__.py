"""Aggregators and pre-aggregators: pure functions over stacked updates."""

from fljax.aggregators.averaging import fedavg, rlr
from fljax.aggregators.base import AGGREGATORS, PRE_AGGREGATORS, Aggregate, Evidence, Mixed, aggregator, pre_aggregator
from fljax.aggregators.coordinatewise import meamed, median, trimmed_mean
from fljax.aggregators.neighbours import bulyan, krum, monna, multi_krum
from fljax.aggregators.pareto import fedpareto, fedpareto_verified
from fljax.aggregators.similarity import fltrust, foolsgold

__all__ = [
    "AGGREGATORS",
    "PRE_AGGREGATORS",
    "Aggregate",
    "Evidence",
    "Mixed",
    "aggregator",
    "bulyan",
    "fedavg",
    "fedpareto",
    "fedpareto_verified",
    "fltrust",
    "foolsgold",
    "krum",
    "meamed",
    "median",
    "monna",
    "multi_krum",
    "pre_aggregator",
    "rlr",
    "trimmed_mean",
]
