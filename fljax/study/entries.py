"""From what a study says of a component (a name, a mapping or a live object) to the component and its options."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fljax import aggregators
from fljax.aggregators.base import AGGREGATORS, PRE_AGGREGATORS, Aggregator, PreAggregator, Rule
from fljax.attacks.base import ATTACKS, Attack, DataAttack
from fljax.data import PARTITIONS
from fljax.engine.algorithms import ALGORITHMS
from fljax.engine.optimizers import OPTIMIZERS
from fljax.engine.schedules import SCHEDULES
from fljax.errors import InputError, plain_name, suggest
from fljax.files import sha256
from fljax.models import MODELS, Model, as_model
from fljax.options import Index, Option, to_json
from fljax.registry import Component, Configured, Registry
from fljax.study.plugins import Plugin

DEFAULT_NAMES = {
    "dataset": "fashion_mnist_small",
    "model": "mlp",
    "aggregator": "fedavg",
    "attack": "none",
    "partition": "dirichlet",
    "clients.algorithm": "sgd",
    "clients.schedule": "constant",
    "server.optimizer": "sgd",
}
"""The keys that hold a component."""

NO_ATTACK, ORACLE = "none", "oracle"

KINDS: dict[str, tuple[Registry[Any], tuple[type[Component], ...]]] = {
    "model": (MODELS, (Model,)),
    "aggregator": (AGGREGATORS, (Aggregator,)),
    "pre": (PRE_AGGREGATORS, (PreAggregator,)),
    "attack": (ATTACKS, (Attack, DataAttack)),
    "partition": (PARTITIONS, ()),
    "clients.algorithm": (ALGORITHMS, ()),
    "clients.schedule": (SCHEDULES, ()),
    "server.optimizer": (OPTIMIZERS, ()),
}
_F = Option("f", Index, None)


class Typed(str):
    """Text from an override. As a path, it is looked for in the working folder before the study's."""


@contextlib.contextmanager
def under(key: object) -> Iterator[None]:
    """Put a key, or a file's name, before the message of any bad input found in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def as_mapping(key: str, value: Any) -> dict[str, Any]:
    """An entry in its long form, `{name: ..., options}`."""
    if isinstance(value, list | tuple):
        raise InputError(f"takes one value, not a list. To compare several, list them under `matrix: {key}:`.")
    entry = dict(value) if isinstance(value, Mapping) else {"name": value}
    if "name" not in entry and key not in ("partition", "dataset"):
        raise InputError(f"needs a name, as in {{name: {DEFAULT_NAMES.get(key, 'nnm')}, ...}}.")
    entry.setdefault("name", DEFAULT_NAMES.get(key))
    if key == "attack" and entry["name"] is None:
        entry["name"] = NO_ATTACK
    return entry


def text_or_none(key: str, value: Any) -> str | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int | float) or value == ""):
        raise InputError(f"{key} must be text, not {value!r}.")
    return None if value is None else str(value)


@dataclass(frozen=True)
class Entry:
    """A resolved component."""

    name: str
    component: Component | None
    options: dict[str, Any] = field(default_factory=dict)
    """The parsed options that differ from their defaults."""
    described: dict[str, Any] = field(default_factory=dict)
    """The name and every option, as plain data that a study file could hold."""
    identity: dict[str, Any] = field(default_factory=dict)
    """What a cell's hash takes from it."""
    label: str | None = None
    pre: tuple["Entry", ...] = ()
    then: "Entry | None" = None
    after: "Entry | None" = None
    """The data attack that an update attack brings with it."""
    fitted_on: tuple["Entry", ...] = ()
    """The attacks that a learned rule is fitted against."""

    @property
    def configured(self) -> Configured[Any]:
        assert self.component is not None
        return Configured(self.component, self.options)

    @property
    def stages(self) -> dict[str, Any]:
        """An attack as the engine's `data_attack` and `update_attack`."""
        data, update = (self.after, self) if isinstance(self.component, Attack) else (self, self.then)
        return {
            "data_attack": data.configured if data and data.component else None,
            "update_attack": update.configured if update else None,
        }


