"""A dataset in memory, and the registry of datasets that have a name."""

import copy
import functools
import hashlib
import itertools
import json
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fljax.data.examples import NAMES, Examples, Parts, held_out
from fljax.data.forms import Form, Kind, Pixels
from fljax.data.images import pixels
from fljax.data.images.augmentation import Augmentation, check_policy
from fljax.data.labels import clean_client_ids, clean_labels, listing, tenths, topics
from fljax.data.reading import Reading
from fljax.data.repeats import distinctive, originals, row_hashes
from fljax.data.tables import Columns, fitting
from fljax.data.tables.rows import row_numbers
from fljax.errors import InputError, plain_name
from fljax.registry import Component, Registry

PART_OF = 0.9
"""A set that has this share of its examples in another is part of that."""


@dataclass(frozen=True)
class DatasetInfo:
    """What planning a study needs to know of a dataset.

    Args:
        input_shape: The shape of an example: for an image its height, width and channels.
        num_classes: How many classes there are.
        num_train: The number of training examples.
        num_test: The number of test examples.
        augmentation: The policy that applies when a study turns augmentation on.
        next_token: Whether each token is labelled with the one after it.
        form: What an example is. By default, an image.
    """

    input_shape: tuple[int, ...]
    num_classes: int
    num_train: int
    num_test: int
    augmentation: Augmentation = "shift"
    next_token: bool = field(default=False, kw_only=True, repr=False)
    form: Form | None = field(default=None, kw_only=True, repr=False, compare=False)

    @property
    def kind(self) -> Kind:
        return (self.form or Pixels).kind

    @property
    def vocab_size(self) -> int | None:
        return self.form.vocab_size if self.form else None

    @property
    def regression(self) -> bool:
        """Whether the labels are amounts. `num_classes` is then 1."""
        return isinstance(self.form, Columns) and self.form.target is not None

    @property
    def blank_form(self) -> Form:
        """The form, for tracing: images that are not loaded have no statistics yet."""
        ones = np.ones(self.input_shape[-1], np.float32)
        return self.form or Pixels(ones, ones, self.input_shape)


