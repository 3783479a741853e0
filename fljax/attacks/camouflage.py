"""3DFed, which hides one backdoor under noise that cancels, and learns from the global model whether it got in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fljax import tree
from fljax.aggregators.geometry import divide
from fljax.aggregators.weighting import normalise, valid_median
from fljax.attacks.base import Attacked, attack
from fljax.attacks.rows import honest_rows
from fljax.attacks.stealth import update_length
from fljax.options import Decay, NonNegative, Positive
from fljax.recording import record
from fljax.tree import Update, Updates

ENOUGH = 0.8
"""The share of the attackers that must be accepted for α to stay."""


class Feedback(NamedTuple):
    """α, and the indicators of the last round."""

    alpha: jax.Array
    places: jax.Array
    """(n,): each row's coordinate."""
    planted: jax.Array
    """(n,): what was added there, which is 0 in an honest row."""


def _nothing_planted(updates: Updates, *, key: jax.Array) -> Feedback:
    n = tree.count(updates)
    return Feedback(jax.random.uniform(key, dtype=jnp.float32), jnp.zeros(n, jnp.int32), jnp.zeros(n, jnp.float32))


def _constrained(loss: jax.Array, *, params: Update, global_params: Update, beta: float) -> jax.Array:
    return (1 - beta) * loss + beta * update_length(optax.tree.sub(params, global_params))


@attack(aliases=["3dfed"], after="badnets", init=_nothing_planted, loss=_constrained)
def three_dfed(
    updates: Updates,
    *,
    malicious: jax.Array,
    state: Feedback,
    previous_update: Update,
    key: jax.Array,
    server_lr: float,
    beta: Decay = 0.4,
    max_scale: Positive = 5.0,
    noise: NonNegative = 1.0,
    indicator: Positive = 0.1,
) -> Attacked:
    """Send one constrained backdoor under noise masks that cancel, and redraw their size until the server accepts them.

    Attackers lower (1 − β)·loss + β·‖w − θ‖. Their mean update u is lengthened towards the honest ones' median length,
    by at most `max_scale`. Each sends u, a mask and an indicator. The masks are normal noise in the output layer, sum
    to zero, and have the root-mean-square length α·noise·‖u‖. An indicator adds indicator·‖u‖ to a coordinate of the
    attacker's own, among those that u and the honest updates move least. The attacker counts as accepted if the global
    model's next step has over 1/(2n) of it. Unless four in five are, α is drawn again from [0, 1]. It records `alpha`,
    and the share `accepted` in the round before. Named alone in a study, it follows `badnets` at its defaults.

    Departures: there are no decoy models, which need clients that train on clean data. The authors train one backdoor
    and one benign reference, which the mean and the honest updates replace. They refine masks of a fixed deviation by
    30 steps on a loss that α weighs, spare the target class, and tune α in several groups of attackers. Their
    indicators are also chosen by curvature, are 10⁵ times the update's value, and are given up if the server adds
    noise. The output layer is taken to be the matrix with the fewest columns, or all weights if there is none.

    Reference: Li, Ye, Hu, Li, Wang, Fang and Shi, "3DFed: Adaptive and Extensible Framework for Covert Backdoor Attack
    in Federated Learning", IEEE S&P 2023.

    Args:
        beta: β, the weight of the distance from the global model.
        max_scale: The largest factor on the mean update, which is never shortened.
        noise: The masks' length at α = 1, as a multiple of ‖u‖.
        indicator: An indicator's size, as a multiple of ‖u‖.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> rows, malicious = jnp.array([[4.0, 0, 0, 0], [0, 1, 0, 0], [0, 3, 0, 0]]), jnp.array([False, True, True])
        >>> given = dict(previous_update=jnp.zeros(4), key=jax.random.key(0), noise=0.0, indicator=0.25)
        >>> three_dfed(rows, malicious=malicious, **given).updates.tolist()
        [[4.0, 0.0, 0.0, 0.0], [0.0, 4.0, 1.0, 0.0], [0.0, 4.0, 0.0, 1.0]]
    """
    rows, (for_alpha, for_masks) = tree.flatten(updates), jax.random.split(key)
    accepted = _accepted(state, tree.ravel(previous_update) / server_lr)
    alpha = jnp.where(accepted < ENOUGH, jax.random.uniform(for_alpha, dtype=jnp.float32), state.alpha)
    record("accepted", accepted)
    record("alpha", alpha)

    honest, own = honest_rows(rows, malicious).mask, malicious & tree.valid_rows(rows)
    benign, backdoor = tree.keep(rows, honest), tree.weighted_sum(tree.keep(rows, own), normalise(own))
    factor = divide(valid_median(tree.norms(benign), honest), jnp.linalg.norm(backdoor))
    backdoor *= jnp.maximum(jnp.minimum(factor, max_scale), 1)
    length = jnp.linalg.norm(backdoor)

    _, quiet = jax.lax.top_k(-jnp.abs(backdoor) - jnp.max(jnp.abs(benign), axis=0), min(rows.shape))
    places, planted = quiet[(jnp.cumsum(malicious) - 1) % len(quiet)], malicious * indicator * length
    sent = backdoor + alpha * noise * length * _masks(updates, malicious, for_masks)
    sent = sent.at[jnp.arange(len(rows)), places].add(planted)
    return Attacked(tree.unflattener(updates)(sent), Feedback(alpha, places, planted.astype(jnp.float32)))


def _accepted(state: Feedback, step: jax.Array) -> jax.Array:
    """The share of the indicators that show in this step; NaN if there was none."""
    return jnp.mean(2 * len(state.places) * step[state.places] > state.planted, where=state.planted > 0)


def _masks(updates: Updates, malicious: jax.Array, key: jax.Array) -> jax.Array:
    """`(n, d)` noise whose malicious rows sum to zero, and have a mean squared length of 1 if there are several."""
    leaves = jax.tree.leaves(updates)
    output = min((x for x in reversed(leaves) if x.ndim == 3), key=lambda x: x.shape[-1], default=None)
    drawn = [
        jax.random.normal(own, x.shape) if output is None or x is output else jnp.zeros(x.shape)
        for own, x in zip(jax.random.split(key, len(leaves)), leaves, strict=True)
    ]
    masks, weights = tree.flatten(drawn), normalise(malicious)
    masks -= tree.weighted_sum(masks, weights)
    return divide(masks, jnp.sqrt(jnp.sum(weights * tree.squared_norms(masks))))
