"""Reads results made elsewhere: a CSV in the columns of `fljax export`, or run folders of RobustFL-Bench."""

import re
from pathlib import Path
from typing import Literal

from fljax.errors import InputError, plain_name
from fljax.interop.bench import RUN_FILES, read_runs
from fljax.interop.cell import ForeignCell
from fljax.interop.exported import read_exported

__all__ = ["ForeignCell", "read_foreign"]

_CLASSES = {"mnist": 10, "fashionmnist": 10, "kmnist": 10, "svhn": 10, "cifar10": 10, "cifar100": 100, "gtsrb": 43}
_CLEAN = ("none", "clean", "noattack", "benign")
_BACKDOORS = ("badnets", "modelreplacement", "dba", "neurotoxin")


def read_foreign(
    path: Path, *, success_rate: Literal["asr", "ttlr"] | None = None, num_classes: int | None = None
) -> list[ForeignCell]:
    """The cells of a CSV file, of one run folder, or of all the run folders under a folder.

    `success_rate` says what a run folder's success rate is. `num_classes` is for datasets that are not well known.
    """
    path = Path(path)
    if success_rate not in (None, "asr", "ttlr"):
        raise InputError(f"--success-rate is '{success_rate}'. Choose from: asr, ttlr.")
    if num_classes is not None and num_classes < 2:
        raise InputError(f"--num-classes is {num_classes}, but must be at least 2.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a CSV file or a folder of RobustFL-Bench runs.")
    try:
        if path.name in RUN_FILES:
            path = path.parent
        cells = read_runs(path, success_rate) if path.is_dir() else read_exported(path)
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    _infer_facts(cells, path, num_classes)
    return cells


def _bare(label: str) -> str:
    """A component's name without its options in brackets, case or punctuation."""
    return plain_name(re.split(r"[(\[]", label)[0])


def _infer_facts(cells: list[ForeignCell], path: Path, num_classes: int | None) -> None:
    asr, ttlr = ({cell.labels["attack"] for cell in cells if cell.metrics[m] is not None} for m in ("asr", "ttlr"))
    measured = ttlr or {attack for attack in asr if _bare(attack) != "labelflip"}  # only a trigger has a TTLR
    for cell in cells:
        dataset, attack = cell.labels["dataset"], cell.labels["attack"]
        clean = cell.facts.setdefault("clean", _bare(attack) in _CLEAN)
        cell.facts.setdefault("backdoor", not clean and (attack in measured or _bare(attack) in _BACKDOORS))
        cell.facts.setdefault("reference", _bare(cell.labels["aggregator"]) == "oracle")
        name = re.sub(r"^tfds:|(small|cropped)?(\.npz)?$", "", _bare(dataset))
        if classes := _CLASSES.get(name, num_classes):
            cell.facts.setdefault("num_classes", classes)
        if cell.status == "diverged" and "num_classes" not in cell.facts:
            raise InputError(
                f"{path}: a cell on '{dataset}' diverged and counts as 1/C, but that dataset's number of classes is "
                "unknown. Give --num-classes, or a column 'num_classes'."
            )
