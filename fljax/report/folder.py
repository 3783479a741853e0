"""A report's folder, which may also hold the user's own files and edits."""

import hashlib
import itertools
import warnings
from collections.abc import Mapping
from pathlib import Path

from fljax.errors import Damaged
from fljax.files import sha256, write_atomically
from fljax.results.store import read_record, write_record

WRITTEN = ".written.json"
"""The hash of each file that the last report wrote."""
_FOLDERS = ("tables", "figures")


def replace_report(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write these files, and delete those that only the last report had and that are still as it wrote them."""
    contents = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    try:
        earlier = (read_record(folder / WRITTEN) or {}).get("files", {})
    except Damaged:
        earlier = {}
    for name in _FOLDERS:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for path in list((folder / name).iterdir()):
            own = f"{name}/{path.name}"
            if own in earlier and own not in files and path.is_file() and sha256(path) == earlier[own]:
                path.unlink()
    kept = []
    for name, content in contents.items():
        path = folder / name
        if path.is_file() and sha256(path) not in (earlier.get(name), hashes[name]):
            kept.append(_set_aside(path).relative_to(folder).as_posix())
        write_atomically(path, content)
    write_record(folder / WRITTEN, {"files": hashes})
    if kept:
        warnings.warn(
            f"{folder} had files under the report's names that may hold your edits. They are now {', '.join(kept)}.",
            stacklevel=3,
        )


def _set_aside(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}.kept{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
