"""Attacks: pure functions over stacked updates, or over one batch of a malicious client."""

from fljax.attacks.base import ATTACKS, Attacked, attack, data_attack
from fljax.attacks.own import gaussian, sign_flip
from fljax.attacks.poisoning import badnets

__all__ = ["ATTACKS", "Attacked", "attack", "badnets", "data_attack", "gaussian", "sign_flip"]
