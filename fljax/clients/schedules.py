"""Schedules of the clients' learning rate: each gives a round's factor on `clients.lr`. Rounds count from 1."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Self, overload

from pydantic import Field

from fljax.errors import InputError
from fljax.options import Count, Fraction
from fljax.registry import Component, Function, Registry

Shrink = Annotated[float, Field(gt=0, le=1)]


class Schedule(Component):
    """A function that gives a round's factor. See `schedule`."""

    kind = "schedule"
    supplied = frozenset({"round", "rounds"})

    @classmethod
    def around(cls, live: Callable[..., Any], name: str) -> Self:
        """An optax schedule takes the number of rounds that are done."""
        if cls.supplied & inspect.signature(live).parameters.keys():
            return cls(live, name=name)

        def by_count(*, round: int) -> float:
            return live(round - 1)

        by_count.__module__ = ""
        return cls(by_count, name=name)

    def __call__(self, *data: Any, **given: Any) -> float:
        if not 0 <= (factor := float(super().__call__(**given))) < math.inf:
            raise InputError(
                f"{self} gives {factor} in round {given.get('round')}, but a factor on a rate is 0 or more."
            )
        return factor


SCHEDULES: Registry[Schedule] = Registry("schedule")


@overload
def schedule(fn: Function, /, **settings: Any) -> Schedule: ...
@overload
def schedule(**settings: Any) -> Callable[[Function], Schedule]: ...
def schedule(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(*, ...)` a schedule, for `clients.schedule`. It runs in Python, and may ask for `round` and `rounds`.

    Args:
        fn: Returns the round's factor on `clients.lr`.
        **settings: `name`, `aliases`, `version` and `revision`, as for `aggregator`.
    """
    return SCHEDULES.decorator(Schedule, fn, **settings)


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
