"""Settings that differ from rule to rule within one table: those in a rule's entry, and those that are tuned."""

from collections.abc import Collection, Mapping

from fljax.errors import InputError
from fljax.study.entries import Resolver
from fljax.study.flat import Plain
from fljax.study.matrix.paths import KEYS, check_training, dotted, lookup, owner

_UNSET = object()


def candidates(tune: object, axes: Collection[str]) -> tuple[Plain, Plain]:
    """The key `tune` by dotted path, and apart from it what stands `under`. `by` is left out."""
    if not isinstance(tune, Mapping | None):
        raise InputError("must map settings to lists of candidates, as in `clients.lr: [0.01, 0.1]`.")
    found = dotted(tune or {})
    trials = found.pop("under", {})
    if found.pop("by", None) and not found:
        raise InputError("by: there is nothing to tune. Add candidates, as in `clients.lr: [0.01, 0.1]`.")
    if not isinstance(trials, Mapping) or trials.keys() - {"attack", "seed"}:
        raise InputError(f"under: takes `attack` and `seed`, as in {{attack: [none, ipm], seed: 0}}, not {trials!r}.")
    if trials and not found:
        raise InputError("under: there is nothing to tune. Add candidates, as in `clients.lr: [0.01, 0.1]`.")
    for path in found:
        if owner(path) != "aggregator":
            check_training(path)
        if path.endswith((".name", ".label")):
            raise InputError(f"{path} cannot be tuned. Tune an option, or a component such as server.optimizer.")
        if path in axes:
            raise InputError(f"{path} is an axis of the matrix too. Remove it from one.")
    return found, dict(trials)


def split(resolver: Resolver, entry: object) -> tuple[object, Plain]:
    """An aggregator's entry without its settings of training, and those by dotted path."""
    if not isinstance(entry, Mapping) or "name" not in entry:
        return entry, {}
    options = resolver.keys("aggregator", entry["name"])
    heads = {key: str(key).partition(".")[0] for key in entry}
    moved = [key for key, head in heads.items() if head not in options and head in KEYS]
    own = dotted({key: entry[key] for key in moved})
    for path in own:
        check_training(path)
    return {key: value for key, value in entry.items() if key not in moved}, own


def stated_options(entry: object, tuned: Collection[str]) -> Plain:
    """The tuned options to which an aggregator's entry gives a value itself."""
    found = {path: lookup({"aggregator": entry}, path, _UNSET) for path in tuned}
    return {path: value for path, value in found.items() if value is not _UNSET}


def decides(own: Plain, path: str) -> bool:
    """Whether a rule's own settings hold a value for this path."""
    within = (lookup(value, path[len(key) + 1 :], _UNSET) for key, value in own.items() if path.startswith(f"{key}."))
    return path in own or any(value is not _UNSET for value in within)
