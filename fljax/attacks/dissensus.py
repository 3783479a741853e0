"""An attack that sends each neighbour something else."""

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.attacks.base import attack
from fljax.options import Positive


@attack(flat=True)
def dissensus(
    updates: jax.Array, *, malicious: jax.Array, mixing_weights: jax.Array | None = None, epsilon: Positive = 1.0
) -> jax.Array:
    """Cancel what each node would take from its honest neighbours, so that the nodes never agree.

    A node's rows are its neighbours' models minus its own, with the weights wᵢ. Its attackers send
    −ε Σ wᵢhᵢ / Σ wⱼ, where i runs over the honest rows and j over theirs. At ε = 1 the weighted mean is zero, and
    above 1 the node is pushed away. A server is one such node, with equal weights.

    Reference: He, Karimireddy and Jaggi, "Byzantine-Robust Decentralized Learning via ClippedGossip", 2022.

    Args:
        epsilon: ε, the share of the honest neighbours' pull that is cancelled.

    Examples:
        >>> import jax.numpy as jnp
        >>> dissensus(jnp.array([[0.0], [3.0], [9.0]]), malicious=jnp.arange(3) == 2).updates.ravel().tolist()
        [0.0, 3.0, -3.0]
    """
    weights = jnp.ones(len(updates)) if mixing_weights is None else mixing_weights
    honest, theirs = ~malicious & tree.valid_rows(updates), jnp.sum(weights, where=malicious)
    pull = tree.weighted_sum(tree.keep(updates, honest), weights)
    return tree.where(malicious, -epsilon * pull / jnp.where(theirs > 0, theirs, 1), updates)
