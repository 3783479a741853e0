"""From what a study says of a component (a name, a mapping or a live object) to the component and its options."""

import contextlib
import copy
import functools
import os
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeGuard

import jax
import optax
from pydantic import Field

from fljax import aggregators
from fljax.aggregators.base import AGGREGATORS, PRE_AGGREGATORS, Aggregator, PreAggregator, Rule
from fljax.attacks.base import ATTACKS, Attack, DataAttack
from fljax.clients.algorithms import ALGORITHMS, Algorithm
from fljax.clients.samplers import SAMPLERS, Sampler
from fljax.clients.schedules import SCHEDULES, Schedule
from fljax.clients.transforms import TRANSFORMS, Transform
from fljax.data.partitions import PARTITIONS, Indices, Partition
from fljax.engine.local.program import CLIENT_OPTIMIZERS, ClientOptimizer
from fljax.engine.optimizers import OPTIMIZERS, Optimizer
from fljax.engine.settings import AttackChain
from fljax.errors import InputError, plain_name, suggest
from fljax.example_metrics import METRICS, Metric
from fljax.files import fingerprint, sha256
from fljax.inputs import Input
from fljax.models import MODELS, Model, as_model
from fljax.options import Index, Option, to_json
from fljax.registry import Component, Configured, Registry
from fljax.study.flat import Plain
from fljax.study.identity import Fingerprint, describe, is_own
from fljax.study.plugins import Plugin
from fljax.study.validation import unquoted

DEFAULT_NAMES = {
    "dataset": "fashion_mnist_small",
    "model": "mlp",
    "aggregator": "fedavg",
    "attack": "none",
    "partition": "dirichlet",
    "clients.optimizer": "sgd",
    "clients.algorithm": "sgd",
    "clients.schedule": "constant",
    "clients.sampler": "uniform",
    "clients.send": "none",
    "server.optimizer": "sgd",
    "metrics": "none",
}
"""The keys that hold a component."""
LISTS = ("clients.send", "metrics")
"""Those that hold a list of them. It is read as its first entry, with the rest under `then`, and `none` is empty."""

NONE, ORACLE, GROUPS = "none", "oracle", "groups"
_SPECIAL = {"attack": (NONE, GROUPS), "aggregator": (ORACLE,), **dict.fromkeys(LISTS, (NONE,))}
"""Names that are no component."""

KINDS: dict[str, tuple[Registry[Any], tuple[type[Component], ...]]] = {
    "model": (MODELS, (Model,)),
    "aggregator": (AGGREGATORS, (Aggregator,)),
    "pre": (PRE_AGGREGATORS, (PreAggregator,)),
    "attack": (ATTACKS, (Attack, DataAttack)),
    "partition": (PARTITIONS, (Partition,)),
    "clients.optimizer": (CLIENT_OPTIMIZERS, (ClientOptimizer,)),
    "clients.algorithm": (ALGORITHMS, (Algorithm,)),
    "clients.schedule": (SCHEDULES, (Schedule,)),
    "clients.sampler": (SAMPLERS, (Sampler,)),
    "clients.send": (TRANSFORMS, (Transform,)),
    "server.optimizer": (OPTIMIZERS, (Optimizer,)),
    "metrics": (METRICS, (Metric,)),
}
_SHARED_OPTIONS = Option("f", Index, None), Option("feature_shift", Annotated[float, Field(ge=0, le=10)], 0.0)
"""Every rule may have the first, and every partition the second."""


class Typed(str):
    """Text from an override. As a path, it is looked for in the working folder before the study's."""


@dataclass(frozen=True)
class MadeOptimizer:
    """An optax optimiser that has its rate, as a factory: `server.lr` scales its steps."""

    transformation: optax.GradientTransformation
    __name__ = "optax"

    def __call__(self, lr: float) -> optax.GradientTransformation:
        return optax.chain(self.transformation, optax.scale(lr))


