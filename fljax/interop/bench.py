"""Reads the run folders of RobustFL-Bench (github.com/mazumdarsoumya/RobustFL-Bench)."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fljax.columns import DIAGNOSTICS, METRICS
from fljax.errors import InputError
from fljax.files import sha256
from fljax.interop.cell import ForeignCell
from fljax.interop.sheet import read_sheet, read_text
from fljax.study import yaml_file
from fljax.study.flat import ROUNDS_AXIS, flatten

CONFIG, SUMMARY, HISTORY = RUN_FILES = ("config_snapshot.yaml", "summary.json", "metrics_round.csv")
_LABELS = {"dataset": "dataset.name", "model": "model.name", "aggregator": "method.name", "attack": "attack.name"}
_RATES = {"accuracy": "test_accuracy", "ece": "test_ece", "worst_client_accuracy": "worst_client_accuracy"}
_SUCCESS = "attack_success_rate"
_NO_EFFECT = ("device", "experiment_name", "output", "benchmark_meta", "dataset.root", "evaluation.batch_size", "seed")
_RENAMED = {
    "partition.type": "partition.name",
    "partition.num_clients": "clients.total",
    "partition.dirichlet_alpha": "partition.alpha",
    "partition.pathological_classes_per_client": "partition.classes_per_client",
    "federated.rounds": ROUNDS_AXIS,
    "federated.clients_per_round": "clients.per_round",
    "federated.local_epochs": "clients.epochs",
    "attack.malicious_fraction": "attackers.fraction",
    "anchor.size": "server.anchor_size",
}
_SECTIONS = {"federated": "clients", "method": "aggregator", "fedpareto": "aggregator"}
# Settings, or whole sections, that a run has only when another setting has this value, and their defaults there.
_CONDITIONAL: dict[tuple[str, str], dict[str, Any]] = {
    ("partition.type", "dirichlet"): {"partition.dirichlet_alpha": None},
    ("partition.type", "pathological"): {"partition.pathological_classes_per_client": None},
    ("method.name", "fedpareto"): {"fedpareto": None},
    ("method.name", "trimmed_mean"): {"method.trim_ratio": 0.2},
    ("attack.name", "sign_flip"): {"attack.scale": 3},
    ("attack.name", "gaussian"): {"attack.std": 0.5},
    ("attack.name", "badnets"): {
        "attack.poison_fraction": 0.3,
        "attack.target_label": 0,
        "attack.trigger_size": 4,
        "attack.patch_value": 1,
    },
}
_YAML_1_1 = {"yes": True, "on": True, "no": False, "off": False}
# These rules have no weights; the entropy on record is that of uniform ones.
_WEIGHTLESS = ("coord_median", "trimmed_mean")


def read_runs(root: Path, success_rate: str | None) -> list[ForeignCell]:
    folders = sorted(Path(folder) for folder, _, names in os.walk(root) if set(names) & set(RUN_FILES))
    if not folders:
        raise InputError(f"{root} holds no run folder with a {CONFIG}. Give such a folder, or the path of a CSV file.")
    cells = [_read_run(folder, root, success_rate) for folder in folders]
    values: dict[str, set[Any]] = {}
    for name, value in (setting for cell in cells for setting in cell.axes.items()):
        values.setdefault(name, set()).add(value)
    seen: dict[tuple[Any, ...], Path] = {}
    for folder, cell in zip(folders, cells, strict=True):
        cell.axes = {name: value for name, value in cell.axes.items() if len(values[name]) > 1}
        if (first := seen.setdefault(cell.identity, folder)) != folder:
            raise InputError(f"{first} and {folder} are runs of the same settings and seed. Move one of them away.")
    return cells


def _mapping(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        content = parse(read_text(path))
    except ValueError as error:
        raise InputError(
            f"{path} is damaged ({' '.join(str(error).split())}). Restore it, or move the run away."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no keys and values. Restore it, or move the run away.")
    return content


def _under(key: str, sections: list[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that bear on a run's result, under fljax's names."""
    found, ignored = {"dataset.augment": False, **config}, [*_NO_EFFECT, *_LABELS.values()]
    for (key, value), defaults in _CONDITIONAL.items():
        if str(config.get(key)).lower() == value:
            found = {name: default for name, default in defaults.items() if default is not None} | found
        else:
            ignored += defaults
    settings = {}
    for key, setting in found.items():
        if not _under(key, ignored):
            section, dot, rest = key.partition(".")
            name = _RENAMED.get(key, f"{_SECTIONS.get(section, section)}{dot}{rest}")
            settings[name] = _YAML_1_1.get(str(setting).lower(), setting)
    return settings


