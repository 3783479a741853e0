"""Image files into pixels."""

import contextlib
import io
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fljax.data.images.pixels import allocate, on_white, resize, to_bytes
from fljax.errors import InputError

MAX_PIXELS = 150_000_000
"""The most in one image file."""
MIXED_SIZE = 32
"""The side that images get when no one size is in the majority."""
MAX_KEPT_SIDE = 512
"""Larger images need an `image_size`, since photographs at full size are never what was meant."""

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
"""Pillow's readers that may be used. It has others, some of which start outside programs."""
SUFFIXES = frozenset(".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif".split())  # noqa: SIM905

_GREY = ("1", "L", "LA", "La", "I", "F")


ImageFile = Path | bytes
"""An image file, or its content."""


class Decoded(NamedTuple):
    """An upright uint8 HWC image with 1 or 3 channels, and what had to be done to get it."""

    pixels: np.ndarray
    changes: list[str]


@contextlib.contextmanager
def _opened(source: ImageFile, name: str) -> Iterator[Image.Image]:
    too_large = InputError(f"the image {name} has more than {MAX_PIXELS:,} pixels, which is the limit. Shrink it.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            # Given a path, Pillow maps the file into memory, and so scrambles a grey TIFF that lies sideways.
            file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
            with file, Image.open(file, formats=_available()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # Pillow's readers raise many kinds on damaged files
        cause = "it is no image of a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {name}: {cause}. Replace the file or remove it.") from None


def _available() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((palette == palette[:, :1]).all())
    return image.mode.partition(";")[0] in _GREY


def _shape(source: ImageFile, name: str) -> tuple[int, int, int]:
    """The shape that `read_image` gives, as far as possible from the file's header alone."""
    with _opened(source, name) as image:
        size = (image.height, image.width)
        # Pillow gives a TIFF's size upright already.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            size = (image.width, image.height)
        return *size, 1 if _is_grey(image) else 3


def read_image(source: ImageFile, name: str) -> Decoded:
    changes = []
    with _opened(source, name) as image:
        if getattr(image, "is_animated", False) and image.format != "MPO":
            changes.append("have several frames, of which the first is used")
        if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
            changes.append("are turned upright, as their EXIF data says")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            white = 1 if image.mode == "F" else 65535
            values = np.asarray(image)
            if not (values.min() >= 0 and values.max() <= white):
                raise ValueError(f"its values run from {values.min()} to {values.max()}, beyond 0 to {white}")
            changes.append(f"are scaled from 0..{white} to 0..255")
            return Decoded(to_bytes(values, white)[..., None], changes)
        channels = 1 if _is_grey(image) else 3
        if not image.has_transparency_data:
            return Decoded(np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB"))), changes)
        rgba = np.asarray(image.convert("RGBA"))
        if rgba[..., 3].min() < 255:
            changes.append("have transparent parts, which are laid on white")
        return Decoded(on_white(rgba)[..., :channels], changes)


def read_images(parts: Mapping[str, Sequence[tuple[ImageFile, str]]], image_size: int | None) -> dict[str, np.ndarray]:
    """Each part's images, given with their names, as an array `x_PART`. All get one size and one number of channels."""
    files = [file for part in parts.values() for file in part]
    shapes = [_shape(*file) for file in files]
    height, width = (image_size, image_size) if image_size else _common_size(shapes)
    channels = max(shape[2] for shape in shapes)
    images = allocate(len(files), height, width, channels)
    changed = defaultdict(list)
    for index, (source, name) in enumerate(files):
        pixels, changes = read_image(source, name)
        if pixels.shape[:2] != (height, width):
            changes.append(f"are resized to {height} × {width} (dataset.image_size sets the size)")
        if pixels.shape[2] < channels:
            changes.append("are grey and become RGB like the others")
        images[index] = resize(pixels, height, width)
        for change in changes:
            changed[change].append(name)
    for change, names in changed.items():
        warnings.warn(f"{len(names):,} of {len(files):,} images {change}; the first is {names[0]}.", stacklevel=2)
    ends = np.cumsum([len(part) for part in parts.values()])
    return {f"x_{part}": array for part, array in zip(parts, np.split(images, ends[:-1]), strict=True)}


def _common_size(shapes: list[tuple[int, int, int]]) -> tuple[int, int]:
    [((height, width), count)] = Counter(shape[:2] for shape in shapes).most_common(1)
    if 2 * count <= len(shapes):
        return MIXED_SIZE, MIXED_SIZE
    if max(height, width) > MAX_KEPT_SIDE:
        raise InputError(
            f"its images are {height} × {width} pixels, and only sides up to {MAX_KEPT_SIDE} are kept as they are. "
            "Set dataset.image_size, to 32 or 64 say."
        )
    return height, width