@contextlib.contextmanager
def under(key: object) -> Iterator[None]:
    """Put a key, or a file's name, before the message of any bad input found in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def as_mapping(key: str, value: object) -> Plain:
    """An entry in its long form, `{name: ..., options}`."""
    if key in LISTS and isinstance(value, list | tuple):
        first, *rest = value or [NONE]
        return as_mapping(key, first) | ({"then": rest} if rest else {})
    if key == "clients.optimizer" and isinstance(value, MadeOptimizer):
        raise InputError("takes a factory, such as optax.adam, and not an optimiser that is already made.")
    if isinstance(value, list | tuple):
        raise InputError(f"takes one value, not a list. To compare several, list them under `matrix: {key}:`.")
    entry = dict(value) if isinstance(value, Mapping) else {"name": value}
    if "name" not in entry and key not in ("partition", "dataset"):
        raise InputError(f"needs a name, as in {{name: {DEFAULT_NAMES.get(key, 'nnm')}, ...}}.")
    entry.setdefault("name", DEFAULT_NAMES.get(key))
    if key in ("attack", *LISTS) and entry["name"] is None:
        entry["name"] = NONE
    return entry


def text_or_none(key: str, value: object) -> str | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int | float) or value == ""):
        raise InputError(f"{key} must be text, not {value!r}.")
    return None if value is None else str(value)


@dataclass(frozen=True)
class Live:
    """What tells a live object from others of its name, in labels."""

    number: str = ""
    """Such as ` #2`, from the second object of a name on."""
    traits: dict[str, str] = field(default_factory=dict)


@functools.lru_cache(maxsize=256)
def _compiled_apart(component: Component, state: str) -> Component:
    """A copy for each state of what a component refers to, since JAX would reuse the program traced from another."""
    return copy.copy(component)


def _parsed(component: Component, given: Plain) -> Plain:
    """Every option's value. One that is refused as text is read as the number that it quotes."""
    values = dict(given)
    for key, value in given.items():
        try:
            component.parse_options({key: value})
        except InputError:
            values[key] = unquoted(value)
    return component.parse_options(values)


@dataclass(frozen=True)
class Entry:
    """A resolved component."""

    name: str
    component: Component | None
    options: Plain = field(default_factory=dict)
    """The parsed options that differ from their defaults."""
    described: Plain = field(default_factory=dict)
    """The name and every option, as plain data that a study file could hold."""
    identity: Plain = field(default_factory=dict)
    """What a cell's hash takes from it."""
    label: str | None = None
    pre: tuple["Entry", ...] = ()
    then: "Entry | None" = None
    after: "Entry | None" = None
    """The data attack that an update attack brings with it."""
    fitted_on: tuple["Entry", ...] = ()
    """The attacks that a learned rule is fitted against."""
    live: Live = field(default_factory=Live)
    code: str | None = None
    """A user's component's hash, even without a version: of its plugin, or of all that it holds, if readable."""
    groups: tuple["Entry", ...] = ()

    @property
    def configured(self) -> Configured[Any]:
        assert self.component is not None
        return Configured(self.component, self.options)

    @property
    def listed(self) -> tuple[Configured[Any], ...]:
        """The components of a list."""
        return (*([self.configured] if self.component else []), *(self.then.listed if self.then else ()))

    @property
    def probes(self) -> bool:
        """Whether an attack tries its updates on the real defence."""
        return any(chain.update and Input.DEFENCE in chain.update.needs for chain in self.chains)

    @property
    def chains(self) -> tuple[AttackChain, ...]:
        """An attack as the engine takes it: one chain for each group of attackers."""
        if not self.component:
            return tuple(chain for group in self.groups for chain in group.chains)
        on_updates = isinstance(self.component, Attack)
        data, *rest = (self.after.configured if self.after else None, self.configured) if on_updates else self.listed
        update = rest.pop() if rest and rest[-1] and isinstance(rest[-1].component, Attack) else None
        return (AttackChain(data, tuple(filter(None, rest)), update, not on_updates),)


