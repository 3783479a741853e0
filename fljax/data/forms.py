"""What an example is: how it is stored, what attacks and models see of it, and how raw data becomes one."""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fljax.data.images.augmentation import Augmentation, augment
from fljax.data.images.pixels import clean_images
from fljax.errors import InputError

Kind = Literal["images", "tables", "text"]

PADDING = -1
"""Fills a row of tokens on the right, and marks a label that is not scored."""


class Form(abc.ABC):
    """One kind of example, fitted to a training set.

    A subclass is a frozen dataclass that is registered as a pytree. Its arrays are leaves, so that no compiled program
    holds them, and its other fields are static and hashable.
    """

    kind: ClassVar[Kind]
    dtype: ClassVar[type]
    """Of the stored examples."""

    @property
    def vocab_size(self) -> int | None:
        """How many tokens there are, if examples are made of them."""
        return None

    def decode(self, stored: jax.Array) -> jax.Array:
        """A stored batch as the inputs that attacks see."""
        return stored

    def augmented(self, inputs: jax.Array, key: jax.Array, policy: Augmentation | None) -> jax.Array:
        """Inputs for a client's step."""
        return inputs

    def normalise(self, inputs: jax.Array) -> jax.Array:
        """Inputs as models see them."""
        return inputs

    def attack_inputs(self) -> dict[str, object]:
        """What a data attack on this kind may ask for, by name."""
        return {}

    def shifted(self, stored: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
        """One client's stored examples, as an instrument with errors of its own would have measured them."""
        raise InputError(f"feature_shift is for images and tables, and this dataset holds {self.kind}. Remove it.")

    @abc.abstractmethod
    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A batch of random inputs."""

    @abc.abstractmethod
    def encode(self, raw: Any) -> np.ndarray:
        """Examples as a user has them, as a stored batch."""

    @abc.abstractmethod
    def show(self, inputs: np.ndarray) -> np.ndarray | list[str]:
        """Inputs for people to look at: uint8 images, or a string for each."""

    @abc.abstractmethod
    def notes(self) -> dict[str, object]:
        """All that `from_notes` needs, as plain data. It is stored with a model."""

    @classmethod
    @abc.abstractmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        """The form that wrote these notes."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pixels(Form):
    """Images, stored as uint8 NHWC. Attacks see them in [0, 1], and models see each channel standardised."""

    kind: ClassVar[Kind] = "images"
    dtype: ClassVar[type] = np.uint8

    mean: ArrayLike
    std: ArrayLike
    shape: tuple[int, ...] = field(default=(), metadata={"static": True})
    paper: float = field(default=0.0, metadata={"static": True})
    """What augmentation pads with."""

    def decode(self, stored: jax.Array) -> jax.Array:
        return stored.astype(jnp.float32) / 255

    def augmented(self, inputs: jax.Array, key: jax.Array, policy: Augmentation | None) -> jax.Array:
        # The minimum keeps the scaling from fusing with the normalisation, which would round apart from attacked cells.
        inputs = jnp.minimum(inputs, 1)
        return augment(inputs, key, policy, self.paper) if policy else inputs

    def normalise(self, inputs: jax.Array) -> jax.Array:
        return (inputs - self.mean) * (1 / self.std)

    def attack_inputs(self) -> dict[str, object]:
        return {"pixel_mean": self.mean, "pixel_std": self.std}

    def shifted(self, stored: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
        """Each channel gets a contrast and a brightness."""
        gain, offset = strength * rng.standard_normal((2, stored.shape[-1]), np.float32)
        mean, std = 255 * np.asarray(self.mean), 255 * np.asarray(self.std)
        return np.rint(np.clip(mean + np.exp(gain) * (stored - mean) + offset * std, 0, 255)).astype(np.uint8)

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.uniform(key, shape, jnp.float32)

    def encode(self, raw: Any) -> np.ndarray:
        if getattr(raw, "shape", ())[1:] == (math.prod(self.shape),):  # rows of a table of pixels
            raw = np.asarray(raw).reshape(-1, *self.shape)
        elif hasattr(raw, "columns"):
            raise InputError(
                f"the model takes rows of {math.prod(self.shape):,} pixels, not {len(raw.columns):,} columns. "
                "Leave out the others, such as the label."
            )
        [images] = clean_images({"images": raw})
        if images.shape[1:] not in (self.shape, (*self.shape[:2], 1)):
            raise InputError(f"the model takes images of shape {self.shape}, not {images.shape[1:]}.")
        return np.broadcast_to(images, (len(images), *self.shape))

    def show(self, inputs: np.ndarray) -> np.ndarray:
        return np.rint(np.clip(inputs, 0, 1) * 255).astype(np.uint8)

    def notes(self) -> dict[str, object]:
        return {"image_shape": self.shape, "mean": np.asarray(self.mean).tolist(), "std": np.asarray(self.std).tolist()}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        return cls(np.array(notes["mean"], np.float32), np.array(notes["std"], np.float32), tuple(notes["image_shape"]))
