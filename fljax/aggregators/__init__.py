"""Aggregators and pre-aggregators: pure functions over stacked updates."""

from fljax.aggregators.averaging import fedavg, rlr
from fljax.aggregators.base import AGGREGATORS, PRE_AGGREGATORS, Aggregate, Evidence, Mixed, aggregator, pre_aggregator
from fljax.aggregators.clipping import centered_clipping, geometric_median, norm_clipping
from fljax.aggregators.clustering import clipped_clustering, flame, signguard
from fljax.aggregators.coordinatewise import meamed, median, trimmed_mean
from fljax.aggregators.energy import mars
from fljax.aggregators.fingerprints import deepsight
from fljax.aggregators.inspection import flare, zeno
from fljax.aggregators.inspector import Inspector
from fljax.aggregators.learned.attention import attention, attention_paper
from fljax.aggregators.neighbours import bulyan, krum, monna, multi_krum
from fljax.aggregators.pareto import fedpareto, fedpareto_verified
from fljax.aggregators.preaggregation import arc, bucketing, nnm, static_clipping
from fljax.aggregators.prediction import fldetector
from fljax.aggregators.relative import scope
from fljax.aggregators.screening import alignins, multi_metrics
from fljax.aggregators.similarity import fltrust, foolsgold
from fljax.aggregators.sparse import lasa, sparsefed
from fljax.aggregators.spectral import caf, dnc
from fljax.aggregators.subsets import mda, smea
from fljax.aggregators.voting import majority_vote

attention_general = attention

__all__ = [
    "AGGREGATORS",
    "PRE_AGGREGATORS",
    "Aggregate",
    "Evidence",
    "Inspector",
    "Mixed",
    "aggregator",
    "alignins",
    "arc",
    "attention",
    "attention_general",
    "attention_paper",
    "bucketing",
    "bulyan",
    "caf",
    "centered_clipping",
    "clipped_clustering",
    "deepsight",
    "dnc",
    "fedavg",
    "fedpareto",
    "fedpareto_verified",
    "flame",
    "flare",
    "fldetector",
    "fltrust",
    "foolsgold",
    "geometric_median",
    "krum",
    "lasa",
    "majority_vote",
    "mars",
    "mda",
    "meamed",
    "median",
    "monna",
    "multi_krum",
    "multi_metrics",
    "nnm",
    "norm_clipping",
    "pre_aggregator",
    "rlr",
    "scope",
    "signguard",
    "smea",
    "sparsefed",
    "static_clipping",
    "trimmed_mean",
    "zeno",
]
