"""The exceptions for bad input and for damaged files, and help with misspelt names."""

import difflib
import importlib
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from types import ModuleType

_LIBRARIES = ("purelib", "platlib", "stdlib")
_ON_HOST = ("sklearn", "scipy", "pandas", "torch")
_UNTRACEABLE = re.compile(r"Tracer|Concretization|NonConcreteBooleanIndex|JAX arrays are immutable|slice indices must")
_ELSEWHERE = {
    "dpsgd dpadam opacus": "privacy: {level: example, clip: 1, epsilon: 8}",
    "dp dpfedavg dpfl centraldp cdp userdp differentialprivacy": "privacy: {level: client, clip: 1, epsilon: 8}",
    "ldp localdp": "privacy: {level: local, clip: 1, epsilon: 8}",
    "topk compression compress sparsification errorfeedback": "clients: {send: [{name: top_k, error_feedback: true}]}",
    "randomk randk": "clients: {send: [random_k]}",
    "qsgd quantisation quantization": "clients: {send: [qsgd]}",
    "signsgd": "clients: {send: [sign]}, with aggregator: majority_vote",
    "fedbuff fedasync async staleness": "clients: {delay: {name: uniform, max: 4}}",
    "secagg secureaggregation": "aggregator: {name: median, pre: [bucketing]}, for secure sums in groups",
}
"""Methods that users look for by name, and the settings that give them."""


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
    for methods, setting in _ELSEWHERE.items():
        if plain_name(str(name)) in set(methods.split()) - names.keys():
            return f"Set {setting}."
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


def brief(error: BaseException) -> str:
    """An error in one line. That of a function on the host reaches us as the text of its traceback."""
    first, *rest = str(error).strip().splitlines() or [""]
    if first.endswith("(most recent call last):"):
        return next((line for line in rest if not line.startswith(" ")), first)
    return f"{type(error).__name__}: {first}"


def explain(error: BaseException) -> str:
    """How a user's function failed, and on which of its lines. It follows a subject, as in `my_rule fails in ...`."""
    libraries = tuple(path + os.sep for path in (os.path.dirname(__file__), *map(sysconfig.get_path, _LIBRARIES)))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    where = f" in {own[-1].name} ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    problem = f"fails{where}: {brief(error)}"
    if not untraceable(error):
        return problem
    return (
        f"{problem.rstrip('.')}. JAX cannot trace this. Write it with jax.numpy, or pass host=True to the decorator to "
        "be given NumPy arrays, with flat=True for one matrix."
    )


def untraceable(error: BaseException | None) -> bool:
    """Whether code needed the value of a traced array, though a library may have put that in its own words."""
    if error is None:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code.co_name == "on_host" for frame in frames):
        return False
    if any(frame.f_globals.get("__name__", "").partition(".")[0] in _ON_HOST for frame in frames):
        return True
    return bool(_UNTRACEABLE.search(f"{type(error).__name__} {error}")) or untraceable(error.__context__)
