"""Rules built on the sample-weighted mean."""

import jax
import jax.numpy as jnp

from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.weighting import average
from fljax.errors import InputError
from fljax.options import Index, Positive


@aggregator(flat=True, exempt={"blatant attack": "It is the plain mean."})
def fedavg(updates: jax.Array, *, num_samples: jax.Array) -> Aggregate:
    """Mean of the updates, weighted by each client's number of training examples.

    The aggregate is Σ wᵢxᵢ with wᵢ = mᵢ / Σ mⱼ, or zero if no client has an example. It tolerates no attacker.

    Reference: McMahan et al., AISTATS 2017.

    Examples:
        >>> import jax.numpy as jnp
        >>> fedavg(jnp.array([[0.0], [4.0]]), num_samples=[1, 3]).update.tolist()
        [3.0]
    """
    return average(updates, num_samples)


def _default_threshold_is_reachable(n: int, f: int | None, threshold: int | None) -> bool:
    """n > 2f, unless threshold is given"""
    return threshold is not None or f is None or n > 2 * f


@aggregator(
    flat=True,
    requires=_default_threshold_is_reachable,
    exempt={"blatant attack": "Its vote decides only the sign of each coordinate of the mean, and bounds no length."},
)
def rlr(
    updates: jax.Array,
    *,
    num_samples: jax.Array,
    trainable: jax.Array,
    f: int | None = None,
    threshold: Index | None = None,
    server_lr: Positive = 1.0,
) -> Aggregate:
    """Robust learning rate: FedAvg, reversed in each coordinate on whose sign too few clients agree.

    Coordinate j of the FedAvg update is multiplied by η if |Σᵢ sign(xᵢⱼ)| ≥ θ, and by −η otherwise. Coordinates that
    are not trainable keep the FedAvg value. The weights are FedAvg's. Choose f < θ ≤ n − f.

    Reference: Ozdayi, Kantarcioglu and Gel, AAAI 2021.

    Args:
        threshold: θ, the least margin of agreeing signs; f + 1 by default, which needs n > 2f.
        server_lr: η, the rate.

    Examples:
        >>> import jax.numpy as jnp
        >>> rlr(jnp.array([[1.0, 4.0], [1.0, 4.0], [1.0, -2.0], [1.0, -2.0]]), f=1).update.tolist()
        [1.0, -1.0]
    """
    if threshold is None:
        if f is None:
            raise InputError("aggregator 'rlr' needs f or threshold.")
        threshold = f + 1
    mean = average(updates, num_samples)
    return mean._replace(update=mean.update * _rates(updates, trainable, threshold, server_lr))


@jax.jit
def _rates(updates: jax.Array, trainable: jax.Array, threshold: int, rate: float) -> jax.Array:
    agreed = jnp.abs(jnp.sum(jnp.sign(updates), axis=0)) >= threshold
    return jnp.where(trainable, jnp.where(agreed, rate, -rate), 1)
