"""Attacks: pure functions over stacked updates, or over one batch of a malicious client."""

from fljax.attacks.base import ATTACKS, Attacked, attack, data_attack
from fljax.attacks.camouflage import three_dfed
from fljax.attacks.contrastive import chameleon
from fljax.attacks.crafted import alie, ipm, mimic, min_max, min_sum, rop
from fljax.attacks.dissensus import dissensus
from fljax.attacks.evasion import evade
from fljax.attacks.fake import mpaf, poisonedfl
from fljax.attacks.fang import fang_krum, fang_trimmed_mean
from fljax.attacks.feature import feature_trigger
from fljax.attacks.learned import a3fl, iba
from fljax.attacks.line_search import agr_tailored, opt_alie, opt_ipm
from fljax.attacks.own import gaussian, inf, model_replacement, nan, omniscient, sign_flip
from fljax.attacks.poisoning import badnets, dba, label_flip, neurotoxin
from fljax.attacks.sabotage import adaptive
from fljax.attacks.stealth import constrain_and_scale, pgd
from fljax.attacks.unpatched import blended, edge_case
from fljax.attacks.word import word_trigger

__all__ = [
    "ATTACKS",
    "Attacked",
    "a3fl",
    "adaptive",
    "agr_tailored",
    "alie",
    "attack",
    "badnets",
    "blended",
    "chameleon",
    "constrain_and_scale",
    "data_attack",
    "dba",
    "dissensus",
    "edge_case",
    "evade",
    "fang_krum",
    "fang_trimmed_mean",
    "feature_trigger",
    "gaussian",
    "iba",
    "inf",
    "ipm",
    "label_flip",
    "mimic",
    "min_max",
    "min_sum",
    "model_replacement",
    "mpaf",
    "nan",
    "neurotoxin",
    "omniscient",
    "opt_alie",
    "opt_ipm",
    "pgd",
    "poisonedfl",
    "rop",
    "sign_flip",
    "three_dfed",
    "word_trigger",
]
