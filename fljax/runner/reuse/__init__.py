"""Training that is done once and built on: a shared clean prefix, and a stored cell of fewer rounds."""
