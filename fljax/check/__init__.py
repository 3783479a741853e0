"""A table of properties that every rule and attack should have, tried on made-up rounds."""

from fljax.check.table import Finding, check

__all__ = ["Finding", "check"]
