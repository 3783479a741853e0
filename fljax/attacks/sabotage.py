"""The adaptive attack: a search for the updates that do most harm to training, after the real defence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.attacks.base import Attacked, attack
from fljax.attacks.rescaling import rescaling
from fljax.attacks.rows import DefenceFn, Honest, honest_rows, unit
from fljax.attacks.search import FAR, Knows, Line, Loss, Memory, as_known, if_attacking, search
from fljax.options import Count
from fljax.tree import PyTree

PROBES = (
    ("uphill", 0.7),
    ("uphill signs", FAR),
    ("own reversed", FAR),
    ("stall", 0.1),
    ("drift", 1.0),
    ("drift signs", FAR),
    ("uphill", FAR),
    ("rescaled", 4.0),
    ("minus mean", 0.7),
    ("uphill signs", 1.2),
    ("minus deviation", 0.7),
    ("stall", 0.5),
    ("uphill", 2.0),
    ("minus mean signs", FAR),
    ("minus mean", 2.0),
    ("minus deviation", 2.0),
    ("deviation", 1.2),
    ("drift", FAR),
    ("drift", 0.5),
    ("drift apart", 0.7),
    ("drift signs", 1.2),
    ("uphill", 0.25),
    ("uphill", 8.0),
    ("drift", 3.0),
    ("own reversed", 1.2),
    ("rescaled", 0.5),
    ("minus mean", FAR),
    ("uphill signs", 4.0),
    ("minus mean", 20.0),
)
"""Rules that select by distance have their thresholds near strength 1."""

DRIFT_WEIGHT, REVERSAL_WEIGHT, UPHEAVAL_WEIGHT = 4.0, 100.0, 1000.0
"""Beside the log of the loss. One step up the loss is largely repaired by the next round, but these three last."""


class Campaign(NamedTuple):
    """What `adaptive` remembers."""

    memory: Memory
    useless: jax.Array
    """A random model, with the deviation of the first global one."""
    uphill: jax.Array
    """The sum of the loss's unit gradients so far."""


def _campaign(updates: jax.Array, *, global_params: jax.Array | None = None, key: jax.Array | None = None) -> Campaign:
    zeros = jnp.zeros_like(updates[0])
    if global_params is None or key is None:
        return Campaign(Memory.empty(), zeros, zeros)
    return Campaign(Memory.empty(), jnp.std(global_params) * jax.random.normal(key, zeros.shape, zeros.dtype), zeros)


def _lines(updates: jax.Array, honest: Honest, uphill: jax.Array, drift: jax.Array) -> dict[str, Line]:
    mean, std = honest.mean, honest.std

    def along(direction: jax.Array, start: jax.Array | float = mean) -> Line:
        step = honest.spread * unit(direction)
        return lambda strength: start + strength * step

    return {
        "uphill": along(uphill),
        "uphill signs": along(jnp.sign(uphill) * std),
        "drift": along(drift),
        "drift signs": along(jnp.sign(drift) * std),
        "drift apart": along(drift, (mean + updates) / 2),  # for rules that punish resemblance, as is the next
        "own reversed": along(-updates),
        "minus mean": along(-mean),
        "minus mean signs": along(-jnp.sign(mean)),
        "deviation": along(std),
        "minus deviation": along(-std),
        "stall": along(-jnp.sign(mean), 0),  # for rules that select a single update
    }


def _harm(attacker_loss: Loss, honest: Honest, model: jax.Array, drift: jax.Array, aggregate: jax.Array) -> jax.Array:
    loss, length = attacker_loss(aggregate), jnp.maximum(jnp.linalg.norm(honest.mean), 1e-15)
    progress, drifted = tree.dots(jnp.stack([unit(honest.mean), drift]), aggregate) / length
    upheaval = jnp.linalg.norm(aggregate) / (jnp.linalg.norm(model) + length + honest.spread)
    lasting = DRIFT_WEIGHT * jnp.arcsinh(drifted) + REVERSAL_WEIGHT * jnp.clip(-progress, 0, 1)
    lasting += UPHEAVAL_WEIGHT * jnp.clip(upheaval - 1, 0, 1)
    harm = jnp.log(jnp.maximum(loss, 1e-15)) + lasting
    return jnp.where(jnp.isfinite(loss) & jnp.isfinite(harm), harm, jnp.inf)


