"""The attention rule's encoder, and its file."""

import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators.learned.features import pca_width
from fljax.arrays import read_arrays, write_arrays
from fljax.errors import Damaged, InputError
from fljax.files import sha256
from fljax.tree import PyTree

Weights: TypeAlias = dict[str, PyTree]
"""`query_w1` (hidden, k) and `query_w2` (outputs, hidden).

Unless the encoder is shared, it also has the biases `query_b1` and `query_b2`, and the same four for `key`.
"""

SPREAD = "spread"
"""The entry that only an encoder of `attention` has: the units of its features."""

OUTPUTS = 21
MAX_HIDDEN = 512
"""The hidden layer has 2k units up to this many, so that a deep network's encoder stays small."""
LEAK = 0.01


def is_shared(weights: Weights) -> bool:
    return "key_w1" not in weights


def initial_weights(size: int, shared: bool, rng: np.random.Generator) -> Weights:
    """Uniform in ±1/√fan_in. Queries and keys start alike, so that alignment means similarity from the first step."""
    hidden = min(2 * size, MAX_HIDDEN)

    def uniform(*shape: int) -> np.ndarray:
        return (rng.uniform(-1, 1, shape) / np.sqrt(shape[-1])).astype(np.float32)

    layers = {"w1": uniform(hidden, size), "w2": uniform(OUTPUTS, hidden)}
    if shared:
        return {f"query_{name}": layer for name, layer in layers.items()}
    if hidden == 2 * size:  # a pair of units for each feature's two signs, from which its magnitude is one sum away
        layers["w1"] = np.kron([[1], [-1]], np.eye(size)).astype(np.float32) + layers["w1"] / 10
    layers |= {"b1": np.zeros(hidden, np.float32), "b2": 2 * uniform(OUTPUTS)}
    return {f"{role}_{name}": layer for role in ("query", "key") for name, layer in layers.items()}


def encode(weights: Weights, role: str, features: jax.Array) -> jax.Array:
    """Unit vectors for `role` `query` or `key`."""
    shared = is_shared(weights)
    role = "query" if shared else role
    hidden = jnp.matmul(features, weights[f"{role}_w1"].T, precision="highest") + weights.get(f"{role}_b1", 0)
    hidden = jax.nn.leaky_relu(hidden, LEAK) if shared else jax.nn.relu(hidden)
    code = jnp.matmul(hidden, weights[f"{role}_w2"].T, precision="highest") + weights.get(f"{role}_b2", 0)
    return code * jax.lax.rsqrt(jnp.maximum(jnp.sum(jnp.square(code), axis=-1, keepdims=True), 1e-24))


@dataclass(frozen=True, eq=False)
class Encoder:
    """Weights, and what they were fitted for.

    Attributes:
        fitted_for: `clients` a round, `tensors` (the shape of each trainable one), `components`, and for
            the reader `dataset`, `model`, `attacks` and `validation`. What is absent is not checked.
    """

    weights: Weights
    fitted_for: dict[str, PyTree] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        write_arrays(path, self.weights, {"encoder": self.fitted_for})

    @staticmethod
    def load(path: Path) -> "Encoder":
        try:
            return _load(Path(path), sha256(Path(path)))
        except OSError as error:
            raise InputError(f"cannot read the encoder {path}: {error.strerror}.") from None

    def check_paper(self, clients: int, tensors: list[tuple[int, ...]], components: int) -> None:
        """Refuse a use by `attention_paper` that the encoder was not fitted for."""
        known = self.fitted_for
        if not is_shared(self.weights):
            raise _unfit("another form of the rule, not for attention_paper")
        if known.get("clients", clients) != clients:
            raise _unfit(f"{known['clients']} clients a round, not {clients}")
        if known.get("components", components) != components:
            raise _unfit(f"components: {known['components']}, not {components}")
        if not self._fits(tensors) or self.weights["query_w1"].shape[1] != pca_width(tensors, clients, components):
            raise _unfit(self._architecture)

    def check(self, tensors: list[tuple[int, ...]]) -> None:
        """The same for `attention`, which takes any number of clients."""
        if SPREAD not in self.weights:
            raise _unfit(
                f"{'attention_paper' if is_shared(self.weights) else 'another form of the rule'}, not for attention"
            )
        if not self._fits(tensors):
            raise _unfit(self._architecture)

    def _fits(self, tensors: list[tuple[int, ...]]) -> bool:
        return list(map(math.prod, self.fitted_for.get("tensors", tensors))) == list(map(math.prod, tensors))

    @property
    def _architecture(self) -> str:
        known = self.fitted_for
        return f"another architecture ({known.get('model', 'unnamed')} on {known.get('dataset', 'other data')})"


def _unfit(problem: str) -> InputError:
    return InputError(
        f"the attention encoder was fitted for {problem}. Fit one for this study with "
        "`fljax fit STUDY --out FILE`, or leave `encoder` out to have one fitted."
    )


@functools.lru_cache(maxsize=16)
def _load(path: Path, content: str) -> Encoder:
    """One object for one content, so that cells that share a file share their compiled rule."""
    try:
        weights, notes = read_arrays(path)
        return Encoder(weights, notes["encoder"])
    except (Damaged, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or is not an attention encoder. Make one with `fljax fit`.") from None
