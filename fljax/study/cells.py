"""A cell: one dataset, model, aggregator, attack and seed, with the hash that names its results."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax

from fljax import engine
from fljax.aggregators.defence import Defence
from fljax.aggregators.preparation import Outline
from fljax.attacks.base import DataAttack
from fljax.clients.samplers import uniform
from fljax.data import Augmentation
from fljax.engine.settings import Protocol, Settings, Topology
from fljax.engine.task import flat_network
from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.models import Network
from fljax.registry import Configured
from fljax.study.datasets import LazyDataset, StudyDatasets
from fljax.study.entries import DEFAULT_NAMES, LISTS, ORACLE, Entry, Resolver, under
from fljax.study.flat import Criterion, Plain
from fljax.study.matrix.paths import START, STUDY_KEYS, lookup, with_value
from fljax.study.matrix.paths import default as default_of
from fljax.study.start import ModelFile, prefix_settings
from fljax.study.validation import validate

MAIN = ("dataset", "model", "aggregator", "attack")
"""The components that have columns of their own."""
_INNER = [key for key in DEFAULT_NAMES if key not in MAIN]
_WITHOUT_INNER: Plain = {
    **{key: True for key in _INNER if "." not in key},
    **{part: {key.partition(".")[2] for key in _INNER if key.startswith(f"{part}.")} for part in ("clients", "server")},
}

JAX_DEFAULTS = {
    "jax_default_matmul_precision": None,
    "jax_enable_x64": False,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_high_dynamic_range_gumbel": False,
}
"""JAX's own settings that change results."""


def jax_settings() -> dict[str, object]:
    """Those of them that the environment, `jax.config` or a context manager has changed."""
    values = {name: getattr(jax.config, name, default) for name, default in JAX_DEFAULTS.items()}
    return {name: value for name, value in values.items() if value != JAX_DEFAULTS[name]}


@dataclass(eq=False)
class Cell:
    settings: Settings
    source: LazyDataset
    entries: dict[str, Entry]
    described: Plain
    """Every setting, as a study of this one cell."""
    identity: Plain
    """All that changes the result, but for the data's content. Settings left at their default are absent."""
    start: "Cell | ModelFile | None" = None
    """What `start_from` names: a clean run to be made first, or a stored model."""
    labels: Plain = field(default_factory=dict)
    axes: Plain = field(default_factory=dict)
    tuned: Plain = field(default_factory=dict)
    """Its candidate's value of each key of `tune:` that applies to it."""
    role: str | None = None
    """`TRIAL` or `RESULT`, if `tune.under` gives it only one of those."""
    by: str | None = None
    """The metric that `tune.by` names."""

    @property
    def criterion(self) -> Criterion:
        """What tuning chooses by."""
        usual = Criterion("rmse", lower_is_better=True) if self.source.info.regression else Criterion()
        named = (metric.component for metric in self.settings.metrics if metric.component.name == self.by)
        return next((Criterion(metric.name, metric.lower_is_better) for metric in named), usual)

    @property
    def prefix(self) -> "Cell | None":
        return self.start if isinstance(self.start, Cell) else None

    @functools.cached_property
    def key(self) -> str:
        """A name that is known without loading the data."""
        return fingerprint({**self.identity, "dataset": self.entries["dataset"].identity})

    @property
    def hashed(self) -> Plain:
        """The identity, with what only the data can tell: its content, and what is found when the model is built."""
        hashed = {**self.identity, "dataset": {"content": self.source.dataset.digest, "augment": self.augmentation}}
        hashed["dataset"] |= self.source.corrections(self.settings, self.augmentation)
        hashed |= {START: self.prefix.id} if self.prefix else {}
        if clients := self._clients(hashed.pop("clients", {})):
            hashed["clients"] = clients
        return hashed | {"model": hashed["model"] | self.source.model_identity(self.entries["model"], self.network)}

    def _clients(self, stated: Plain) -> Plain:
        """The clients' settings, with those that the model decides as they come out."""
        net, optimizer = flat_network(self.network), self.settings.clients.optimizer.component
        clients = {key: value for key, value in stated.items() if key != "last_batch"}
        clients |= {"last_batch": "full"} if self.settings.fills_batches(net.statistics) else {}
        return clients | ({"noise": "own"} if not optimizer.builtin and optimizer.is_random(net.params.shapes) else {})

    @functools.cached_property
    def id(self) -> str:
        """The name of its results. It loads the data."""
        return fingerprint(self.hashed)

    @property
    def augmentation(self) -> Augmentation | None:
        asked = self.entries["dataset"].options["augment"]
        return self.source.info.augmentation if asked is True else asked or None

    @property
    def network(self) -> Network:
        return self.source.network(self.entries["model"], self.settings.precision)

    @property
    def outline(self) -> Outline:
        tensors, settings = [leaf.shape for leaf in jax.tree.leaves(self.network.shapes[0])], self.settings
        names = self.labels["dataset"], self.labels["model"]
        return Outline(*names, tensors, settings.cohort_size, settings.server.anchor_size)

    def by_group(self) -> list["Cell"]:
        """The cell as it would be with each group's attack alone, for checking that attack."""
        groups = zip(self.entries["attack"].groups, self.settings.attacks, strict=False)
        return [
            replace(self, settings=self.settings.with_attacks(attack), entries=self.entries | {"attack": entry})
            for entry, attack in groups
        ] or [self]

    def __str__(self) -> str:
        names = [str(self.labels[key]) for key in MAIN]
        others = [f"{axis} {value}" for axis, value in self.axes.items() if value is not None]
        return ", ".join([*names, f"seed {self.settings.seed}", *others])