class Dataset:
    """Labelled images or rows of features, cleaned into read-only arrays and int32 labels 0..C-1.

    Images become uint8 NHWC, and rows are encoded as a table's. `fljax.load_dataset` reads files and text into this
    class too. Its `form` says what the arrays hold.

    Args:
        x_train: Images as NHWC, NCHW or NHW: integers in 0..255, uint16, or floats in [0, 1] or 0..255. Or an `(N, D)`
            array or DataFrame of features.
        y_train: Labels: whole numbers, names or one-hot rows.
        x_test: Test images. Without them, a fifth of each class is held out.
        y_test: Test labels.
        client_ids: Each training image's owner, a number or a name. Studies take them as their clients.
        name: Its name in tables.
        class_names: Every class, in the order of their numbers. By default, the labels found, sorted.
        augmentation: The policy that applies when a study turns augmentation on.
        x_val: Validation images, on which `val_accuracy` is then measured.
        y_val: Validation labels.
        published: Keep the split as it is. Otherwise copies of test examples are taken out of the training set.
    """

    name: str
    class_names: tuple[str, ...]
    augmentation: Augmentation
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    client_ids: np.ndarray | None
    x_val: np.ndarray | None = None
    y_val: np.ndarray | None = None
    remarks: tuple[str, ...] = ()
    """How it was read, for `fljax plan` to say."""
    federated: bool = False
    """Whether a reader of federated data made it. The server's sets then shrink to fit, as they do for a table."""
    _form: Form | None = None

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
        x_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        published: bool = False,
    ) -> None:
        check_policy(augmentation)
        if (x_test is None) != (y_test is None):
            raise InputError("give both x_test and y_test, or neither to have a test set held out.")
        if (x_val is None) != (y_val is None):
            raise InputError("give both x_val and y_val, or neither.")
        given = {"train": (x_train, y_train), "test": (x_test, y_test), "val": (x_val, y_val)}
        parts: dict[str, Any] = {part: pair for part, pair in given.items() if part == "train" or pair[0] is not None}
        inputs = _inputs({f"x_{part}": x for part, (x, _) in parts.items()})
        labels, classes = clean_labels({f"y_{part}": y for part, (_, y) in parts.items()}, class_names)
        for part, x, y in zip(parts, inputs, labels, strict=True):
            _check_lengths(part, x, y)
        parts = {part: Examples(x, y) for part, x, y in zip(parts, inputs, labels, strict=True)}
        if client_ids is not None:
            parts["train"] = parts["train"]._replace(clients=clean_client_ids(client_ids, len(labels[0])))
        rows = isinstance(inputs[0], pd.DataFrame)
        if x_test is None:
            parts |= held_out(parts["train"], "rows" if rows else "images", None if published else originals)
        made = table_dataset(parts, classes, name) if rows else assembled(None, parts, classes, name)
        made = made if published or len(inputs) == 1 else apart(made)
        vars(self).update(vars(made), augmentation=augmentation, federated=rows and made.federated)

    @classmethod
    def encoded(
        cls,
        form: Form | None,
        x_train: np.ndarray,
        y_train: np.ndarray,
        x_test: np.ndarray,
        y_test: np.ndarray,
        client_ids: np.ndarray | None = None,
        name: str = "custom",
        *,
        class_names: Sequence[str],
        remarks: Sequence[str] = (),
    ) -> Self:
        """A dataset of any kind, from arrays that a reader has cleaned. They are not copied.

        Args:
            form: What an example is; None for images, whose statistics are then the training set's.
            x_train: Stored examples, as `form.encode` makes them.
            y_train: `(N,)` classes from 0; or for next-token prediction `(N, L)` tokens, -1 where none is scored.
            x_test: Stored test examples.
            y_test: Their labels.
            client_ids: Each training example's owner, a number or a name. Studies take them as their clients.
            name: Its name in tables.
            class_names: Every class, or every token, in the order of their numbers.
            remarks: Sentences that say how it was read.
        """
        self = cls.__new__(cls)
        self.x_train, self.x_test = (_read_only(np.asarray(x, (form or Pixels).dtype)) for x in (x_train, x_test))
        labels = np.float32 if isinstance(form, Columns) and form.target else np.int32
        self.y_train, self.y_test = (_read_only(np.asarray(y, labels)) for y in (y_train, y_test))
        self.client_ids = None if client_ids is None else _read_only(clean_client_ids(client_ids, len(y_train)))
        self.name, self.class_names, self.augmentation = name, tuple(class_names), "shift"
        self._form, self.remarks, self.federated = form, tuple(remarks), client_ids is not None
        return self

    def __repr__(self) -> str:
        examples = "images" if isinstance(self.form, Pixels) else "examples"
        sizes = f"{len(self.x_train):,} + {len(self.x_test):,} {examples} of shape {self.input_shape}"
        return f"<Dataset {self.name!r}: {sizes}, {self.num_classes} classes>"

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.x_train.shape[1:]

    @property
    def form(self) -> Form:
        """What an example is."""
        return self._form or Pixels(self.mean, self.std, self.input_shape, self._paper)

    @property
    def info(self) -> DatasetInfo:
        sizes = self.num_classes, len(self.x_train), len(self.x_test)
        next_token = self.y_train.ndim > 1
        return DatasetInfo(self.input_shape, *sizes, self.augmentation, next_token=next_token, form=self._form)

    def notes(self) -> dict[str, object]:
        """What a stored model needs to predict from raw examples, as plain data."""
        notes = {**self.form.notes(), "class_names": list(self.class_names)}
        if isinstance(self.form, Pixels):
            return notes
        return notes | {"kind": self.form.kind, "input_shape": self.input_shape, "next_token": self.info.next_token}

    def show(self, inputs: ArrayLike) -> np.ndarray | list[str]:
        """Inputs as uint8 images, or as a string for each.

        Args:
            inputs: A batch as attacks see it.
        """
        return self.form.show(np.asarray(inputs))

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """What partitions divide: each training example's class, or else its topic or its amount's tenth."""
        if self.info.regression:
            return tenths(self.y_train)
        return self.y_train if self.y_train.ndim == 1 else topics(self.y_train)

    @functools.cached_property
    def _statistics(self) -> tuple[np.ndarray, np.ndarray]:
        return pixels.channel_statistics(self.x_train)

    @functools.cached_property
    def _paper(self) -> float:
        return pixels.paper_colour(self.x_train)

    @functools.cached_property
    def hashes(self) -> np.ndarray:
        """64 bits for each training example."""
        return row_hashes(self.x_train)

    @property
    def mean(self) -> np.ndarray:
        """Each channel's mean over the training set, in [0, 1] units."""
        return self._statistics[0]

    @property
    def std(self) -> np.ndarray:
        """Each channel's deviation over the training set, in [0, 1] units; 1 for a constant channel."""
        return self._statistics[1]

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the cleaned examples, labels and client ids. Names, paths and validation data do not count."""
        header = f"{self.num_classes} classes"
        if not isinstance(self._form, Pixels | None):  # attacks name its columns and words
            header += json.dumps(self.form.notes(), sort_keys=True)
        return _hashed(header, self.x_train, self.y_train, self.x_test, self.y_test, self.client_ids)

    @functools.cached_property
    def val_digest(self) -> str | None:
        """The SHA-256 of the validation data, if there are any. They change `val_accuracy` and no other result."""
        return None if self.x_val is None else _hashed("", self.x_val, self.y_val)


def _inputs(parts: Mapping[str, Any]) -> list[Any]:
    """Rows of features as data frames, or else images."""
    first = parts["x_train"]
    if not isinstance(first, pd.DataFrame) and pixels.as_numbers("x_train", first).ndim != 2:
        return pixels.clean_images(parts)
    frames = []
    for name, x in parts.items():
        x = x if isinstance(x, pd.DataFrame) else pixels.as_numbers(name, x)
        if np.shape(x)[1:] != np.shape(first)[1:]:
            raise InputError(f"x_train has rows of {np.shape(first)[1]:,} features, but {name} has shape {x.shape}.")
        frames.append(pd.DataFrame(x).rename(columns=str).reset_index(drop=True).rename_axis("row"))
    if not isinstance(first, pd.DataFrame) and frames[0].shape[1] in (28 * 28, 32 * 32 * 3):
        warnings.warn("Flat rows are read as a table. If they are images, reshape them to (N, H, W).", stacklevel=2)
    numbering = row_numbers(
        frames[0], frames[0].columns.drop_duplicates(keep=False), "give a DataFrame as the dataset, with `keep`"
    )
    return [frame.drop(columns=numbering, errors="ignore") for frame in frames]


def assembled(
    form: Form | None, parts: Parts, class_names: Sequence[str], name: str, remarks: Sequence[str] = ()
) -> Dataset:
    """Split examples, in the form in which they are stored, as a dataset."""
    arrays: tuple[Any, Any, Any, Any] = (*parts["train"][:2], *parts["test"][:2])
    data = Dataset.encoded(form, *arrays, parts["train"].clients, name, class_names=class_names, remarks=remarks)
    val: Any = parts.get("val")
    return _with_arrays(data, x_val=val.inputs, y_val=np.asarray(val.labels, data.y_train.dtype)) if val else data


def table_dataset(
    parts: Parts,
    class_names: Sequence[str],
    name: str,
    like: Form | None = None,
    *,
    categorical: Collection[str] = (),
    left_out: Mapping[str, str] | None = None,
    regression: bool = False,
) -> Dataset:
    """Split rows as a dataset, `like` a given form. `left_out` has the columns that are gone, each with the reason."""
    train: Any = parts["train"]
    if isinstance(like, Columns):
        known = {plain_name(column.name) for column in like.columns}
        form, unused = (
            like,
            {name: "new to start_from's model" for name in train.inputs if plain_name(name) not in known},
        )
    else:
        form, unused = fitting.fit(train.inputs, tenths(train.labels) if regression else train.labels, categorical)
    target = (
        (form.target or fitting.standardising(pd.Series(train.labels, name=class_names[0]))) if regression else None
    )
    form = replace(form, target=target)
    if target:
        parts = {part: own._replace(labels=target.encode(pd.Series(own.labels))[:, 0]) for part, own in parts.items()}
    rows = {part: own._replace(inputs=fitting.encoded(form, own.inputs, NAMES[part])) for part, own in parts.items()}
    return assembled(form, rows, class_names, name, fitting.account(form.columns, {**(left_out or {}), **unused}))


def image_dataset(parts: Parts, class_names: Sequence[str], name: str, shape: Sequence[int] | None) -> Dataset:
    """Split images as a dataset. Given their `shape`, they are rows of pixels, with a pixel's channels together."""
    if not shape:
        return assembled(None, parts, class_names, name)
    images = pixels.clean_images(
        {f"x_{part}": own.inputs.to_numpy().reshape(-1, *shape) for part, own in parts.items()}
    )
    remark = f"Each row's {np.prod(shape):,} values are an image of {' × '.join(map(str, shape))}."
    parts = {part: own._replace(inputs=x) for (part, own), x in zip(parts.items(), images, strict=True)}
    return assembled(None, parts, class_names, name, [remark])


