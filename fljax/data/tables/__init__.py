"""Tables: their files, their cells, and the encoding of their columns."""

from fljax.data.tables.columns import Column, Columns
from fljax.data.tables.files import is_table
from fljax.data.tables.reading import read_table

__all__ = ["Column", "Columns", "is_table", "read_table"]
