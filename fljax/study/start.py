"""`start_from`: the model that a cell begins with, where that is not a fresh one."""

import functools
import hashlib
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy
from pydantic import Field

from fljax.arrays import read_arrays
from fljax.data import Dataset
from fljax.data.forms import Form, Pixels
from fljax.data.loading import stored_info
from fljax.engine.checkpoint import by_name
from fljax.engine.settings import Section
from fljax.engine.task import Layout, flat_network, tensor_name
from fljax.errors import Damaged, InputError, optional
from fljax.files import cache_dir, fingerprint, sha256, write_atomically
from fljax.models import Network
from fljax.study.flat import Plain
from fljax.study.matrix.paths import START, check_training, dotted, lookup, with_value
from fljax.study.validation import validate
from fljax.tensors import from_tensor, is_tensor

MODEL = "model.safetensors"
_TASK = ("dataset", "model", "precision", "partition", "seed")
_SERVER = ("server.root_size", "server.anchor_size", "server.buffers")
_NOT_INHERITED = (
    "clients.algorithm",
    "clients.sampler",
    "clients.send",
    "clients.dropout",
    "clients.stragglers",
    "clients.delay",
    "clients.private",
)
"""The run that cells start from is plain FedAvg with reliable clients, and has none of these."""


class Prefix(Section):
    rounds: int = Field(ge=0)


def _inherited(path: str) -> bool:
    return path in _SERVER or (path.startswith("clients.") and path not in _NOT_INHERITED)


def prefix_settings(raw: Plain) -> tuple[Plain, list[str]]:
    """The settings of the clean FedAvg run before a cell, and the paths of those that `start_from` itself gives.

    Whatever concerns the rule, the attackers or evaluation is at its default, so that cells share the run. So is a
    setting that `start_from` gives as None. Attackers with copied data are kept, since they decide who holds what.
    """
    given = dotted(raw[START])
    rounds = validate(Prefix, {"rounds": None} | {key: value for key, value in given.items() if "." not in key}).rounds
    changes = {path: value for path, value in given.items() if path != "rounds"}
    for path in changes:
        check_training(path)
    sections = {f"{key}.{name}": value for key in ("clients", "server") for name, value in (raw.get(key) or {}).items()}
    settings = {key: raw[key] for key in _TASK if key in raw} | {"rounds": rounds}
    if isinstance(attackers := raw.get("attackers"), Mapping) and attackers.get("data") == "copied":
        settings["attackers"] = {key: attackers[key] for key in ("data", "count", "fraction") if key in attackers}
    for path, value in ({path: value for path, value in sections.items() if _inherited(path)} | changes).items():
        settings = settings if value is None else with_value(settings, path, value)
    return settings, list(changes)


def with_shared_prefix(settings: Plain, shared: Plain, changed: Iterable[str]) -> Plain:
    """A cell's settings, with the study's `shared` values for its prefix, so that all rules start from one model."""
    if not isinstance(settings[START], Mapping):
        return settings
    paths = filter(_inherited, (".".join(path.split(".")[:2]) for path in changed))
    return settings | {START: {path: lookup(shared, path) for path in paths} | dotted(settings[START])}


@functools.lru_cache(maxsize=64)
def _digest(path: Path, stamp: tuple[int, ...]) -> str:
    """A study's cells name one file, which is read again only when its `stamp` changes."""
    return sha256(path)


