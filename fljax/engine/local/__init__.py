"""Local training: the client program, one step on many lanes, and the two loops over the steps."""
