"""What a path holds: in which format, and which of its files are for training, testing and validation."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from fljax.data.images.files import SUFFIXES as IMAGES
from fljax.data.labels import listing
from fljax.errors import InputError

Format = Literal["separated", "records", "parquet", "leaf", "hdf5", "npz", "idx", "images"]
TABULAR = ("parquet", "records", "separated")

_PACKED = r"(\.(gz|bz2|xz|zip))?$"
_NAMES: dict[Format, str] = {
    "parquet": r"\.(parquet|pq)(\.(gz|gzip|snappy))?$",
    "records": rf"\.(jsonl|ndjson){_PACKED}",
    "separated": rf"\.(csv|tsv|tab|txt|data|dat|train|trn|test|tst|tra|tes){_PACKED}",
    "hdf5": r"\.(h5|hdf5)$",
    "npz": r"\.npz$",
    "idx": r"[-.]idx\d-ubyte(\.gz)?$",
    "leaf": r"\.json$",
}
_PARTS = {
    "train": "train|training|trn|tra",
    "test": "test|testing|tst|tes|t10k",
    "val": "val|valid|validation|dev|eval",
}
_ABOUT = re.compile(
    r"(readme|licen[cs]e|notice|citation|dataset_infos?|dataset_dict|state|meta(data)?|index|sample_?submission)(\..*)?|.*\.names",
    re.IGNORECASE,
)
"""Files that describe data."""
_LEAFS_STEPS = ("meta", "raw_data", "intermediate", "all_data", "sampled_data", "rem_user_data")
"""Folders in which LEAF's scripts leave earlier forms of the same data, the latest last."""
_SHARD = re.compile(r"\d+-of-\d+|(?<![a-z])(part|shard|chunk|batch)[-_.]?\d", re.IGNORECASE)


class Layout(NamedTuple):
    format: Format
    parts: dict[str, list[Path]]
    """The files of `train`, `test` and `val`. A folder of images has none listed."""
    unused: tuple[Path, ...] = ()


def format_of(path: Path) -> Format | None:
    """By a file's name. A JSON file is LEAF's, unless it begins with a list of records or a record on each line."""
    found = next((own for own, name in _NAMES.items() if re.search(name, path.name, re.IGNORECASE)), None)
    if found == "leaf" and os.path.isfile(path) and os.access(path, os.R_OK):
        with path.open("rb") as file:
            return "records" if re.match(rb"(\xef\xbb\xbf)?\s*(\[\s*\{|\{.*\}\s*\n\s*\{)", file.read(2**16)) else found
    return found


def stem(path: Path) -> str:
    """A dataset's name."""
    if os.path.isdir(path):
        return path.resolve().name
    return re.sub("|".join(_NAMES.values()), "", path.name, flags=re.IGNORECASE)


def _words(text: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text).lower())


def part_named(word: str) -> str | None:
    """`train`, `test` or `val`, if that is what a word in lower case means."""
    return next((part for part, names in _PARTS.items() if re.fullmatch(f"(my)?({names})(set|data)?", word)), None)


def owner_of(file: Path, folder: Path) -> str | None:
    """The client whose own table a file is: its path, but for the part's name. A numbered shard is nobody's."""
    relative = file.relative_to(folder)
    words = _words(str(relative.parent / stem(file)))
    return " ".join(word for word in words if not part_named(word)) if not _SHARD.search(file.name) else None


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden files, links that lead in a circle, and LEAF's earlier steps."""
    entries = sorted(entry for entry in folder.glob("*") if not entry.name.startswith((".", "__MACOSX")))
    inner = {entry.name.lower(): entry for entry in entries if os.path.isdir(entry)}
    if "all_data" in inner:
        filled = [name for name in (*_LEAFS_STEPS, "train") if name in inner and any(inner[name].iterdir())]
        entries = [entry for entry in entries if entry.name.lower() not in filled[:-1]]
    for entry in entries:
        if not os.path.isdir(entry):
            yield entry
        elif entry.resolve() not in above:
            yield from _files(entry, (*above, folder.resolve()))


def layout_of(path: Path) -> Layout | None:
    """None for a file of another format. One whose suffix names none, as in `kddcup.data_10_percent`, is a table."""
    if not os.path.isdir(path):
        suffix = Path(path.name.removesuffix(".gz")).suffix
        own = format_of(path) or (None if re.fullmatch(r"\.[a-zA-Z0-9]{1,7}", suffix) else "separated")
        return Layout(own, {"train": [path]}) if own else None
    found: dict[Format, list[Path]] = defaultdict(list)
    for file in _files(path):
        if file.suffix.lower() in IMAGES and file.parent != path:
            return Layout("images", {})
        if not _ABOUT.fullmatch(file.name) and (own := format_of(file)):
            found[own].append(file)
    texts = [file for file in found.get("separated", ()) if file.suffix.lower() == ".txt"]
    notes = texts if len(texts) < sum(map(len, found.values())) else []
    formats = {own: left for own, files in found.items() if (left := [file for file in files if file not in notes])}
    if not formats:
        return Layout("images", {})
    if len(formats) > 1 and not formats.keys() <= set(TABULAR):
        names = listing(files[0].relative_to(path) for files in formats.values())
        raise InputError(f"it holds data of several formats, such as {names}. Name one file, or part them in folders.")
    return Layout(next(iter(formats)), _by_part(path, sorted(itertools.chain(*formats.values()))), tuple(notes))


def _by_part(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Files whose names give no part are for training, unless others are named so."""
    parts: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        relative = file.relative_to(folder)
        named = [set(map(part_named, _words(own))) - {None} for own in relative.parts]
        own = next(filter(None, named), {None})
        if len(own) > 1:
            raise InputError(f"the name {relative} speaks of two parts. Rename it, with one of train, test and val.")
        parts[own.pop()].append(file)
    if None in parts and "train" in parts:
        raise InputError(
            f"{parts['train'][0].relative_to(folder)} is for training, but the name of "
            f"{parts[None][0].relative_to(folder)} gives no part. Put train, test or val in its name, or move it away."
        )
    if not (None in parts or "train" in parts):
        raise InputError(
            f"it has no file for training beside {files[0].relative_to(folder)}. Add one, or name the file."
        )
    return {part or "train": own for part, own in parts.items()}
