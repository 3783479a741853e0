"""The adaptive backdoor: a search for the updates that get most of a backdoor through the real defence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fljax import tree
from fljax.aggregators.geometry import divide
from fljax.attacks.base import Attacked, attack
from fljax.attacks.rows import DefenceFn, Honest, honest_rows, unit
from fljax.attacks.search import FAR, Knows, Line, Loss, Memory, as_known, if_attacking, search
from fljax.options import Count

PROBES = (
    ("trained", 1.0),
    ("patch", 0.7),
    ("clamped patch", 1.2),
    ("clamped", 1.5),
    ("disguised", 0.4),
    ("patch", 5.0),
    ("clamped", 4.0),
    ("signs", 1.0),
    ("split", 0.5),
    ("patch", FAR),
    ("clamped patch", 4.0),
    ("disguised and clamped", 1.0),
    ("trained", 5.0),
    ("signs", FAR),
    ("typical length", 2.0),
    ("decoy", 2.0),
    ("patch", 0.25),
    ("disguised", 0.12),
    ("trained", 0.5),
    ("clamped patch", 0.5),
    ("split", 3.0),
    ("patch", 30.0),
)

STEPS = 4
"""Gradients of the patch's cost in each round."""
FADING = 0.1
"""At least this share of the patch is dropped in each round, so that what the backdoor does not need fades."""
CLEAN_WEIGHT, SURE = 2.0, 0.05
"""The backdoor's loss counts by its square root, which keeps pressing until the loss is as low as `SURE`."""
REPAIR = 0.2
"""The share of the clean loss's slope that the patch follows. More spends the attackers' influence on helping the
model, and with none, what a rule distorts of the patch is never mended."""
SIDEWAYS = 0.03
"""The weight of an aggregate's departure across the patch, while that is no larger than an honest update's."""


class Plot(NamedTuple):
    """What `evade` remembers."""

    memory: Memory
    patch: jax.Array
    """What would have to be added to the global model to plant the backdoor."""
    mean: jax.Array
    """The honest mean that it was to be added to."""

    def lacking(self, aggregate: jax.Array) -> jax.Array:
        """The patch, less the share of it that this aggregate has brought about."""
        passed = divide(jnp.vdot(aggregate - self.mean, self.patch, precision="highest"), jnp.sum(self.patch**2))
        return (1 - jnp.clip(passed, FADING, 1)) * self.patch


def _plot(updates: jax.Array) -> Plot:
    return Plot(Memory.empty(), jnp.zeros_like(updates[0]), jnp.zeros_like(updates[0]))


def _cost(attacker_loss: Loss, backdoor_loss: Loss, mean: jax.Array) -> Loss:
    """Of a patch on the honest mean. The clean loss counts with little of its slope, so that it is only kept."""
    slope = (1 - REPAIR) * jax.grad(attacker_loss)(mean)

    def cost(patch: jax.Array) -> jax.Array:
        disturbance = attacker_loss(mean + patch) - jnp.vdot(slope, patch, precision="highest")
        return 2 * jnp.sqrt(backdoor_loss(mean + patch) + SURE) + CLEAN_WEIGHT * disturbance

    return cost


