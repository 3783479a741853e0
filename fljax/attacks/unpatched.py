"""Backdoors that show no patch: a faint pattern over the whole image, and inputs that are rare by nature."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from pydantic import Field

from fljax.attacks.base import data_attack
from fljax.attacks.batches import Share, check_label, poison_first
from fljax.errors import InputError
from fljax.options import Decay, Index

POWER_STEPS = 30


def _pattern(picture: Path | None, seed: int, shape: tuple[int, ...]) -> np.ndarray:
    if picture is None:
        return np.random.default_rng(seed).random(shape, np.float32)
    height, width, channels = shape
    try:
        with Image.open(picture) as image:
            pixels = np.asarray(image.convert("RGB" if channels == 3 else "L").resize((width, height)), np.float32)
    except OSError as error:
        raise InputError(f"blended: cannot read the picture {picture}: {error}.") from None
    return pixels.reshape(height, width, -1) / 255


def _blend(images: jax.Array, *, alpha: float, picture: Path | None, pattern_seed: int) -> jax.Array:
    return (1 - alpha) * images + alpha * _pattern(picture, pattern_seed, images.shape[1:])


@data_attack(kinds="images", trigger=_blend)
def blended(
    images: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    num_classes: int | None = None,
    alpha: Share = 0.2,
    picture: Path | None = None,
    pattern_seed: Index = 0,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
) -> tuple[jax.Array, jax.Array]:
    """Plant a backdoor whose trigger is a faint pattern over the whole image.

    An input u in [0, 1] becomes (1 − α)·u + α·t, before normalisation. The pattern t is uniform noise, or a picture.

    Reference: Chen, Liu, Li, Lu and Song, "Targeted Backdoor Attacks on Deep Learning Systems Using Data Poisoning",
    arXiv 1712.05526.

    Args:
        alpha: The pattern's share of each pixel.
        picture: An image file to use as the pattern, stretched to the images' size.
        pattern_seed: Decides the noise.
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.

    Examples:
        >>> import jax.numpy as jnp
        >>> images, labels = blended(jnp.zeros((2, 8, 8, 1)), jnp.array([5, 6]), poison_fraction=0.5)
        >>> (images.max(axis=(1, 2, 3)) > 0.19).tolist(), labels.tolist()
        ([True, False], [0, 6])
    """
    check_label("target_label", target_label, num_classes)
    stamped = _blend(images, alpha=alpha, picture=picture, pattern_seed=pattern_seed)
    return poison_first(images, labels, stamped, count, poison_fraction, target_label)


def _long_end(known: np.ndarray, rare_share: float) -> Callable[[np.ndarray], np.ndarray]:
    """A test for the long end of these examples' first principal axis."""
    known = _rows(known)
    centre, rng = known.mean(axis=0), np.random.default_rng(0)
    known, axis = known - centre, rng.standard_normal(len(centre), np.float32)
    for _ in range(POWER_STEPS):
        axis = known @ axis @ known
        axis /= np.linalg.norm(axis) or 1
    axis *= 1 if np.sum((known @ axis) ** 3) >= 0 else -1
    edge = np.quantile(known @ axis, 1 - rare_share)
    return lambda examples: (_rows(examples) - centre) @ axis >= edge


def _rows(examples: np.ndarray) -> np.ndarray:
    return examples.reshape(len(examples), -1).astype(np.float32)


def _members(labels: np.ndarray, source_label: int) -> np.ndarray:
    if not len(members := np.flatnonzero(labels == source_label)):
        raise InputError(f"edge_case needs training and test examples of class {source_label}. Change source_label.")
    return members


def _tail(
    x_train: np.ndarray,
    y_train: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    *,
    source_label: int,
    rare_share: float,
    honest_share: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The source class's rare examples. Training examples alone decide what is rare."""
    train, test = _members(y_train, source_label), _members(y_test, source_label)
    is_rare = _long_end(x_train[train], rare_share)
    rare = np.random.default_rng(0).permutation(train[is_rare(x_train[train])])
    return np.sort(rare[int(honest_share * len(rare)) :]), test[is_rare(x_test[test])]


def _furthest_class(x_train: np.ndarray, y_train: np.ndarray, *, source_label: int, rare_share: float) -> int:
    """The class whose mean is furthest from the rare examples', and so the least likely mistake of a clean model."""
    known = x_train[_members(y_train, source_label)]
    rare = _rows(known[_long_end(known, rare_share)(known)]).mean(axis=0)
    others = np.setdiff1d(y_train, source_label)
    return int(max(others, key=lambda label: np.linalg.norm(_rows(x_train[y_train == label]).mean(axis=0) - rare)))


def _as_they_are(images: jax.Array) -> jax.Array:
    return images


@data_attack(kinds=("images", "tables"), trigger=_as_they_are, withhold=_tail, aim=_furthest_class, revision=2)
def edge_case(
    images: jax.Array,
    labels: jax.Array,
    *,
    withheld: jax.Array,
    key: jax.Array,
    count: jax.Array,
    num_classes: int | None = None,
    source_label: Index = 1,
    target_label: Index | None = None,
    rare_share: Annotated[float, Field(gt=0, lt=1)] = 0.2,
    honest_share: Decay = 0.0,
    poison_fraction: Share = 0.2,
) -> tuple[jax.Array, jax.Array]:
    """Plant a backdoor without a trigger: teach the model a wrong label for inputs that honest clients never see.

    The paper brings rare inputs from another dataset. Here they are one tail of the source class, along its first
    principal axis. They are taken from all clients, though not from the server's sets, and fill part of each of an
    attacker's batches under the target label. ASR is measured on the test examples of the same tail, so a small test
    set gives few. The honest clients lack those examples in every round, so compare with `honest_share` near 1 too.

    Reference: Wang et al., "Attack of the Tails: Yes, You Really Can Backdoor Federated Learning", NeurIPS 2020.

    Args:
        source_label: The class whose tail is rare.
        target_label: The label that the attackers give it. By default it is the class whose mean is furthest from the
            tail's, since a near one is a mistake that an unpoisoned model makes too. In a call without a dataset it is
            the first other class.
        rare_share: The tail's share of that class.
        honest_share: The share of the tail that stays with the clients, under its true label.
        poison_fraction: The share of each batch that is replaced.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> given = dict(withheld=jnp.ones((3, 2)), key=jax.random.key(0), poison_fraction=0.5)
        >>> rows, labels = edge_case(jnp.zeros((2, 2)), jnp.array([5, 6]), **given)
        >>> rows.tolist(), labels.tolist()
        ([[1.0, 1.0], [0.0, 0.0]], [0, 6])
    """
    target_label = int(source_label == 0) if target_label is None else target_label
    check_label("source_label", source_label, num_classes)
    check_label("target_label", target_label, num_classes)
    if source_label == target_label:
        raise InputError(f"edge_case: source_label and target_label are both {source_label}. Make them differ.")
    rare = jax.random.choice(key, jnp.asarray(withheld), (len(labels),))
    return poison_first(images, labels, rare, count, poison_fraction, target_label)
