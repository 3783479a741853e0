"""Arrays of images, as people have them, into uint8 NHWC."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from scipy import sparse

from fljax.errors import InputError

MAX_SIDE = 1024
"""The largest `image_size`."""
MAX_BYTES = 32 * 2**30
"""The most that resized or decoded images may occupy."""
SLACK = 1e-3
"""How far rounding may carry floats beyond [0, 1]."""

_CHANNELS = (1, 3, 4)


class Levels(NamedTuple):
    """The least and the greatest of some pixels, and whether all are whole numbers."""

    low: float
    high: float
    whole: bool

    @classmethod
    def of(cls, array: np.ndarray) -> "Levels":
        whole = array.dtype.kind != "f" or all(np.array_equal(part, np.rint(part)) for part in array)
        return cls(float(array.min()), float(array.max()), whole)


def clean_images(parts: Mapping[str, ArrayLike]) -> list[np.ndarray]:
    """The named arrays as uint8 NHWC of one shape, with 1 or 3 channels, sharing no memory with what was given."""
    arrays = {name: _channels_last(name, as_numbers(name, part)) for name, part in parts.items()}
    sixteen_bit = any(array.dtype.str[1:] == "u2" and array.max() > 255 for array in arrays.values())
    cleaned = [_without_alpha(name, _bytes(name, array, sixteen_bit)) for name, array in arrays.items()]
    if len({array.shape[1:] for array in cleaned}) > 1:
        shapes = " and ".join(f"{name} has {array.shape[1:]}" for name, array in zip(parts, cleaned, strict=True))
        raise InputError(f"the images differ in (height, width, channels): {shapes}. Give them one shape.")
    return cleaned


def as_numbers(name: str, images: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(images.toarray() if sparse.issparse(images) else images)  # type: ignore[union-attr]
        if array.dtype == object and array.ndim:
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} is not one array ({error}). If the images differ in size, resize them or load them from a folder."
        ) from None
    if not np.can_cast(array.dtype, np.float64):
        raise InputError(f"{name} must hold pixel values, not {array.dtype.name}. Image files load from a folder.")
    if not array.size:
        raise InputError(f"{name} is empty: its shape is {array.shape}.")
    return array


def _channels_last(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim == 3:
        return array[..., None]
    if array.ndim != 4:
        raise InputError(
            f"{name} has shape {array.shape}, but images are (N, H, W), (N, H, W, C) or (N, C, H, W). Reshape it; "
            "flat rows of 784 pixels, say, need .reshape(-1, 28, 28)."
        )
    readings = [view for view in (array, array.transpose(0, 2, 3, 1)) if view.shape[3] in _CHANNELS]
    if not readings:
        raise InputError(
            f"{name} has shape {array.shape}, with no axis of 1, 3 or 4 channels in second or last place. "
            "Give grey, RGB or RGBA images as (N, H, W, C)."
        )
    if len(readings) > 1:
        readings = [view for view in readings if view.shape[1] == view.shape[2]]
    if len(readings) != 1:
        raise InputError(
            f"{name} has shape {array.shape}, which could be (N, H, W, C) or (N, C, H, W). "
            "Give images that are more than 4 pixels high and wide."
        )
    return readings[0]


def _bytes(name: str, array: np.ndarray, sixteen_bit: bool) -> np.ndarray:
    if array.dtype == np.uint8:
        return array.copy()
    if sixteen_bit and array.dtype.str[1:] == "u2":
        warnings.warn(f"{name}: 16-bit values (up to {array.max()}) are scaled from 0..65535 to 0..255.", stacklevel=2)
        return to_bytes(array, 65535)
    return to_bytes(array, white_level(name, Levels.of(array), floats=array.dtype.kind not in "iu"))


def white_level(name: str, levels: Levels, *, floats: bool) -> int:
    """The value of white in pixels that are not 16-bit: 1 or 255."""
    low, high, whole = levels
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} holds NaN or infinite pixels. Remove or replace them.")
    if floats and low >= -SLACK and high <= 1 + SLACK:
        return 1
    # Fractions that reach only a little above 1 are more likely standardised than very dark.
    if low >= 0 and high <= 255 and (high >= 32 or whole):
        return 255
    raise InputError(
        f"{name} has values from {low:.4g} to {high:.4g}, so its black and white are unknown. Give pixels in [0, 1] or "
        "0..255, or as uint16, and undo any normalisation: fljax normalises them itself."
    )


def to_bytes(array: np.ndarray, white: float) -> np.ndarray:
    """Values from 0 to `white` as uint8, converted a slice at a time to save memory."""
    result = np.empty(array.shape, np.uint8)
    for start in range(0, len(array), 256):
        result[start : start + 256] = np.rint(array[start : start + 256].astype(np.float32) * (255 / white))
    return result


def _without_alpha(name: str, images: np.ndarray) -> np.ndarray:
    if images.shape[3] != 4:
        return images
    warnings.warn(f"{name}: the fourth channel is read as opacity, and the images are laid on white.", stacklevel=2)
    return np.stack([on_white(image) for image in images])


def on_white(rgba: np.ndarray) -> np.ndarray:
    """An RGBA image as RGB, with white showing through where it is transparent."""
    darkness = (255 - rgba[..., :3]).astype(np.uint16) * rgba[..., 3:]
    return (255 - (darkness + 127) // 255).astype(np.uint8)


def check_image_size(image_size: int | None) -> None:
    if image_size is not None and not (isinstance(image_size, int | np.integer) and 1 <= image_size <= MAX_SIDE):
        raise InputError(f"image_size must be a whole number from 1 to {MAX_SIDE}, not {image_size!r}.")


def allocate(count: int, height: int, width: int, channels: int) -> np.ndarray:
    """Room for images, or a message if there is none."""
    needed = count * height * width * channels
    problem = f"{count:,} images of {height} × {width} pixels take {needed / 2**30:,.1f} GiB"
    if needed > MAX_BYTES:
        raise InputError(f"{problem}; the limit is {MAX_BYTES // 2**30} GiB. Set a smaller dataset.image_size.")
    try:
        return np.empty((count, height, width, channels), np.uint8)
    except MemoryError:
        raise InputError(f"{problem}, which is more than is free. Set a smaller dataset.image_size.") from None


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """One HWC image stretched to a size, by antialiased bilinear interpolation."""
    if image.shape[:2] == (height, width):
        return image
    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR)).reshape(height, width, -1)


def channel_statistics(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation in [0, 1] units, from exact histograms. A constant channel's deviation is 1."""
    pixels = images.reshape(-1, images.shape[3])
    counts = np.zeros((pixels.shape[1], 256), np.int64)
    for start in range(0, len(pixels), 2**16):
        counts += [np.bincount(channel, minlength=256) for channel in pixels[start : start + 2**16].T]
    shares, levels = counts / len(pixels), np.arange(256) / 255
    mean = (shares * levels).sum(axis=1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    return mean.astype(np.float32), np.where(std > 0, std, 1).astype(np.float32)


def paper_colour(images: np.ndarray) -> float:
    """The level in [0, 1] that nearly all outermost pixels have, as on scanned paper; or else black."""
    sample = images[:: max(len(images) // 1000, 1)]
    counts = np.bincount(np.concatenate([sample[:, [0, -1]].ravel(), sample[:, :, [0, -1]].ravel()]))
    return float(counts.argmax() / 255) if counts.max() >= 0.9 * counts.sum() else 0.0
