"""Loading a study: its file or dictionary, with overrides, as validated cells."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import optax

from fljax.backend import start_jax
from fljax.data.partitions import Indices
from fljax.data.reading import InMemory
from fljax.errors import InputError, suggest
from fljax.files import runs_folder
from fljax.study import robustfl, yaml_file
from fljax.study.cells import Cell, make_cell
from fljax.study.datasets import StudyDatasets
from fljax.study.entries import MadeOptimizer, Resolver, Typed, as_mapping, text_or_none, under
from fljax.study.execution import Execution
from fljax.study.flat import RESULT, TRIAL, Plain
from fljax.study.matrix.expansion import Matrix, Point
from fljax.study.matrix.labels import label
from fljax.study.matrix.paths import STUDY_KEYS, dotted, lookup, with_value
from fljax.study.plugins import Plugin, load_plugin
from fljax.study.start import is_state_dict, stored_state_dict
from fljax.study.validation import validate

StudySource = str | os.PathLike[str] | Mapping[str, object]


@dataclass
class Study:
    name: str
    origin: str
    """The file, for messages."""
    cells: list[Cell]
    axes: list[str]
    """The axes other than dataset, model, aggregator, attack, seed and the tuned keys."""
    execution: Execution
    plugins: list[Plugin]
    selects: bool = False
    """Whether overrides chose values on the matrix's axes."""
    whole: "Study | None" = None
    """The study of which the overrides only select a part."""
    retuned: "Callable[[Mapping[Cell, Cell]], Study] | None" = None
    """With `tune.under`: the study in which each of these cells takes the candidate of the trial that it maps to."""
    tuning: Plain = field(default_factory=dict)
    """The values of each key of `tune:`, after any overrides."""
    later: Sequence[Cell] = ()
    """While its trials run, the cells that wait for their outcome."""


def bundled_studies() -> dict[str, Path]:
    """The study files that come with fljax, by name."""
    return {path.stem: path for path in sorted(runs_folder().glob("*.yaml"))}


def _locate(source: str | os.PathLike[str]) -> Path:
    path, bundled = Path(source).expanduser(), bundled_studies()
    if os.path.isfile(path):
        return path
    if str(source) in bundled:
        return bundled[str(source)]
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder, not a study file.")
    nearby = [str(other) for other in path.parent.glob("*.y*ml")] if os.path.isdir(path.parent) else []
    raise InputError(f"the study file {path} does not exist. {suggest(source, [*nearby, *bundled])}")


def _listed(partition: object) -> object:
    """A list of index arrays as an entry, so that it is not taken for an axis. An axis may hold such lists."""
    if Indices.are_in(partition):
        return {"name": "listed", "indices": Indices(partition)}  # type: ignore[arg-type]
    return list(map(_listed, partition)) if isinstance(partition, list) else partition


def _plain(value: object, text: type[str] = str) -> Any:
    """NumPy's values as Python's, and paths and strings as `text`."""
    value = stored_state_dict(value) if is_state_dict(value) else InMemory.around(value)  # type: ignore[arg-type]
    if isinstance(value, optax.GradientTransformation):
        return MadeOptimizer(value)
    if isinstance(value, Mapping):
        plain = {key: _plain(item, text) for key, item in value.items()}
        return plain | {"partition": _listed(plain["partition"])} if "partition" in plain else plain
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), text)
    if isinstance(value, list | tuple | range):
        return [_plain(item, text) for item in value]
    return text(value) if isinstance(value, str | os.PathLike) else value


def load_study(source: StudySource, overrides: Mapping[str, object] | None = None) -> Study:
    """Read, expand and validate a study. Data is not loaded."""
    start_jax()  # before any plugin runs, since its first array would make JAX's devices
    if isinstance(source, Mapping):
        with under("study"):
            return _load(_plain(source), overrides or {}, "study", "study", Path.cwd())
    path = _locate(source)
    with under(path):
        settings, base = yaml_file.read(path), path.resolve().parent
        if robustfl.recognises(settings):
            settings, base = robustfl.convert(settings), Path.cwd()
        return _load(_plain(settings), overrides or {}, path.stem, str(path), base)


