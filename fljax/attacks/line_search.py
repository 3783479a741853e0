"""Attacks that tune their strength against the real defence each round."""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
from pydantic import Field

from fljax import tree
from fljax.attacks.base import attack
from fljax.attacks.rows import DefenceFn, honest_rows
from fljax.options import Count, Positive

Ratio = Annotated[float, Field(gt=0, lt=1)]
Search = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
"""The best τ, its harm, the next step, and whether no try has been rejected yet."""


def _maximise(
    harm: Callable[[jax.Array], jax.Array], evals: int, start: float, delta: float, ratio: float
) -> jax.Array:
    """The τ that the line search ends on. The first evaluation is a step of zero, so that `harm` is traced once."""

    def try_step(search: Search, first: jax.Array) -> tuple[Search, None]:
        tau, best, step, expanding = search
        tried = jnp.where(first, tau, tau + step)
        value = harm(tried).astype(best.dtype)
        accepted = value > best
        expanding &= accepted | first
        step *= jnp.where(first, 1, jnp.where(expanding, 2, ratio))
        return (jnp.where(accepted, tried, tau), jnp.where(accepted, value, best), step, expanding), None

    search = (jnp.float32(start), jnp.float32(-jnp.inf), jnp.float32(delta), jnp.array(True))
    return jax.lax.scan(try_step, search, jnp.arange(evals) == 0)[0][0]


def _distance(
    defence: DefenceFn, updates: jax.Array, malicious: jax.Array, sent: jax.Array, mean: jax.Array
) -> jax.Array:
    return jnp.linalg.norm(defence(tree.where(malicious, sent, updates)).update - mean)


@attack(flat=True)
def opt_ipm(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    defence: DefenceFn,
    evals: Count = 20,
    start: float = 0.0,
    delta: Positive = 10.0,
    ratio: Ratio = 0.8,
) -> jax.Array:
    """`ipm` with the τ that moves the real aggregate furthest from the honest mean.

    Sends −τμ, where τ maximises ‖defence(updates) − μ‖ by a line search of `evals` evaluations. It begins at
    τ = `start` with a step of `delta`, and takes a step only if the distance strictly grows. The step doubles until the
    first rejection, and from then on shrinks by `ratio` after every try.

    Reference: Allouah et al., "Fixing by Mixing", AISTATS 2023. The search is that of the ByzFL library.

    Args:
        evals: Evaluations of the defence in each round.
        start: The first τ tried.
        delta: The first step.
        ratio: The factor on the step once a try has been rejected.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import fedavg
        >>> updates = jnp.array([[1.0], [1.0], [0.0]])
        >>> opt_ipm(updates, malicious=jnp.arange(3) == 2, defence=fedavg, evals=3).updates[2].tolist()
        [-30.0]
    """
    mean = honest_rows(updates, malicious).mean
    tau = _maximise(lambda tau: _distance(defence, updates, malicious, -tau * mean, mean), evals, start, delta, ratio)
    return -tau * mean


@attack(flat=True)
def opt_alie(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    defence: DefenceFn,
    evals: Count = 20,
    start: float = 0.0,
    delta: Positive = 10.0,
    ratio: Ratio = 0.8,
) -> jax.Array:
    """`alie` with the τ that moves the real aggregate furthest from the honest mean.

    Sends μ + τσ, where τ maximises ‖defence(updates) − μ‖ by the line search of `opt_ipm`.

    Reference: Allouah et al., "Fixing by Mixing", AISTATS 2023. The search is that of the ByzFL library.

    Args:
        evals: Evaluations of the defence in each round.
        start: The first τ tried.
        delta: The first step.
        ratio: The factor on the step once a try has been rejected.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import fedavg
        >>> updates = jnp.array([[1.0], [3.0], [5.0], [0.0]])
        >>> round(opt_alie(updates, malicious=jnp.arange(4) == 3, defence=fedavg, evals=3).updates[3].item(), 3)
        63.0
    """
    _, mean, _, std = honest_rows(updates, malicious)
    tau = _maximise(
        lambda tau: _distance(defence, updates, malicious, mean + tau * std, mean), evals, start, delta, ratio
    )
    return mean + tau * std
