"""Samplers, which choose each round's clients."""

from collections.abc import Callable
from typing import Any, overload

import numpy as np

from fljax.errors import InputError
from fljax.registry import Drawn, Function, Registry


class Sampler(Drawn):
    """A function that gives a round's clients. See `sampler`."""

    kind = "sampler"
    supplied = frozenset({"round", "num_clients", "per_round", "num_samples", "rng"})

    def __call__(self, *data: Any, **given: Any) -> np.ndarray:
        clients, count = self.draw(**given), given["per_round"]
        if problem := self.not_clients(clients, count, given["num_clients"]):
            raise InputError(f"{self} must give the {count} clients of round {given['round']}, but gives {problem}.")
        if len(set(clients.tolist())) < count:
            raise InputError(f"{self} gives a client twice in round {given['round']}. Draw without replacement.")
        return clients


SAMPLERS: Registry[Sampler] = Registry("sampler")


@overload
def sampler(fn: Function, /, **settings: Any) -> Sampler: ...
@overload
def sampler(**settings: Any) -> Callable[[Function], Sampler]: ...
def sampler(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(*, ...)` a sampler, for `clients.sampler`. It runs in Python, with NumPy.

    It may ask by name for `round` (from 1), `num_clients`, `per_round`, `num_samples` (each client's training examples)
    and `rng`, a NumPy generator for this seed and round. Any other keyword is an option, which needs a default.

    Args:
        fn: Returns `per_round` different clients, as numbers from 0.
        **settings: `name`, `aliases`, `version`, `revision` and `exempt`, as for `aggregator`.
    """
    return SAMPLERS.decorator(Sampler, fn, **settings)


@sampler
def uniform(*, num_clients: int, per_round: int, rng: np.random.Generator) -> np.ndarray:
    """Every client has the same chance."""
    return rng.choice(num_clients, per_round, replace=False)


@sampler
def by_size(*, per_round: int, num_samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Clients are drawn one by one, each with a chance in proportion to its training examples."""
    return rng.choice(len(num_samples), per_round, replace=False, p=num_samples / num_samples.sum())


@sampler
def cyclic(*, round: int, num_clients: int, per_round: int) -> np.ndarray:
    """The clients take turns, in the order of their numbers."""
    return ((round - 1) * per_round + np.arange(per_round)) % num_clients
