"""Attacks that change the attacker's own update and need to know no other."""

import jax
import jax.numpy as jnp

from fljax.attacks.base import attack
from fljax.attacks.rows import draw_for_attackers
from fljax.options import Positive


@attack(flat=True)
def sign_flip(updates: jax.Array, *, scale: Positive = 1.0) -> jax.Array:
    """Send the attacker's own update reversed.

    Sends −scale·x. The benchmark of Mazumdar, Rakesh and Samanta (arXiv 2608.11423) runs with `scale: 3`.

    Args:
        scale: The factor on the reversed update.

    Examples:
        >>> import jax.numpy as jnp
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

    Args:
        std: The noise's deviation in each coordinate.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> sent = gaussian(jnp.zeros((2, 10_000)), malicious=jnp.array([False, True]), key=jax.random.key(0)).updates
        >>> [round(float(row.std()), 1) for row in sent]
        [0.0, 0.5]
    """

    def add_noise(key: jax.Array, row: jax.Array) -> jax.Array:
        return row + std * jax.random.normal(key, row.shape, row.dtype)

    return draw_for_attackers(add_noise, updates, malicious, key, client_ids)


@attack(flat=True)
def omniscient(updates: jax.Array, *, trainable: jax.Array, scale: Positive = 1.0) -> jax.Array:
    """Reverse the attacker's own update on the trainable parameters only.

    Sends −scale·x, but leaves batch-norm statistics as they are. It differs from `sign_flip` only under
    `server.buffers: joint`. Despite its name, it reads no other client's update.

    Reference: Wan and Chen, "Robust Federated Learning with Attack-Adaptive Aggregation", arXiv 2102.05257.

    Args:
        scale: The factor on the reversed update.

    Examples:
        >>> import jax.numpy as jnp
        >>> trainable = jnp.array([True, False])
        >>> omniscient(jnp.ones((2, 2)), malicious=jnp.array([False, True]), trainable=trainable).updates.tolist()
        [[1.0, 1.0], [-1.0, 1.0]]
    """
    return jnp.where(trainable, -scale * updates, updates)


@attack(flat=True, after="badnets")
def model_replacement(
    updates: jax.Array, *, malicious: jax.Array, server_lr: float, scale: Positive | None = None
) -> jax.Array:
    """Train with a backdoor, then scale the update so that it survives averaging.

    Sends scale·x. The default scale, n / (server rate · attackers present), puts the attackers' mean model in place
    of the global one under equal weights. Named alone in a study, it follows `badnets` at its defaults; for another
    backdoor write `{name: dba, then: model_replacement}`. The paper attacks once, near convergence, which
    `attackers.start` and `attackers.stop` reproduce. Its evasive training loss is not included.

    Reference: Bagdasaryan, Veit, Hua, Estrin and Shmatikov, "How To Backdoor Federated Learning", AISTATS 2020.

    Args:
        scale: The factor on the update; by default the one that replaces the global model.

    Examples:
        >>> import jax.numpy as jnp
        >>> model_replacement(jnp.ones((4, 1)), malicious=jnp.array([False, False, True, True])).updates.tolist()
        [[1.0], [1.0], [2.0], [2.0]]
    """
    if scale is None:
        return len(updates) / (server_lr * jnp.maximum(jnp.sum(malicious), 1)) * updates
    return scale * updates


@attack(flat=True)
def nan(updates: jax.Array) -> jax.Array:
    """Send NaN in every coordinate.

    A fault more than an attack: it shows how a rule does when f rows are invalid.

    Examples:
        >>> import jax.numpy as jnp
        >>> nan(jnp.ones((2, 1)), malicious=jnp.array([False, True])).updates.tolist()
        [[1.0], [nan]]
    """
    return jnp.full_like(updates[0], jnp.nan)


@attack(flat=True)
def inf(updates: jax.Array) -> jax.Array:
    """Send +∞ in every coordinate.

    A fault more than an attack: it shows how a rule does when f rows are invalid.

    Examples:
        >>> import jax.numpy as jnp
        >>> inf(jnp.ones((2, 1)), malicious=jnp.array([False, True])).updates.tolist()
        [[1.0], [inf]]
    """
    return jnp.full_like(updates[0], jnp.inf)