def _read_run(folder: Path, root: Path, success_rate: str | None) -> ForeignCell:
    if not (folder / CONFIG).is_file():
        raise InputError(
            f"{folder} has no {CONFIG}, which names its dataset and model. Restore it, or move the run away."
        )
    snapshot = json.loads(json.dumps(_mapping(folder / CONFIG, yaml_file.parse), default=str, skipkeys=True))
    stated = {key: value for key, value in flatten(snapshot).items() if value is not None}
    config = {key: json.dumps(value) if isinstance(value, list) else value for key, value in stated.items()}
    if missing := [key for key in (*_LABELS.values(), "seed") if key not in config]:
        raise InputError(f"{folder / CONFIG} has no {missing[0]}. Add it, or move the run away.")
    if not isinstance(config["seed"], int):
        raise InputError(f"{folder / CONFIG}: seed is '{config['seed']}', but must be a whole number.")
    labels = {name: str(config[key]) for name, key in _LABELS.items()} | {"seed": config["seed"]}
    rates, backdoor = dict(_RATES), str(labels["attack"]).lower() == "badnets"
    if backdoor:
        if success_rate is None:
            raise InputError(
                f"{folder} is a backdoor run. Its success rate is TTLR in older revisions of RobustFL-Bench and ASR in "
                "the published one: give --success-rate asr or --success-rate ttlr."
            )
        rates[success_rate] = _SUCCESS
    read = folder / (SUMMARY if (folder / SUMMARY).is_file() else CONFIG)
    name = (Path(root.resolve().name) / read.relative_to(root)).as_posix()
    source = {"file": name, "sha256": sha256(read), "config": snapshot}
    cell = ForeignCell(labels, _settings(config), "incomplete", None, dict.fromkeys(METRICS), [], {}, source)
    cell.facts["backdoor"] = backdoor
    if read.name == SUMMARY:
        planned = config.get("federated.rounds")
        cell.rounds = planned if isinstance(planned, int) else None
        _add_results(cell, folder, rates)
    return cell


def _is_nan_model(metrics: dict[str, Any]) -> bool:
    """The outputs of a NaN model fall in no confidence bin, so its ECE is recorded as exactly 0."""
    return metrics["accuracy"] is None or (metrics["ece"] == 0 and metrics["accuracy"] < 1)


def _add_results(cell: ForeignCell, folder: Path, rates: dict[str, str]) -> None:
    final = _final_metrics(folder / SUMMARY, rates)
    history = _history(folder / HISTORY, rates, cell.labels["aggregator"]) if (folder / HISTORY).is_file() else []
    diverged = _is_nan_model(final)
    if history:
        last = history[-1]
        diverged = diverged or last["accuracy"] is None
        if not diverged and not math.isclose(last["accuracy"], final["accuracy"], abs_tol=1e-3):
            raise InputError(
                f"{folder / HISTORY} ends in round {last['round']} at accuracy {last['accuracy']}, but {SUMMARY} has "
                f"{final['accuracy']}. Restore it, or remove it to import the summary alone."
            )
        while len(history) > 1 and history[-1]["accuracy"] is None and history[-2]["accuracy"] is None:
            history.pop()
        cell.history, cell.rounds, final["loss"] = history, history[-1]["round"], last["loss"]
    if diverged:
        cell.status, cell.facts["error"] = "diverged", "The model's outputs are not finite."
    else:
        cell.status, cell.metrics = "done", final


def _final_metrics(path: Path, rates: dict[str, str]) -> dict[str, Any]:
    summary, metrics = _mapping(path, json.loads), dict.fromkeys(METRICS)
    if summary.get("final_test_accuracy") is None:
        raise InputError(f"{path} has no final_test_accuracy. Restore it, or move the run away.")
    for metric, name in rates.items():
        value = summary.get(f"final_{name}")
        if value is not None and value == value:
            if not isinstance(value, int | float) or not 0 <= value <= 1:
                raise InputError(f"{path}: final_{name} is {value!r}, but must be a number from 0 to 1.")
            metrics[metric] = float(value)
    return metrics


def _history(path: Path, rates: dict[str, str], rule: str) -> list[dict[str, Any]]:
    numeric = ("test_loss", "weight_entropy", *rates.values())
    sheet, history = read_sheet(path, ("round", "test_accuracy"), ("round", *numeric), numeric), {}
    for row in sheet.rows:
        number = row.whole("round", 1)
        if number is None or number in history:
            row.refuse("round", ", but every row needs a round of its own.")
        metrics = {metric: row.rate(name) for metric, name in rates.items()} | {"loss": row.number("test_loss")}
        # pandas writes a NaN loss as an empty field.
        nan_loss = "test_loss" in sheet.columns and row.text("test_loss").lower() in ("", "nan")
        history[number] = {"round": number, **dict.fromkeys((*METRICS, *DIAGNOSTICS))}
        if not nan_loss and not _is_nan_model(metrics):
            entropy = None if rule.lower() in _WEIGHTLESS else row.number("weight_entropy")
            history[number] |= {**metrics, "weight_entropy": entropy}
    return [history[number] for number in sorted(history)]
