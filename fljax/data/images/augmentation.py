"""Random crops and flips of a batch, on the device."""

from typing import Literal

import chex
import jax
import jax.numpy as jnp

from fljax.errors import InputError, suggest

Augmentation = Literal["crop_flip", "crop", "shift"]

_PADDING = {"crop_flip": 4, "crop": 4, "shift": 2}


def check_policy(policy: str) -> None:
    if policy not in _PADDING:
        raise InputError(f"unknown augmentation '{policy}'. {suggest(policy, _PADDING)}")


def augment(images: jax.Array, key: jax.Array, policy: Augmentation, paper: float = 0.0) -> jax.Array:
    """Pad each image, cut a window of its own size at random, and under `crop_flip` mirror half of them.

    Args:
        images: A batch of NHWC floats in [0, 1].
        key: Each image gets its own draw from it.
        policy: `crop_flip` and `crop` pad by 4 pixels, `shift` by 2. Static under `jit`.
        paper: The level to pad with; black by default.
    """
    chex.assert_rank(images, 4)
    check_policy(policy)
    pad, (count, *shape) = _PADDING[policy], images.shape
    corner_key, flip_key = jax.random.split(key)
    rows, columns = jax.random.randint(corner_key, (2, count), 0, 2 * pad + 1, jnp.int32)

    def window(image: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (row, column, jnp.int32(0)), shape)

    padded = jnp.pad(images, ((0, 0), (pad, pad), (pad, pad), (0, 0)), constant_values=paper)
    images = jax.vmap(window)(padded, rows, columns)
    if policy == "crop_flip":
        images = jnp.where(jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1)), images[:, :, ::-1], images)
    return images