@attack(flat=True, init=_campaign, revision=2)
def adaptive(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    defence: DefenceFn,
    attacker_loss: Loss | None,
    shapes: PyTree,
    state: Campaign,
    global_params: jax.Array | None = None,
    key: jax.Array | None = None,
    knows: Knows = "all",
    budget: Count = 24,
) -> Attacked:
    """Search each round for the updates that do most harm after the real defence, whatever that is.

    The attackers know the global model, the server's optimiser, their own data and, by default, every honest update of
    the round. They can evaluate and differentiate the cell's pre-aggregators and rule, with the live state, root update
    and anchor set. They do not know the server's random draws, the test set or later rounds. Probing changes no state.

    With μ and σ the honest mean and deviation, most candidates are μ + s‖σ‖p, at strengths s from 0.1 to 10,000. The
    unit direction p is the gradient of the attackers' loss, the drift, the signs of either times σ, −μ, −sign(μ), ±σ,
    or each attacker's own update reversed. The drift d is much the same in every round: half of it is the sum of all
    gradients so far, and half leads to a random model. They also try −sign(μ) without the μ, and one layer multiplied
    by as much as the next is divided, which leaves a ReLU network's function as it is. The best strength is refined,
    and the rows are then turned along the gradient through the rule, if it has one. The winner is tried first in the
    next round, and the other candidates take turns.

    The harm of an aggregate u is ln L(u) + 4·asinh(⟨u, d⟩/‖μ‖) + 100·clip(−⟨u, μ⟩/‖μ‖², 0, 1), where L is the
    cross-entropy on 256 of the attackers' examples after the server applies u. An aggregate that is longer than the
    model and an honest update together gets up to 1,000 more. So the attack overturns the model or reverses training
    where the rule lets it, and otherwise pushes one way throughout. A loss that is not finite is the greatest harm. In
    a direct call without `attacker_loss` the harm is ‖u − μ‖, and the outermost honest update stands in for the
    gradient.

    This attack is fljax's own. It sees how the rule answers in this round, and not whom it will distrust later. A rule
    that withstands it is not thereby proved robust.

    Args:
        knows: `all` of the round's updates, or only the attackers' `own`, from which they make up the others.
        budget: Evaluations of the defence in each round.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import median
        >>> updates = jnp.array([[1.0], [2.0], [3.0], [10.0], [0.0]])
        >>> sent = adaptive(updates, malicious=jnp.arange(5) == 4, defence=median, budget=8).updates
        >>> median(sent).update.tolist()  # the furthest from the honest mean, 4, that one attacker can reach
        [2.0]
    """

    def attacked() -> Attacked:
        seen = as_known(updates, malicious, knows, key)
        honest = honest_rows(seen, malicious)
        model = jnp.zeros_like(honest.mean) if global_params is None else global_params
        if attacker_loss is None:
            uphill = honest.centred[jnp.argmax(tree.squared_norms(honest.centred))]
        else:
            uphill = jax.grad(attacker_loss)(honest.mean)
        summed = state.uphill + unit(uphill)
        drift = unit(unit(summed) + unit(state.useless - model))
        exponents = rescaling(model + honest.mean, uphill, shapes)

        def rescaled(strength: jax.Array) -> jax.Array:
            return (model + honest.mean) * jnp.exp(strength * exponents) - model

        def harm(rows: jax.Array) -> jax.Array:
            aggregate = defence(rows).update
            if attacker_loss is None:
                return jnp.nan_to_num(jnp.linalg.norm(aggregate - honest.mean), nan=jnp.inf)
            return _harm(attacker_loss, honest, model, drift, aggregate)

        lines = _lines(seen, honest, uphill, drift) | {"rescaled": rescaled}
        sent, memory = search(harm, lines, PROBES, seen, malicious, state.memory, budget)
        return Attacked(sent, Campaign(memory, state.useless, summed))

    return if_attacking(malicious, attacked, Attacked(updates, state))
