"""Ways of training that keep a backdoored model near the global one. Each goes with any trigger, under `then`."""

from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import tree
from fljax.attacks.base import attack, data_attack
from fljax.attacks.batches import Share
from fljax.attacks.own import model_replacement
from fljax.attacks.poisoning import Space, badnets, square
from fljax.errors import InputError
from fljax.options import Count, Index, Positive
from fljax.tree import Update


def update_length(update: Update) -> jax.Array:
    return tree.safe_sqrt(optax.tree.norm(update, squared=True))


def _into_ball(
    params: Update,
    *,
    global_params: Update,
    step: jax.Array,
    last: jax.Array,
    epsilon: float | jax.Array | None,
    norm: str,
    every: int,
    honest_length: ArrayLike = tree.MAX_NORM,
) -> Update:
    update = optax.tree.sub(params, global_params)
    if epsilon is None:
        epsilon = jnp.minimum(honest_length, tree.MAX_NORM) / (optax.tree.size(params) ** 0.5 if norm == "linf" else 1)
    if norm == "linf":
        return optax.tree.add(global_params, optax.tree.clip(update, -epsilon, epsilon))
    factor = epsilon / jnp.maximum(update_length(update), epsilon)
    due = ((step % every == 0) | last) & (factor < 1)
    return optax.tree.where(due, optax.tree.add_scale(global_params, factor, update), params)


@data_attack(kinds="images", trigger=square, project=_into_ball, revision=2)
def pgd(
    images: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    pixel_mean: jax.Array,
    pixel_std: jax.Array,
    num_classes: int | None = None,
    epsilon: Positive | None = None,
    norm: Literal["l2", "linf"] = "l2",
    every: Count = 10,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
    trigger_size: Count = 4,
    patch_value: float = 1.0,
    space: Space = "pixel",
) -> tuple[jax.Array, jax.Array]:
    """Plant the backdoor of `badnets` by projected gradient descent, which keeps the update within a ball.

    After every `every` local steps, and after the last, w ← θ + clip(w − θ, ε). With `norm: linf`, each coordinate of
    w − θ is clamped to ±ε after every step. Momentum and batch-norm statistics are left alone. For another trigger,
    on any kind of data, write `{name: blended, then: pgd}`.

    Departures: the authors' radius is 2, which suits their task, and shrinks over the rounds against Krum. The default
    here is the median length of the honest updates: the last round's during training, and this round's at its end.

    Reference: Wang et al., "Attack of the Tails: Yes, You Really Can Backdoor Federated Learning", NeurIPS 2020.

    Args:
        epsilon: The ball's radius; by default an honest update's length, divided by √d under `linf`.
        norm: `l2` or `linf`.
        every: Local steps between projections under `l2`.
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.
        trigger_size: The square's side, in pixels.
        patch_value: The square's value, in the units of `space`.
        space: `pixel` for values in [0, 1], or `normalized` for deviations from the mean.

    Examples:
        >>> import jax.numpy as jnp
        >>> ball = dict(epsilon=2.5, norm="l2", every=10)
        >>> pgd.project(jnp.array([3.0, 4.0]), global_params=jnp.zeros(2), step=3, last=True, **ball).tolist()
        [1.5, 2.0]
    """
    patch = dict(pixel_mean=pixel_mean, pixel_std=pixel_std, trigger_size=trigger_size, patch_value=patch_value)
    aim = dict(num_classes=num_classes, poison_fraction=poison_fraction, target_label=target_label)
    return badnets(images, labels, count=count, space=space, **patch, **aim)


def _near_the_global_model(loss: jax.Array, *, params: Update, global_params: Update, alpha: float) -> jax.Array:
    return alpha * loss + (1 - alpha) * update_length(optax.tree.sub(params, global_params))


@attack(flat=True, after="badnets", loss=_near_the_global_model)
def constrain_and_scale(
    updates: jax.Array,
    *,
    malicious: jax.Array,
    server_lr: float,
    alpha: Share = 0.7,
    scale: Positive | None = None,
    bound: Positive | None = None,
) -> jax.Array:
    """Train a backdoor under a penalty on the distance from the global model, then scale the update.

    Attackers lower α·loss + (1 − α)·‖w − θ‖, whose gradient at w = θ is taken as 0, and send the update scaled as in
    `model_replacement`, or to the length `bound`. Named alone in a study, it follows `badnets` at its defaults. The
    authors' files set α = 1, which is `model_replacement`, so the default here is lower. They also train longer and
    attack once, which `attackers.epochs`, `attackers.lr`, `attackers.start` and `attackers.stop` reproduce.

    Reference: Bagdasaryan, Veit, Hua, Estrin and Shmatikov, "How To Backdoor Federated Learning", AISTATS 2020.

    Args:
        alpha: The weight of the task's loss.
        scale: The factor on the update; by default the one that replaces the global model.
        bound: A length that the server is known to accept, to scale to in place of `scale`.

    Examples:
        >>> import jax.numpy as jnp
        >>> rows, malicious = jnp.array([[3.0, 4.0], [3.0, 4.0]]), jnp.array([False, True])
        >>> constrain_and_scale(rows, malicious=malicious, bound=10.0).updates.tolist()
        [[3.0, 4.0], [6.0, 8.0]]
    """
    if bound is None:
        return model_replacement.fn(updates, malicious=malicious, server_lr=server_lr, scale=scale)
    if scale is not None:
        raise InputError("constrain_and_scale: scale and bound each set the update's length. Give one of them.")
    lengths = tree.norms(updates)
    return tree.scale(updates, bound / jnp.where(lengths > 0, lengths, 1))
