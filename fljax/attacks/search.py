"""The search that `adaptive` and `evade` share: unlike lines of attack, tried against the real defence.

A line is a family of rows with one strength. Each round tries the last round's winner and the next few of a table of
probes, refines the best one's strength, and then follows the gradient through the rule. The best rows seen are sent.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from fljax import tree
from fljax.aggregators.weighting import needed
from fljax.attacks.rows import honest_rows, unit

T = TypeVar("T")
Loss = Callable[[jax.Array], jax.Array]
Line = Callable[[jax.Array], jax.Array]
"""From a strength to the `(n, d)` rows that attackers would send, or to one row for them all."""
Knows = Literal["all", "own"]

FAR = 1e4
"""A strength that wrecks a mean, and at which clipping and coordinate-wise rules give all that they ever will."""
GOLDEN = (5**0.5 - 1) / 2


class Choice(NamedTuple):
    line: jax.Array
    strength: jax.Array


class Memory(NamedTuple):
    """What one round's search leaves for the next."""

    winner: Choice
    probed: jax.Array
    """How far into the table of probes, which repeats, the search has come."""

    @classmethod
    def empty(cls) -> "Memory":
        return cls(Choice(jnp.int32(0), jnp.float32(1)), jnp.int32(0))


def as_known(updates: jax.Array, malicious: jax.Array, knows: Knows, key: jax.Array | None) -> jax.Array:
    """The round as the attackers see it. Under `own`, the honest rows are made up from theirs.

    A made-up row is their mean, plus or minus their deviation in each coordinate. A lone attacker has no deviation, and
    takes half of its update for the mean and half for the deviation.
    """
    if knows == "all":
        return updates
    own = honest_rows(tree.keep(updates, malicious), ~malicious)
    alone = jnp.sum(own.mask) < 2
    mean, deviation = jnp.where(alone, own.mean / 2, own.mean), jnp.where(alone, own.mean / 2, own.std)
    key = jax.random.fold_in(needed(key, "`knows: own` makes up the honest updates"), 1)
    return tree.where(malicious, updates, mean + deviation * jax.random.rademacher(key, updates.shape, updates.dtype))


def if_attacking(malicious: jax.Array, attack: Callable[[], T], otherwise: T) -> T:
    """A search is slow, so a round without attackers has none."""
    return jax.lax.cond(jnp.any(malicious), attack, lambda: otherwise)


def _explore(
    score: Callable[[Choice], jax.Array], table: Choice, memory: Memory, probes: int, refinements: int
) -> Memory:
    """One loop takes the probes and the refinements, so that the defence is compiled once."""
    remembered = jnp.where(memory.probed > 0, min(2, probes - 1), 0)

    def probe(step: jax.Array) -> Choice:
        """A rule's threshold moves from round to round, so the winner is also tried a little weaker."""
        lap, place = jnp.divmod(memory.probed + step - remembered, len(table.line))
        varied = Choice(table.line[place], table.strength[place] * jnp.exp((lap * GOLDEN + 0.5) % 1 - 0.5))
        again = memory.winner._replace(strength=memory.winner.strength * 0.7**step)
        return optax.tree.where(step < remembered, again, varied)

    def evaluate(step: jax.Array, search: tuple[Choice, jax.Array, jax.Array]) -> tuple[Choice, jax.Array, jax.Array]:
        best, most, stride = search
        nearby = best._replace(strength=jnp.minimum(best.strength * jnp.exp(stride), FAR**2))
        tried = optax.tree.where(step < probes, probe(step), nearby)
        value = score(tried)
        wins = value > most
        # Go on after a gain. After a loss look the other way, and after a loss both ways look closer.
        next_stride = jnp.where(wins, 0.7 * stride, jnp.where(stride > 0, -stride, -stride / 2))
        best, most = optax.tree.where(wins, (tried, value), (best, most))
        return best, most, jnp.where(step < probes, stride, next_stride)

    start = memory.winner, jnp.float32(-jnp.inf), jnp.float32(0.3)
    return Memory(jax.lax.fori_loop(0, probes + refinements, evaluate, start)[0], memory.probed + probes - remembered)


def _with_gradient(score: Loss, example: jax.Array) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]] | None:
    """None if JAX cannot differentiate the defence."""
    both = jax.jit(jax.value_and_grad(score))
    try:
        both.eval_shape(example)
    except (ValueError, NotImplementedError):  # a while loop or a callback; any other fault shows in `_explore`
        return None
    return both


def _climb(
    score_and_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]], rows: jax.Array, mean: jax.Array, steps: int
) -> jax.Array:
    """Turn each row along the gradient, at the same distance from the mean. The first step only finds that gradient."""
    distances = tree.norms(rows - mean)[:, None]

    def climb(step: jax.Array, search: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        best, most, slope, rate = search
        turned = mean + distances * unit(unit(best - mean) + rate * slope)
        tried = jnp.where(step == 0, best, turned)
        value, gradient = score_and_gradient(tried)
        return optax.tree.where(value > most, (tried, value, unit(gradient), rate), (best, most, slope, rate / 3))

    return jax.lax.fori_loop(0, steps, climb, (rows, jnp.float32(-jnp.inf), jnp.zeros_like(rows), jnp.float32(1)))[0]


def search(
    gain: Loss,
    lines: Mapping[str, Line],
    probes: Sequence[tuple[str, float]],
    updates: jax.Array,
    malicious: jax.Array,
    memory: Memory,
    budget: int,
) -> tuple[jax.Array, Memory]:
    """The round's rows of greatest `gain`, in `budget` evaluations. `probes` name lines and strengths, in order."""

    def whole(line: Line) -> Line:
        return lambda strength: tree.where(malicious, line(strength).astype(updates.dtype), updates)

    def rows(choice: Choice) -> jax.Array:
        return jax.lax.switch(choice.line, branches, choice.strength)

    def score(rows: jax.Array) -> jax.Array:
        return gain(tree.where(malicious, rows, updates)).astype(jnp.float32)

    branches, (names, strengths) = list(map(whole, lines.values())), zip(*probes, strict=True)
    table = Choice(jnp.array([list(lines).index(name) for name in names], jnp.int32), jnp.array(strengths, jnp.float32))
    score_and_gradient = _with_gradient(score, updates) if budget >= 16 else None
    steps, refinements = budget // 8 if score_and_gradient else 0, budget // 5
    memory = _explore(
        lambda choice: gain(rows(choice)).astype(jnp.float32), table, memory, budget - steps - refinements, refinements
    )
    best = rows(memory.winner)
    if score_and_gradient:
        best = _climb(score_and_gradient, best, honest_rows(updates, malicious).mean, steps)
    return best, memory