def apart(data: Dataset) -> Dataset:
    """With no example in two of its parts, beyond chance. Training gives way to the others, and validation to test."""
    for own, kept in (("val", "test"), ("train", "test"), ("train", "val")):
        x, other = getattr(data, f"x_{own}"), getattr(data, f"x_{kept}")
        if x is None or other is None:
            continue
        hashes, theirs = data.hashes if own == "train" else row_hashes(x), row_hashes(other)
        if not (copies := distinctive(x, hashes, np.isin(hashes, theirs))).any():
            continue
        shared = np.isin(theirs, hashes[copies])
        if max(shared.mean(), copies.mean()) >= PART_OF:
            raise InputError(
                f"{shared.sum():,} of the {len(shared):,} {NAMES[kept]} examples are also in the {NAMES[own]} set, so "
                "a model would be judged on what it was fitted to. Give each set examples of its own."
            )
        warnings.warn(
            f"{copies.sum():,} {NAMES[own]} examples are also in the {NAMES[kept]} set, and are left out.", stacklevel=2
        )
        left = np.flatnonzero(~copies)
        if own == "train":
            data = subset(data, left, np.arange(len(data.x_test)))
        else:
            data = _with_arrays(data, x_val=x[left], y_val=data.y_val[left])  # type: ignore[index]
    return data


