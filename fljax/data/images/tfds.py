"""Image classification sets of TensorFlow Datasets."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from fljax.data.base import Dataset
from fljax.data.downloads import offline
from fljax.data.images.files import read_images
from fljax.data.labels import listing
from fljax.errors import InputError, suggest

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo


def read_tfds(name: str, root: Path | None, image_size: int | None) -> Dataset:
    """The dataset `name[/config][:version]`, prepared first if need be. `root` is the library's `data_dir`."""
    tfds = _library()
    known = tfds.list_builders(with_community_datasets=False)
    if (bare := re.split("[/:]", name)[0]) not in known:
        hint = suggest(bare, known)
        raise InputError(f"unknown dataset 'tfds:{bare}'. {hint if hint.endswith('?') else 'See the TFDS catalogue.'}")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            _check_config(name, tfds.builder_cls(bare).builder_configs)
            return _read(tfds, tfds.builder(name, data_dir=root), f"tfds:{name}", image_size)
    except Exception as error:  # guards the code of the builder that the user named, which may fail in any way
        raise InputError(f"tfds:{name}: {error}") from error


def _check_config(name: str, configs: Collection[str]) -> None:
    config = re.match("[^/:]*/([^/:=]+)(?:[/:]|$)", name)
    if config and config[1] not in configs:
        raise InputError(f"it has no configuration '{config[1]}'. {suggest(config[1], configs)}")


def _library() -> ModuleType:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import tensorflow
        import tensorflow_datasets
    except ImportError as error:
        raise InputError(f"tfds: datasets need the tfds extra ({error}). Run: pip install 'fljax[tfds]'") from None
    # TensorFlow would take the GPU's memory from JAX. If the user's own code has started it, its devices are settled.
    with contextlib.suppress(RuntimeError):
        tensorflow.config.set_visible_devices([], "GPU")
    return tensorflow_datasets


def _read(tfds: ModuleType, builder: "DatasetBuilder", name: str, image_size: int | None) -> Dataset:
    image, label = _keys(tfds, builder.info)
    if not builder.is_prepared():
        if offline():
            raise InputError(f"it is not prepared in {builder.data_dir}, and FLJAX_OFFLINE forbids downloads.")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    if "train" not in builder.info.splits:
        raise InputError(f"it has no train split, only {listing(builder.info.splits)}.")
    parts = {"train": _examples(tfds, builder, "train", image, label)}
    for split in ("test", "validation"):
        examples = _examples(tfds, builder, split, image, label) if split in builder.info.splits else []
        if any(number >= 0 for _, number in examples):  # hidden labels are -1
            parts["test"] = examples
            if split != "test":
                warnings.warn(f"{name} has no labelled test split, so '{split}' serves as one.", stacklevel=2)
            break
    files = {part: [(file, f"{part} example {n}") for n, (file, _) in enumerate(rows)] for part, rows in parts.items()}
    arrays = read_images(files, image_size)
    arrays |= {f"y_{part}": np.array([number for _, number in rows]) for part, rows in parts.items()}
    return Dataset(**arrays, name=name, published=True, class_names=builder.info.features[label].names)  # type: ignore[arg-type]


def _keys(tfds: ModuleType, info: "DatasetInfo") -> tuple[str, str]:
    """The features that hold the image and its class."""
    kinds = (tfds.features.Image, tfds.features.ClassLabel)
    for keys in (info.supervised_keys, ("image", "label")):
        if keys and len(keys) == 2 and all(isinstance(key, str) and key in info.features for key in keys):
            image, label = keys
            if isinstance(info.features[image], kinds[0]) and isinstance(info.features[label], kinds[1]):
                return image, label
    raise InputError(f"it is no image classification set; its features are {listing(info.features.keys())}.")


def _examples(
    tfds: ModuleType, builder: "DatasetBuilder", split: str, image: str, label: str
) -> list[tuple[bytes, int]]:
    """Each example's image, still encoded, and class, in the order in which they are stored."""
    decoders = {image: tfds.decode.SkipDecoding()}
    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        rows = builder.as_data_source(split=split, decoders=decoders)
    else:
        config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
        rows = tfds.as_numpy(builder.as_dataset(split=split, decoders=decoders, read_config=config))
    return [(bytes(row[image]), int(row[label])) for row in rows]
