"""Plugin files: Python files whose components a study may name."""

import hashlib
import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path

from fljax.errors import InputError
from fljax.registry import PLUGIN_PREFIX, Component


@dataclass(frozen=True)
class Plugin:
    path: Path
    source: bytes
    digest: str
    """Of the source, whatever its line endings."""
    components: tuple[Component, ...]


def load_plugin(path: Path) -> Plugin:
    """Run a file, unless this process has run the same text, and collect the components that it defines."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the plugin {path}: {error.strerror}.") from None
    digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
    name = PLUGIN_PREFIX + digest[:16]
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, str(path), "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            where = f", line {lines[-1]}" if lines else ""
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"the plugin {path}{where}: {kind}{error}") from None
    found = [value for value in vars(sys.modules[name]).values() if isinstance(value, Component) and not value.builtin]
    return Plugin(path, source, digest, tuple(dict.fromkeys(found)))
