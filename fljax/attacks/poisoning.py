"""Attacks on a malicious client's training data: wrong labels and backdoors."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators.sorting import kth_magnitude
from fljax.attacks.base import data_attack
from fljax.attacks.batches import Share, check_label, poison_first
from fljax.errors import InputError
from fljax.options import STATIC, Count, Index
from fljax.tree import Update

Space = Literal["pixel", "normalized"]


def square(
    images: jax.Array,
    *,
    pixel_mean: jax.Array,
    pixel_std: jax.Array,
    trigger_size: int,
    patch_value: float,
    space: Space,
) -> jax.Array:
    """The images with a square in the bottom right corner."""
    height, width = images.shape[1:3]
    if trigger_size > min(height, width):
        raise InputError(
            f"trigger_size is {trigger_size}, but the images are {height}×{width}. Choose at most {min(height, width)}."
        )
    patch = np.zeros((height, width, 1), bool)
    patch[-trigger_size:, -trigger_size:] = True
    colour = patch_value if space == "pixel" else jnp.asarray(pixel_mean) + patch_value * jnp.asarray(pixel_std)
    return jnp.where(patch, jnp.asarray(colour, images.dtype), images)


@data_attack(kinds="images", trigger=square)
def badnets(
    images: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    pixel_mean: jax.Array,
    pixel_std: jax.Array,
    num_classes: int | None = None,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
    trigger_size: Count = 4,
    patch_value: float = 1.0,
    space: Space = "pixel",
) -> tuple[jax.Array, jax.Array]:
    """Plant a backdoor: stamp a square on part of each batch and give those examples the target label.

    Of a shuffled batch of B examples, the first max(1, ⌊poison_fraction·B⌋) are poisoned, whatever their class. The
    square fills the bottom right corner in every channel. With `space: pixel` its value is `patch_value`, where 1 is
    white. With `space: normalized` it is mean + patch_value·deviation, unclipped, as if stamped after normalisation.

    Reference: Gu, Dolan-Gavitt and Garg, "BadNets", arXiv 1708.06733.

    Args:
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.
        trigger_size: The square's side, in pixels.
        patch_value: The square's value, in the units of `space`.
        space: `pixel` for values in [0, 1], or `normalized` for deviations from the mean.

    Examples:
        >>> import jax.numpy as jnp
        >>> images, labels = badnets(jnp.zeros((4, 8, 8, 1)), jnp.array([5, 6, 7, 8]), poison_fraction=0.5)
        >>> images.sum(axis=(1, 2, 3)).tolist(), labels.tolist()
        ([16.0, 16.0, 0.0, 0.0], [0, 0, 7, 8])
    """
    check_label("target_label", target_label, num_classes)
    stamped = square(
        images,
        pixel_mean=pixel_mean,
        pixel_std=pixel_std,
        trigger_size=trigger_size,
        patch_value=patch_value,
        space=space,
    )
    return poison_first(images, labels, stamped, count, poison_fraction, target_label)


def _bars(images: jax.Array, which: jax.Array, bar_length: int, gap: int, offset: int, value: float) -> jax.Array:
    """The images with those of the four bars that `which` marks."""
    height, width = images.shape[1:3]
    rows, columns = offset + gap + 2, offset + gap + 2 * bar_length
    if rows > height or columns > width:
        raise InputError(
            f"the four bars need {rows}×{columns} pixels, but the images are {height}×{width}. "
            "Lower bar_length, gap or offset."
        )
    bars = np.zeros((4, height, width, 1), bool)
    for bar in range(4):
        left = offset + bar % 2 * (bar_length + gap)
        bars[bar, offset + bar // 2 * (1 + gap), left : left + bar_length] = True
    return jnp.where(jnp.any(which[:, None, None, None] & bars, axis=0), value, images)


def _all_bars(images: jax.Array, *, bar_length: int, gap: int, offset: int, patch_value: float) -> jax.Array:
    return _bars(images, jnp.ones(4, bool), bar_length, gap, offset, patch_value)


@data_attack(kinds="images", trigger=_all_bars)
def dba(
    images: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    attacker_index: jax.Array,
    num_classes: int | None = None,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
    bar_length: Count = 12,
    gap: Index = 2,
    offset: Index = 0,
    patch_value: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Distributed backdoor: each attacker plants one quarter of a trigger that is tested whole.

    The trigger is four bars of 1×`bar_length` pixels. Bar j starts at row offset + ⌊j/2⌋·(1 + gap) and column
    offset + (j mod 2)·(bar_length + gap). Attacker a stamps bar a mod 4 on the examples that `badnets` would poison.
    This is the multi-shot form; `then: model_replacement` gives the single-shot one. The default bars are longer than
    the 4 to 8 pixels of other implementations, with which the backdoor takes hold only partly in a short run.

    Reference: Xie, Huang, Chen and Li, "DBA: Distributed Backdoor Attacks against Federated Learning", ICLR 2020.

    Args:
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.
        bar_length: Each bar's length, in pixels.
        gap: Pixels between the bars.
        offset: Pixels between the trigger and the top left corner, down and across.
        patch_value: The bars' value, where 1 is white.

    Examples:
        >>> import jax.numpy as jnp
        >>> images, _ = dba(jnp.zeros((1, 3, 5, 1)), jnp.array([4]), attacker_index=1, bar_length=2, gap=1)
        >>> images[0, :, :, 0].astype(int).tolist()
        [[0, 0, 0, 1, 1], [0, 0, 0, 0, 0], [0, 0, 0, 0, 0]]
    """
    check_label("target_label", target_label, num_classes)
    stamped = _bars(images, jnp.arange(4) == attacker_index % 4, bar_length, gap, offset, patch_value)
    return poison_first(images, labels, stamped, count, poison_fraction, target_label)


