"""Aggregators and pre-aggregators: pure functions over stacked updates."""

from fljax.aggregators.base import AGGREGATORS, PRE_AGGREGATORS, Aggregate, Evidence, Mixed, aggregator, pre_aggregator

__all__ = ["AGGREGATORS", "PRE_AGGREGATORS", "Aggregate", "Evidence", "Mixed", "aggregator", "pre_aggregator"]
