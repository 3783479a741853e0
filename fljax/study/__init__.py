"""Studies: from a study file to cells, from cells to stored results, and back to tables."""