class Resolver:
    """Finds one study's components: in its plugins, among those defined in this process, or built in."""

    def __init__(self, base: Path, plugins: Sequence[Plugin] = (), version: str | None = None) -> None:
        self.base = base
        self.plugins = plugins
        self.version = version
        self.provided = [component for plugin in plugins for component in plugin.components]
        self._digests = {id(c): plugin.digest for plugin in plugins for c in plugin.components}
        self._run = uuid.uuid4().hex
        self._live: dict[tuple[str, int], tuple[Any, Component]] = {}
        self._entries: dict[tuple[str, str], Entry] = {}
        for kind in {component.kind for component in self.provided}:
            names = [component.name for component in dict.fromkeys(self.provided) if component.kind == kind]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"plugins: the {kind} '{twice[0]}' is defined twice. Rename one.")

    def base_of(self, text: Any) -> Path:
        """The folder that a relative path starts from."""
        return Path.cwd() if isinstance(text, Typed) and os.path.exists(text) else self.base

    def path(self, text: Any) -> Path:
        return Path(os.path.abspath(self.base_of(text) / os.path.expanduser(text)))

    def find(self, key: str, source: Any) -> tuple[str, Component | None]:
        """The canonical name and the component. `none` has no component, and `oracle` has FedAvg."""
        registry, classes = KINDS[key]
        if isinstance(source, str):
            special = {"attack": NO_ATTACK, "aggregator": ORACLE}.get(key)
            if plain_name(source) == special:
                return special, aggregators.fedavg if special == ORACLE else None
            provided = [component for component in self.provided if isinstance(component, classes)]
            component = registry.find(source, provided, [special] if special else [])
        elif isinstance(source, Component):
            if source.kind != registry.kind:
                raise InputError(f"{source} is not a {registry.kind}.")
            component = source
        elif classes and callable(source):
            if (key, id(source)) not in self._live:
                self._live[key, id(source)] = source, as_model(source) if key == "model" else classes[0](source)
            component = self._live[key, id(source)][1]
        else:
            raise InputError(f"expected the name of a {registry.kind}, not {source!r}.")
        return component.name, component

    def keys(self, key: str, source: Any) -> set[str]:
        """The keys that an entry of this component may have."""
        component = self.find(key, source)[1]
        known = {"name", "label", *(component.options if component else ())}
        if isinstance(component, Rule) and ("f" in component.needs or component.requires):
            known.add("f")
        if component and not component.builtin:
            known.add("version")
        if isinstance(component, DataAttack):
            known.add("then")
        return known | {"pre"} if key == "aggregator" else known

    def resolve(self, key: str, value: Any) -> Entry:
        text = to_json(value)
        if text is None:
            return self._resolve(key, value)
        if (key, text) not in self._entries:
            self._entries[key, text] = self._resolve(key, value)
        return self._entries[key, text]

    def _resolve(self, key: str, value: Any) -> Entry:
        given = as_mapping(key, value)
        source = given.pop("name")
        name, component = self.find(key, source)
        known = self.keys(key, source)
        for unknown in (option for option in given if option not in known):
            raise InputError(f"'{name}' has no option '{unknown}'. {suggest(unknown, known - {'name', 'label'})}")
        extras = {k: given.pop(k) for k in list(given) if not component or k not in component.options}
        shown = name
        if isinstance(source, str) and component:  # an alias keeps its spelling in tables
            shown = next((alias for alias in component.aliases if plain_name(alias) == plain_name(source)), name)
        options, described, identity = self._options(component, given) if component else ({}, {}, {})
        if extras.get("f") is not None:
            options["f"] = described["f"] = identity["f"] = _F.parse(extras["f"])
        described, identity = {"name": shown, **described}, {"name": name, "options": identity}
        if component:
            version = text_or_none("version", extras.get("version"))
            identity |= self._code(component, version)
            described |= {"version": version} if version else {}
        with under("pre"):
            steps = extras.get("pre") or []
            pre = tuple(self.resolve("pre", step) for step in (steps if isinstance(steps, list | tuple) else [steps]))
        with under("then"):
            then = self.resolve("attack", extras["then"]) if extras.get("then") else None
            if then and not isinstance(then.component, Attack):
                raise InputError(f"'{then.name}' is not an attack on updates, which is what may follow a data attack.")
        if pre:
            described["pre"], identity["pre"] = [step.described for step in pre], [step.identity for step in pre]
        if then:
            described["then"], identity["then"] = then.described, then.identity
        after, fitted_on = None, []
        if isinstance(component, Attack) and component.after:
            after = self.resolve("attack", component.after)
            identity["after"] = after.identity
        if component is aggregators.attention and "encoder" not in options:
            with under("fit.attacks"):
                fitted_on = [self.resolve("attack", attack) for attack in described["fit"]["attacks"]]
            identity["fitted_on"] = [attack.identity for attack in fitted_on]
        label = text_or_none("label", extras.get("label"))
        return Entry(shown, component, options, described, identity, label, pre, then, after, tuple(fitted_on))

    def _options(self, component: Component, given: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        """The options that differ from their defaults, all of them as plain data, and what is hashed of them."""
        changed, described, identity = {}, {}, {}
        for key, value in component.parse_options(given).items():
            option = component.options[key]
            live = key in given and to_json(given[key]) is None
            if isinstance(value, Path) and key in given:
                value = self.path(given[key])
                if not value.is_file():
                    raise InputError(f"{component}, option {key}: the file {value} does not exist.")
            described[key] = repr(value) if live else option.dump(value)
            if live or (key in given and described[key] != option.dump(option.default)):
                changed[key] = value
                identity[key] = sha256(value) if isinstance(value, Path) else described[key]
            if live:
                identity[key] = getattr(value, "digest", None) or f"{self._run}-{id(value)}"
        return changed, described, identity

    def _code(self, component: Component, version: str | None) -> dict[str, Any]:
        """What identifies a component's code."""
        code: dict[str, Any] = {"revision": component.revision}
        if weights := getattr(component, "digest", None):
            code["weights"] = weights
        if component.builtin:
            return code
        versions = [str(given) for given in (version, component.version) if given is not None]
        if id(component) in self._digests:
            return code | {"source": self._digests[id(component)], "version": versions}
        versions += [self.version] if self.version else []
        return code | ({"version": versions} if versions else {"unversioned": f"{self._run}-{id(component)}"})
