"""Plugin files: Python files whose components a study may name.

A plugin gets its own copy of each of the user's modules that it imports, run from the very text that is hashed. So two
plugins never share a neighbour, and no earlier import or cached bytecode can stand in for an edited file.
"""

import ast
import builtins
import hashlib
import importlib
import importlib.abc
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.registry import PLUGIN_PREFIX, Component
from fljax.study.reads import Reads, is_installed

MAIN = "__plugin__"
"""The plugin file's name among its modules."""
_SHARED = {*sys.stdlib_module_names, "__main__", "fljax", "jax", "jaxlib", "flax", "optax", "chex", "numpy"}
"""Never copied, wherever they are installed, since fljax and the plugin must mean the same classes."""


@dataclass(frozen=True)
class ModuleFile:
    path: str | None
    """None for a package without `__init__.py`."""
    source: bytes
    folders: tuple[str, ...] | None = None
    """Where a package's modules are."""

    @property
    def digest(self) -> str:
        """Of the source, whatever its line endings."""
        return hashlib.sha256(self.source.replace(b"\r\n", b"\n")).hexdigest()


Imports = Mapping[str, ModuleFile | None]
"""A plugin's file, under `MAIN`, and each module that it imports; None for one that is not the user's own."""


@dataclass(frozen=True)
class Plugin:
    path: Path
    imports: Imports
    origins: dict[Component, str]
    """Each component, and the file that defines it."""
    reads: Reads
    inputs: Mapping[Path, str | None]
    """The files that it read as it was imported, with their hashes."""

    @property
    def components(self) -> tuple[Component, ...]:
        return tuple(self.origins)

    @property
    def digest(self) -> str:
        digests = {name: file.digest for name, file in self.imports.items() if file}
        code = digests[MAIN] if len(digests) == 1 else fingerprint(digests, 64)
        inputs = list(filter(None, self.inputs.values()))
        return fingerprint([code, inputs], 64) if inputs else code


def _read(path: Path) -> ModuleFile:
    try:
        return ModuleFile(str(path), path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the plugin {path}: {error.strerror}.") from None


def _locate(name: str, plugin: Path, known: Imports) -> ModuleFile | None:
    """The user's own module of this name: beside the plugin, or else where Python would find it."""
    package, _, last = name.rpartition(".")
    if package:
        parent = known.get(package)
        spec = PathFinder.find_spec(last, parent.folders) if parent and parent.folders else None
    elif name in _SHARED or not name:
        return None
    else:  # a plugin that is named after a library means the library
        folders = [*sys.path, str(plugin.parent)] if name == plugin.stem else [str(plugin.parent), *sys.path]
        spec = PathFinder.find_spec(name, folders)
        if spec is None or spec.origin is None:  # an editable install has a finder of its own
            others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not PathFinder)
            spec = next(filter(None, others), spec)
    if spec is None:
        return None
    inside = None if spec.submodule_search_locations is None else tuple(spec.submodule_search_locations)
    if spec.origin is None:
        return ModuleFile(None, b"", inside) if inside and not any(map(is_installed, inside)) else None
    if not spec.origin.endswith(".py") or is_installed(spec.origin):
        return None
    return ModuleFile(spec.origin, _read(Path(spec.origin)).source, inside)


