"""Backdoors whose trigger is optimised against the global model, round by round."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import tree
from fljax.attacks.base import data_attack
from fljax.attacks.batches import Share, check_label, poison_first
from fljax.errors import InputError
from fljax.options import Count, Fraction, Index, NonNegative, Positive
from fljax.recording import record
from fljax.tree import PyTree, Update

Model = Callable[..., jax.Array]
Losses = Callable[[jax.Array, jax.Array], jax.Array]
BATCH = 64
ADVERSARY_LR = 0.01
FIRST_BOUND, LAST_BOUND = 0.3, 0.05
"""Of `iba`, in deviations of the pixels."""


def _in_batches(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    size = math.gcd(len(arrays[0]), BATCH)
    return tuple(array.reshape(-1, size, *array.shape[1:]) for array in arrays)


def _grey_patch(images: jax.Array, *, trigger_size: int, offset: int) -> jax.Array:
    _, height, width, channels = images.shape
    if offset + trigger_size > min(height, width):
        raise InputError(
            f"the patch ends at pixel {offset + trigger_size}, but the images are {height}×{width}. "
            "Lower trigger_size or offset."
        )
    return jnp.full((trigger_size, trigger_size, channels), 0.5, jnp.float32)


def _patched(images: jax.Array, *, state: jax.Array, offset: int) -> jax.Array:
    place = slice(offset, offset + len(state))
    return images.at[:, place, place].set(state)


def _outlast(
    patch: jax.Array,
    images: jax.Array,
    labels: jax.Array,
    *,
    model: Model,
    losses: Losses,
    global_params: Update,
    offset: int,
    target_label: int,
    passes: int,
    step_size: float,
    adversary_epochs: int,
    adversary_weight: float,
) -> jax.Array:
    batches = _in_batches(images, labels)

    def loss(params: Update, patch: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        return losses(model(_patched(images, state=patch, offset=offset), params), labels).mean()

    def unlearned(patch: jax.Array) -> Update:
        def descend(params: Update, batch: tuple[jax.Array, ...]) -> tuple[Update, None]:
            return optax.tree.add_scale(params, -ADVERSARY_LR, jax.grad(loss)(params, patch, *batch)), None

        def epoch(_: int, params: Update) -> Update:
            return jax.lax.scan(descend, params, batches)[0]

        return jax.lax.fori_loop(0, adversary_epochs, epoch, global_params)

    def one_pass(_: int, patch: jax.Array) -> jax.Array:
        adversary = unlearned(patch)
        weight = adversary_weight * optax.cosine_similarity(tree.ravel(adversary), tree.ravel(global_params))

        def on_both(patch: jax.Array, images: jax.Array) -> jax.Array:
            wanted = jnp.full(len(images), target_label)
            return loss(global_params, patch, images, wanted) + weight * loss(adversary, patch, images, wanted)

        def descend(patch: jax.Array, images: jax.Array) -> tuple[jax.Array, None]:
            return jnp.clip(patch - step_size * jnp.sign(jnp.nan_to_num(jax.grad(on_both)(patch, images))), 0, 1), None

        return jax.lax.scan(descend, patch, batches[0])[0]

    return jax.lax.fori_loop(0, passes, one_pass, patch)


@data_attack(kinds="images", init=_grey_patch, adapt=_outlast, trigger=_patched)
def a3fl(
    images: jax.Array,
    labels: jax.Array,
    *,
    state: jax.Array,
    count: jax.Array,
    num_classes: int | None = None,
    poison_fraction: Share = 0.25,
    target_label: Index = 0,
    trigger_size: Count = 5,
    offset: Index = 2,
    passes: Count = 10,
    step_size: Positive = 0.01,
    adversary_epochs: Index = 5,
    adversary_weight: NonNegative = 0.01,
) -> tuple[jax.Array, jax.Array]:
    """Learn a patch that works on the global model, and on one that has been trained to ignore it.

    The patch δ starts grey and persists. Before each round of attack, each pass over 256 of the attackers' images
    first makes θ′ from θ, by SGD at rate 0.01 on patched images with their true labels. Then, batch by batch,
    δ ← clamp(δ − step_size·sign ∇[loss(θ) + adversary_weight·cos(θ′, θ)·loss(θ′)]), under the target label. The authors
    make 200 passes over all of an attacker's data, without θ′ in the first, and clamp normalised values to ±2; here
    the patch stays in [0, 1]. Their code takes the cosine of gradients, and this the cosine of the weights.

    Reference: Zhang, Jia, Chen, Lin and Wu, "A3FL: Adversarially Adaptive Backdoor Attacks to Federated Learning",
    NeurIPS 2023.

    Args:
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.
        trigger_size: The patch's side, in pixels.
        offset: Pixels between the patch and the top left corner, down and across.
        passes: Passes in each round.
        step_size: How far a pixel of the patch moves in a step.
        adversary_epochs: Epochs that make θ′.
        adversary_weight: The weight of the loss on θ′.

    Examples:
        >>> import jax.numpy as jnp
        >>> images, labels = a3fl(jnp.zeros((4, 8, 8, 1)), jnp.array([5, 6, 7, 8]), state=jnp.ones((5, 5, 1)))
        >>> images.sum(axis=(1, 2, 3)).tolist(), labels.tolist()
        ([25.0, 0.0, 0.0, 0.0], [0, 6, 7, 8])
    """
    check_label("target_label", target_label, num_classes)
    stamped = _patched(images, state=state, offset=offset)
    return poison_first(images, labels, stamped, count, poison_fraction, target_label)


class Generator(NamedTuple):
    """An autoencoder of one hidden layer, the bound on its output, and whether that has begun to shrink."""

    weights: dict[str, jax.Array]
    epsilon: jax.Array
    shrinking: jax.Array


def _bound(given: float | None, deviations: float, pixel_std: ArrayLike) -> jax.Array:
    return jnp.float32(deviations * jnp.mean(pixel_std) if given is None else given)


def _new_generator(
    images: jax.Array, *, key: jax.Array, hidden: int, epsilon: float | None, pixel_std: ArrayLike = 1.0
) -> Generator:
    size, keys, kernel = images[0].size, jax.random.split(key), jax.nn.initializers.lecun_normal()
    weights = {"in": kernel(keys[0], (size, hidden), jnp.float32), "out": kernel(keys[1], (hidden, size), jnp.float32)}
    weights |= {"in_bias": jnp.zeros(hidden, jnp.float32), "out_bias": jnp.zeros(size, jnp.float32)}
    return Generator(weights, _bound(epsilon, FIRST_BOUND, pixel_std), jnp.zeros((), bool))


def _perturbed(images: jax.Array, *, state: Generator) -> jax.Array:
    weights = state.weights
    code = jax.nn.relu(images.reshape(len(images), -1) @ weights["in"] + weights["in_bias"])
    noise = jnp.tanh(code @ weights["out"] + weights["out_bias"]).reshape(images.shape)
    return jnp.clip(images + state.epsilon * noise, 0, 1)


def _train_generator(
    state: Generator,
    images: jax.Array,
    labels: jax.Array,
    *,
    model: Model,
    losses: Losses,
    target_label: int,
    passes: int,
    generator_lr: float,
    epsilon: float | None,
    min_epsilon: float | None,
    decay: float,
    threshold: float,
    pixel_std: ArrayLike = 1.0,
) -> Generator:
    least = jnp.minimum(_bound(min_epsilon, LAST_BOUND, pixel_std), _bound(epsilon, FIRST_BOUND, pixel_std))
    shrunk = jnp.maximum(least, decay * state.epsilon)
    state, adam = state._replace(epsilon=jnp.where(state.shrinking, shrunk, state.epsilon)), optax.adam(generator_lr)

    def loss(weights: PyTree, images: jax.Array) -> jax.Array:
        logits = model(_perturbed(images, state=state._replace(weights=weights)))
        return losses(logits, jnp.full(len(images), target_label)).mean()

    def descend(carry: PyTree, images: jax.Array) -> tuple[PyTree, None]:
        change, moments = adam.update(jax.grad(loss)(carry[0], images), carry[1])
        return (optax.apply_updates(carry[0], change), moments), None

    def one_pass(_: int, carry: PyTree) -> PyTree:
        return jax.lax.scan(descend, carry, _in_batches(images)[0])[0]

    state = state._replace(weights=jax.lax.fori_loop(0, passes, one_pass, (state.weights, adam.init(state.weights)))[0])
    fooled = jnp.mean(model(_perturbed(images, state=state)).argmax(-1) == target_label, where=labels != target_label)
    record("trigger_epsilon", state.epsilon)
    return state._replace(shrinking=state.shrinking | (fooled >= threshold))


@data_attack(kinds="images", init=_new_generator, adapt=_train_generator, trigger=_perturbed, revision=2)
def iba(
    images: jax.Array,
    labels: jax.Array,
    *,
    state: Generator,
    count: jax.Array,
    num_classes: int | None = None,
    poison_fraction: Share = 0.5,
    target_label: Index = 0,
    epsilon: Share | None = None,
    min_epsilon: Share | None = None,
    decay: Share = 0.999,
    threshold: Fraction = 0.85,
    passes: Count = 5,
    generator_lr: Positive = 1e-3,
    hidden: Count = 64,
) -> tuple[jax.Array, jax.Array]:
    """Learn a generator that gives each image a faint trigger of its own.

    An input u becomes clamp(u + ε·G(u)), with G in [−1, 1]. Before each round of attack, Adam trains G on 256 of the
    attackers' images, for the target label under the global model. Once `threshold` of those are fooled, ε shrinks by
    `decay` in every later round of attack; it is recorded as `trigger_epsilon`. Poisoning half of each batch stands for
    the authors' equal losses on clean and on triggered copies. Their G is a convolutional network, trained for longer
    at rate 1e-4; this one is a dense autoencoder. `then: [neurotoxin, pgd]` gives their stealthier form.

    Reference: Nguyen, Nguyen, Tran, Doan and Wong, "IBA: Towards Irreversible Backdoor Attacks in Federated Learning",
    NeurIPS 2023.

    Args:
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.
        epsilon: The most that a pixel may change at first, where 1 is the whole range. By default it is 0.3 of the
            pixels' deviation, since the authors add 0.3 to normalised images.
        min_epsilon: The bound at which it stops shrinking; by default 0.05 of that deviation.
        decay: The factor on that bound in each round.
        threshold: The attackers' own ASR from which it shrinks.
        passes: Passes that train G in each round.
        generator_lr: Adam's rate for G.
        hidden: The width of G's hidden layer.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> grey = jnp.full((2, 8, 8, 1), 0.5)
        >>> state = iba.init(grey, key=jax.random.key(0), hidden=4, epsilon=0.1)
        >>> bool(0 < abs(iba.stamp(grey, state=state) - grey).max() <= 0.1)
        True
    """
    check_label("target_label", target_label, num_classes)
    return poison_first(images, labels, _perturbed(images, state=state), count, poison_fraction, target_label)
