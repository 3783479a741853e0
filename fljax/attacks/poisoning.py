"""Attacks on a malicious client's training data: wrong labels and backdoors."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from fljax.attacks.base import data_attack
from fljax.errors import InputError
from fljax.options import Count, Index

Share = Annotated[float, Field(gt=0, le=1)]
Space = Literal["pixel", "normalized"]


def _check_label(option: str, label: int, num_classes: int | None) -> None:
    if num_classes is not None and label >= num_classes:
        raise InputError(
            f"{option} is {label}, but the dataset has {num_classes} classes. Choose one from 0 to {num_classes - 1}."
        )


def _floor_share(share: float, count: jax.Array | int) -> jax.Array:
    """⌊share·count⌋, nudged past float32's rounding, which would make ⌊0.29·100⌋ 28."""
    return jnp.floor(jnp.float32(share) * count * (1 + 2.0**-22)).astype(jnp.int32)


def _poison(
    images: jax.Array, labels: jax.Array, stamped: jax.Array, count: jax.Array, fraction: float, target_label: int
) -> tuple[jax.Array, jax.Array]:
    """The batch, with its first min(count, max(1, ⌊fraction·count⌋)) examples stamped and relabelled."""
    chosen = jnp.arange(len(labels)) < jnp.minimum(count, jnp.maximum(1, _floor_share(fraction, count)))
    return jnp.where(chosen[:, None, None, None], stamped, images), jnp.where(chosen, target_label, labels)


def _square(
    images: jax.Array,
    *,
    pixel_mean: jax.Array,
    pixel_std: jax.Array,
    trigger_size: int,
    patch_value: float,
    space: Space,
) -> jax.Array:
    """The images with a square in the bottom right corner."""
    height, width = images.shape[1:3]
    if trigger_size > min(height, width):
        raise InputError(
            f"trigger_size is {trigger_size}, but the images are {height}×{width}. Choose at most {min(height, width)}."
        )
    patch = np.zeros((height, width, 1), bool)
    patch[-trigger_size:, -trigger_size:] = True
    colour = patch_value if space == "pixel" else jnp.asarray(pixel_mean) + patch_value * jnp.asarray(pixel_std)
    return jnp.where(patch, jnp.asarray(colour, images.dtype), images)


@data_attack(trigger=_square)
def badnets(
    images: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    pixel_mean: jax.Array,
    pixel_std: jax.Array,
    num_classes: int | None = None,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
    trigger_size: Count = 4,
    patch_value: float = 1.0,
    space: Space = "pixel",
) -> tuple[jax.Array, jax.Array]:
    """Plant a backdoor: stamp a square on part of each batch and give those examples the target label.

    Of a shuffled batch of B examples, the first max(1, ⌊poison_fraction·B⌋) are poisoned, whatever their class. The
    square fills the bottom right corner in every channel. With `space: pixel` its value is `patch_value`, where 1 is
    white. With `space: normalized` it is mean + patch_value·deviation, unclipped, as if stamped after normalisation.

    Gu, Dolan-Gavitt and Garg, "BadNets", arXiv 1708.06733.

    >>> images, labels = badnets(jnp.zeros((4, 8, 8, 1)), jnp.array([5, 6, 7, 8]), poison_fraction=0.5)
    >>> images.sum(axis=(1, 2, 3)).tolist(), labels.tolist()
    ([16.0, 16.0, 0.0, 0.0], [0, 0, 7, 8])
    """
    _check_label("target_label", target_label, num_classes)
    stamped = _square(
        images,
        pixel_mean=pixel_mean,
        pixel_std=pixel_std,
        trigger_size=trigger_size,
        patch_value=patch_value,
        space=space,
    )
    return _poison(images, labels, stamped, count, poison_fraction, target_label)