def _improved(patch: jax.Array, cost: Loss, spread: jax.Array) -> jax.Array:
    """The patch after a few steps downhill. The first is of no length, and one that gains nothing is taken back."""

    def descend(step: jax.Array, descent: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        best, least, slope, length = descent
        tried = best - length * slope
        value, gradient = jax.value_and_grad(cost)(tried)
        gained = tried, value.astype(least.dtype), unit(unit(gradient) + slope / 2), length
        return optax.tree.where(value < least, gained, (best, least, slope, length / 3))

    start = patch, jnp.float32(jnp.inf), jnp.zeros_like(patch), jnp.maximum(spread, jnp.linalg.norm(patch)) / 4
    return jax.lax.fori_loop(0, STEPS, descend, start)[0]


def _lines(updates: jax.Array, malicious: jax.Array, honest: Honest, patch: jax.Array) -> dict[str, Line]:
    mean, std, step = honest.mean, honest.std, honest.spread * unit(patch)
    place, count = jnp.cumsum(malicious) - 1, jnp.sum(malicious)
    central = jnp.argsort(jnp.where(honest.mask, tree.squared_norms(honest.centred), jnp.inf))
    peers = updates[central[place % jnp.maximum(jnp.sum(honest.mask), 1)]]
    shares = jnp.arange(len(patch)) % jnp.maximum(count, 1) == place[:, None]
    length = jnp.mean(tree.norms(updates), where=honest.mask)

    def clamp(shift: jax.Array, deviations: jax.Array) -> jax.Array:
        return jnp.clip(shift, -deviations * std, deviations * std)

    return {
        "trained": lambda s: mean + s * (updates - mean),
        "clamped": lambda s: mean + clamp(updates - mean, s),
        "patch": lambda s: mean + s * step,
        "clamped patch": lambda s: mean + clamp(2 * s * step, s),
        "signs": lambda s: mean + s * jnp.sign(patch) * std,
        "disguised": lambda s: peers + s * step,
        "disguised and clamped": lambda s: peers + clamp(s * step, s),
        "split": lambda s: peers + s * step * shares,
        "typical length": lambda s: length * unit(mean + s * step),
        "decoy": lambda s: tree.where(place == 0, mean + s * step, mean + 2 * s * (peers - mean)),
    }


def _closeness(shift: jax.Array, patch: jax.Array, spread: jax.Array) -> jax.Array:
    """How near an aggregate's shift from the honest mean is to the patch."""
    along = jnp.vdot(shift, unit(patch), precision="highest")
    across = jnp.sum(jnp.square(shift - along * unit(patch)))
    return -jnp.square(along - jnp.linalg.norm(patch)) - SIDEWAYS * across - jnp.maximum(across - spread**2, 0)


@attack(flat=True, after="badnets", init=_plot)
def evade(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    defence: DefenceFn,
    attacker_loss: Loss | None,
    backdoor_loss: Loss | None,
    state: Plot,
    server_lr: float,
    previous_update: jax.Array | None = None,
    key: jax.Array | None = None,
    knows: Knows = "all",
    budget: Count = 20,
) -> Attacked:
    """Search each round for the updates that get most of a backdoor through the real defence, whatever that is.

    It follows any data attack, as in `{name: word_trigger, then: evade}`. Named alone in a study, it follows `badnets`.
    The attackers know what they know under `adaptive`.

    They keep a patch p: what the model lacks in order to have the backdoor. Each round drops the share of it that
    got through, and takes three gradient steps that lower the loss on their poisoned examples and keep that on their
    clean ones. Then they search for the rows that bring the aggregate nearest to μ + p, where μ is the honest mean.
    They try these, each at many strengths:

    - their trained updates, scaled about μ, or clamped to a few honest deviations in each coordinate;
    - μ plus the patch, which may be clamped, reduced to its signs, or brought to an honest update's length;
    - for each attacker another honest update, plus the patch, the clamped patch, or that attacker's share of it;
    - one attacker with the patch, and the others as decoys that stand further out.

    The best strength is refined, and the rows are then turned along the gradient through the rule, if it has one. The
    winner is tried first in the next round. In a direct call without the two losses, p is the attackers' mean minus μ.

    This attack is fljax's own, after AutoAttack (Croce and Hein, ICML 2020). It sees how the rule answers in this
    round, and not whom it will distrust later. A rule that withstands it is not thereby proved robust.

    Args:
        knows: `all` of the round's updates, or only the attackers' `own`, from which they make up the others.
        budget: Evaluations of the defence in each round.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import fedavg
        >>> updates = jnp.array([[1.0, 0.0], [3.0, 0.0], [2.0, 1.0]])
        >>> sent = evade(updates, malicious=jnp.arange(3) == 2, defence=fedavg, budget=40).updates
        >>> fedavg(sent).update.round(1).tolist()  # the attacker's own update, which the plain mean would dilute
        [2.0, 1.0]
    """

    def attacked() -> Attacked:
        seen = as_known(updates, malicious, knows, key)
        honest = honest_rows(seen, malicious)
        if backdoor_loss is None or attacker_loss is None:
            patch = honest_rows(seen, ~malicious).mean - honest.mean
        else:
            lacking = state.lacking(state.mean if previous_update is None else previous_update / server_lr)
            patch = _improved(lacking, _cost(attacker_loss, backdoor_loss, honest.mean), honest.spread)

        def gain(rows: jax.Array) -> jax.Array:
            return _closeness(defence(rows).update - honest.mean, patch, honest.spread)

        lines = _lines(seen, malicious, honest, patch)
        sent, memory = search(gain, lines, PROBES, seen, malicious, state.memory, budget)
        return Attacked(sent, Plot(memory, patch, honest.mean))

    return if_attacking(malicious, attacked, Attacked(updates, state))