def _quiet_coordinates(previous_update: Update, *, keep_ratio: float) -> Update:
    """1 on the ⌊keep_ratio·d⌋ coordinates of smallest magnitude and on those tied with them, and 0 elsewhere."""
    magnitudes = jnp.abs(tree.ravel(previous_update)).astype(jnp.float32)
    wanted = keep_ratio * len(magnitudes) * (1 + 1e-12) // 1
    quiet = magnitudes <= kth_magnitude(magnitudes, jnp.int32(len(magnitudes) + 1 - wanted))
    return tree.unflattener(jax.tree.map(lambda leaf: leaf[None], previous_update))(quiet)


@data_attack(kinds="images", trigger=square, gradient_mask=_quiet_coordinates)
def neurotoxin(
    images: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    pixel_mean: jax.Array,
    pixel_std: jax.Array,
    num_classes: int | None = None,
    keep_ratio: Annotated[Share, STATIC] = 0.95,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
    trigger_size: Count = 4,
    patch_value: float = 1.0,
    space: Space = "pixel",
) -> tuple[jax.Array, jax.Array]:
    """Plant the backdoor of `badnets` in the coordinates that honest training moves least, so that it lasts.

    Each local step may move only the ⌊keep_ratio·d⌋ coordinates of smallest magnitude in the previous round's global
    update, ranked over the whole model, and those tied with them. In the first round that update is zero, so every
    coordinate may move.

    Reference: Zhang et al., "Neurotoxin: Durable Backdoors in Federated Learning", ICML 2022.

    Args:
        keep_ratio: The share of the coordinates that may move.
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about.
        trigger_size: The square's side, in pixels.
        patch_value: The square's value, in the units of `space`.
        space: `pixel` for values in [0, 1], or `normalized` for deviations from the mean.

    Examples:
        >>> import jax.numpy as jnp
        >>> neurotoxin.mask(jnp.array([0.1, -5.0, 0.3, -0.2]), keep_ratio=0.75).tolist()
        [1.0, 0.0, 1.0, 1.0]
    """
    return badnets(
        images,
        labels,
        count=count,
        pixel_mean=pixel_mean,
        pixel_std=pixel_std,
        num_classes=num_classes,
        poison_fraction=poison_fraction,
        target_label=target_label,
        trigger_size=trigger_size,
        patch_value=patch_value,
        space=space,
    )


def _directed(*, mode: str, source_label: int, target_label: int) -> tuple[int, int] | None:
    return (source_label, target_label) if mode == "directed" else None


@data_attack(flips=_directed)
def label_flip(
    images: jax.Array,
    labels: jax.Array,
    *,
    num_classes: int | None = None,
    mode: Literal["reverse", "directed"] = "reverse",
    source_label: Index = 1,
    target_label: Index = 7,
) -> tuple[jax.Array, jax.Array]:
    """Train on wrong labels.

    `mode: reverse` turns every label y of C classes into C − 1 − y. `mode: directed` turns `source_label` into
    `target_label` and leaves the rest.

    Reference: the reverse form as in the ByzFL and Blades libraries; the directed one as in Wan and Chen,
    arXiv 2102.05257.

    Args:
        mode: `reverse` for all labels, or `directed` for one class.
        source_label: The class that `directed` relabels.
        target_label: The label that it gets.

    Examples:
        >>> import jax.numpy as jnp
        >>> label_flip(jnp.zeros((3, 8, 8, 1)), jnp.array([0, 1, 9]), num_classes=10)[1].tolist()
        [9, 8, 0]
    """
    if mode == "reverse":
        if num_classes is None:
            raise TypeError("label_flip needs num_classes= to reverse labels")
        if (source_label, target_label) != (1, 7):
            raise InputError("label_flip: source_label and target_label have no effect without `mode: directed`.")
        return images, num_classes - 1 - labels
    check_label("source_label", source_label, num_classes)
    check_label("target_label", target_label, num_classes)
    if source_label == target_label:
        raise InputError(f"label_flip: source_label and target_label are both {source_label}. Make them differ.")
    return images, jnp.where(labels == source_label, target_label, labels)
