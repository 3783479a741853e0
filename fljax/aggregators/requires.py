"""A rule's condition on n, f and its options."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from fljax.errors import InputError
from fljax.registry import call_by_name

Condition: TypeAlias = str | Callable[..., bool]
"""An inequality such as `"n >= 2f + 3"`, or a predicate over n, f and options whose docstring states it."""
Requires: TypeAlias = Condition | Sequence[Condition]


class TooManyAttackers(InputError):
    """A rule is not defined for this f among n clients."""


def _names(condition: Condition) -> list[str]:
    if callable(condition):
        return list(inspect.signature(condition).parameters)
    return re.findall(r"[A-Za-z_]\w*", condition)


def _holds(condition: Condition, values: Mapping[str, object]) -> bool:
    if callable(condition):
        return bool(call_by_name(condition, values))
    if any(values.get(name, 0) is None for name in _names(condition)):
        return True  # it speaks of an option that is not set
    expression = re.sub(r"\b(\d+)(?=[nf]\b)", r"\1*", condition).replace("≥", ">=").replace("≤", "<=")
    return bool(eval(expression, {}, dict(values)))  # the text is part of the rule's own source code


def _describe(condition: Condition) -> str:
    if isinstance(condition, str):
        return condition
    if doc := inspect.getdoc(condition):
        return doc.partition("\n")[0].rstrip(".")
    try:
        module = ast.parse("".join(inspect.findsource(condition)[0]))
    except (OSError, TypeError, SyntaxError):
        return "its `requires` condition"
    for node in ast.walk(module):
        if isinstance(node, ast.Lambda) and node.lineno == condition.__code__.co_firstlineno:
            return ast.unparse(node.body)
    return f"{condition.__name__}(n, f)"


def conditions(requires: Requires) -> tuple[Condition, ...]:
    return (requires,) if isinstance(requires, str) or callable(requires) else tuple(requires)


def describe(requires: Requires) -> str:
    """The conditions in words."""
    return " and ".join(map(_describe, conditions(requires)))


def enforce(owner: str, requires: Requires, n: int, f: int | None, options: Mapping[str, object]) -> None:
    """Raise an `InputError` that gives the broken inequality and the largest legal f."""
    values = {"rounds": None, **options, "n": n, "f": f}
    for condition in conditions(requires):
        if _holds(condition, values):
            continue
        shown = dict.fromkeys(["n", *_names(condition)])
        here = ", ".join(f"{name} = {values[name]}" for name in shown if values.get(name) is not None)
        legal = [k for k in range(n + 1) if all(_holds(c, {**values, "f": k}) for c in conditions(requires))]
        remedy = f"The largest legal f is {legal[-1]}." if legal else "No f is legal here."
        problem = f"{owner} requires {_describe(condition)}, but {here}."
        raise TooManyAttackers(f"{problem} {remedy}") if "f" in shown else InputError(problem)
