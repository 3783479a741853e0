"""The adaptive attack: a search for the update that does most harm after the real defence."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.attacks.base import attack
from fljax.attacks.rows import DefenceFn, Honest, honest_rows, unit
from fljax.options import Count

Loss = Callable[[jax.Array], jax.Array]


class Line(enum.IntEnum):
    """The lines that the search starts on. `_directions` defines them."""

    UPHILL = 0
    UPHILL_SIGN = 1
    MINUS_MEAN = 2
    MINUS_SIGN = 3
    STD = 4
    MINUS_STD = 5
    MIXTURE = 6
    OWN = 7
    """Differs from attacker to attacker, for rules that punish resemblance."""
    STALL = 8
    """Starts at zero and not at the honest mean, for rules that select a single update."""


FAR = 1e4
"""A strength that wrecks a mean, and at which clipping and coordinate-wise rules give all that they ever will."""

FIRST_PROBES = (
    (Line.UPHILL, 0.7),
    (Line.UPHILL_SIGN, FAR),
    (Line.OWN, FAR),
    (Line.STALL, 0.1),
    (Line.UPHILL, 2.0),
    (Line.UPHILL, FAR),
    (Line.MINUS_MEAN, 0.7),
    (Line.UPHILL_SIGN, 1.2),
    (Line.MINUS_STD, 0.7),
    (Line.STALL, 0.5),
    (Line.UPHILL, 0.25),
    (Line.UPHILL, 8.0),
    (Line.MINUS_SIGN, FAR),
    (Line.MINUS_MEAN, 2.0),
    (Line.OWN, 1.2),
    (Line.MIXTURE, 1.2),
    (Line.MINUS_STD, 2.0),
    (Line.STD, 1.2),
    (Line.UPHILL_SIGN, 4.0),
    (Line.MINUS_MEAN, FAR),
)
"""Lines and strengths, the most useful first. Rules that select by distance have their thresholds near strength 1."""

STALLED = 0.3
"""An aggregate that keeps less than this share of the honest mean's progress counts as stalling the training."""
STALL_WEIGHT = 10.0


class Candidate(NamedTuple):
    """An attacker with update x sends anchored·μ + strength·‖σ‖·(direction − own·x/‖x‖)."""

    anchored: jax.Array
    strength: jax.Array
    direction: jax.Array
    own: jax.Array


Harm = Callable[[Candidate], jax.Array]


class Best(NamedTuple):
    candidate: Candidate
    harm: jax.Array

    def challenge(self, candidate: Candidate, harm: jax.Array) -> tuple["Best", jax.Array]:
        """The more harmful of the two, and whether that is the new one."""
        wins = harm > self.harm
        return jax.tree.map(lambda new, old: jnp.where(wins, new, old), Best(candidate, harm), self), wins


def _directions(honest: Honest, uphill: jax.Array) -> jax.Array:
    """A unit vector for each `Line`. `OWN` has no direction in common."""
    uphill, mean, std = unit(uphill), unit(honest.mean), unit(honest.std)
    directions = {
        Line.UPHILL: uphill,
        Line.UPHILL_SIGN: jnp.sign(uphill) * std,
        Line.MINUS_MEAN: -mean,
        Line.MINUS_SIGN: -jnp.sign(mean),
        Line.STD: std,
        Line.MINUS_STD: -std,
        Line.MIXTURE: uphill - mean - std,
        Line.OWN: jnp.zeros_like(mean),
        Line.STALL: -jnp.sign(mean),
    }
    return unit(jnp.stack([directions[line] for line in Line]))


def _probes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Lines and strengths: the first probes, then every line in turn at strengths spread over 0.03 to 30."""
    golden = (5**0.5 - 1) / 2
    more = [(Line(k % len(Line)), 0.03 * 1000 ** (k * golden % 1)) for k in range(count - len(FIRST_PROBES))]
    lines, strengths = zip(*[*FIRST_PROBES, *more][:count], strict=True)
    return np.array(lines, np.int32), np.array(strengths)


def _on_line(directions: jax.Array, line: jax.Array, strength: jax.Array) -> Candidate:
    return Candidate(line != Line.STALL.value, strength, directions[line], line == Line.OWN.value)


def _explore(harm: Harm, directions: jax.Array, probes: int, refinements: int) -> Best:
    """Probe the lines, then refine the best one's strength. One loop does both, so that `harm` is compiled once."""
    lines, strengths = _probes(probes)

    def probe(step: jax.Array | int) -> Candidate:
        return _on_line(directions, jnp.asarray(lines)[step], jnp.asarray(strengths, directions.dtype)[step])

    def evaluate(step: jax.Array, search: tuple[Best, jax.Array]) -> tuple[Best, jax.Array]:
        best, stride = search
        nearby = best.candidate._replace(strength=best.candidate.strength * jnp.exp(stride))
        candidate = jax.lax.cond(step < probes, lambda: probe(step), lambda: nearby)
        best, wins = best.challenge(candidate, harm(candidate))
        # Go on after a gain. After a loss look the other way, and after a loss both ways look closer.
        next_stride = jnp.where(wins, 0.7 * stride, jnp.where(stride > 0, -stride, -stride / 2))
        return best, jnp.where(step < probes, stride, next_stride)

    start = Best(probe(0), jnp.asarray(-jnp.inf, directions.dtype)), jnp.asarray(0.4, directions.dtype)
    return jax.lax.fori_loop(0, probes + refinements, evaluate, start)[0]


