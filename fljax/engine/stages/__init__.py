"""The stages of a round. `fljax/engine/chain.py` has their order."""
