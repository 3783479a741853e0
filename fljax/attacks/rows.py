"""Row-wise tools that several update attacks share."""

from collections.abc import Callable

import jax


def draw_for_attackers(
    draw: Callable[[jax.Array, jax.Array], jax.Array],
    updates: jax.Array,
    malicious: jax.Array,
    key: jax.Array,
    client_ids: jax.Array,
) -> jax.Array:
    """`draw(client's key, row)` in each malicious row. Random numbers are slow, so honest rows draw none."""

    def one(client: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        row, attacks, identity = client
        return jax.lax.cond(attacks, lambda: draw(jax.random.fold_in(key, identity), row), lambda: row)

    return jax.lax.map(one, (updates, malicious, jax.numpy.asarray(client_ids)))
