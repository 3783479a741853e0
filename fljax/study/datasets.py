"""A study's datasets: what an entry says, and the data behind it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field, InstanceOf

from fljax.attacks.base import DataAttack
from fljax.data import DATASETS, Augmentation, Dataset, DatasetInfo, describe_dataset, load_dataset, resized
from fljax.data.base import NamedDataset, normalised_by, subset
from fljax.data.forms import Form, Pixels
from fljax.data.labels import MIN_EXAMPLES
from fljax.data.layouts import stem
from fljax.data.loading import as_written, file_keys, is_table, takes_keys
from fljax.data.partitions import Indices, natural
from fljax.data.reading import InMemory, Reading
from fljax.data.text.corpus import CLASSIFIED_LENGTH
from fljax.engine.settings import Clients, Section, Server, Settings
from fljax.errors import InputError, plain_name
from fljax.models import Preprocessing, default_model, preprocessing
from fljax.models.network import Network, Precision, build_network
from fljax.registry import Configured, call_by_name
from fljax.study.entries import DEFAULT_NAMES, Entry, Live, Resolver, as_mapping, text_or_none, under
from fljax.study.flat import Plain
from fljax.study.matrix.paths import START
from fljax.study.start import ModelFile
from fljax.study.validation import validate

T = TypeVar("T")

MOST_ANCHOR_PROBABILITIES = 2**23
"""What a client's evidence holds by default, however large the vocabulary."""
_LATER_KEYS = ("header", "quotes", "decimal", "missing", "keep")
"""Unless they are given they are no part of a cell's key, which stored studies list."""


class _Keys(Section):
    name: str | InstanceOf[Path] | InstanceOf[Dataset] | InstanceOf[NamedDataset] | InstanceOf[InMemory] = (
        "fashion_mnist_small"
    )
    """A name, `tfds:NAME`, or a file or folder of [data](datasets.md); in Python also a DataFrame."""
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


