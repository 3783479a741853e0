"""The files that plugins' functions read while they ran. They are found too late to count in a cell's name."""

import contextlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from fljax.errors import Damaged, InputError
from fljax.results.store import CONFIG, Document, Store, read_record, write_record
from fljax.study.plugins import Plugin
from fljax.study.reads import content

READ = "plugin_files.json"
"""By each plugin's digest, its files' paths from its own folder, and their hashes."""


def _recorded(root: Path) -> Document:
    try:
        return (read_record(root / READ) or {}).get("plugins", {})
    except Damaged as error:
        raise InputError(f"{root}: {error}. Delete it, if no file that a plugin reads has changed.") from None


def _has_trained(root: Path, plugin: Plugin) -> bool:
    """Whether a cell of the plugin's would be reused or resumed. A failed one starts afresh."""
    for folder in map(Store(root).cell, Store(root).cell_ids()):
        with contextlib.suppress(Damaged):
            used = plugin.digest.encode() in (folder.read(CONFIG, None) or b"")
            if used and (folder.summary() or {}).get("status") != "failed":
                return True
    return False


def require_unchanged(root: Path, plugins: Sequence[Plugin]) -> None:
    """Refuse a result folder whose cells were trained with other contents of such a file."""
    for plugin in plugins:
        for name, digest in _recorded(root).get(plugin.digest, {}).items():
            path = Path(os.path.normpath(plugin.path.parent / name))
            if content(path) not in (digest, None) and _has_trained(root, plugin):
                raise InputError(
                    f"{path} has changed since a function of {plugin.path.name} read it for cells in {root}. Restore "
                    f"it, or read it at the top of {plugin.path.name}, where each version of it gets cells of its own."
                )


def record(root: Path, plugins: Sequence[Plugin], options: Collection[object]) -> None:
    """Add what the plugins have read so far, but for the `options`' files, which do count in the names."""
    known = _recorded(root) if plugins else {}
    for plugin in plugins:
        for path, digest in plugin.reads.files.items():
            if digest and path not in plugin.inputs and str(path) not in options:
                known.setdefault(plugin.digest, {})[os.path.relpath(path, plugin.path.parent)] = digest
    if known:
        write_record(root / READ, {"plugins": known})