def _with_gradient(harm: Harm, example: Candidate) -> Callable[..., tuple[jax.Array, jax.Array]] | None:
    """`(direction, candidate) -> (harm, its gradient)`, or None if JAX cannot differentiate the defence."""
    both = jax.jit(jax.value_and_grad(lambda direction, candidate: harm(candidate._replace(direction=direction))))
    try:
        both.eval_shape(example.direction, example)
    except (ValueError, NotImplementedError):  # a while loop or a callback; any other fault shows in `_explore`
        return None
    return both


def _climb(harm_and_gradient: Callable[..., tuple[jax.Array, jax.Array]], best: Best, steps: int) -> Best:
    """Turn the direction along the gradient, at the same strength. The first step only finds that gradient."""

    def climb(step: jax.Array, search: tuple[Best, jax.Array, jax.Array]) -> tuple[Best, jax.Array, jax.Array]:
        best, slope, rate = search
        moved = best.candidate.direction + rate * slope
        direction = jnp.where(best.candidate.own, moved, unit(moved))
        harm, gradient = harm_and_gradient(direction, best.candidate)
        best, wins = best.challenge(best.candidate._replace(direction=direction), harm)
        kept = wins | (step == 0)
        return best, jnp.where(kept, unit(gradient), slope), jnp.where(kept, rate, rate / 3)

    start = best, jnp.zeros_like(best.candidate.direction), jnp.ones_like(best.harm)
    return jax.lax.fori_loop(0, steps, climb, start)[0]


def _harm_to_training(attacker_loss: Loss, mean: jax.Array, aggregate: jax.Array) -> jax.Array:
    """The log of the loss, plus a bonus for stalling.

    A step up the loss is largely repaired by the next round, whereas progress that was never made stays lost.
    """
    progress = jnp.vdot(aggregate, unit(mean), precision="highest") / jnp.maximum(jnp.linalg.norm(mean), 1e-15)
    loss = attacker_loss(aggregate)
    harm = jnp.log(jnp.maximum(loss, 1e-15)) + STALL_WEIGHT * (STALLED - jnp.clip(progress, -1, STALLED))
    return jnp.where(jnp.isfinite(loss) & jnp.isfinite(harm), harm, jnp.inf)


@attack(flat=True)
def adaptive(
    updates: jax.Array, *, malicious: jax.Array, defence: DefenceFn, attacker_loss: Loss | None, budget: Count = 32
) -> jax.Array:
    """Search each round for the update that does most harm after the real defence, whatever that is.

    The attackers know every honest update of the round, the global model, the server's optimiser and their own data.
    They can evaluate and differentiate the cell's pre-aggregators and rule, with the live state, root update and
    anchor set. They do not know the server's random draws, the test set or later rounds, and probing changes no state.

    With μ and σ the honest mean and deviation, a candidate is μ + s‖σ‖p. The search probes strengths s from 0.1 to
    10,000 on unit directions p: the gradient of the attackers' loss, its signs times σ, −μ, −sign(μ), ±σ, a mixture,
    and each attacker's own update reversed. It also probes −sign(μ) without the μ. A fifth of the budget then refines
    the best strength, and a fifth refines the direction by gradient. If JAX cannot differentiate the rule, that fifth
    goes to more probes. A step is kept only if it does more harm.

    The harm of an aggregate u is ln L(u) + 10·(0.3 − clip(⟨u, μ⟩/‖μ‖², −1, 0.3)), where L is the cross-entropy on 256
    of the attackers' examples after the server applies u. So the attack stalls training where the rule lets it, and
    otherwise raises the loss. A loss that is not finite is the greatest harm. In a direct call without
    `attacker_loss` the harm is ‖u − μ‖, and the outermost honest update stands in for the gradient.

    This attack is fljax's own. It looks one round ahead, so a rule that withstands it is not thereby proved robust.
    Against `krum`, `fang_krum` can do more harm over a whole run.

    Args:
        budget: Evaluations of the defence in each round.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import median
        >>> updates = jnp.array([[1.0], [2.0], [3.0], [10.0], [0.0]])
        >>> sent = adaptive(updates, malicious=jnp.arange(5) == 4, defence=median, budget=8).updates
        >>> median(sent).update.tolist()  # the furthest from the honest mean, 4, that one attacker can reach
        [2.0]
    """
    honest = honest_rows(updates, malicious)
    spread = jnp.linalg.norm(honest.std)
    spread = jnp.where(spread > 0, spread, jnp.linalg.norm(honest.mean))
    own = unit(updates)

    def rows(candidate: Candidate) -> jax.Array:
        shift = candidate.strength * spread * (candidate.direction - candidate.own * own)
        return tree.where(malicious, candidate.anchored * honest.mean + shift, updates)

    def harm(candidate: Candidate) -> jax.Array:
        aggregate = defence(rows(candidate)).update
        if attacker_loss is None:
            return jnp.nan_to_num(jnp.linalg.norm(aggregate - honest.mean), nan=jnp.inf)
        return _harm_to_training(attacker_loss, honest.mean, aggregate).astype(updates.dtype)

    if attacker_loss is None:
        uphill = honest.centred[jnp.argmax(tree.squared_norms(honest.centred))]
    else:
        uphill = jax.grad(attacker_loss)(honest.mean)
    directions = _directions(honest, uphill)
    fifth = budget // 5
    example = _on_line(directions, jnp.int32(0), jnp.ones((), updates.dtype))
    harm_and_gradient = _with_gradient(harm, example) if fifth > 1 else None
    if harm_and_gradient is None:
        return rows(_explore(harm, directions, budget - fifth, fifth).candidate)
    best = _explore(harm, directions, budget - 2 * fifth, fifth)
    return rows(_climb(harm_and_gradient, best, fifth).candidate)
