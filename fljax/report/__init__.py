"""Statistics, tables, figures and a page, made from stored results. Nothing here trains or imports JAX."""

from fljax.report.inputs import StudyData
from fljax.report.summary import headline

__all__ = ["StudyData", "headline"]
