"""Aggregators and pre-aggregators: pure functions over stacked updates."""

from fljax.aggregators.averaging import fedavg, rlr
from fljax.aggregators.base import AGGREGATORS, PRE_AGGREGATORS, Aggregate, Evidence, Mixed, aggregator, pre_aggregator
from fljax.aggregators.clipping import centered_clipping, geometric_median, norm_clipping
from fljax.aggregators.clustering import flame, signguard
from fljax.aggregators.coordinatewise import meamed, median, trimmed_mean
from fljax.aggregators.learned.attention import attention
from fljax.aggregators.neighbours import bulyan, krum, monna, multi_krum
from fljax.aggregators.pareto import fedpareto, fedpareto_verified
from fljax.aggregators.preaggregation import arc, bucketing, nnm, static_clipping
from fljax.aggregators.similarity import fltrust, foolsgold
from fljax.aggregators.spectral import caf, dnc
from fljax.aggregators.subsets import mda, smea

__all__ = [
    "AGGREGATORS",
    "PRE_AGGREGATORS",
    "Aggregate",
    "Evidence",
    "Mixed",
    "aggregator",
    "arc",
    "attention",
    "bucketing",
    "bulyan",
    "caf",
    "centered_clipping",
    "dnc",
    "fedavg",
    "fedpareto",
    "fedpareto_verified",
    "flame",
    "fltrust",
    "foolsgold",
    "geometric_median",
    "krum",
    "mda",
    "meamed",
    "median",
    "monna",
    "multi_krum",
    "nnm",
    "norm_clipping",
    "pre_aggregator",
    "rlr",
    "signguard",
    "smea",
    "static_clipping",
    "trimmed_mean",
]
