"""The attacks of Fang, Cao, Jia and Gong, each made for one rule."""

import math
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from fljax import tree
from fljax.attacks.base import attack
from fljax.attacks.rows import draw_for_attackers, honest_rows
from fljax.options import Positive

SMALLEST_SHARE = 1e-4
"""Of its first λ, at which `fang_krum` gives up."""


@attack(flat=True)
def fang_trimmed_mean(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    key: jax.Array,
    client_ids: jax.Array,
    b: Annotated[float, Field(ge=1)] = 2.0,
) -> jax.Array:
    """In each coordinate, send a value just beyond the honest ones, on the side opposite to their mean.

    Made for the trimmed mean and the median. Where the honest mean is positive, each attacker draws uniformly between
    the least honest value and that value lowered by a factor b; where it is negative, between the greatest and that
    value raised by a factor b; where it is 0, it sends 0. The paper states this on weights; here it acts on updates.

    Reference: Fang, Cao, Jia and Gong, "Local Model Poisoning Attacks to Byzantine-Robust Federated Learning",
    USENIX Security 2020.

    Args:
        b: The factor by which a value may pass the honest extreme.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[2.0], [3.0], [0.0]])
        >>> sent = fang_trimmed_mean(updates, malicious=jnp.arange(3) == 2, key=jax.random.key(0)).updates
        >>> 1.0 <= sent[2].item() <= 2.0
        True
    """
    honest = honest_rows(updates, malicious)
    side = -jnp.sign(honest.mean)
    furthest = jnp.max(side * updates, axis=0, where=honest.mask[:, None], initial=-tree.MAX_NORM)
    near, far = side * furthest, side * jnp.where(furthest > 0, furthest * b, furthest / b)

    def draw(key: jax.Array, row: jax.Array) -> jax.Array:
        return near + jax.random.uniform(key, row.shape, row.dtype) * (far - near)

    return draw_for_attackers(draw, updates, malicious, key, client_ids)


def _nearest_sums(distances: jax.Array, among: jax.Array, neighbours: jax.Array | int) -> jax.Array:
    """For each marked row, the sum of its distances to its nearest other marked rows; infinite for the rest."""
    n = len(among)
    ordered = jnp.sort(jnp.where(among & ~jnp.eye(n, dtype=bool), distances, jnp.inf), axis=1)
    counted = jnp.arange(n) < jnp.minimum(jnp.maximum(neighbours, 1), jnp.sum(among) - 1)
    return jnp.where(among, jnp.sum(ordered, axis=1, where=counted), jnp.inf)


@attack(flat=True, revision=2)
def fang_krum(
    updates: jax.Array, *, malicious: jax.Array, f: int | None = None, min_lambda: Positive | None = None
) -> jax.Array:
    """Send the signs of the honest mean reversed, halved until Krum selects them.

    Sends −λ·sign(μ), where μ is the mean of the honest updates hᵢ. With a attackers present, λ starts at
    minᵢ(sum of the distances from hᵢ to its n − a − 2 nearest honest updates)/((n − 2a − 1)√d) + maxᵢ‖hᵢ‖/√d, with both
    counts at least 1. It is halved until Krum picks an attacker or λ < `min_lambda`. The attacker simulates Krum
    with the server's f (a, in a direct call without `f`), whatever the real rule is. All attackers send one vector.

    Departures: the paper stops at λ = 1e-5, which on a large model with short updates is before Krum picks it.

    Reference: Fang, Cao, Jia and Gong, "Local Model Poisoning Attacks to Byzantine-Robust Federated Learning",
    USENIX Security 2020.

    Args:
        min_lambda: The λ at which it gives up; by default a ten-thousandth of the first.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[-1.0], [3.0], [7.0], [0.0], [0.0]])
        >>> fang_krum(updates, malicious=jnp.arange(5) >= 3, f=1).updates[3:].tolist()
        [[-5.5], [-5.5]]
    """
    n, d = updates.shape
    honest = honest_rows(updates, malicious)
    attackers = jnp.sum(malicious)
    rows, direction = tree.keep(updates, honest.mask), -jnp.sign(honest.mean)
    between, squares, along = honest.squared_distances(), tree.squared_norms(rows), tree.dots(rows, direction)
    squared_length = jnp.sum(jnp.square(direction))

    def rejected(lam: jax.Array) -> jax.Array:
        # The distances follow from inner products, so that a try costs n² operations whatever d is.
        to_attack = jnp.where(malicious, 0, squares - 2 * lam * along + lam**2 * squared_length)
        distances = jnp.where(malicious[:, None] | malicious, to_attack[:, None] + to_attack, between)
        scores = _nearest_sums(distances, honest.mask | malicious, n - (attackers if f is None else f) - 2)
        return ~malicious[jnp.argmin(scores)] & (lam > (SMALLEST_SHARE * start if min_lambda is None else min_lambda))

    closest = jnp.min(_nearest_sums(jnp.sqrt(between), honest.mask, n - attackers - 2))
    start = (closest / jnp.maximum(n - 2 * attackers - 1, 1) + jnp.sqrt(jnp.max(squares))) / math.sqrt(d)
    start = jnp.where(jnp.any(honest.mask), start, 0)
    return jax.lax.while_loop(rejected, lambda lam: lam / 2, start) * direction
