"""Attacks by fake clients, which have no data and know only the global model."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from fljax.aggregators.weighting import needed
from fljax.attacks.base import Attacked, attack
from fljax.attacks.rows import unit
from fljax.options import Count, Positive

BINOMIAL_99 = 1.163
"""Of d fair signs, more than d/2 + this · √d agree once in a hundred times."""
SHRINK, LEAST_SCALE, PERIOD = 0.7, 0.5, 50


def _base_model(*, global_params: jax.Array, base: str, key: jax.Array | None = None) -> jax.Array:
    if base == "first":
        return global_params
    key = needed(key, "mpaf draws its base model")
    return jnp.std(global_params) * jax.random.normal(key, global_params.shape, global_params.dtype)


@attack(flat=True, init=_base_model)
def mpaf(
    updates: jax.Array,
    *,
    state: jax.Array,
    global_params: jax.Array,
    scale: Positive = 1e6,
    base: Literal["random", "first"] = "random",
) -> Attacked:
    """Drag the global model towards a fixed useless one.

    Sends λ(base − global), for a base model that is chosen in the first round.

    Departures: the fakes take the places of the malicious clients, where the paper adds them to the genuine ones. The
    random base has normal entries, with the deviation of the first global model's.

    Reference: Cao and Gong, "MPAF: Model Poisoning Attacks to Federated Learning based on Fake Clients", CVPR
    Workshops 2022.

    Args:
        scale: λ.
        base: `random`, for which the first call needs `key`, or the `first` global model, as in PoisonedFL's code.
            After `start_from` that one is not useless.

    Examples:
        >>> import jax.numpy as jnp
        >>> given = dict(malicious=jnp.array([False, True]), global_params=jnp.array([3.0]), state=jnp.array([1.0]))
        >>> mpaf(jnp.zeros((2, 1)), scale=10.0, **given).updates.tolist()
        [[0.0], [-20.0]]
    """
    return Attacked(scale * (state - global_params), state)


class Campaign(NamedTuple):
    """What `poisonedfl` remembers."""

    signs: jax.Array
    last: jax.Array
    """The direction of its last update."""
    checked: jax.Array
    """The global model at its last test."""
    shrunk: jax.Array
    """c as a share of `scale`."""
    rounds: jax.Array
    """In which it has attacked."""


def _campaign(*, global_params: jax.Array, key: jax.Array) -> Campaign:
    signs = jax.random.rademacher(key, global_params.shape, jnp.int8)
    return Campaign(signs, jnp.zeros_like(global_params), global_params, jnp.float32(1), jnp.int32(0))


@attack(flat=True, init=_campaign, revision=2)
def poisonedfl(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    state: Campaign,
    global_params: jax.Array,
    previous_update: jax.Array,
    num_rounds: int | None,
    scale: Positive = 8.0,
    period: Count | None = None,
) -> Attacked:
    """Push each coordinate the same random way in every round, so that small gains add up.

    Signs s are drawn once, for which the first call needs `key`. With g the global model's last step and m the last
    attack, let v = |g − ‖g‖·m/‖m‖| in each coordinate. All attackers send c‖g‖·s⊙v/‖v‖, which is 0 in the first round.
    After each `period` they count the coordinates that have moved along s in it. Below d/2 + 1.163√d the attack is
    taken to be filtered, and c shrinks to 0.7c, unless that is under 0.5.

    Departures: the fakes take the places of the malicious clients, where the paper adds them to the genuine ones. A
    period counts only rounds with an attacker.

    Reference: Xie, Fang and Gong, "Model Poisoning Attacks to Federated Learning via Multi-Round Consistency",
    CVPR 2025.

    Args:
        scale: The first c.
        period: The rounds between tests; by default the authors' 50, or a tenth of a shorter run.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> given = dict(global_params=jnp.zeros(2), previous_update=jnp.array([0.0, 2.0]), key=jax.random.key(0))
        >>> abs(poisonedfl(jnp.ones((2, 2)), malicious=jnp.array([False, True]), **given).updates).tolist()
        [[1.0, 1.0], [0.0, 16.0]]
    """
    period = period or (PERIOD if num_rounds is None else min(PERIOD, max(num_rounds // 10, 1)))
    signs, last, checked, shrunk, done = state
    d, due = len(signs), done % period == 0
    filtered = jnp.sum(jnp.sign(global_params - checked) == signs) < d / 2 + BINOMIAL_99 * d**0.5
    shrunk *= jnp.where(due & (done > 0) & filtered & (SHRINK * shrunk * scale >= LEAST_SCALE), SHRINK, 1)
    length = jnp.linalg.norm(previous_update)
    direction = signs * unit(jnp.abs(previous_update - length * last))
    after = Campaign(signs, direction, jnp.where(due, global_params, checked), shrunk, done + 1)
    kept = jax.tree.map(lambda new, old: jnp.where(jnp.any(malicious), new, old), after, state)
    return Attacked(shrunk * scale * length * direction, kept)