def _check_lengths(part: str, images: np.ndarray, labels: np.ndarray) -> None:
    if len(images) != len(labels):
        raise InputError(
            f"x_{part} has {len(images):,} images but y_{part} has {len(labels):,} labels. Give one label for each "
            "image, along the first axis."
        )


def _hashed(header: str, *arrays: np.ndarray | None) -> str:
    content = hashlib.sha256(header.encode())
    for array in arrays:
        if array is not None:
            content.update(str(array.shape).encode())
            content.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return content.hexdigest()


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def with_validation(arrays: Mapping[str, Any], validation: Callable[[], Mapping[str, Any]], name: str) -> Dataset:
    """The dataset of a file's arrays. Only `val_accuracy` needs its validation part, so a faulty one gets a note."""
    whole = Dataset(**arrays, name=name)
    try:
        if not (part := validation()):
            return whole
        with warnings.catch_warnings(action="ignore"):  # how classes are numbered has been said
            labelled = {key: arrays[key] for key in ("y_train", "y_test") if key in arrays} | {"y_val": part["y_val"]}
            (*_, y_val), classes = clean_labels(labelled, arrays.get("class_names"))
        if classes != whole.class_names:
            new = map(repr, sorted(set(classes) - set(whole.class_names)))
            raise InputError(f"it has labels that the training set lacks: {listing(new)}.")
        if isinstance(whole.form, Columns):
            x_val = fitting.encoded(
                whole.form, _inputs({"x_train": arrays["x_train"][:1], "x_val": part["x_val"]})[1], "validation"
            )
        else:
            _, x_val = pixels.clean_images({"x_train": whole.x_train[:1], "x_val": part["x_val"]})
        _check_lengths("val", x_val, y_val)
    except InputError as error:
        warnings.warn(f"The validation part of {name} is not used: {error}", stacklevel=2)
        return whole
    return apart(_with_arrays(whole, x_val=x_val, y_val=y_val))