class DatasetKeys(Reading, _Keys):
    @property
    def reading(self) -> Plain:
        return {key: getattr(self, key) for key in Reading.model_fields}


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
    """One dataset at one size, as one pretrained model wants it. It is loaded when its content is first asked for."""

    def __init__(
        self, keys: DatasetKeys, resolver: Resolver, wanted: Preprocessing | None = None, like: Form | None = None
    ) -> None:
        self.like = like
        """The form of the model that its cells start from."""
        self.reencoded = False
        """Whether that has replaced the statistics of its own images."""
        self._table = keys.name if isinstance(keys.name, InMemory) else None
        self._live = keys.name if isinstance(keys.name, Dataset) else None
        self.image_size = keys.image_size
        self._limits = {"train": keys.train_size, "test": keys.test_size}
        self.root = None if keys.root is None else resolver.path(keys.root)
        self._plugins = [*([keys.name] if isinstance(keys.name, NamedDataset) else []), *resolver.provided]
        self._named: NamedDataset | None = None
        self._aims: dict[Configured[DataAttack], int] = {}
        self._base, self._wanted = resolver.base, wanted
        self.reading: Plain = keys.reading | {key: resolver.path(keys.reading[key]) for key in file_keys(keys.reading)}
        self.takes_keys = False
        if isinstance(keys.name, Dataset):
            Reading(**self.reading).allow("a Dataset, which is read already")
            self.name, self.origin = keys.name.name, f"<arrays {keys.name.digest[:16]}>"
            return
        if self._table:
            self.name, self.origin, self.takes_keys = self._table.name, repr(self._table), True
            return
        text = keys.name.name if isinstance(keys.name, NamedDataset) else keys.name
        self.name = self.origin = str(text)
        try:
            self._named = DATASETS.find(str(text), [c for c in self._plugins if isinstance(c, NamedDataset)])
            self.name = self.origin = self._named.name
            self.takes_keys = takes_keys(self._named)
        except InputError:
            if not self.name.lower().startswith("tfds:"):
                path = resolver.path(text)  # type: ignore[arg-type]
                self.takes_keys = takes_keys(path)
                if path.exists():
                    self.name = path.name if path.is_dir() else stem(path)
                    self.origin = str(path)

    def _call(self, reader: Callable[..., T], **more: object) -> T:
        places = {"root": self.root, "base": self._base, "plugins": self._plugins}
        tokenizing = self._tokenizing()
        try:
            return reader(
                self._table or self.origin, image_size=self.image_size, **places | more, **self.reading | tokenizing
            )
        except InputError as error:
            if tokenizing and "dataset.tokenizer has no effect" in str(error):  # the study did not set that key
                raise InputError(f"{self.name} holds no text, which the model reads. Choose another model.") from None
            raise

    def _tokenizing(self) -> Plain:
        """The keys that a pretrained text model sets."""
        wanted, own = self._wanted, self.reading
        if not (wanted and wanted.tokenizer and self.takes_keys):
            return {}
        if not own["text"] and ("text" not in self._table.columns if self._table else is_table(Path(self.origin))):
            return {}
        for key in ("tokenizer", "vocab_size"):
            if own[key] is not None:
                raise InputError(
                    f"{key} has no effect under a pretrained model, which brings its tokenizer. Remove it."
                )
        most = wanted.max_length
        if most and (own["max_length"] or 0) > most:
            raise InputError(f"max_length is {own['max_length']:,}, but the model reads at most {most:,}. Lower it.")
        usual = most if most and most < CLASSIFIED_LENGTH else None
        return {"tokenizer": wanted.tokenizer, "max_length": own["max_length"] or usual}

    def _statistics(self, info: DatasetInfo) -> tuple[Any, Any] | None:
        """The channels' means and deviations that a pretrained image model sets."""
        wanted = self._wanted
        return (wanted.mean, wanted.std) if wanted and wanted.mean and info.kind == wanted.kind else None

    @functools.cached_property
    def dataset(self) -> Dataset:
        data = resized(self._live, self.image_size) if self._live else self._call(load_dataset, like=self.like)
        info = self._limited(data.info)
        if info != data.info:
            train, test = (
                np.sort(np.random.default_rng(0).permutation(len(labels))[:size])
                for labels, size in ((data.y_train, info.num_train), (data.y_test, info.num_test))
            )
            data = subset(data, train, test)
        data = normalised_by(data, *statistics) if (statistics := self._statistics(info)) else data
        if (
            isinstance(like := self.like, Pixels)
            and data.input_shape == like.shape
            and data.form.notes() != like.notes()
        ):
            data, self.reencoded = normalised_by(data, like.mean, like.std), True
        return data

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
        described = self._named and self._named.describe and not (self.loaded or self.like)
        return self._description if described else self.dataset.info

    @functools.cached_property
    def _description(self) -> DatasetInfo:
        info = self._limited(self._call(describe_dataset))
        statistics = self._statistics(info)
        return replace(info, input_shape=(*info.input_shape[:2], len(statistics[0]))) if statistics else info

    @property
    def remarks(self) -> tuple[str, ...]:
        """How a loaded dataset was read."""
        if not self.loaded:
            return ()
        data = self.dataset
        sizes = self._client_sizes
        clients = (
            f"It has {len(sizes):,} clients, with {min(sizes):,} to {max(sizes):,} training examples." if sizes else ""
        )
        return (*data.remarks, clients) if clients else data.remarks

    @functools.cached_property
    def _client_sizes(self) -> list[int]:
        owners = self.dataset.client_ids if self.loaded else None
        return [] if owners is None else np.unique(owners, return_counts=True)[1].tolist()

    def defaults(self, partition: str | None) -> Plain:
        """The settings that follow a table, a text or data with clients of its own, unless the study gives them."""
        known = self._live and (self._live.federated or self._live.info.kind != Pixels.kind)
        images = not (known or self.takes_keys or (self._named and self._named.builtin and not self._named.info))
        if images and self._named and self._named.describe:
            return {}  # it need not be loaded yet
        info = self.info
        own = len(self._client_sizes) if partition in (None, natural.name) else 0
        clients = {"partition": natural.name} | _for_clients(own) if own else {}
        if images and info.kind == Pixels.kind:
            return clients
        spare, most = max(info.num_train - MIN_EXAMPLES * own, 0), MOST_ANCHOR_PROBABILITIES // info.num_classes
        server = _at_most(Server, root_size=spare // 20, anchor_size=min(spare // 10, most))
        return {"model": default_model(info.kind, info.next_token), "server": server} | clients

    def corrections(self, settings: Settings, augmentation: Augmentation | None) -> Plain:
        """What a cell's name takes from how the data is used, where the data decide that."""
        form, single = self.dataset.form, 1 in self._client_sizes and settings.partition.component is natural
        found = {
            "paper": getattr(form, "paper", 0) if augmentation else 0,
            "single_examples": single,
            "as_start": self.reencoded,
        }
        return {key: value for key, value in found.items() if value}

    def fits(self, attack: Entry) -> bool:
        """Whether an attack is defined for this kind of data."""
        return all(chain.data.component.fits(self.info.kind) for chain in attack.chains if chain.data)

    def aim(self, attack: Configured[DataAttack]) -> int:
        """The target that an attack chooses for this dataset."""
        if attack not in self._aims:
            options, data = attack.component.parse_options(attack.options), self.dataset
            self._aims[attack] = int(call_by_name(attack.component.aim, options, data.x_train, data.y_train))  # type: ignore[arg-type]
        return self._aims[attack]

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


def _for_clients(total: int) -> Plain:
    return {"clients": {"total": total} | _at_most(Clients, per_round=total)}


def _at_most(section: type[Section], **limits: int) -> dict[str, int]:
    return {key: min(limit, section.model_fields[key].default) for key, limit in limits.items()}


class StudyDatasets:
    """A study's datasets, each loaded once."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._sources: dict[tuple[object, ...], LazyDataset] = {}
        self._is_table = functools.cache(is_table)
        self._start_file = functools.cache(ModelFile.find)

    def complete(self, raw: Plain) -> tuple[Plain, Entry, LazyDataset]:
        """A cell's plain settings with the defaults that its data give, and its dataset as its model wants it."""
        with under("model"):
            model = self._resolver.resolve("model", raw.get("model", DEFAULT_NAMES["model"]))
            wanted = preprocessing(model.configured.component, model.options)
        with under("partition"):
            partition = self._resolver.resolve("partition", raw["partition"]) if "partition" in raw else None
        with under(START):
            start = self._start_file(self._resolver.path(raw[START])) if isinstance(raw.get(START), str) else None
            start = start if start and start.form else None  # another program's file has no encoding to follow
        with under("dataset"):
            entry, source = self.resolve(raw.get("dataset", DEFAULT_NAMES["dataset"]), wanted, start)
            defaults = source.defaults(partition.name if partition else None)
        if partition and isinstance(listed := partition.options.get("indices"), Indices):
            defaults |= _for_clients(len(listed.shares))
        merged = defaults | raw
        for key, section in defaults.items():
            if isinstance(section, dict) and isinstance(raw.get(key), Mapping | None):
                merged[key] = section | dict(raw.get(key) or {})
        return merged, entry, source

    def _is_path(self, name: object) -> bool:
        """A registered name wins over a folder."""
        known = [*DATASETS, *(own for own in self._resolver.provided if isinstance(own, NamedDataset))]
        return isinstance(name, str | Path) and plain_name(str(name)) not in (plain_name(own.name) for own in known)

    def resolve(
        self, value: object, wanted: Preprocessing | None = None, start: ModelFile | None = None
    ) -> tuple[Entry, LazyDataset]:
        given = as_mapping("dataset", value)
        given = as_written(given | {key: text_or_none(key, given[key]) for key in ("label", "client") if key in given})
        name = given["name"]
        names_a_column = (
            self._is_table(self._resolver.path(name)) if self._is_path(name) else isinstance(name, InMemory)
        )
        label = None if names_a_column else given.pop("label", None)
        keys = validate(DatasetKeys, given)
        typed = [key for key in ("name", "root", "test", "tokenizer") if isinstance(given.get(key), str | Path)]
        keys = keys.model_copy(update={key: given[key] for key in typed})
        place: tuple[object, ...] = (
            keys.name,
            keys.root,
            keys.image_size,
            keys.train_size,
            keys.test_size,
            repr(keys.reading),
            wanted,
        )
        place += (keys.test, start and start.encoding)
        if place not in self._sources:
            self._sources[place] = LazyDataset(keys, self._resolver, wanted, start.form if start else None)
        source = self._sources[place]
        settings = keys.model_dump(include=set(_Keys.model_fields) - {"name", "root"})
        paths = {"root": source.root} | (source.reading if source.takes_keys else {})
        settings |= {key: str(value) if isinstance(value, Path | InMemory) else value for key, value in paths.items()}
        described = {"name": source.origin, **settings}
        live = [
            id(getattr(own, "table", own)) for own in (keys.name, keys.test) if isinstance(own, NamedDataset | InMemory)
        ]
        number = self._resolver.number(source.name, live) if live else ""
        identity = {key: value for key, value in described.items() if value is not None or key not in _LATER_KEYS}
        identity["name"] = source.origin + number
        return Entry(source.name, None, settings, described, identity, label, live=Live(number)), source
