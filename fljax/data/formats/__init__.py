"""Readers of the built-in datasets' native files, each with the addresses and hashes of those files."""
