"""The files that a plugin's code reads, as Python's audit events tell of them."""

import ast
import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import jax

from fljax.files import cache_dir, local_cache_dir, sha256

_FOR_THEMSELVES = ("importlib._bootstrap", "linecache", "fljax.study.")
"""Modules that read for their own ends when a plugin calls them: to import, to show a line, or to hash."""
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_UNSEEN = (".safetensors", ".h5", ".hdf5")
"""Formats whose libraries open a file without Python."""
_WATCHED: dict[str, "Reads"] = {}


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, to fljax or to an installed library, and so is not the user's own."""
    homes = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
    packaged = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return packaged or path.startswith("<frozen ") or any(map(Path(path).is_relative_to, homes))


def content(path: Path) -> str | None:
    """A file's hash, or None if it cannot be read."""
    with contextlib.suppress(OSError):
        return sha256(path) if path.is_file() else None
    return None


class Reads:
    """From now on, notes each of the user's files that a plugin's modules read, itself or through a library.

    Args:
        package: The package that holds those modules.
    """

    def __init__(self, package: str) -> None:
        self._read: dict[Path, str | None] = {}
        self._written: set[Path] = set()
        _listen()
        _WATCHED[package] = self

    @property
    def files(self) -> dict[Path, str | None]:
        """Each one's `content` when it was first read. A file that the plugin writes, such as a log, is no input."""
        return {path: digest for path, digest in list(self._read.items()) if path not in self._written}

    @property
    def stale(self) -> bool:
        return any(content(path) != digest for path, digest in self.files.items())

    def opened(self, path: Path, writing: bool) -> None:
        if writing:
            self._written.add(path)
        elif path not in self._read and _is_users(path):
            self._read[path] = content(path)

    def scan(self, source: bytes, module: Path) -> None:
        """Note the files that a module names, beside it or in the working folder, and that would be opened unseen."""
        tree = ast.parse(source)
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        saved = {name for call in calls if "save" in ast.unparse(call.func) for name in _names(call)}
        for name in _names(tree):
            for path in (
                Path(os.path.abspath(folder / os.path.expanduser(name))) for folder in (module.parent, Path())
            ):
                if os.path.isfile(path):
                    self.opened(path, writing=name in saved)


def _names(tree: ast.AST) -> Iterator[str]:
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return (text for text in texts if isinstance(text, str) and text.endswith(_UNSEEN))


def _is_users(path: Path) -> bool:
    caches = cache_dir(), local_cache_dir(), jax.config.values["jax_compilation_cache_dir"], Path.home() / ".cache"
    others = (os.path.abspath(folder) for folder in (*caches, *_SYSTEM) if folder)
    return not (is_installed(str(path)) or any(map(path.is_relative_to, others)))


def _reader(frame: FrameType | None) -> Reads | None:
    """The plugin for which this frame works. What a dataset's function reads counts by the data that it gives."""
    found = None
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("fljax.data." if found else _FOR_THEMSELVES):
            return None
        found, frame = found or _WATCHED.get(module.partition(".")[0]), frame.f_back
    return found


@functools.cache
def _listen() -> None:
    def hear(event: str, details: tuple) -> None:
        if event == "open" and not isinstance(details[0], int) and (reads := _reader(sys._getframe().f_back)):
            path, _, flags = details
            reads.opened(Path(os.path.abspath(os.fsdecode(path))), writing=bool(flags & (os.O_WRONLY | os.O_RDWR)))

    sys.addaudithook(hear)
