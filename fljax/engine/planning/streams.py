"""Separate random streams, each folded from the seed, the round and a client's identity."""

import enum

import jax
import numpy as np


class Stream(enum.IntEnum):
    """Results depend on these numbers: add new ones, and change none."""

    SERVER_SETS = 1
    WEIGHTS = 2
    PARTITION = 3
    IDENTITIES = 4
    SCHEDULE = 5
    BATCHES = 6
    ATTACK = 7
    RULE = 8
    ATTACKER_DATA = 9
    GRADIENT_MASK = 10
    PROBE = 11
    ADAPT = 12
    OPTIMIZER = 13
    SEND = 14
    PRIVACY = 15
    DROPOUT = 16
    STRAGGLERS = 17
    DELAY = 18
    FEATURE_SHIFT = 19
    GRAPH = 20


def generator(seed: int, stream: Stream, round: int = 0, client: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, round, client)))


def key_bits(seed: int, stream: Stream, round: int) -> np.ndarray:
    """The bits of a JAX key. They are drawn on the host, which costs the device nothing."""
    return np.random.SeedSequence(seed, spawn_key=(stream, round)).generate_state(2)


def as_key(bits: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")
