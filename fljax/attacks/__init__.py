"""Attacks: pure functions over stacked updates, or over one batch of a malicious client."""

from fljax.attacks.base import ATTACKS, Attacked, attack, data_attack
from fljax.attacks.crafted import alie, ipm, mimic, min_max, min_sum
from fljax.attacks.fang import fang_krum, fang_trimmed_mean
from fljax.attacks.line_search import opt_alie, opt_ipm
from fljax.attacks.own import gaussian, inf, model_replacement, nan, omniscient, sign_flip
from fljax.attacks.poisoning import badnets, dba, label_flip, neurotoxin
from fljax.attacks.search import adaptive

__all__ = [
    "ATTACKS",
    "Attacked",
    "adaptive",
    "alie",
    "attack",
    "badnets",
    "data_attack",
    "dba",
    "fang_krum",
    "fang_trimmed_mean",
    "gaussian",
    "inf",
    "ipm",
    "label_flip",
    "mimic",
    "min_max",
    "min_sum",
    "model_replacement",
    "nan",
    "neurotoxin",
    "omniscient",
    "opt_alie",
    "opt_ipm",
    "sign_flip",
]
