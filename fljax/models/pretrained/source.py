"""A pretrained model's files, from a folder or from the Hugging Face hub."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ValidationError

from fljax.data.downloads import offline
from fljax.errors import InputError, optional
from fljax.files import fingerprint, sha256
from fljax.models.base import Preprocessing
from fljax.models.pretrained.configs import ARCHITECTURES, Architecture, Config, Pooling, ResNetConfig, Sentences

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
POOLING, SENTENCES = "1_Pooling/config.json", "sentence_bert_config.json"
"""Only the models of Sentence Transformers have these two."""

M = TypeVar("M", bound=BaseModel)


def _read(schema: type[M], path: Path | None) -> M:
    try:
        return schema.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf") if path else "{}")
    except ValidationError as error:
        problem = error.errors()[0]
        key, given = ".".join(map(str, problem["loc"])), problem["input"]
        found = f"`{key}`" if problem["type"] == "missing" else f"`{key}` is {given!r}" if key else "not usable"
        raise InputError(f"{path}: {found}. {problem['msg']}.") from None


def _schema(name: str, config: Path) -> type[Config]:
    declared = _read(Architecture, config)
    architecture = declared.architecture or declared.model_type
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"the architecture of {name} is '{architecture or 'not given'}'. fljax has {', '.join(ARCHITECTURES)}; the "
            "ResNets as timm stores them, as in timm/resnet50.a1_in1k."
        )
    return ARCHITECTURES[architecture]


def _gather(name: str, find: Callable[[str], Path | None]) -> dict[str, Path]:
    """The files that the architecture needs. The config comes first, so that a refused model is not downloaded."""

    def needed(file: str) -> Path:
        if (path := find(file)) is None:
            raise InputError(f"{name} has no {file}. fljax reads {CONFIG}, one {WEIGHTS} and, for text, {TOKENIZER}.")
        return path

    files = {CONFIG: needed(CONFIG)}
    if _schema(name, files[CONFIG]) is not ResNetConfig:
        files |= {TOKENIZER: needed(TOKENIZER)} | {file: path for file in (POOLING, SENTENCES) if (path := find(file))}
    return files | {WEIGHTS: needed(WEIGHTS)}


@functools.cache
def _from_hub(name: str, cached_only: bool) -> dict[str, Path]:
    hub, errors = (optional(module, "pretrained") for module in ("huggingface_hub", "huggingface_hub.errors"))
    repository, _, revision = name.partition("@")

    def find(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, file, revision=revision or None, local_files_only=cached_only))
        except errors.HFValidationError:
            raise InputError(f"source '{name}' is neither a folder nor a hub name such as OWNER/MODEL.") from None
        except Exception as error:  # the library passes on those of its HTTP client
            uncached = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and (not uncached or file in (POOLING, SENTENCES)):
                return None
            if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
                cause = "the hub has no such model, or none that you have access to"
            else:
                cause = "FLJAX_OFFLINE forbids downloads" if cached_only else f"the hub cannot be reached ({error})"
            raise InputError(
                f"source '{name}' is no folder here, and {cause}. Check the name, or put the model's {CONFIG}, "
                f"{WEIGHTS} and, for text, {TOKENIZER} in a folder (`hf download {repository} --local-dir FOLDER` does "
                "so), and give that as the source."
            ) from None

    return _gather(name, find)


class Source:
    """A model's files as they stood when it was opened."""

    def __init__(self, name: str, files: dict[str, Path]) -> None:
        self.name, self.files = name, files
        self.config = _read(_schema(name, files[CONFIG]), files[CONFIG])
        self.pooling = _read(Pooling, files.get(POOLING))

    @functools.cached_property
    def digest(self) -> str:
        return fingerprint({file: sha256(path) for file, path in self.files.items()}, 64)

    @functools.cached_property
    def preprocessing(self) -> Preprocessing:
        if isinstance(self.config, ResNetConfig):
            return Preprocessing("images", mean=self.config.pretrained_cfg.mean, std=self.config.pretrained_cfg.std)
        length = _read(Sentences, self.files.get(SENTENCES)).max_seq_length or self.config.positions
        return Preprocessing("text", self.files[TOKENIZER], min(length, self.config.positions))


@functools.lru_cache(maxsize=1)
def tensors(source: Source) -> dict[str, np.ndarray]:
    """Its weights, under the names that they have in a model without a task's head."""
    try:
        stored = safetensors.numpy.load_file(source.files[WEIGHTS])
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot read {source.files[WEIGHTS]}: {error}. Replace the file.") from None

    def plain(name: str) -> str:
        name = name.removeprefix("bert.").removeprefix("transformer.")
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    return {plain(name): tensor for name, tensor in stored.items()}


@functools.lru_cache(maxsize=16)
def _opened(name: str, files: tuple[tuple[str, Path, int, int], ...]) -> Source:
    return Source(name, {file: path for file, path, *_ in files})


def open_source(source: str) -> Source:
    """The same object for as long as the files' sizes and times stay the same."""
    if not source:
        raise InputError("it needs a source, as in {name: pretrained, source: timm/resnet18.a1_in1k}.")
    folder = Path(os.path.expanduser(source))
    if os.path.isfile(folder):
        raise InputError(f"source '{source}' is a file. Give the folder that holds {CONFIG} and {WEIGHTS}.")
    if os.path.isdir(folder):
        files = _gather(source, lambda file: path.absolute() if (path := folder / file).is_file() else None)
    else:
        files = _from_hub(source, offline())
    stamps = [(file, path, path.stat().st_size, path.stat().st_mtime_ns) for file, path in files.items()]
    return _opened(source, tuple(stamps))
