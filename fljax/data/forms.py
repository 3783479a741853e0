"""What an example is: how it is stored, how an attack sees it, and how a model does."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fljax.tree import Supplied


class Pixels(NamedTuple):
    """Images, with the training set's channel statistics."""

    mean: ArrayLike
    std: ArrayLike

    @property
    def kind(self) -> str:
        return "images"

    def decode(self, stored: jax.Array) -> jax.Array:
        """As attacks see them: in [0, 1]."""
        return stored.astype(jnp.float32) / 255

    def normalise(self, inputs: jax.Array) -> jax.Array:
        """As models see them."""
        return (inputs - self.mean) * (1 / self.std)

    def attack_inputs(self) -> Supplied:
        return {"pixel_mean": self.mean, "pixel_std": self.std}

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.uniform(key, shape)
