"""Turning pydantic's errors into one sentence about one key."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fljax.errors import InputError, suggest

M = TypeVar("M", bound=BaseModel)


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> list[str]:
    """Every key of a schema, those of its sections included."""
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += dotted_keys(field.annotation, f"{prefix}{name}.")
    return keys


def unknown_key(key: str, known: list[str]) -> InputError:
    """The error for a dotted key, offering the nearest key in its section or else the same key in another."""
    section, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    elsewhere = [f"'{other}'" for other in known if other.rpartition(".")[2] == name]
    hint = f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggest(name, siblings)
    return InputError(f"unknown key '{key}'. {hint if siblings or elsewhere else suggest(key, known)}")


def validate(schema: type[M], values: Any, other_keys: tuple[str, ...] = ()) -> M:
    """`values` as the schema's model. `other_keys` are handled elsewhere, but may be what a misspelt key meant."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    known, path = [*dotted_keys(schema), *other_keys], [str(part) for part in problem["loc"]]
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        raise unknown_key(".".join(path), known)
    while path and ".".join(path) not in known:  # pydantic also names the member of a union
        path.pop()
    key, value = ".".join(path), problem["input"]
    if problem["type"] == "value_error":
        message = problem["msg"].removeprefix("Value error, ") + "."
    elif problem["type"] == "model_type":
        message = f"must hold settings as `key: value`, not {value!r}."
    elif isinstance(value, list):
        message = f"takes one value, not a list. To compare several, list them under `matrix: {key}:`."
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, not {value!r}."
    raise InputError(f"{key}: {message}" if key else message)
