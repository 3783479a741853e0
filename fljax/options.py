"""Options of a component: keyword parameters whose values are validated from their annotations."""

import functools
import json
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError

from fljax.errors import InputError, suggest

__all__ = ["STATIC", "Count", "Decay", "Fraction", "Index", "NonNegative", "Positive"]

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]

STATIC = "static"
"""Marks a float option that decides a count or a shape, as in `Annotated[float, STATIC]`. A study never traces it."""


def _encode(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"{type(value).__name__} is not plain data")


def to_json(value: object) -> str | None:
    """JSON text for plain data; None for arrays, tracers and other live objects."""
    try:
        return json.dumps(value, default=_encode)
    except TypeError:
        return None


@dataclass(frozen=True, eq=False)
class Option:
    """One keyword parameter with a default."""

    name: str
    annotation: Any
    default: Any

    @property
    def static(self) -> bool:
        return STATIC in getattr(self.annotation, "__metadata__", ())

    @property
    def plain_float(self) -> bool:
        return getattr(self.annotation, "__origin__", self.annotation) is float

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        try:
            return TypeAdapter(self.annotation, config=ConfigDict(arbitrary_types_allowed=True, extra="forbid"))
        except PydanticUserError:  # models, dataclasses and typed dicts bring a configuration of their own
            return TypeAdapter(self.annotation)

    def parse(self, value: Any) -> Any:
        """The value in its annotated type. Live objects, such as traced floats, pass as they are."""
        text = to_json(value)
        if text is None:
            return value
        try:
            json.dumps(json.loads(text), allow_nan=False)
        except ValueError:
            raise InputError(f"{self.name}: must be a finite number, not {value!r}.") from None
        try:
            return self._adapter.validate_json(text, strict=True)
        except ValidationError as error:
            raise InputError(self._explain(error, value)) from None

    def dump(self, value: Any) -> Any:
        """A parsed value as plain data."""
        return self._adapter.dump_python(value, mode="json", warnings=False, fallback=repr)

    def _explain(self, error: ValidationError, value: Any) -> str:
        problems = error.errors()
        for problem in problems:
            if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                key = problem["loc"][-1]
                known = self.dump(self.default)
                return f"{self.name}: unknown key '{key}'. {suggest(key, known) if isinstance(known, dict) else ''}"
        problem = problems[0]
        inner = [str(part) for part in problem["loc"] if isinstance(value, dict) and part in value]
        message = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
        return f"{'.'.join([self.name, *inner])}: {message}, not {problem['input']!r}."