def _distinct(
    points: Iterable[Point], tuned: Sequence[str], resolver: Resolver, datasets: StudyDatasets
) -> dict[Cell, Point]:
    """The points' cells, with duplicates merged."""
    found: dict[str, tuple[Cell, Point]] = {}
    for point in points:
        made = make_cell(point.settings, resolver, datasets)
        cell, first = found.setdefault(made.key, (made, point))
        cell.role = point.role if point.role == first.role else None
        for path in tuned:
            if (path in first.own) != (path in point.own):
                raise InputError(
                    f"tune: one entry of {cell.entries['aggregator'].name} sets {path} to a candidate of another, "
                    "and a cell cannot be in two rows. Remove that entry, or give it another value."
                )
    if not found:
        raise InputError("exclude: it leaves no cell.")
    return dict(found.values())


def _measuring(point: Point, by: object, resolver: Resolver) -> Point:
    """The point, with the metric that tuning goes `by` among its own."""
    if by is None:
        return point
    with under("tune: by"):
        wanted = resolver.resolve("metrics", by)
        if len(wanted.listed) != 1:
            raise InputError(f"takes one metric, not {by!r}.")
    with under("metrics"):
        entry = as_mapping("metrics", point.settings.get("metrics"))
        listed = [metric.component.name for metric in resolver.resolve("metrics", entry).listed]
    metrics = entry if wanted.name in listed else [by, entry] if listed else by
    return point._replace(settings=point.settings | {"metrics": metrics})


def _load(settings: Plain, given: Mapping[str, object], name: str, origin: str, base: Path) -> Study:
    overrides = {}
    for path, value in dotted(_plain(given, Typed)).items():
        if path.startswith("matrix."):
            overrides[path.removeprefix("matrix.")] = value if isinstance(value, list) else [value]
        elif path.partition(".")[0] in STUDY_KEYS:
            settings = with_value(settings, path, value)
        else:
            overrides[path] = value
    with under("execution"):
        execution = validate(Execution, settings.get("execution") or {})
    files = settings.get("plugins") or []
    files = [files] if isinstance(files, str) else files
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files):
        raise InputError(f"plugins: must be a list of Python files, not {files!r}.")
    plugins = [load_plugin(Resolver(base).path(file)) for file in files]
    resolver = Resolver(base, plugins, text_or_none("version", settings.get("version")))
    datasets = StudyDatasets(resolver)
    name = text_or_none("name", settings.get("name")) or name

    def expand(matrix: Matrix, points: Iterable[Point] | None = None) -> Study:
        measuring = (_measuring(point, by, resolver) for point in points or matrix.expand(resolver))
        found = _distinct(measuring, matrix.tuned, resolver, datasets)
        for cell in found if by else ():
            cell.by = resolver.resolve("metrics", by).name
        axes = label(list(found), list(found.values()), list(matrix.axes), matrix.tuned)
        study = Study(name, origin, list(found), axes, execution, plugins, tuning=matrix.tuning)

        def retuned(winners: Mapping[Cell, Cell]) -> Study:
            trials = [point._replace(role=TRIAL) for cell, point in found.items() if cell.role != RESULT]
            pairs = [(point, found[winners.get(cell, cell)]) for cell, point in found.items() if cell.role != TRIAL]
            results = [matrix.retuned(resolver, *pair) for pair in pairs]
            return replace(expand(matrix, trials + results), selects=study.selects)

        study.retuned = retuned if matrix.trials else None
        return study

    matrix, by = Matrix.read(settings), lookup(settings, "tune.by")
    by = None if by in ("accuracy", "val_accuracy") else by.removeprefix("val_") if isinstance(by, str) else by
    study = expand(matrix.override(overrides))
    study.selects = not overrides.keys().isdisjoint(matrix.axes)
    if study.selects and not matrix.trials:
        try:
            with warnings.catch_warnings(action="ignore"):
                whole = expand(matrix.override({k: v for k, v in overrides.items() if k not in matrix.axes}))
        except InputError:
            return study  # the overrides replace values that could not have run
        by_key = {cell.key: cell for cell in whole.cells}
        if all(cell.key in by_key for cell in study.cells):
            study.cells, study.axes, study.whole = [by_key[cell.key] for cell in study.cells], whole.axes, whole
    return study
