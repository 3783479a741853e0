"""Schedules of the clients' learning rate: each gives a round's factor on `clients.lr`. Rounds count from 1."""

import math
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from fljax.options import Count, Fraction
from fljax.registry import Component, Registry

Shrink = Annotated[float, Field(gt=0, le=1)]


class Schedule(Component):
    kind = "schedule"
    supplied = frozenset({"round", "rounds"})


SCHEDULES: Registry[Schedule] = Registry("schedule")


def schedule(fn: Callable[..., float]) -> Schedule:
    return SCHEDULES.add(Schedule(fn))


@schedule
def constant() -> float:
    """The same rate in every round."""
    return 1.0


@schedule
def cosine(*, round: int, rounds: int, final: Fraction = 0.0) -> float:
    """Half a cosine, from 1 in the first round towards `final` after the last."""
    return final + (1 - final) * (1 + math.cos(math.pi * (round - 1) / rounds)) / 2


@schedule
def exponential(*, round: int, decay: Shrink = 0.99) -> float:
    """Times `decay` after every round."""
    return decay ** (round - 1)


@schedule
def step(*, round: int, every: Count = 100, factor: Shrink = 0.1) -> float:
    """Times `factor` after each `every` rounds."""
    return factor ** ((round - 1) // every)
