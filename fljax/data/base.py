"""A dataset in memory, and the registry of datasets that have a name."""

import copy
import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from fljax.data.forms import Pixels
from fljax.data.images import pixels
from fljax.data.images.augmentation import Augmentation, check_policy
from fljax.data.labels import clean_client_ids, clean_labels, hold_out
from fljax.errors import InputError
from fljax.registry import Component, Registry


@dataclass(frozen=True)
class DatasetInfo:
    """What planning a study needs to know of a dataset.

    Args:
        image_shape: Height, width and channels.
        num_classes: How many classes there are.
        num_train: The number of training examples.
        num_test: The number of test examples.
        augmentation: The policy that applies when a study turns augmentation on.
    """

    image_shape: tuple[int, int, int]
    num_classes: int
    num_train: int
    num_test: int
    augmentation: Augmentation = "shift"


class Dataset:
    """Labelled images, cleaned into read-only uint8 NHWC arrays and int32 labels 0..C-1.

    Args:
        x_train: Images as NHWC, NCHW or NHW: integers in 0..255, uint16, or floats in [0, 1] or 0..255.
        y_train: Labels: whole numbers, names or one-hot rows.
        x_test: Test images. Without them, a fifth of each class is held out.
        y_test: Test labels.
        client_ids: Each training image's owner, a number or a name, for the `natural` partition.
        name: Its name in tables.
        class_names: Every class, in the order of their numbers. By default, the labels found, sorted.
        augmentation: The policy that applies when a study turns augmentation on.
    """

    def __init__(
        self,
        x_train: ArrayLike,
        y_train: ArrayLike,
        x_test: ArrayLike | None = None,
        y_test: ArrayLike | None = None,
        client_ids: ArrayLike | None = None,
        name: str = "custom",
        *,
        class_names: Sequence[str] | None = None,
        augmentation: Augmentation = "shift",
    ) -> None:
        check_policy(augmentation)
        if (x_test is None) != (y_test is None):
            raise InputError("give both x_test and y_test, or neither to have a test set held out.")
        parts = {"train": (x_train, y_train)} | ({} if x_test is None or y_test is None else {"test": (x_test, y_test)})
        images = pixels.clean_images({f"x_{part}": x for part, (x, _) in parts.items()})
        labels, self.class_names = clean_labels({f"y_{part}": y for part, (_, y) in parts.items()}, class_names)
        for part, x, y in zip(parts, images, labels, strict=True):
            if len(x) != len(y):
                raise InputError(
                    f"x_{part} has {len(x):,} images but y_{part} has {len(y):,} labels. Give one label for each "
                    "image, along the first axis."
                )
        owners = None if client_ids is None else clean_client_ids(client_ids, len(labels[0]))
        if x_test is None:
            held = hold_out(labels[0])
            images, labels = [images[0][~held], images[0][held]], [labels[0][~held], labels[0][held]]
            owners = None if owners is None else clean_client_ids(owners[~held], len(labels[0]))
        self.x_train, self.x_test = map(_read_only, images)
        self.y_train, self.y_test = map(_read_only, labels)
        self.client_ids = None if owners is None else _read_only(owners)
        self.name = name
        self.augmentation = augmentation

    def __repr__(self) -> str:
        sizes = f"{len(self.x_train):,} + {len(self.x_test):,} images of shape {self.image_shape}"
        return f"<Dataset {self.name!r}: {sizes}, {self.num_classes} classes>"

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.x_train.shape
        return height, width, channels

    @property
    def info(self) -> DatasetInfo:
        return DatasetInfo(self.image_shape, self.num_classes, len(self.x_train), len(self.x_test), self.augmentation)

    @functools.cached_property
    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        return pixels.channel_statistics(self.x_train)

    @property
    def mean(self) -> np.ndarray:
        """Each channel's mean over the training set, in [0, 1] units."""
        return self._statistics[0]

    @property
    def std(self) -> np.ndarray:
        """Each channel's deviation over the training set, in [0, 1] units; 1 for a constant channel."""
        return self._statistics[1]

    @property
    def form(self) -> Pixels:
        """What an example is to attacks and to models."""
        return Pixels(self.mean, self.std)

    def notes(self) -> dict[str, object]:
        """What a stored model needs in order to take raw inputs, as plain data."""
        statistics = {"mean": self.mean.tolist(), "std": self.std.tolist()}
        return {"image_shape": self.image_shape, "class_names": list(self.class_names), **statistics}

    def show(self, inputs: np.ndarray) -> np.ndarray | list[str]:
        """Inputs for people to look at: uint8 images, or a text for each.

        Args:
            inputs: As attacks see them.
        """
        return np.round(np.clip(inputs, 0, 1) * 255).astype(np.uint8)

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the cleaned images, labels and client ids. Names and paths do not count."""
        content = hashlib.sha256(f"{self.num_classes} classes".encode())
        for array in (self.x_train, self.y_train, self.x_test, self.y_test, self.client_ids):
            if array is not None:
                content.update(str(array.shape).encode())
                content.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        return content.hexdigest()


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def resized(dataset: Dataset, image_size: int | None) -> Dataset:
    """The dataset with its images stretched to squares; itself if they are of that size already.

    Args:
        dataset: It is not changed.
        image_size: The squares' side, or None to keep the size.
    """
    pixels.check_image_size(image_size)
    height, width, channels = dataset.image_shape
    if image_size is None or height == width == image_size:
        return dataset
    images = pixels.allocate(len(dataset.x_train) + len(dataset.x_test), image_size, image_size, channels)
    for index, image in enumerate([*dataset.x_train, *dataset.x_test]):
        images[index] = pixels.resize(image, image_size, image_size)
    warnings.warn(
        f"The images of {dataset.name} are resized from {height} × {width} to {image_size} × {image_size}.",
        stacklevel=2,
    )
    x_train, x_test = np.split(images, [len(dataset.x_train)])
    return _with_arrays(dataset, x_train=x_train, x_test=x_test)


def subset(dataset: Dataset, train: np.ndarray, test: np.ndarray | None) -> Dataset:
    """The examples at these positions, with the same classes. Without `test`, one training example stands in."""
    x_test, y_test = (dataset.x_train, dataset.y_train) if test is None else (dataset.x_test, dataset.y_test)
    test = train[:1] if test is None else test
    owners = {} if dataset.client_ids is None else {"client_ids": dataset.client_ids[train]}
    x_train, y_train = dataset.x_train[train], dataset.y_train[train]
    return _with_arrays(dataset, x_train=x_train, y_train=y_train, x_test=x_test[test], y_test=y_test[test], **owners)


def _with_arrays(dataset: Dataset, **arrays: np.ndarray) -> Dataset:
    result = copy.copy(dataset)
    vars(result).update({name: _read_only(array) for name, array in arrays.items()})
    for cached in ("digest", "_statistics"):
        vars(result).pop(cached, None)
    return result


class NamedDataset(Component):
    """A function that returns a `Dataset`. It may ask for `root`: the study's `dataset.root`, or None."""

    kind = "dataset"
    supplied = frozenset({"root"})

    def __init__(self, fn: Callable[..., Dataset], *, info: DatasetInfo | None = None, **settings: Any) -> None:
        super().__init__(fn, **settings)
        self.info = info

    def __call__(self, *data: object, **given: object) -> Dataset:
        loaded = super().__call__(*data, **given)
        if not isinstance(loaded, Dataset):
            raise InputError(f"{self} must return a fljax.Dataset, not {type(loaded).__name__}.")
        loaded = copy.copy(loaded)
        loaded.name = self.name
        if self.info:
            loaded.augmentation = self.info.augmentation
        return loaded


DATASETS: Registry[NamedDataset] = Registry("dataset")


@overload
def dataset(fn: Callable[..., Dataset], /, **settings: Any) -> NamedDataset: ...
@overload
def dataset(**settings: Any) -> Callable[[Callable[..., Dataset]], NamedDataset]: ...
def dataset(fn: Callable[..., Dataset] | None = None, /, **settings: Any) -> object:
    """Make `fn() -> Dataset` a dataset that studies can name.

    Args:
        fn: Loads the data. It may ask for `root`, which is the study's `dataset.root` or None.
        **settings: `name` and `aliases`, by which studies find it; and `info`, a `DatasetInfo` that lets `fljax plan`
            work without loading the data.
    """
    return DATASETS.decorator(NamedDataset, fn, **settings)
