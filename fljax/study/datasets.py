"""A study's datasets: what an entry says, and the data behind it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import numpy as np
from pydantic import Field, InstanceOf

from fljax.data import DATASETS, Augmentation, Dataset, DatasetInfo, describe_dataset, load_dataset, resized
from fljax.data.base import NamedDataset, subset
from fljax.engine.settings import Section
from fljax.errors import InputError
from fljax.models.network import Network, Precision, build_network
from fljax.study.entries import Entry, Live, Resolver, as_mapping, text_or_none
from fljax.study.validation import validate

T = TypeVar("T")


class DatasetKeys(Section):
    name: str | InstanceOf[Path] | InstanceOf[Dataset] | InstanceOf[NamedDataset] = "fashion_mnist_small"
    """A name, `tfds:NAME`, an .npz file or a folder of images."""
    augment: Literal[False, True, Augmentation] = False
    """`true` for the dataset's usual augmentation of client training, or a policy by name."""
    image_size: Annotated[int, Field(ge=1)] | None = None
    """Resize the images to squares of this side."""
    train_size: Annotated[int, Field(ge=1)] | None = None
    """Use only this many training examples: a random subset that is the same for every seed."""
    test_size: Annotated[int, Field(ge=1)] | None = None
    """Use only this many test examples, chosen likewise."""
    root: str | InstanceOf[Path] | None = None
    """A folder to look in first for a named dataset's files."""


def network_for(info: DatasetInfo, model: Entry, precision: Precision) -> Network:
    return build_network(
        model.configured.component,
        model.options,
        input_shape=info.input_shape,
        num_classes=info.num_classes,
        precision=precision,
        kind=info.kind,
        vocab_size=info.vocab_size,
        next_token=info.next_token,
    )


class LazyDataset:
    """One dataset at one size. It is loaded when its content is first asked for."""

    def __init__(self, keys: DatasetKeys, resolver: Resolver) -> None:
        self._live = keys.name if isinstance(keys.name, Dataset) else None
        self.image_size = keys.image_size
        self._limits = {"train": keys.train_size, "test": keys.test_size}
        self.root = None if keys.root is None else resolver.path(keys.root)
        self._plugins = [*([keys.name] if isinstance(keys.name, NamedDataset) else []), *resolver.provided]
        self._named: NamedDataset | None = None
        if isinstance(keys.name, Dataset):
            self.name, self.origin = keys.name.name, f"<arrays {keys.name.digest[:16]}>"
            return
        text = keys.name.name if isinstance(keys.name, NamedDataset) else keys.name
        self.name = self.origin = str(text)
        try:
            self._named = DATASETS.find(str(text), [c for c in self._plugins if isinstance(c, NamedDataset)])
            self.name = self.origin = self._named.name
        except InputError:
            if not self.name.lower().startswith("tfds:") and (path := resolver.path(text)).exists():
                self.name, self.origin = path.name if path.is_dir() else path.stem, str(path)
        self._base = resolver.base

    def _call(self, reader: Callable[..., T]) -> T:
        return reader(self.origin, root=self.root, image_size=self.image_size, base=self._base, plugins=self._plugins)

    @functools.cached_property
    def dataset(self) -> Dataset:
        whole = resized(self._live, self.image_size) if self._live else self._call(load_dataset)
        info = self._limited(whole.info)
        if info == whole.info:
            return whole
        train, test = (
            np.sort(np.random.default_rng(0).permutation(len(labels))[:size])
            for labels, size in ((whole.y_train, info.num_train), (whole.y_test, info.num_test))
        )
        return subset(whole, train, test)

    def _limited(self, info: DatasetInfo) -> DatasetInfo:
        sizes = {"train": info.num_train, "test": info.num_test}
        for part, limit in self._limits.items():
            if limit and limit > sizes[part]:
                raise InputError(f"{part}_size is {limit:,}, but {self.name} has only {sizes[part]:,}. Lower it.")
            sizes[part] = limit or sizes[part]
        return replace(info, num_train=sizes["train"], num_test=sizes["test"])

    @property
    def loaded(self) -> bool:
        return "dataset" in vars(self)

    @property
    def info(self) -> DatasetInfo:
        """Without loading, if the dataset describes itself."""
        if self._named and self._named.info and not self.loaded:
            return self._limited(self._call(describe_dataset))
        return self.dataset.info

    def network(self, model: Entry, precision: Precision) -> Network:
        """A model, fitted to this dataset's shapes."""
        return network_for(self.info, model, precision)

    @staticmethod
    def model_identity(model: Entry, network: Network) -> dict[str, object]:
        """What a cell's name takes from the built model: the flags by which a user's is trained, and its files."""
        found: dict[str, object] = {"modes": list(network.corrections)} if network.corrections else {}
        if network.weights_digest:
            places = model.configured.component.locations
            options = {key: value for key, value in model.identity["options"].items() if key not in places}
            found |= {"options": options, "weights": network.weights_digest}
        return found


class StudyDatasets:
    """A study's datasets, each loaded once."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._sources: dict[tuple[object, ...], LazyDataset] = {}

    def resolve(self, value: object) -> tuple[Entry, LazyDataset]:
        given = as_mapping("dataset", value)
        keys = validate(DatasetKeys, {key: item for key, item in given.items() if key != "label"})
        keys = keys.model_copy(update={key: given[key] for key in ("name", "root") if key in given})
        place = keys.name, keys.root, keys.image_size, keys.train_size, keys.test_size
        if place not in self._sources:
            self._sources[place] = LazyDataset(keys, self._resolver)
        source = self._sources[place]
        settings = keys.model_dump(exclude={"name", "root"}) | {"root": source.root and str(source.root)}
        described = {"name": source.origin, **settings}
        number = self._resolver.number(source.name, id(keys.name)) if isinstance(keys.name, NamedDataset) else ""
        identity, label = described | {"name": source.origin + number}, text_or_none("label", given.get("label"))
        return Entry(source.name, None, settings, described, identity, label, live=Live(number)), source
