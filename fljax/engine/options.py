"""A cell's float options, which are data: cells that differ only in them share their compiled programs."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
from jax.typing import ArrayLike

from fljax.engine.local.program import Rates
from fljax.engine.settings import AttackChain, Settings
from fljax.inputs import Input
from fljax.registry import Component, Configured

Options = dict[str, ArrayLike]
"""Float options by their dotted keys in a study file."""
SERVER_LR = "server.lr"
PLAIN = (*(f"clients.{name}" for name in Rates._fields), SERVER_LR, "attackers.lr", "privacy.clip", "privacy.noise")
"""The float settings that belong to no component."""


def map_components(fn: Callable[[str, Configured], Configured], settings: Settings) -> Settings:
    """The settings, with `fn(key, component)` in place of each component that runs on the device."""

    def listed(key: str, parts: tuple[Configured, ...]) -> tuple[Configured, ...]:
        return tuple(fn(key + ".then" * number, part) for number, part in enumerate(parts))

    def chained(group: int, attack: AttackChain) -> AttackChain:
        key = "attack" if len(settings.attacks) == 1 else f"attack.of.{group}"
        keys = [key + ".then" * number for number in range(len(attack.training) + 2)]
        data, *training, update = keys if attack.names_data else (f"{key}.after", key)
        parts = attack.data and fn(data, attack.data), tuple(map(fn, training, attack.training))
        return AttackChain(*parts, attack.update and fn(update, attack.update), attack.names_data)

    clients, server, defence = settings.clients, settings.server, settings.defence
    pre = tuple(fn(f"aggregator.pre.{number}", step) for number, step in enumerate(defence.pre))
    local = {"algorithm": fn("clients.algorithm", clients.algorithm), "send": listed("clients.send", clients.send)}
    changes = {
        "clients": clients.model_copy(update=local),
        "server": server.model_copy(update={"optimizer": fn("server.optimizer", server.optimizer)}),
        "defence": replace(defence, rule=fn("aggregator", defence.rule), pre=pre),
        "attacks": tuple(itertools.starmap(chained, enumerate(settings.attacks))),
    }
    return settings.model_copy(update=changes)


def components(settings: Settings) -> dict[str, Configured[Component]]:
    """Each component that runs on the device, by its key."""
    found: dict[str, Configured[Component]] = {}
    map_components(found.setdefault, settings)
    return found


def float_options(settings: Settings) -> tuple[Options, list[str]]:
    """Every option that could be data, and the keys of those that a user's function reads."""
    plain = {key: getattr(getattr(settings, key.partition(".")[0]), key.partition(".")[2]) for key in PLAIN}
    plain |= {SERVER_LR: settings.server_lr}
    private = settings.privacy.level != "none"
    plain |= {"privacy.noise": settings.privacy.noise or 0.0} if private else {"privacy.clip": None}
    options = {key: value for key, value in plain.items() if value is not None}
    theirs = (attack.update for attack in settings.attacks if attack.update and not attack.update.component.builtin)
    users = [SERVER_LR] if any(Input.SERVER_LR in attack.needs for attack in theirs) else []
    for key, part in components(settings).items():
        its_options = {f"{key}.{name}": value for name, value in part.float_options().items()}
        options |= its_options
        users += () if part.component.builtin else its_options
    return {key: np.float32(value) if isinstance(value, float) else value for key, value in options.items()}, users


def _under(key: str, options: Collection[str]) -> list[str]:
    return [name for parent, _, name in (option.rpartition(".") for option in sorted(options)) if parent == key]


def _with_plain(settings: Settings, values: dict[str, ArrayLike | None]) -> Settings:
    for key in values.keys() & PLAIN:
        section, _, name = key.partition(".")
        settings = settings.model_copy(
            update={section: getattr(settings, section).model_copy(update={name: values[key]})}
        )
    return settings


def structure(settings: Settings, options: Collection[str]) -> Settings:
    """The settings without the seed and the values of these options, so that cells that differ only there are equal."""
    bare = map_components(lambda key, part: part.without(_under(key, options)), settings)
    return _with_plain(bare, dict.fromkeys(options)).model_copy(update={"seed": 0})


def with_options(settings: Settings, options: Options) -> Settings:
    """The inverse of `structure`, with values that may be traced."""

    def traced(key: str, part: Configured) -> Configured:
        return part.with_traced({name: options[f"{key}.{name}"] for name in _under(key, options)})

    return _with_plain(map_components(traced, settings), dict(options))
