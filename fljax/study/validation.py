"""Turning pydantic's errors into one sentence about one key."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from fljax.errors import InputError, suggest

M = TypeVar("M", bound=BaseModel)
_NUMBER: TypeAdapter[int | float] = TypeAdapter(Annotated[int | FiniteFloat, Field(union_mode="left_to_right")])


def unquoted(value: object) -> object:
    """The value with each text that spells a number, such as `"20"` or `"5e-4"`, as that number."""
    if isinstance(value, Mapping):
        return {key: unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(unquoted, value))
    with contextlib.suppress(ValidationError):
        return _NUMBER.validate_python(value) if isinstance(value, str) else value
    return value


def _with_number(values: object, path: Sequence[int | str]) -> object:
    """The values with the one at this path unquoted. The path may go on to name a member of a union."""
    if isinstance(values, Mapping) and path:
        return {**values, path[0]: _with_number(values[path[0]], path[1:])}
    return unquoted(values)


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


def validate(schema: type[M], values: object, other_keys: tuple[str, ...] = ()) -> M:
    """`values` as the schema's model. `other_keys` are handled elsewhere, but may be what a misspelt key meant."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    for problem in problems:
        text = problem["input"]
        if problem["type"] in ("int_type", "float_type") and isinstance(text, str) and unquoted(text) != text:
            return validate(schema, _with_number(values, problem["loc"]), other_keys)
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    known, path = [*dotted_keys(schema), *other_keys], [str(part) for part in problem["loc"]]
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        raise unknown_key(".".join(path), known)
    while path and ".".join(path) not in known:  # pydantic also names the member of a union
        path.pop()
    key, value = ".".join(path), problem["input"]
    if problem["type"] == "value_error":
        message = problem["msg"].removeprefix("Value error, ")
        message += "" if message.endswith((".", "?")) else "."
    elif problem["type"] == "model_type":
        message = f"must hold settings as `key: value`, not {value!r}."
    elif isinstance(value, list):
        message = f"takes one value, not a list. To compare several, list them under `matrix: {key}:`."
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, not {value!r}."
    raise InputError(f"{key}: {message}" if key else message)
