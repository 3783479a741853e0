"""The numbers of a report: means, ranks and intervals, as DataFrames."""
