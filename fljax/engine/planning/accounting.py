"""What a cell spends: privacy, by the `dp-accounting` library and for the draws that it really makes, and bytes."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.optimize import brentq

from fljax.data import Dataset
from fljax.engine.planning.draws import Draws
from fljax.engine.settings import Settings
from fljax.engine.task import FlatNetwork
from fljax.errors import InputError, optional
from fljax.registry import call_by_name

Exposure = tuple[float, int]
"""The chance that one release includes what is protected, and the number of releases."""
NOISES = 0.1, 10_000.0
"""The noise that `privacy.epsilon` may ask for. Below it, sampling is given no credit: ε is in the hundreds anyway."""


def _library(module: str) -> Any:
    return optional(f"dp_accounting.{module}", "privacy")


@functools.lru_cache(maxsize=64)
def _one_release(noise: float, chance: float) -> Any:
    # Losses grow as the noise shrinks, and the library's grid would then fill the memory. A coarser one still bounds ε.
    grid = 1e-4 * max(1, (0.7 / noise) ** 4)
    return _library("pld.privacy_loss_distribution").from_gaussian_mechanism(
        noise, sampling_prob=chance, value_discretization_interval=grid
    )


@functools.lru_cache(maxsize=4096)
def epsilon_of(noise: float, chance: float, releases: int, delta: float) -> float:
    """Of a Gaussian mechanism on Poisson samples, for adding or removing one member."""
    if not (releases and noise):
        return math.inf if releases else 0.0
    if chance == 1 or noise < NOISES[0]:
        return float(_library("gaussian_mechanism").get_epsilon_gaussian(noise / math.sqrt(releases), delta))
    return float(_one_release(noise, chance).self_compose(releases).get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=256)
def noise_for(epsilon: float, chance: float, releases: int, delta: float) -> float:
    """The least noise, to a thousandth, under which `epsilon_of` is no more than this."""

    def excess(log_noise: float) -> float:
        return epsilon_of(math.exp(log_noise), chance, releases, delta) / epsilon - 1

    # Sampling only helps, so the noise without it is enough. Halving from there never asks for a costly, tiny noise.
    high = math.log(math.sqrt(releases) * _library("gaussian_mechanism").get_sigma_gaussian(epsilon, delta)) + 1e-6
    if chance < 1:
        while excess(high) > 0:  # by the grid's rounding
            if (high := high + math.log(2)) > math.log(NOISES[1]):
                raise InputError(f"no noise up to {NOISES[1]:,.0f} gives an epsilon as low as {epsilon:g}. Raise it.")
        while excess(high - math.log(2)) < 0:
            high -= math.log(2)
        high = brentq(excess, high - math.log(2), high, xtol=2e-4) + 4e-4
    return float(np.nextafter(np.float32(math.exp(high)), np.float32(np.inf)))


class Ledger:
    """A cell's spending up to each round."""

    def __init__(self, settings: Settings, dataset: Dataset) -> None:
        # Counted as if everyone were honest, so that a clean cell and its attacked twins get the same noise.
        self._settings, self._draws = settings, Draws(settings.with_attacks(), dataset)

    def _exposures(self, rounds: Iterable[int]) -> Iterable[list[Exposure]]:
        """After each of these rising rounds, those of the clients that may be worst off."""
        clients, level, done = self._settings.clients, self._settings.privacy.level, 0
        chances = (
            np.minimum(clients.batch_size / self._draws.sizes, 1) if level == "example" else np.ones(clients.total)
        )
        order, releases = np.argsort(-chances), np.zeros(clients.total, int)
        for last in rounds:
            if level == "client":
                yield [(clients.per_round / clients.total, last)]
                continue
            for answering in map(self._draws.answering, range(done + 1, last + 1)):
                releases[answering.clients] += answering.steps if level == "example" else 1
            # A client is no worse off than one with a higher chance and as many releases.
            most, done = np.maximum.accumulate(releases[order]), last
            yield list(
                {float(chances[order[n]]): int(most[n]) for n in np.flatnonzero(np.diff(most, prepend=0))}.items()
            )

    def noise(self) -> float:
        """`privacy.noise`, or the least that keeps the whole run within `privacy.epsilon`."""
        privacy, noise = self._settings.privacy, 0.0
        if privacy.epsilon is None:
            return privacy.noise or 0.0
        [exposures] = self._exposures([self._settings.rounds])
        for exposure in sorted(exposures, key=lambda exposure: -exposure[0] * math.sqrt(exposure[1])):
            if epsilon_of(noise, *exposure, privacy.delta) > privacy.epsilon:
                noise = noise_for(privacy.epsilon, *exposure, privacy.delta)
        return noise

    def epsilons(self, rounds: Iterable[int], noise: float) -> list[float]:
        delta = self._settings.privacy.delta
        return [max(epsilon_of(noise, *one, delta) for one in exposures) for exposures in self._exposures(rounds)]

    def bytes_sent(self, rounds: Iterable[int], net: FlatNetwork) -> list[int]:
        """By all clients together. A message is the shortest of the compressions that end `clients.send`."""
        settings, rounds = self._settings, list(rounds)
        size = net.shared(settings.server.buffers).size
        bits = 32 * size
        for transform in settings.clients.send:
            length, options = transform.component.bits, transform.component.parse_options(transform.options)
            bits = min(bits, call_by_name(length, options, size)) if length else 32 * size
        message = math.ceil(bits / 8) + 4 * (net.whole.size - size)
        answers = np.cumsum([len(self._draws.answering(round).clients) for round in range(1, max(rounds) + 1)])
        return [message * int(answers[round - 1]) for round in rounds]
