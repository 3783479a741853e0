"""Attacks: pure functions over stacked updates, or over one batch of a malicious client."""

from fljax.attacks.base import ATTACKS, Attacked, attack, data_attack

__all__ = ["ATTACKS", "Attacked", "attack", "data_attack"]
