"""The attention rule's encoder, under its documented import path."""

from fljax.aggregators.learned.encoder import Encoder, encode, initial_weights, is_shared

__all__ = ["Encoder", "encode", "initial_weights", "is_shared"]
