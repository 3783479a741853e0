"""Rules that weigh clients by the cosines of their updates."""

from typing import Literal

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import cosine_distances, cosines, divide
from fljax.aggregators.weighting import average, normalise
from fljax.options import Positive


@aggregator(flat=True)
def fltrust(
    updates: jax.Array, *, root_update: jax.Array, valid: jax.Array, fallback: Literal["zero", "uniform"] = "zero"
) -> Aggregate:
    """Mean of the updates, rescaled to the server's own update and weighted by their cosine with it.

    With the root update r, trust is tᵢ = max(0, cos(xᵢ, r)), the weights are wᵢ = tᵢ / Σ tⱼ, and the aggregate is
    Σ wᵢ (‖r‖ / ‖xᵢ‖) xᵢ. An invalid root update gives a zero step. There is no bound on f.

    The root update sets the length of every step. So the server takes as many local steps as a client, as in the paper,
    unless `server.root_epochs` is given.

    Reference: Cao, Fang, Liu and Gong, NDSS 2021.

    Args:
        fallback: When no client is trusted, take a `zero` step, or average the rescaled updates with `uniform` weights
            as RobustFL-Bench does.

    Examples:
        >>> import jax.numpy as jnp
        >>> fltrust(jnp.array([[4.0, 0.0], [-5.0, 0.0]]), root_update=jnp.array([1.0, 0.0])).update.tolist()
        [1.0, 0.0]
    """
    trust = jnp.maximum(cosines(updates, root_update), 0)
    if fallback == "uniform":
        trust = jnp.where(jnp.any(trust > 0), trust, valid)
    return _rescaled_average(updates, trust, root_update[None])


@jax.jit
def _rescaled_average(updates: jax.Array, trust: jax.Array, root: jax.Array) -> Aggregate:
    usable = tree.valid_rows(root)
    weights = normalise(trust * usable)
    factors = divide(tree.norms(tree.keep(root, usable)), tree.norms(updates))
    return Aggregate(tree.weighted_sum(updates, weights * factors), weights)


def _no_history(updates: jax.Array, *, num_clients: int) -> jax.Array:
    return jnp.zeros((num_clients, updates.shape[1]), updates.dtype)


@aggregator(
    flat=True,
    init=_no_history,
    exempt={"blatant attack": "It looks only for clients that resemble each other, and bounds no length."},
)
def foolsgold(
    updates: jax.Array, *, state: jax.Array, client_ids: jax.Array, valid: jax.Array, kappa: Positive = 1.0
) -> Aggregate:
    """Mean that gives little weight to clients whose past updates resemble another client's.

    The state holds Hᵢ, the sum of all updates of each client. Let Cᵢⱼ = cos(Hᵢ, Hⱼ) and vᵢ = maxⱼ Cᵢⱼ. Where vᵢ < vⱼ,
    Cᵢⱼ is multiplied by vᵢ / vⱼ. Then αᵢ = 1 − maxⱼ Cᵢⱼ is divided by its maximum, mapped to κ (logit αᵢ + ½) and
    clamped to [0, 1]. The aggregate is Σ αᵢxᵢ / Σ αᵢ; the paper leaves the sum undivided. There is no bound on f, but
    a lone attacker goes unnoticed, and honest clients with similar data lose weight.

    Reference: Fung, Yoon and Beschastnikh, RAID 2020.

    Args:
        kappa: κ, the confidence.

    Examples:
        >>> import jax.numpy as jnp
        >>> foolsgold(jnp.array([[1.0, 0.0], [0.0, 1.0], [0.0, 1.0]])).weights.tolist()
        [1.0, 0.0, 0.0]
    """
    history = state[client_ids] + updates
    result = average(updates, foolsgold_alpha(history, valid, kappa))
    return result._replace(state=state.at[client_ids].set(history))


@jax.jit
def foolsgold_alpha(history: jax.Array, valid: jax.Array, kappa: float) -> jax.Array:
    """Each client's share before normalising."""
    pairs = valid & valid[:, None] & ~jnp.eye(len(valid), dtype=bool)
    similarity = jnp.where(pairs, 1 - cosine_distances(history), 0)
    closest = jnp.max(similarity, axis=1)
    pardon = jnp.where(closest[:, None] < closest, divide(closest[:, None], closest), 1)
    alpha = jnp.where(valid, jnp.clip(1 - jnp.max(similarity * pardon, axis=1), 0, 1), 0)
    relative = divide(alpha, jnp.max(alpha))
    relative = jnp.where((alpha == jnp.max(alpha)) | (relative >= 1), 0.99, relative)
    logit = jax.scipy.special.logit(jnp.where(alpha > 0, relative, 0.5))
    return jnp.where(alpha > 0, jnp.clip(kappa * (logit + 0.5), 0, 1), 0)
