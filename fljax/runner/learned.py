"""The attention rule in a study: finding, checking and fitting each cell's encoder."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fljax.aggregators import attention
from fljax.aggregators.learned.encoder import Encoder
from fljax.engine.settings import Settings
from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.registry import Configured
from fljax.runner.fitting import check_fitting, fit_encoder, task_identity, tensor_shapes
from fljax.runner.progress import Progress
from fljax.study.cells import Cell
from fljax.study.entries import Entry, Resolver
from fljax.study.execution import Allocation, allocate
from fljax.study.study import StudySource, load_study


def _learns(cell: Cell) -> bool:
    return cell.entries["aggregator"].component is attention


def _given(cell: Cell) -> Encoder | None:
    encoder = cell.settings.defence.rule.value("encoder")
    return Encoder.load(encoder) if isinstance(encoder, Path) else encoder


def check(cell: Cell, rows: int) -> None:
    """Refuse an encoder that does not suit the cell, whose pre-aggregators leave `rows` rows."""
    if not _learns(cell):
        return
    value = cell.settings.defence.rule.value
    if value("layer_sizes"):
        raise InputError("attention takes its tensors from the model in a study. Remove layer_sizes.")
    if encoder := _given(cell):
        encoder.check(rows, tensor_shapes(cell), value("components"), value("shared_encoder"))
        return
    check_fitting(cell)
    if rows != cell.settings.clients.per_round:
        raise InputError(
            f"attention is fitted for a round's {cell.settings.clients.per_round} clients, but `pre` leaves it {rows} "
            f"rows. Give it an encoder from `fljax fit STUDY clients.per_round={rows}`."
        )


def seen_in_fitting(cell: Cell) -> bool | None:
    """Whether the encoder was fitted against the cell's attack, at whatever strength. None for other rules."""
    if not _learns(cell):
        return None
    rule, encoder = cell.entries["aggregator"], _given(cell)
    trained = rule.fitted_on if rule.configured.value("fit").steps else ()
    seen = encoder.fitted_for.get("attacks", []) if encoder else [attack.described for attack in trained]

    def kind(attack: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in attack.items() if isinstance(value, str | dict)}

    return cell.settings.clean or kind(cell.entries["attack"].described) in map(kind, seen)


def _identity(cell: Cell, rule: Entry) -> str:
    own = {**rule.identity["options"], **{key: rule.identity[key] for key in ("revision", "fitted_on")}}
    return fingerprint([task_identity(cell), own])


def equipped(cell: Cell, allocation: Allocation, root: Path, progress: Progress) -> Settings:
    """The cell's settings with a loaded encoder. One that must be fitted is kept in the result folder."""
    if not _learns(cell):
        return cell.settings
    rule, encoder = cell.entries["aggregator"], _given(cell)
    if encoder is None:
        path = root / "encoders" / f"{_identity(cell, rule)}.safetensors"
        try:
            encoder = Encoder.load(path)
        except InputError:
            progress.note(f"Fitting attention for {cell.labels['model']} on {cell.labels['dataset']}.", always=True)
            path.parent.mkdir(exist_ok=True)
            fit_encoder(cell, rule, allocation, progress, path.parent / "features").save(path)
            encoder = Encoder.load(path)
    defence = replace(cell.settings.defence, rule=Configured(attention, {**rule.options, "encoder": encoder}))
    return cell.settings.model_copy(update={"defence": defence})


def fit_study(source: StudySource, overrides: Mapping[str, Any], out: Path) -> Encoder:
    """Fit and save the encoder for a study's one task, under the options of its attention entry if it has one."""
    try:  # the study may already name the file that is about to be made
        study = load_study(source, {**overrides, "aggregator.encoder": None})
    except InputError:
        study = load_study(source, overrides)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file's name, such as encoder.safetensors.")
    default = Resolver(Path.cwd()).resolve("aggregator", attention.name)
    pairs = [(cell, cell.entries["aggregator"]) for cell in study.cells if _learns(cell)]
    distinct = {_identity(*pair): pair for pair in pairs or [(cell, default) for cell in study.cells]}
    if len(distinct) > 1:
        raise InputError(
            f"{study.origin} needs {len(distinct)} encoders, one for each task and each attention entry. "
            "Narrow it to one, as in `dataset=mnist model=lenet aggregator=attention`."
        )
    [(cell, rule)] = distinct.values()
    check_fitting(cell)
    with Progress(0) as progress:
        encoder = fit_encoder(cell, rule, allocate(study.execution, [cell]), progress, None)
    encoder.save(out)
    return encoder
