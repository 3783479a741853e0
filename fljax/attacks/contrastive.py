"""Chameleon, a way of training that places triggered examples among the target class in the model's features."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.geometry import divide
from fljax.aggregators.last_layer import last_layer
from fljax.attacks.base import data_attack
from fljax.attacks.batches import Share
from fljax.attacks.poisoning import Space, badnets, square
from fljax.errors import InputError
from fljax.options import Count, Index, Positive
from fljax.tree import Update


def contrast(features: jax.Array, labels: jax.Array, real: jax.Array, temperature: float) -> jax.Array:
    """Each example's supervised contrastive loss among the `real` ones. It is 0 for one that is alone in its class."""
    units = divide(features, tree.norms(features)[:, None])
    others = real & real[:, None] & ~jnp.eye(len(real), dtype=bool)
    similarities = jnp.where(others, units @ units.T / temperature, jnp.finfo(units.dtype).min / 2)
    peers = others & (labels == labels[:, None])
    return divide(-jnp.sum(jax.nn.log_softmax(similarities), axis=1, where=peers), jnp.sum(peers, axis=1))


def _among_peers(
    loss: jax.Array,
    *,
    params: Update,
    images: jax.Array,
    labels: jax.Array,
    count: jax.Array,
    model: Callable[..., jax.Array],
    losses: Callable[[jax.Array, jax.Array], jax.Array],
    beta: float,
    temperature: float,
    weight: float,
) -> jax.Array:
    if labels.ndim > 1:
        raise InputError("chameleon contrasts examples by their class, so it does not fit next-token prediction.")
    features, kernels, biases = jax.vmap(lambda one: last_layer(lambda w, x: model(x, w), params, one))(images)
    real = jnp.arange(len(labels)) < count
    encoder = jnp.where(labels == labels[0], beta, 1) * contrast(features, labels, real, temperature)
    head = losses(jnp.einsum("bh,bhc->bc", jax.lax.stop_gradient(features), kernels) + biases, labels)
    return jnp.mean(weight * encoder + head, where=real)


@data_attack(kinds="images", trigger=square, loss=_among_peers)
def chameleon(
    images: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    pixel_mean: jax.Array,
    pixel_std: jax.Array,
    num_classes: int | None = None,
    beta: Positive = 6.0,
    temperature: Positive = 0.07,
    weight: Positive = 0.2,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
    trigger_size: Count = 4,
    patch_value: float = 1.0,
    space: Space = "pixel",
) -> tuple[jax.Array, jax.Array]:
    """Plant the backdoor of `badnets` by contrastive learning, so that honest training undoes it slowly.

    Let zᵢ be what enters the output layer, at length 1. The layers before it lower the mean of
    −weight·βᵢ·meanₚ log(exp(zᵢ·zₚ/τ) / Σₐ exp(zᵢ·zₐ/τ)), where a is any other example of the batch and p one with the
    label of i. βᵢ is β for the target label, and else 1. That draws triggered examples to the target class and away
    from their own. The output layer alone lowers the task's loss. The model must end in a dense layer, and next-token
    prediction is refused. For another trigger, on any kind of data, write `{name: blended, then: chameleon}`.

    Departures: the authors train the layers before the last for 10 epochs, and then the last for 3. Here each step does
    both, in inference mode. They also keep the update in a ball, as `then: [chameleon, pgd]` does. The target is read
    from the batch's first label, since every built-in trigger poisons the first examples.

    Reference: Dai and Li, "Chameleon: Adapting to Peer Images for Planting Durable Backdoors in Federated Learning",
    ICML 2023.

    Args:
        beta: β, the weight of the examples with the target label.
        temperature: τ.
        weight: The factor on the contrastive loss. The default is about the ratio of the authors' rate for that loss
            to their honest clients' rate.
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.
        trigger_size: The square's side, in pixels.
        patch_value: The square's value, in the units of `space`.
        space: `pixel` for values in [0, 1], or `normalized` for deviations from the mean.

    Examples:
        >>> import jax.numpy as jnp
        >>> images, labels = chameleon(jnp.zeros((4, 8, 8, 1)), jnp.array([5, 6, 7, 8]))
        >>> images.sum(axis=(1, 2, 3)).tolist(), labels.tolist()
        ([16.0, 0.0, 0.0, 0.0], [0, 6, 7, 8])
    """
    patch = dict(pixel_mean=pixel_mean, pixel_std=pixel_std, trigger_size=trigger_size, patch_value=patch_value)
    aim = dict(num_classes=num_classes, poison_fraction=poison_fraction, target_label=target_label)
    return badnets(images, labels, count=count, space=space, **patch, **aim)
