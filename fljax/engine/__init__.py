"""The simulation of a cell: who takes part, local training on lanes, the server's round, and evaluation."""

REVISION = 1
"""Raised when a fix to the engine changes results, so that stored cells are not reused."""