def _imported_names(name: str, file: ModuleFile) -> Iterator[str]:
    """What a module's text may import, inside its functions too."""
    package = name.split(".") if file.folders is not None else name.split(".")[:-1]
    for node in ast.walk(ast.parse(file.source, file.path or "")):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                above = package[: len(package) + 1 - level] if level else []
                yield from (".".join(filter(None, [*above, module, alias.name])) for alias in names)
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                [ast.Constant(str(module)), *_],
            ):
                yield module


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a plugin and the user's modules as parts of a package that no other code sees."""

    _numbers = itertools.count()

    def __init__(self, path: Path, imports: Imports) -> None:
        self.path, self.imports = path, dict(imports)
        self.package = f"{PLUGIN_PREFIX}{next(self._numbers)}"
        self.reads = Reads(self.package)
        self.modules: list[ModuleType] = []
        """In the order in which they finished running, so that the plugin is last."""
        self._hashed = False
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(import_module=self._import_module, __getattr__=importlib.__getattribute__)

    def run(self) -> None:
        sys.meta_path.insert(0, self)
        sys.modules[self.package] = importlib.util.module_from_spec(ModuleSpec(self.package, None, is_package=True))
        importlib.import_module(f"{self.package}.{MAIN}")
        scanned: set[str] = set()
        while unscanned := {name: file for name, file in self.imports.items() if file and name not in scanned}:
            scanned |= unscanned.keys()
            for name, file in unscanned.items():
                self.reads.scan(file.source, Path(file.path or self.path))
                for imported in _imported_names(name, file):
                    self._file(imported)
        self._hashed = True

    def _file(self, name: str) -> ModuleFile | None:
        if name not in self.imports:
            if "." in name and not self._file(name.rpartition(".")[0]):
                return None
            file = _locate(name, self.path, self.imports)
            if self._hashed and file:
                raise ImportError(f"fljax cannot follow this import of '{name}'. Import it at the top of {self.path}.")
            if self._hashed:
                return None
            self.imports[name] = file
        return self.imports[name]

    def _private(self, name: str) -> str:
        return f"{self.package}.{name}" if self._file(name.partition(".")[0]) else name

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        private = name if level else self._private(name)
        module = builtins.__import__(private, globals, locals, fromlist, level)
        if private != name and not fromlist:
            return sys.modules[self._private(name.partition(".")[0])]
        return self._importlib if module is importlib else module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(self._private(name), package)

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self.package or not (file := self._file(name)):
            return None
        spec = ModuleSpec(fullname, self, origin=file.path, loader_state=file)
        spec.has_location = file.path is not None
        spec.submodule_search_locations = None if file.folders is None else list(file.folders)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        file = module.__spec__.loader_state
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        exec(compile(file.source, file.path or "", "exec"), vars(module))
        self.modules.append(module)


def _components(module: ModuleType) -> list[Component]:
    return [value for value in vars(module).values() if isinstance(value, Component) and not value.builtin]


def run_plugin(path: Path, imports: Imports) -> Plugin:
    """Run a plugin from these texts, and collect its components. One of its own hides an imported one of that name."""
    importer = _Importer(path, imports)
    try:
        importer.run()
    except (Exception, SystemExit) as error:  # the user's plugin
        sys.meta_path.remove(importer)
        own = {file.path for file in importer.imports.values() if file}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
        places = [f"{frame.filename}, line {frame.lineno}" for frame in frames] or [str(path)]
        where = " calls ".join(dict.fromkeys([places[0], places[-1]]))
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"the plugin {where}: {kind}{str(error).replace(f'{importer.package}.', '')}") from None
    named = _components(importer.modules[-1])
    taken = {(component.kind, component.name) for component in named}
    origins: dict[Component, str] = {}
    for module in importer.modules:
        for component in _components(module):
            if component in named or (component.kind, component.name) not in taken:
                origins.setdefault(component, str(module.__file__))
    return Plugin(path, importer.imports, origins, importer.reads, importer.reads.files)


_LOADED: dict[Path, Plugin] = {}


def load_plugin(path: Path) -> Plugin:
    """Run a file, unless this process has run it and neither it nor any file that it imports or reads has changed."""
    importlib.invalidate_caches()
    main, path = _read(path.absolute()), path.absolute()
    before = _LOADED[path].imports if path in _LOADED else {}
    now = {name: _locate(name, path, before) for name in before if name != MAIN} | {MAIN: main}
    if before != now or _LOADED[path].reads.stale:
        _LOADED[path] = run_plugin(path, {MAIN: main})
    return _LOADED[path]