@dataclass(frozen=True)
class ModelFile:
    path: Path
    digest: str

    @classmethod
    def find(cls, given: Path) -> "ModelFile":
        """A safetensors file, a saved state dict, or the final model in a cell's folder."""
        path = given / MODEL if os.path.isdir(given) else given
        if not os.path.isfile(path):
            if path is given:
                raise InputError(f"{path} does not exist. Give a cell's folder, a safetensors file, or {{rounds: N}}.")
            raise InputError(f"{given} holds no {MODEL}. Give a done cell's folder, as in results/NAME/cells/CELL.")
        status = path.stat()
        return cls(path, _digest(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)))

    @functools.cached_property
    def notes(self) -> Plain:
        """What fljax stored with the weights: nothing, if another program wrote them."""
        return _read(self.path)[1] or {}

    @property
    def form(self) -> Form | None:
        """How the model's inputs were encoded."""
        return stored_info(self.notes).form if "class_names" in self.notes else None

    @functools.cached_property
    def encoding(self) -> str:
        return fingerprint(self.form and self.form.notes())

    def vector(self, network: Network) -> np.ndarray:
        if sha256(self.path) != self.digest:
            raise InputError(f"{self.path} has changed since the study was loaded. Run the study again.")
        tensors, notes = _read(self.path)
        if network.pytorch and not notes:
            try:
                params, buffers, _ = network.pytorch.from_state_dict(tensors)
            except InputError as error:
                raise InputError(f"the state dict {error}") from None
            tensors = by_name({"params": params, "buffers": buffers})
        return _vector(tensors, self.path, flat_network(network).whole)

    def check(self, network: Network, data: Dataset | None) -> None:
        """Refuse another model, or inputs and classes that mean something else to it."""
        if data and self.form and fingerprint(data.form.notes()) != self.encoding and data.form.kind != Pixels.kind:
            raise InputError(
                f"{self.path} was trained on another encoding of its inputs: other columns, categories or vocabulary "
                "than this dataset has, which is encoded already. Name its file, or give a DataFrame."
            )
        self.vector(network)
        stored, names = self.notes.get("class_names"), list(data.class_names) if data else None
        if stored and names and stored != names:
            if moved := [name for name in names if name in stored and stored.index(name) != names.index(name)]:
                raise InputError(
                    f"{self.path} has the class '{moved[0]}' as number {stored.index(moved[0])}, and this dataset as "
                    f"{names.index(moved[0])}. Give both datasets the same classes."
                )
            warnings.warn(f"start_from: {self.path} was trained on other classes than this dataset's.", stacklevel=2)


def is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(is_tensor, value.values()))


def stored_state_dict(tensors: Mapping[str, object]) -> Path:
    """A file in the cache that holds a live state dict, so that a cell can name it as any other model."""
    content = safetensors.numpy.save({name: from_tensor(tensor).copy() for name, tensor in tensors.items()})
    path = cache_dir() / "state_dicts" / f"{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return path


def _saved_by_pytorch(path: Path) -> dict[str, np.ndarray]:
    torch, advice = optional("torch", "torch"), "Save it with torch.save(module.state_dict(), path)."
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # PyTorch raises many kinds, also for a whole module, whose code it will not run
        raise InputError(f"{path} cannot be read as a state dict. {advice}") from None
    if not is_state_dict(saved):
        holds = (
            f"the keys {', '.join(map(str, list(saved)[:5]))}" if isinstance(saved, Mapping) else type(saved).__name__
        )
        raise InputError(f"{path} is no state dict: it holds {holds}. {advice}")
    return {name: from_tensor(tensor) for name, tensor in saved.items()}


def _read(path: Path) -> tuple[dict[str, np.ndarray], Plain]:
    """The tensors, and the notes of a file that fljax wrote."""
    if path.suffix.lower() in (".pt", ".pth", ".bin"):
        return _saved_by_pytorch(path), {}
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            checksummed = "fljax" in (file.metadata() or {})
        return read_arrays(path) if checksummed else (safetensors.numpy.load_file(path), {})
    except (safetensors.SafetensorError, Damaged, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read as a safetensors file: {error}.") from None


def model_vector(path: Path, layout: Layout) -> np.ndarray:
    """A stored model as the engine's vector. It must have exactly the tensors of the layout."""
    return _vector(_read(path)[0], path, layout)


def _vector(tensors: Mapping[str, np.ndarray], path: Path, layout: Layout) -> np.ndarray:
    wanted = {tensor_name(keys): leaf.shape for keys, leaf in jax.tree.leaves_with_path(layout.shapes)}
    for name in (*wanted, *tensors):
        own, found = wanted.get(name), tensors[name].shape if name in tensors else None
        if own != found:
            has, needs = ("none" if shape is None else f"one of shape {shape}" for shape in (found, own))
            raise InputError(f"{path} holds another model. Under the name {name} it has {has}, and this has {needs}.")
    vector = np.concatenate([tensors[name].astype(np.float32).ravel() for name in wanted])
    if not np.isfinite(vector).all():
        raise InputError(f"{path} holds weights that are not finite.")
    return vector
