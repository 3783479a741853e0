"""A study's keys, and reading and setting nested settings by dotted path."""

from collections.abc import Mapping
from typing import Any, cast

from pydantic import BaseModel

from fljax.engine.settings import Protocol
from fljax.errors import InputError
from fljax.study.entries import DEFAULT_NAMES
from fljax.study.flat import Plain
from fljax.study.validation import dotted_keys, unknown_key

SECTIONS = ("clients", "attackers", "server", "privacy", "eval", "execution")
START = "start_from"
KEYS = list(dict.fromkeys([*DEFAULT_NAMES, *dotted_keys(Protocol), START]))
STUDY_KEYS = ("matrix", "tune", "exclude", "plugins", "execution", "name", "version")
"""Keys of the whole study, not of a cell."""


def owner(path: str) -> str | None:
    """The component key of which this path names an option."""
    return next((key for key in DEFAULT_NAMES if path.startswith(f"{key}.")), None)


def lookup(settings: object, path: str, default: object = None) -> Any:
    for part in path.split("."):
        if not isinstance(settings, Mapping) or part not in settings:
            return default
        settings = settings[part]
    return settings


def with_value(settings: object, path: str, value: object, above: str = "") -> Plain:
    """A copy of nested settings with one value set."""
    if not isinstance(settings, Mapping | None):
        raise InputError(f"{above.rstrip('.')}: must hold settings as `key: value`, not {settings!r}.")
    first, _, rest = path.partition(".")
    inner = with_value((settings or {}).get(first), rest, value, f"{above}{first}.") if rest else value
    return {**(settings or {}), first: inner}


def dotted(values: Mapping[str, object]) -> Plain:
    """Settings with their sections, and their components that lack a name, spread into dotted keys."""
    flat: Plain = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and (key in SECTIONS or (key in DEFAULT_NAMES and "name" not in value)):
            flat |= dotted({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[str(key)] = value
    return flat


def check_path(path: str) -> None:
    if path not in KEYS and not owner(path) and not path.startswith(f"{START}."):
        raise unknown_key(path, [*KEYS, *STUDY_KEYS])


def check_training(path: str) -> None:
    """Refuse what is not a setting of how clients and the server train."""
    check_path(path)
    if not path.startswith(("clients.", "server.")):
        raise InputError(f"{path} is not a setting of training. Those are under `clients` and `server`.")
    if path in ("clients.total", "clients.holdout", "server.root_size", "server.anchor_size"):
        raise InputError(f"{path} decides who holds which examples, and so is set for the whole study.")


def default(path: str) -> object:
    if path in DEFAULT_NAMES or path.startswith(START):
        return DEFAULT_NAMES.get(path)
    *sections, name = path.split(".")
    schema: type[BaseModel] = Protocol
    for section in sections:
        schema = cast(type[BaseModel], schema.model_fields[section].annotation)
    return schema.model_fields[name].default