def require_images(info: DatasetInfo, name: str, key: str) -> None:
    if info.kind != Pixels.kind:
        raise InputError(f"{key} is for images, but {name} holds {info.kind}. Remove it.")


def resized(dataset: Dataset, image_size: int | None) -> Dataset:
    """The dataset with its images stretched to squares; itself if they are of that size already.

    Args:
        dataset: It is not changed.
        image_size: The squares' side, or None to keep the size.
    """
    pixels.check_image_size(image_size)
    if image_size is None:
        return dataset
    require_images(dataset.info, dataset.name, "image_size")
    height, width, channels = dataset.input_shape
    if height == width == image_size:
        return dataset
    parts = _examples(dataset)
    ends = np.cumsum([len(part) for part in parts.values()])
    images = pixels.allocate(int(ends[-1]), image_size, image_size, channels)
    for index, image in enumerate(itertools.chain(*parts.values())):
        images[index] = pixels.resize(image, image_size, image_size)
    warnings.warn(
        f"The images of {dataset.name} are resized from {height} × {width} to {image_size} × {image_size}.",
        stacklevel=2,
    )
    return _with_arrays(dataset, **dict(zip(parts, np.split(images, ends[:-1]), strict=True)))


def normalised_by(dataset: Dataset, mean: ArrayLike, std: ArrayLike) -> Dataset:
    """Images as a pretrained model wants them: with its channels, and its statistics in place of their own."""
    shape = (*dataset.input_shape[:2], np.size(mean))
    result = _with_arrays(dataset, **{k: np.broadcast_to(x, (len(x), *shape)) for k, x in _examples(dataset).items()})
    result._form = Pixels(np.asarray(mean, np.float32), np.asarray(std, np.float32), shape, dataset._paper)
    return result


def _examples(dataset: Dataset) -> dict[str, np.ndarray]:
    return {name: x for name in ("x_train", "x_test", "x_val") if (x := getattr(dataset, name)) is not None}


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
    for cached in ("digest", "val_digest", "groups", "_statistics", "_paper", "hashes"):
        vars(result).pop(cached, None)
    return result


class NamedDataset(Component):
    """A function that returns a `Dataset`. It may ask for the study's `dataset.root` and its `reading` keys."""

    kind = "dataset"
    supplied = frozenset({"root"})
    supplied_if_required = frozenset({"reading"})

    def __init__(
        self,
        fn: Callable[..., Dataset],
        *,
        info: DatasetInfo | None = None,
        describe: Callable[[Reading], DatasetInfo] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.info = info
        self.describe = describe if info is None else lambda _: info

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
        fn: Loads the data. It may ask for `root`, which is the study's `dataset.root` or None, and for `reading`, the
            study's keys for tables and text.
        **settings: `name` and `aliases`, by which studies find it; and `info`, a `DatasetInfo` that lets `fljax plan`
            work without loading the data, or `describe`, a function that makes one of the `reading`.
    """
    return DATASETS.decorator(NamedDataset, fn, **settings)
