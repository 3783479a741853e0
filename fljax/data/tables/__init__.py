"""Tables: their files, their cells, and the encoding of their columns."""

from fljax.data.tables.columns import Column, Columns

__all__ = ["Column", "Columns"]
