"""Attacks that change the attacker's own update and need to know no other."""

import jax

from fljax.attacks.base import attack
from fljax.attacks.rows import draw_for_attackers
from fljax.options import Positive


@attack(flat=True)
def sign_flip(updates: jax.Array, *, scale: Positive = 1.0) -> jax.Array:
    """Send the attacker's own update reversed.

    Sends −scale·x. The benchmark of Mazumdar, Rakesh and Samanta (arXiv 2608.11423) runs with `scale: 3`.

    >>> sign_flip(jnp.array([[1.0, 2.0], [3.0, 4.0]]), malicious=jnp.array([False, True])).updates.tolist()
    [[1.0, 2.0], [-3.0, -4.0]]
    """
    return -scale * updates


@attack(flat=True)
def gaussian(
    updates: jax.Array, *, malicious: jax.Array, key: jax.Array, client_ids: jax.Array, std: Positive = 0.5
) -> jax.Array:
    """Add Gaussian noise to the attacker's own update.

    Sends x + std·ξ, with ξ standard normal and drawn from the round's key and the client's identity, as in the
    benchmark of Mazumdar, Rakesh and Samanta (arXiv 2608.11423). Some libraries send noise in place of x.

    >>> sent = gaussian(jnp.zeros((2, 10_000)), malicious=jnp.array([False, True]), key=jax.random.key(0)).updates
    >>> [round(float(row.std()), 1) for row in sent]
    [0.0, 0.5]
    """

    def add_noise(key: jax.Array, row: jax.Array) -> jax.Array:
        return row + std * jax.random.normal(key, row.shape, row.dtype)

    return draw_for_attackers(add_noise, updates, malicious, key, client_ids)