def make_cell(raw: Plain, resolver: Resolver, datasets: StudyDatasets) -> Cell:
    """Validate and resolve one cell's plain settings."""
    entries = {}
    with under("topology"):
        gossip = bool(validate(Topology, raw.get("topology")))
    stated = lookup(raw, "clients.per_round")
    raw, entries["dataset"], source = datasets.complete(raw)
    if gossip and stated is None:  # every node trains in every round
        raw = with_value(raw, "clients.per_round", lookup(raw, "clients.total", default_of("clients.total")))
    for key, default in DEFAULT_NAMES.items():
        if key != "dataset":
            with under(key):
                entries[key] = resolver.resolve(key, lookup(raw, key, default))
    values = {key: value for key, value in raw.items() if key not in (*MAIN, START)}
    for key in _INNER:
        values = with_value(values, key, entries[key].listed if key in LISTS else entries[key].configured)
    free = entries["clients.sampler"].component is not uniform or lookup(values, "privacy.level") == "client"
    if free and lookup(values, "attackers.sampling") is None:
        values = with_value(values, "attackers.sampling", "random")
    protocol = validate(Protocol, values, (*MAIN, START, *STUDY_KEYS))
    with under(START):
        start, start_described = _start(raw, resolver, datasets)

    rule = entries["aggregator"]
    with under("attack"):
        attacks = tuple(chain._replace(data=_aimed(chain.data, source)) for chain in entries["attack"].chains)
    settings = Settings.model_construct(
        **dict(protocol),
        defence=Defence(rule.configured, tuple(step.configured for step in rule.pre)),
        honest_only=rule.name == ORACLE,
        starts_trained=start is not None,
        attacks=attacks,
    )

    described: Plain = protocol.model_dump(exclude=_WITHOUT_INNER) | {START: start_described}
    changed = protocol.model_dump(exclude=_WITHOUT_INNER | {"eval": {"lifespan_threshold"}}, exclude_defaults=True)
    if start:
        changed[START] = start.identity if isinstance(start, Cell) else {"content": start.digest}
    for record in (described, changed):
        record["server"] |= {"f": protocol.server.f if gossip else protocol.f, "lr": protocol.server_lr}
    for key, entry in entries.items():
        described = with_value(described, key, entry.described)
    if settings.root_epochs is None:
        changed["server"]["root_steps"] = "as the clients'"
    changed["jax"] = jax_settings()
    identity = {"engine": engine.REVISION, **{key: value for key, value in changed.items() if value != {}}}
    for key, entry in entries.items():
        if key != "dataset" and not _is_default(key, entry):
            identity = with_value(identity, key, entry.identity)
    if len(attacks) == 1 and (attack := attacks[0].data) and attack.component.aim and attacks[0].names_data:
        target = {"target_label": attack.value("target_label")}
        described["attack"] = described["attack"] | target
        identity["attack"] = identity["attack"] | {"options": identity["attack"]["options"] | target}
    return Cell(settings, source, entries, described, identity, start)


def _aimed(attack: Configured[DataAttack] | None, source: LazyDataset) -> Configured[DataAttack] | None:
    """A data attack with the target that it chooses from the data, which is loaded for that."""
    if not (attack and attack.component.aim and attack.component.fits(source.info.kind)):
        return attack
    target = attack.value("target_label")
    return Configured(
        attack.component, {**attack.options, "target_label": source.aim(attack) if target is None else target}
    )


def _start(raw: Plain, resolver: Resolver, datasets: StudyDatasets) -> tuple[Cell | ModelFile | None, object]:
    """What `start_from` names, and the setting as plain data."""
    given = raw.get(START)
    if given is None:
        return None, None
    if isinstance(given, str):
        file = ModelFile.find(resolver.path(given))
        return file, str(file.path)
    if not isinstance(given, Mapping):
        raise InputError(f"must be {{rounds: N}}, or the path of a cell or a safetensors file, not {given!r}.")
    settings, own = prefix_settings(raw)
    if not settings["rounds"]:
        return None, {"rounds": 0}
    prefix = make_cell(settings, resolver, datasets)
    return prefix, {path: lookup(prefix.described, path) for path in ("rounds", *own)}


def _is_default(key: str, entry: Entry) -> bool:
    """Whether an inner component is left alone, so that adding such a key in a later release changes no hash."""
    return key in _INNER and {"revision": 1} | entry.identity == {
        "name": DEFAULT_NAMES[key],
        "options": {},
        "revision": 1,
    }
