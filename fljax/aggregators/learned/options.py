"""The option `fit` of each attention rule."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from fljax.options import Count, Fraction, Index, NonNegative, Positive
from fljax.tree import PyTree

Attacks = tuple[str | dict[str, PyTree], ...]


class Recipe(BaseModel):
    """How an encoder is fitted when a study names none."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    attacks: Attacks = ("omniscient", {"name": "label_flip", "mode": "directed"}, "badnets")
    rounds: Count = 30
    """Of each simulated run."""
    steps: Index = 1000
    """Of Adam, on 32 rounds each; 0 leaves the encoder untrained."""
    lr: Positive = 3e-4
    caution: NonNegative = 0.0
    """The loss is L1, plus this times the attackers' weight."""
    evenness: NonNegative = 0.0
    """The loss also has this times the weights' divergence from even ones on the honest clients."""


class PaperFitting(Recipe):
    """How `attention_paper` is fitted."""

    profiles: Literal[False] = False
    """Its encoder sees principal components alone. The names of stored cells hash this key."""


class GeneralFitting(Recipe):
    """How `attention` is fitted. Data attacks that are not for the task's kind of data are passed over."""

    attacks: Attacks = (
        *("omniscient", {"name": "gaussian", "std": 0.02}, "ipm", "alie"),
        *({"name": "label_flip", "label": "every label flipped"}, {"name": "label_flip", "mode": "directed"}),
        *("badnets", "feature_trigger", "word_trigger"),
    )
    rounds: Count = 10
    steps: Index = 500
    lr: Positive = 2e-3
    caution: NonNegative = 10.0
    evenness: NonNegative = 1.0
    exposure: Fraction = 0.6
    """The share of clean rounds in which training makes some clients odd in random ways, and calls them attackers."""
