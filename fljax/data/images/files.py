"""Image files into pixels."""

import contextlib
import io
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import PIL.ImageFile
from PIL import ExifTags, Image, ImageOps

from fljax.data.images.pixels import SLACK, Levels, allocate, on_white, resize, to_bytes, white_level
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
UNREAD_SUFFIXES = frozenset(".heic .heif .jxl .jp2 .dcm .svg .psd .dng .cr2 .nef .tga .eps".split())  # noqa: SIM905
MOST_NAMED = 20
"""How many unreadable images a message names."""

_GREY = ("1", "L", "LA", "La", "I", "F")
_OTHER_BYTE = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
"""Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""

ImageFile = Path | zipfile.Path | bytes
"""An image file, or its content."""
Depth = Literal["16-bit", "float"]


class _Unreadable(Exception):
    """The message is an image's name and its fault."""


class _Survey(NamedTuple):
    """What must be known of every file before any is decoded."""

    shape: tuple[int, int, int]
    depth: Depth | None = None
    """None for 8 bits or fewer."""
    levels: Levels = Levels(0, 0, True)


@contextlib.contextmanager
def _opened(source: ImageFile, name: str) -> Iterator[Image.Image]:
    too_large = _Unreadable(f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit")
    if not isinstance(source, bytes):
        if Path(source.name).suffix.lower() in UNREAD_SUFFIXES:
            raise _Unreadable(f"{name}: fljax has no reader of its format. Convert it to PNG")
        if not source.is_file():
            raise _Unreadable(f"{name}: it is missing, a broken link, or no regular file")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            # Given a path, Pillow maps the file into memory, and so scrambles a grey TIFF that lies sideways.
            file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
            with file, Image.open(file, formats=_available()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise _Unreadable(f"{name}: it is no image of a known format") from None
    except Exception as error:  # guards Pillow's readers, which raise every kind on a user's damaged file
        raise _Unreadable(f"{name}: {error}") from None


def _available() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((palette == palette[:, :1]).all())
    return image.mode.partition(";")[0] in _GREY


def _raw_mode(tile: PIL.ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _is_deep_colour(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", ())
    return image.mode.startswith("RGB") and any(_raw_mode(tile)[-4:] in _OTHER_BYTE for tile in tiles)


def _low_bytes(tile: PIL.ImageFile._Tile) -> PIL.ImageFile._Tile:
    mode = _raw_mode(tile)[:-4] + _OTHER_BYTE[_raw_mode(tile)[-4:]]
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


def _survey(source: ImageFile, name: str) -> _Survey:
    with _opened(source, name) as image:
        deep_colour = _is_deep_colour(image)
        size = (image.height, image.width)
        # Pillow gives a TIFF's size upright already.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            size = (image.width, image.height)
        shape = (*size, 1 if _is_grey(image) else 3)
        if deep_colour:
            return _Survey(shape, "16-bit", Levels(0, 256 * int(np.asarray(image)[..., :3].max()), True))
        if not image.mode.startswith(("I", "F")):
            return _Survey(shape)
        levels, most = Levels.of(np.asarray(image)), 255 if image.mode == "F" else 65535
        if not (levels.low >= -SLACK and levels.high <= most):
            raise ValueError(f"its values run from {levels.low:g} to {levels.high:g}, beyond 0 to {most}")
        return _Survey(shape, "float" if image.mode == "F" else "16-bit", levels)


def _whites(surveys: Iterable[_Survey]) -> dict[Depth, int]:
    """The value of white at each depth, judged on all files of that depth as if they were one array."""
    found = defaultdict(list)
    for survey in surveys:
        if survey.depth:
            found[survey.depth].append(survey.levels)
    whites: dict[Depth, int] = {}
    for depth, each in found.items():
        lows, highs, whole = zip(*each, strict=True)
        levels = Levels(min(lows), max(highs), all(whole))
        if depth == "float":
            whites[depth] = white_level("the set of float images", levels, floats=True)
        else:
            whites[depth] = 65535 if levels.high > 255 else 255
    return whites


def _decode(source: ImageFile, name: str, white: int | None) -> tuple[np.ndarray, list[str]]:
    """An upright uint8 HWC image with 1 or 3 channels, and what had to be done to get it."""
    changes = [f"are scaled from 0..{white} to 0..255"] if white not in (None, 255) else []
    with _opened(source, name) as image:
        if getattr(image, "is_animated", False) and image.format != "MPO":
            changes.append("have several frames, of which the first is used")
        if white == 255 and isinstance(image, PIL.ImageFile.ImageFile) and _is_deep_colour(image):
            image.tile = list(map(_low_bytes, image.tile))
        if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
            changes.append("are turned upright, as their EXIF data says")
        ImageOps.exif_transpose(image, in_place=True)
        if white and image.mode.startswith(("I", "F")):
            return to_bytes(np.asarray(image), white)[..., None], changes
        channels = 1 if _is_grey(image) else 3
        if not image.has_transparency_data:
            return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB"))), changes
        rgba = np.asarray(image.convert("RGBA"))
        if rgba[..., 3].min() < 255:
            changes.append("have transparent parts, which are laid on white")
        return on_white(rgba)[..., :channels], changes


def decode_all(
    files: Sequence[tuple[ImageFile, str]], image_size: int | None, like: np.ndarray | None = None
) -> tuple[np.ndarray, list[str]]:
    """The named files as one array, and notes on what was done to them. A refusal counts all that cannot be read.

    They get the size of the images in `like`, and at least their channels.
    """
    surveys, faults = {}, {}
    for index, file in enumerate(files):
        try:
            surveys[index] = _survey(*file)
        except _Unreadable as fault:
            faults[index] = fault
    shapes = [survey.shape for survey in surveys.values()] or [(1, 1, 1)]
    if like is None:
        height, width = (image_size, image_size) if image_size else _common_size(shapes)
    else:
        height, width = like.shape[1:3]
        shapes.append(like.shape[1:])
    channels, whites = max(shape[2] for shape in shapes), _whites(surveys.values())
    images = allocate(len(files), height, width, channels)
    changed = defaultdict(list)
    for index, survey in surveys.items():
        try:
            pixels, changes = _decode(*files[index], survey.depth and whites[survey.depth])
        except _Unreadable as fault:
            faults[index] = fault
            continue
        if pixels.shape[:2] != (height, width):
            changes.append(f"are resized to {height} × {width} (dataset.image_size sets the size)")
        if pixels.shape[2] < channels:
            changes.append("are grey and become RGB like the others")
        images[index] = resize(pixels, height, width)
        for change in changes:
            changed[change].append(files[index][1])
    if len(faults) == 1:
        raise InputError(f"cannot read the image {faults.popitem()[1]}. Replace the file or remove it.")
    if faults:
        lines = "".join(f"\n  {faults[index]}" for index in sorted(faults)[:MOST_NAMED])
        lines += f"\n  and {len(faults) - MOST_NAMED:,} more" if len(faults) > MOST_NAMED else ""
        raise InputError(f"cannot read {len(faults):,} of the {len(files):,} images. Replace or remove them:{lines}")
    notes = [
        f"{len(names):,} of {len(files):,} images {how}; the first is {names[0]}." for how, names in changed.items()
    ]
    if images.max() <= 1:
        notes.append("All the images load as black: no pixel is above 1 of 255. Save them with a wider range.")
    return images, notes


def read_images(
    parts: Mapping[str, Sequence[tuple[ImageFile, str]]], image_size: int | None, like: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Each part's images, given with their names, as an array `x_PART`. All get one size and one number of channels."""
    images, notes = decode_all([file for part in parts.values() for file in part], image_size, like)
    for note in notes:
        warnings.warn(note, stacklevel=2)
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