class Resolver:
    """Finds one study's components: in its plugins, among those defined in this process, or built in."""

    def __init__(self, base: Path, plugins: Sequence[Plugin] = (), version: str | None = None) -> None:
        self.base = base
        self.version = version
        self._digests: dict[Component, str] = {}
        first: dict[tuple[str, ...], Plugin] = {}
        for plugin in {plugin.digest: plugin for plugin in plugins}.values():
            for component, file in plugin.origins.items():  # two plugins may import one file
                if first.setdefault((file, component.kind, component.name), plugin) is plugin:
                    self._digests[component] = plugin.digest
        self.provided = list(self._digests)
        self._fingerprints: dict[int, tuple[object, Fingerprint]] = {}
        self._namesakes: dict[str, dict[str, int]] = {}
        self._run = uuid.uuid4().hex
        self._live: dict[tuple[str, int], tuple[object, Component]] = {}
        self._entries: dict[tuple[str, str], Entry] = {}
        for kind in {component.kind for component in self.provided}:
            names = [component.name for component in self.provided if component.kind == kind]
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"plugins: the {kind} '{twice[0]}' is defined twice. Rename one.")

    def base_of(self, text: str | Path) -> Path:
        """The folder that a relative path starts from."""
        return Path.cwd() if isinstance(text, Typed) and os.path.exists(text) else self.base

    def path(self, text: str | Path) -> Path:
        return Path(os.path.abspath(self.base_of(text) / os.path.expanduser(text)))

    def find(self, key: str, source: object) -> tuple[str, Component | None]:
        """The canonical name and the component. `none` has no component, and `oracle` has FedAvg."""
        registry, classes = KINDS[key]
        if isinstance(source, str):
            if (name := plain_name(source)) in _SPECIAL.get(key, ()):
                return name, aggregators.fedavg if name == ORACLE else None
            provided = [component for component in self.provided if isinstance(component, classes)]
            component = registry.find(source, provided, _SPECIAL.get(key, ()))
        elif isinstance(source, Component):
            if source.kind != registry.kind:
                raise InputError(f"{source} is not a {registry.kind}.")
            component = source
        elif callable(source):
            if (key, id(source)) not in self._live:
                made = as_model(source) if key == "model" else classes[0].around(source, describe(source))
                self._live[key, id(source)] = source, made
            component = self._live[key, id(source)][1]
        else:
            raise InputError(f"expected the name of a {registry.kind}, not {source!r}.")
        return component.name, component

    def keys(self, key: str, source: object) -> set[str]:
        """The keys that an entry of this component may have."""
        name, component = self.find(key, source)
        known = {"name", "label", *(component.options if component else ())}
        if isinstance(component, Rule) and (Input.F in component.needs or component.requires):
            known.add("f")
        if component and not _is_builtin(key, component):
            known.add("version")
        if isinstance(component, DataAttack) or (component and key in LISTS):
            known.add("then")
        known |= {"of"} if name == GROUPS and not component else set()
        return known | {"aggregator": {"pre"}, "partition": {"feature_shift"}}.get(key, set())

    def resolve(self, key: str, value: object) -> Entry:
        text = to_json(value)
        if text is None:
            return self._resolve(key, value)
        if (key, text) not in self._entries:
            self._entries[key, text] = self._resolve(key, value)
        return self._entries[key, text]

    def _resolve(self, key: str, value: object) -> Entry:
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
        version = text_or_none("version", extras.get("version"))
        versions = [str(given) for given in (version, component and component.version) if given is not None]
        options, described, identity = self._options(component, given, versions) if component else ({}, {}, {})
        for option in (option for option in _SHARED_OPTIONS if extras.get(option.name) is not None):
            described[option.name] = value = option.parse(unquoted(extras[option.name]))
            if value != option.default:
                options[option.name] = identity[option.name] = value
        described, identity = (
            {"name": shown, **described},
            {"name": (component and component.stored_as) or name, "options": identity},
        )
        live, digest = Live(), None
        if component:
            code, live = self._code(key, component, versions)
            identity |= code
            described |= {"version": version} if version else {}
            if not _is_builtin(key, component):
                digest = self._digests.get(component) or self._fingerprint(component).digest or None
                hidden = [mark for option, mark in identity["options"].items() if mark != described[option]]
                component = self._as_it_stands(component, hidden)
        with under("pre"):
            steps = extras.get("pre") or []
            pre = tuple(self.resolve("pre", step) for step in (steps if isinstance(steps, list | tuple) else [steps]))
        with under("then"):
            follow = functools.partial(self.resolve, key) if key in LISTS else self._then
            then = follow(extras["then"]) if extras.get("then") else None
        if pre:
            described["pre"], identity["pre"] = [step.described for step in pre], [step.identity for step in pre]
        if then:
            described["then"], identity["then"] = then.described, then.identity
        groups = self._groups(extras.get("of")) if name == GROUPS and not component else ()
        if groups:
            described["of"], identity["of"] = [g.described for g in groups], [g.identity for g in groups]
        after, fitted_on = None, []
        if isinstance(component, Attack) and component.after:
            after = self.resolve("attack", component.after)
            identity["after"] = after.identity
        if isinstance(component, Aggregator) and component.prepare and component.prepare.option not in options:
            with under("fit.attacks"):
                named = component.prepare.attacks(Configured(component, options).value)
                fitted_on = [self.resolve("attack", attack) for attack in named]
            identity["fitted_on"] = [attack.identity for attack in fitted_on]
        label = text_or_none("label", extras.get("label"))
        return Entry(
            shown,
            component,
            options,
            described,
            identity,
            label,
            pre,
            then,
            after,
            tuple(fitted_on),
            live,
            digest,
            groups,
        )

    def _groups(self, value: object) -> tuple[Entry, ...]:
        if not isinstance(value, list | tuple) or len(value) < 2:
            raise InputError("groups needs two attacks or more, as in {name: groups, of: [badnets, ipm]}.")
        with under("of"):
            groups = tuple(self.resolve("attack", attack) for attack in value)
            if not all(group.component for group in groups):
                raise InputError("each entry is one group's attack, so none of them can be `none` or `groups`.")
            if sum(bool(chain.data and chain.data.component.withhold) for g in groups for chain in g.chains) > 1:
                raise InputError("only one group's attack can withhold examples from the clients. Remove the others.")
        return groups

    def _then(self, value: object) -> Entry:
        """What follows a data attack: ways of training, and at most one attack on updates. A list is a chain."""
        first, *rest = value if isinstance(value, list | tuple) else [value]
        entry = self.resolve("attack", first)
        if isinstance(entry.component, Attack):
            if rest:
                raise InputError(f"'{entry.name}' changes the trained updates, so it must come last.")
            return entry
        if not (isinstance(entry.component, DataAttack) and entry.component.trains and not entry.component.init):
            ways = ", ".join(sorted(a.name for a in ATTACKS if isinstance(a, DataAttack) and a.trains and not a.init))
            raise InputError(
                f"'{entry.name}' is not an attack on updates or a way of training ({ways}), which is what may follow a "
                "data attack."
            )
        for option in entry.options.keys() - entry.component.training_options:
            raise InputError(f"only the way of training is taken from '{entry.name}', so set {option} on the attack.")
        return self.resolve("attack", as_mapping("attack", first) | {"then": rest}) if rest else entry

    def _options(self, component: Component, given: Plain, versions: list[str]) -> tuple[Plain, Plain, Plain]:
        """The options that differ from their defaults, all of them as plain data, and what is hashed of them."""
        changed, identity = {}, {}
        described: Plain = {}
        for key, value in _parsed(component, given).items():
            option = component.options[key]
            if isinstance(component, Model) and key in component.locations and key in given and value:
                value = str(folder) if (folder := self.path(given[key])).is_dir() else value
            if key in given and to_json(given[key]) is None:
                changed[key], identity[key] = value, self._identify(value, versions, f"{component}, option {key},")
                described[key] = describe(value) + self.number(describe(value), identity[key])
                continue
            has_files = any(isinstance(x, Path) if key in given else _is_file(x) for x in jax.tree.leaves(value))
            if has_files and key in given:
                with under(f"{component}, option {key}"):
                    value = jax.tree.map(self._file, given[key] if isinstance(value, Path) else value, value)
            described[key] = option.dump(value)
            if key in given and described[key] != option.dump(option.default):
                changed[key], identity[key] = value, described[key]
            if has_files:
                identity[key] = option.dump(jax.tree.map(lambda x: sha256(x) if _is_file(x) else x, value))
        return changed, described, identity

    def _file(self, written: str | Path, parsed: object) -> object:
        if not isinstance(parsed, Path):
            return parsed
        if not self.path(written).is_file():
            raise InputError(f"the file {self.path(written)} does not exist.")
        return self.path(written)

    def _code(self, key: str, component: Component, versions: list[str]) -> tuple[Plain, Live]:
        """What identifies a component's code, in a cell's name and in labels."""
        code: Plain = {"revision": component.revision}
        if _is_builtin(key, component):
            return code, Live()
        if component in self._digests:
            code |= {"source": self._digests[component], "version": versions}
            return code, Live(self.number(component.name, code))
        code |= self._identify(component, versions, str(component))
        return code, Live(self.number(component.name, code), self._fingerprint(component).traits)

    def _as_it_stands(self, component: Component, hidden: list[object]) -> Component:
        """The component to run. `hidden` identifies its options' files and live values, which tracing reads once."""
        if component not in self._digests:
            found = self._fingerprint(component)
            hidden = [*hidden, self._run if found.opaque else found.digest]
        return _compiled_apart(component, fingerprint(hidden)) if hidden else component

    def _fingerprint(self, value: object) -> Fingerprint:
        if id(value) not in self._fingerprints:
            self._fingerprints[id(value)] = value, Fingerprint(value)
        return self._fingerprints[id(value)][1]

    def _identify(self, value: object, versions: list[str], owner: str) -> Plain:
        """A live object's fingerprint, or a name that no later run has if it has no version or cannot be read."""
        if isinstance(value, Indices):
            return {"content": value.digest}
        versions = [*versions, self.version] if self.version else versions
        found = self._fingerprint(value)
        if not versions:
            return {"unversioned": f"{self._run}-{id(value)}"}
        if found.opaque:
            warnings.warn(
                f"The {owner} holds {found.opaque}, which fljax cannot compare between runs, so its cells are trained "
                "again in each run.",
                stacklevel=2,
            )
            return {"opaque": f"{self._run}-{id(value)}"}
        return {"version": versions, "fingerprint": found.digest}

    def number(self, name: str, identity: object) -> str:
        """What to put after a name, so that different things of that name read differently."""
        known = self._namesakes.setdefault(name, {})
        number = known.setdefault(fingerprint(identity), len(known) + 1)
        return f" #{number}" if number > 1 else ""


def _is_file(value: object) -> TypeGuard[Path]:
    return isinstance(value, Path) and value.is_file()


def _is_builtin(key: str, component: Component) -> bool:
    """`Component.builtin` goes by the module's name, which `functools.wraps` hands on to a user's function."""
    return component in KINDS[key][0] and not is_own(component.fn)
