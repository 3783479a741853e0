"""Every function of the API reference says what each of its arguments means."""

import inspect
import re
from typing import Any

import pytest

import fljax
from fljax.inputs import TABLE, Input
from fljax.registry import Component
from fljax.results.predictor import Predictor


def public(module):
    """A module's `__all__`, or else what it defines."""
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return {name: getattr(module, name) for name in getattr(module, "__all__", own) if not name.startswith("_")}


def functions(path, value):
    """The callables behind a public name, each with the names that it must describe."""
    if inspect.ismodule(value):
        for name, member in public(value).items():
            yield from functions(f"{path}.{name}", member)
    elif isinstance(value, Component):  # the table of inputs describes the rest
        yield path, value.fn, list(value.options)
    elif inspect.isclass(value):
        if value not in (fljax.InputError, fljax.Federation, Any):  # none of these is made by a user
            yield path, value, list(inspect.signature(value).parameters)
        for name, member in vars(value).items():
            if not name.startswith("_") or name == "__call__":
                yield from functions(f"{path}.{name}", getattr(member, "__func__", member))
    elif (
        callable(value)
        and getattr(value, "__name__", "") != "<lambda>"
        and getattr(value, "__module__", "").startswith("fljax")
    ):
        yield path, value, [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]


FUNCTIONS = [*functions("fljax", fljax), *functions("Predictor", Predictor)]


def test_every_argument_is_described():
    assert len(FUNCTIONS) > 120
    missing = [
        f"{path}({name})"
        for path, function, names in FUNCTIONS
        for name in names
        if not re.search(rf"^ +(\w+, )*\*{{0,2}}{name}(, \w+)*: \S", inspect.getdoc(function) or "", re.MULTILINE)
    ]
    assert missing == []


@pytest.mark.parametrize("name", Input)
def test_every_input_has_a_row(name):
    assert TABLE[name].meaning and TABLE[name].takers
