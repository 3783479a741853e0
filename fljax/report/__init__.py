"""Statistics, tables, figures and a page, made from stored results. Nothing here trains or imports JAX."""

from fljax.report.faceting import facets
from fljax.report.inputs import StudyData
from fljax.report.page import figure, write_report
from fljax.report.statistics.audit import attacker_exposure, original_ranks, provenance_ledger
from fljax.report.statistics.backdoors import detection_rates, lifespans
from fljax.report.statistics.final import (
    attack_change,
    backdoor_defences,
    beside_accuracy,
    leave_one_out,
    macro_means,
    mean_ranks,
    pairwise,
    ranks_by,
    task_means,
    worst_case,
)
from fljax.report.statistics.intervals import t_interval, welch_interval
from fljax.report.statistics.standings import standings
from fljax.report.statistics.sweeps import breakdown_points, worst_along
from fljax.report.tables.summary import headline

__all__ = [
    "StudyData",
    "attack_change",
    "attacker_exposure",
    "backdoor_defences",
    "beside_accuracy",
    "breakdown_points",
    "detection_rates",
    "facets",
    "figure",
    "headline",
    "leave_one_out",
    "lifespans",
    "macro_means",
    "mean_ranks",
    "original_ranks",
    "pairwise",
    "provenance_ledger",
    "ranks_by",
    "standings",
    "t_interval",
    "task_means",
    "welch_interval",
    "worst_along",
    "worst_case",
    "write_report",
]
