"""The exceptions for bad input and for damaged files, and help with misspelt names."""

import difflib
import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it alone and exits with 2."""


class Damaged(Exception):
    """A stored file is not as it was written. The message names the file and what is wrong."""


def plain_name(name: str) -> str:
    """A name without case or punctuation, so that `CIFAR-10` finds `cifar10` and `sign-flip` finds `sign_flip`."""
    return re.sub(r"[\s_-]", "", name.lower())


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = {plain_name(candidate): candidate for candidate in known}
    nearest = difflib.get_close_matches(plain_name(str(name)), names, n=1)
    if nearest:
        return f"Did you mean '{names[nearest[0]]}'?"
    return f"Choose from: {', '.join(sorted(names.values()))}." if names else "There are none."


def optional(module: str, extra: str) -> ModuleType:
    """A library that comes with one of fljax's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}, which is not installed. Install the extra fljax[{extra}]."
        ) from None
