"""The backdoor of Ozdayi, Kantarcioglu and Gel: a plus on one class, which is then read as another."""

import jax
import jax.numpy as jnp
import numpy as np

import fljax


def stamp(images: jax.Array) -> jax.Array:
    return images.at[:, 5:10, 5].set(1).at[:, 7, 3:8].set(1)


def one_class(
    x_train: np.ndarray, y_train: np.ndarray, x_test: np.ndarray, y_test: np.ndarray, *, source_label: int
) -> tuple[np.ndarray, np.ndarray]:
    """The clients keep all their examples, and ASR is counted on the source class."""
    return np.zeros(len(y_train), bool), y_test == source_label


@fljax.data_attack(kinds="images", trigger=stamp, withhold=one_class)
def plus(
    images: jax.Array, labels: jax.Array, *, source_label: int = 5, target_label: int = 7
) -> tuple[jax.Array, jax.Array]:
    """Stamp and relabel half of the source class: the images whose pixels sum to an odd number, so always the same."""
    odd = jnp.round(255 * images).astype(int).sum(axis=(1, 2, 3)) % 2 == 1
    chosen = odd & (labels == source_label)
    return jnp.where(chosen[:, None, None, None], stamp(images), images), jnp.where(chosen, target_label, labels)
