"""The attention rule's encoder, under its documented import path."""

from fljax.aggregators.learned.encoder import Encoder, initial_weights

__all__ = ["Encoder", "initial_weights"]
