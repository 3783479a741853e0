"""Attacks that tune their strength against the real defence each round."""

from collections.abc import Callable
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from pydantic import Field

from fljax import tree
from fljax.attacks.base import attack
from fljax.attacks.crafted import Perturbation
from fljax.attacks.rows import DefenceFn, honest_rows, unit
from fljax.errors import InputError
from fljax.options import Count, Positive

Ratio = Annotated[float, Field(gt=0, lt=1)]
Search = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
"""The best τ, its harm, the next step, and whether no try has been rejected yet."""
SMALLEST_STEP = 1e-5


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
    delta: float = 10.0,
    ratio: Ratio = 0.8,
) -> jax.Array:
    """`alie` with the τ that moves the real aggregate furthest from the honest mean.

    Sends μ + τσ, where τ maximises ‖defence(updates) − μ‖ by the line search of `opt_ipm`.

    Reference: Allouah et al., "Fixing by Mixing", AISTATS 2023. The search is that of the ByzFL library. ByzFL adds τσ
    to gradients, which point the other way from updates, so its attack is this one with `delta: -10`.

    Args:
        evals: Evaluations of the defence in each round.
        start: The first τ tried.
        delta: The first step. Its sign is the direction of the whole search.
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


@attack(flat=True)
def agr_tailored(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    defence: DefenceFn,
    perturbation: Perturbation = "std",
    goal: Literal["auto", "selected", "distance"] = "auto",
    start: Positive = 10.0,
) -> jax.Array:
    """Go as far from the honest mean as the real rule still accepts, or as moves it most.

    Sends μ + γp, where p is −σ (`std`), −μ/‖μ‖ (`unit`) or −sign(μ) (`sign`). From γ = `start` and h = γ/2, the search
    adds h after a success, subtracts it after a failure, and halves it, until it is below 1e-5. It sends the last
    success, or μ if there was none, so γ stays below twice `start`. Under the goal `selected`, a success is that no
    attacker is rejected, or that only attackers are accepted, as by `krum`. Under `distance` it is that
    ‖defence(updates) − μ‖ is the largest yet.

    Departures: the attack probes the cell's real defence, where the authors simulate one rule. Their code counts a
    distance as a success if it beats the previous try, and not the best.

    Reference: Shejwalkar and Houmansadr, "Manipulating the Byzantine", NDSS 2021.

    Args:
        perturbation: The direction p: `std`, `unit` or `sign`.
        goal: `selected` or `distance`. `auto` is the first against a rule with weights or a verdict, and the second
            against one with neither, such as `median`.
        start: The first γ tried. The authors use 3 to 50.

    Examples:
        >>> import functools
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import multi_krum
        >>> updates, rule = jnp.array([[1.0], [2.0], [3.0], [4.0], [0.0]]), functools.partial(multi_krum, f=1)
        >>> sent = agr_tailored(updates, malicious=jnp.arange(5) == 4, defence=rule, perturbation="sign").updates
        >>> round(sent[4].item(), 3)
        0.0
    """
    _, mean, _, std = honest_rows(updates, malicious)
    direction = -{"std": std, "unit": unit(mean), "sign": jnp.sign(mean)}[perturbation]

    def try_gamma(search: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        gamma, step, found, furthest = search
        result = defence(jax.lax.stop_gradient(tree.where(malicious, mean + gamma * direction, updates)))
        distance = jax.lax.stop_gradient(jnp.linalg.norm(result.update - mean))
        if goal != "distance" and result.weights is not None:
            taken = result.weights > 0
            success = jnp.all(taken | ~malicious) | (jnp.any(taken) & jnp.all(malicious | ~taken))
        elif goal == "selected":
            raise InputError("agr_tailored: `goal: selected` needs a rule with weights or a verdict. Use `distance`.")
        else:
            success = distance > furthest
        found, furthest = jnp.where(success, gamma, found), jnp.where(success, distance, furthest)
        return gamma + jnp.where(success, step, -step), step / 2, found, furthest

    first = jax.lax.stop_gradient(jnp.asarray([start, start / 2, 0, -1], updates.dtype))
    gamma = jax.lax.while_loop(lambda search: search[1] >= SMALLEST_STEP, try_gamma, tuple(first))[2]
    return mean + gamma * direction
