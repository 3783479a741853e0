"""A cell as pure functions. The host plans a round, and the device runs it: see `federation`."""

REVISION = 1
"""Raised when a fix to the engine changes results, so that stored cells are not reused."""
