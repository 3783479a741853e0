"""RobustFL-Bench's configuration files, as studies with that program's meanings."""

import difflib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fljax.errors import InputError, suggest
from fljax.study.flat import Plain, flatten
from fljax.study.validation import unquoted

_NO_EFFECT = ("device", "output.", "benchmark_meta.", "data_loader.", "evaluation.batch_size", "experiment_name")
_ATTACK_OPTIONS: dict[str, Plain] = {
    "none": {},
    "sign_flip": {"scale": 3.0},
    "gaussian": {"std": 0.5},
    "badnets": {"poison_fraction": 0.3, "target_label": 0, "trigger_size": 4, "patch_value": 1.0},
}
_PARETO = ("temperature", "reliability_momentum", "trust_penalty", "fairness_strength", "entropy_reg", "pareto_bonus")
_OBJECTIVES = ("accuracy", "calibration", "fairness", "robustness")
_PARTITION_OPTIONS = {
    "dirichlet": ("alpha", "partition.dirichlet_alpha"),
    "pathological": ("classes_per_client", "partition.pathological_classes_per_client"),
}
_CONDITIONAL = [
    *(f"attack.{option}" for options in _ATTACK_OPTIONS.values() for option in options),
    *(f"fedpareto.{option}" for option in _PARETO),
    *(f"fedpareto.objective_weights.{objective}" for objective in _OBJECTIVES),
    *(key for _, key in _PARTITION_OPTIONS.values()),
    "method.trim_ratio",
]
"""Keys that only some methods, attacks or partitions read."""
_REQUIRED = object()


def recognises(settings: Mapping[str, object]) -> bool:
    return "federated" in settings and ("method" in settings or "experiment_name" in settings)


class _Keys:
    """The file's dotted keys, and which of them have been used."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self.values = flatten(settings)
        self.asked: set[str] = set()

    def get(self, key: str, kind: type, default: object = _REQUIRED) -> Any:
        self.asked.add(key)
        value = unquoted(self.values.get(key)) if kind in (int, float) else self.values.get(key)
        if value is None and default is _REQUIRED:
            near = difflib.get_close_matches(key, self.values.keys() - self.asked, n=1)
            found = f" Is '{near[0]}' misspelt?" if near else ""
            raise InputError(f"{key} is missing from this RobustFL-Bench configuration.{found}")
        if value is not None and (type(value) is not kind and (kind, type(value)) != (float, int)):
            raise InputError(f"{key}: should be of type {kind.__name__}, not {value!r}.")
        return default if value is None else value

    def choose(self, key: str, known: list[str]) -> str:
        name = self.get(key, str).lower()
        if name not in known:
            raise InputError(f"{key}: RobustFL-Bench has no '{name}'. {suggest(name, known)}")
        return name


def _dataset(keys: _Keys) -> Plain:
    if not keys.get("dataset.normalize", bool, True):
        raise InputError("dataset.normalize: fljax always normalises by the training set's statistics. Set it to true.")
    name, augment = keys.get("dataset.name", str), keys.get("dataset.augment", bool, False)
    flipped = name.lower() in ("cifar10", "cifar100", "svhn")
    if augment and not flipped:
        warnings.warn(f"RobustFL-Bench rotates {name} to augment it; fljax shifts it instead.", stacklevel=2)
    root = keys.get("dataset.root", str, None)
    return {
        "name": name,
        "augment": "crop_flip" if augment and flipped else augment,
        "image_size": keys.get("dataset.image_size", int, None),
        "root": root if root and Path(root).is_dir() else None,  # that program would create it, and download into it
    }


def _aggregator(keys: _Keys, bins: int) -> Plain:
    name = keys.choose("method.name", ["fedavg", "coord_median", "trimmed_mean", "krum", "fltrust", "fedpareto"])
    if name == "coord_median":
        return {"name": "median", "lower": True}
    if name == "trimmed_mean":
        return {"name": name, "trim_ratio": keys.get("method.trim_ratio", float, 0.2)}
    if name == "fltrust":
        return {"name": name, "fallback": "uniform"}
    if name == "fedpareto":
        weights = {part: keys.get(f"fedpareto.objective_weights.{part}", float) for part in _OBJECTIVES}
        options = {option: keys.get(f"fedpareto.{option}", float) for option in _PARETO}
        return {"name": name, "objective_weights": weights, "ece_bins": bins, **options}
    return {"name": name}


def _attack(keys: _Keys, attackers: int) -> Plain:
    name = keys.choose("attack.name", list(_ATTACK_OPTIONS))
    options = {key: keys.get(f"attack.{key}", type(default), default) for key, default in _ATTACK_OPTIONS[name].items()}
    if name != "none" and not attackers:
        raise InputError(f"attack.malicious_fraction: {name} has no attacker. Raise it, or set attack.name to none.")
    return {"name": name, **options, **({"space": "normalized"} if name == "badnets" else {})}


def convert(settings: Mapping[str, object]) -> Plain:
    """The study that a configuration describes. A warning lists the keys that have no effect."""
    keys = _Keys(settings)
    total, n = keys.get("partition.num_clients", int), keys.get("federated.clients_per_round", int)
    fraction, bins = keys.get("attack.malicious_fraction", float, 0.0), keys.get("evaluation.ece_bins", int)
    if not 0 <= fraction < 1:
        raise InputError(f"attack.malicious_fraction: should be from 0 to below 1, not {fraction}.")
    partition = keys.choose("partition.type", list(_PARTITION_OPTIONS))
    option, key = _PARTITION_OPTIONS[partition]
    anchor = keys.get("anchor.size", int)
    study = {
        "seed": keys.get("seed", int),
        "dataset": _dataset(keys),
        "model": keys.get("model.name", str),
        "aggregator": _aggregator(keys, bins),
        "attack": _attack(keys, round(fraction * total)),
        "rounds": keys.get("federated.rounds", int),
        "partition": {"name": partition, option: keys.get(key, float)},
        "clients": {
            "total": total,
            "per_round": n,
            "epochs": keys.get("federated.local_epochs", int),
            "batch_size": keys.get("federated.batch_size", int),
            "last_batch": "short",
            **{name: keys.get(f"federated.{name}", float) for name in ("lr", "momentum", "weight_decay")},
        },
        "attackers": {"count": round(fraction * total), "sampling": "random"},
        "server": {
            "f": max(min(round(fraction * n), n - 3), 0),
            "anchor_size": anchor,
            "root_size": min(anchor, 256),
            "root_batch_size": keys.get("anchor.batch_size", int),
            "root_epochs": keys.get("anchor.server_root_epochs", int, 1),
            "buffers": "joint",
        },
        "eval": {"every": 1, "ece_bins": bins},
    }
    unused = [key for key in keys.values if key not in keys.asked]
    for key in unused:
        if key not in _CONDITIONAL and not key.startswith(_NO_EFFECT):
            raise InputError(f"unknown key '{key}'. {suggest(key, [*keys.asked, *_CONDITIONAL])}")
    whole = {key.partition(".")[0] for key in unused} - {key.partition(".")[0] for key in keys.asked}
    shown = dict.fromkeys(section if (section := key.partition(".")[0]) in whole else key for key in unused)
    no_effect = f" These keys have no effect: {', '.join(shown)}." if shown else ""
    warnings.warn(
        f"This is a RobustFL-Bench configuration, read with that program's meanings.{no_effect}", stacklevel=2
    )
    return study
