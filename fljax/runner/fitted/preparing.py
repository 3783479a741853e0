"""Rules with `prepare=`: checking them, doing their work once for each task, and finding it again."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fljax.aggregators.preparation import Product
from fljax.engine.settings import Settings
from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.runner.allocation import Allocation, allocate
from fljax.runner.fitted.simulation import AnchorSimulator, task_identity, with_product
from fljax.runner.progress import Progress
from fljax.study.cells import Cell
from fljax.study.entries import Entry, Resolver
from fljax.study.study import StudySource, load_study


def _name(cell: Cell, rule: Entry) -> str:
    own = {key: value for key, value in rule.identity.items() if key not in ("name", "options", "pre")}
    own |= {"variant": variant} if (variant := rule.configured.component.prepare.variant) else {}
    return fingerprint([task_identity(cell), {**rule.identity["options"], **own}])


def _make(cell: Cell, rule: Entry, allocation: Allocation, progress: Progress, folder: Path | None) -> Product:
    attacks, configured = [a for a in rule.fitted_on if a.component and cell.source.fits(a)], rule.configured
    return configured.component.prepare.make(
        AnchorSimulator(cell, rule, allocation, progress, folder), attacks, configured.value
    )


def seen_in_fitting(cell: Cell) -> bool | None:
    """Whether the rule was prepared against the cell's attack, at whatever strength. None if it needs no preparing."""
    rule = cell.settings.defence.rule
    if not rule.component.prepare:
        return None

    def kind(attack: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in attack.items() if isinstance(value, str | dict)}

    seen = rule.component.prepare.seen(cell.entries["aggregator"].fitted_on, rule.value)
    return cell.settings.clean or kind(cell.entries["attack"].described) in map(kind, seen)


def prepared(cell: Cell, allocation: Allocation, root: Path | None, progress: Progress) -> Settings:
    """The cell's settings, with what its rule prepares. That is kept in the result folder `root`, if there is one."""
    entry, rule = cell.entries["aggregator"], cell.settings.defence.rule
    if not (preparation := rule.component.prepare):
        return cell.settings
    product = rule.value(preparation.option)
    if product is None and root is None:
        product = _make(cell, entry, allocation, progress, None)
    elif product is None and root:
        product = root / f"{preparation.option}s" / f"{_name(cell, entry)}.safetensors"
        try:
            preparation.load(product)
        except InputError:
            progress.note(f"Fitting {entry.name} for {cell.labels['model']} on {cell.labels['dataset']}.", always=True)
            product.parent.mkdir(exist_ok=True)
            _make(cell, entry, allocation, progress, product.parent).save(product)
    loaded = preparation.load(product) if isinstance(product, Path) else product
    rule = with_product(rule, loaded)
    return cell.settings.model_copy(update={"defence": replace(cell.settings.defence, rule=rule)})


def prepare_study(name: str, source: StudySource, overrides: Mapping[str, object], out: Path) -> Product:
    """For a study's one task, prepare its entry of any rule that makes what the named one does, or else that one."""
    default = Resolver(Path.cwd()).resolve("aggregator", name)
    preparation = default.configured.component.prepare
    try:  # the study may already name the file that is about to be made
        study = load_study(source, {**overrides, f"aggregator.{preparation.option}": None})
    except InputError:
        study = load_study(source, overrides)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file's name, such as {preparation.option}.safetensors.")
    theirs = ((cell, cell.settings.defence.rule.component.prepare) for cell in study.cells)
    own = [cell for cell, other in theirs if other and other.option == preparation.option]
    pairs = [(cell, cell.entries["aggregator"]) for cell in own] or [(cell, default) for cell in study.cells]
    distinct = {_name(*pair): pair for pair in pairs}
    if len(distinct) > 1:
        raise InputError(
            f"{study.origin} needs {len(distinct)} {preparation.option}s, one for each task and each {name} entry. "
            f"Narrow it to one, as in `dataset=mnist model=lenet aggregator={name}`."
        )
    [(cell, rule)] = distinct.values()
    rule.configured.component.prepare.check(cell.outline, cell.settings.cohort_size, rule.configured.value)
    with Progress(0) as progress:
        product = _make(cell, rule, allocate(study.execution, [cell]), progress, None)
    product.save(out)
    return product
