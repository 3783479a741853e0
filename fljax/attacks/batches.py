"""What attacks on a batch share."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from pydantic import Field

from fljax import tree
from fljax.errors import InputError

Share = Annotated[float, Field(gt=0, le=1)]


def check_label(option: str, label: int, num_classes: int | None) -> None:
    if num_classes is not None and label >= num_classes:
        raise InputError(
            f"{option} is {label}, but the dataset has {num_classes} classes. Choose one from 0 to {num_classes - 1}."
        )


def _floor_share(share: float, count: jax.Array | int) -> jax.Array:
    """⌊share·count⌋, nudged past float32's rounding, which would make ⌊0.29·100⌋ 28."""
    return jnp.floor(jnp.float32(share) * count * (1 + 2.0**-22)).astype(jnp.int32)


def poison_first(
    images: jax.Array, labels: jax.Array, stamped: jax.Array, count: jax.Array, fraction: float, target_label: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The batch, with its first min(count, max(1, ⌊fraction·count⌋)) examples stamped and relabelled."""
    chosen = jnp.arange(len(labels)) < jnp.minimum(count, jnp.maximum(1, _floor_share(fraction, count)))
    return tree.where(chosen, stamped, images), tree.where(chosen, target_label, labels)
