"""Made-up rounds, and comparisons of what components make of them."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from fljax import errors
from fljax.aggregators import Evidence, Inspector
from fljax.tree import PyTree, Supplied

SHAPES = {"dense": {"bias": (4,), "kernel": (12, 4)}, "head": {"kernel": (2, 2, 3)}}
"""The made-up model's parameters."""
CLIENTS, ATTACKERS, CLASSES = 15, 3, 10

_LEAVES, _STRUCTURE = jax.tree.flatten(SHAPES, is_leaf=lambda node: isinstance(node, tuple))
_ENDS = np.cumsum([math.prod(shape) for shape in _LEAVES])


class Violation(Exception):
    """A property does not hold."""


def explain(error: Exception) -> str:
    """An exception in one line. For code that cannot be traced, with its place and the remedy."""
    if errors.untraceable(error) and not isinstance(error, Violation):
        return f"It {errors.explain(error)}"
    message = str(error).strip().partition("\n")[0]
    return message if isinstance(error, Violation) else f"{type(error).__name__}: {message}"


def nest(flat: np.ndarray) -> PyTree:
    """Vectors or rows as pytrees of `SHAPES`."""
    parts = np.split(flat.astype(np.float32), _ENDS[:-1], axis=-1)
    shaped = [part.reshape(flat.shape[:-1] + shape) for part, shape in zip(parts, _LEAVES, strict=True)]
    return jax.tree.unflatten(_STRUCTURE, shaped)


def unnest(nested: PyTree) -> np.ndarray:
    """The inverse of `nest`."""
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(nested)]
    lead = leaves[0].shape[: -len(_LEAVES[0])]
    return np.concatenate([leaf.reshape(*lead, -1) for leaf in leaves], axis=-1)


def honest_rows(n: int, seed: int, spread: float = 0.1) -> np.ndarray:
    """Rows that agree to within about this share of their length. By default a zero row is far from them."""
    centre = np.random.default_rng(0).normal(size=_ENDS[-1])
    return 0.1 * centre + 0.1 * spread * np.random.default_rng([1, seed]).normal(size=(n, len(centre)))


def marked(n: int, count: int) -> np.ndarray:
    """A mask of `count` clients, spread over the round from the first on."""
    return np.isin(np.arange(n), np.arange(count) * n // max(count, 1))


def per_client(n: int, seed: int) -> Supplied:
    """The supplied values that describe single clients, of whom there are 2n in all."""
    rng = np.random.default_rng([2, seed])
    probs = rng.dirichlet(np.full(CLASSES, 0.3), (n, 32)).astype(np.float32)
    evidence = Evidence(*jax.device_put([probs, np.arange(32, dtype=np.int32) % CLASSES, rng.random(n, np.float32)]))
    return {
        "num_samples": rng.integers(50, 200, n, np.int32),
        "client_ids": rng.permutation(2 * n)[:n].astype(np.int32),
        "staleness": rng.integers(0, 4, n, np.int32),
        "evidence": evidence,
        "reported_evidence": evidence,
    }


def _global_model() -> PyTree:
    return nest(np.random.default_rng(3).normal(size=_ENDS[-1]))


def apply(params: PyTree, inputs: jax.Array) -> jax.Array:
    """The made-up model, a classifier of 12 numbers into 3 classes."""
    hidden = jnp.tanh(inputs @ params["dense"]["kernel"] + params["dense"]["bias"])
    return hidden @ params["head"]["kernel"].reshape(4, 3)


def inspector() -> Inspector:
    """Of that model, on 64 examples."""
    inputs = np.random.default_rng(4).random((64, 12), np.float32) - 0.5
    return Inspector.of(apply, _global_model(), jnp.asarray(inputs), jnp.arange(64) % 3)


def per_round(seed: int) -> Supplied:
    """The supplied values that describe the model and the round."""
    root, previous = honest_rows(2, seed + 100)
    return {
        "key": jax.random.key(seed),
        "round": np.int32(seed + 1),
        "client_lr": np.float32(0.05),
        "global_params": _global_model(),
        "root_update": nest(root),
        "previous_update": nest(previous),
    }


def _numbers(result: PyTree) -> list[np.ndarray]:
    def plain(leaf: PyTree) -> PyTree:
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return [np.asarray(plain(leaf), np.float64) for leaf in jax.tree.leaves(result)]


def finite(result: PyTree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in _numbers(result))


def identical(got: PyTree, want: PyTree) -> bool:
    return all(np.array_equal(a, b) for a, b in zip(_numbers(got), _numbers(want), strict=True))


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Violation(otherwise)


def require_close(got: PyTree, want: PyTree, cause: str) -> None:
    """Two results must agree up to float32's rounding."""
    require(jax.tree.map(np.shape, got) == jax.tree.map(np.shape, want), f"{cause} changes the result's shapes.")
    for a, b in zip(_numbers(got), _numbers(want), strict=True):
        differs = ~np.isclose(a, b, rtol=1e-3, atol=2e-5, equal_nan=True)
        if differs.any():
            raise Violation(f"{cause} changes the result by up to {np.abs(a[differs] - b[differs]).max():.3g}.")
