"""A pretrained model's files, from a folder or from the Hugging Face hub."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, RootModel, ValidationError

from fljax.data.downloads import offline
from fljax.errors import InputError
from fljax.files import cache_dir, fingerprint, sha256, write_atomically
from fljax.models.base import Preprocessing
from fljax.models.pretrained.configs import (
    ARCHITECTURES,
    Architecture,
    Config,
    Encoding,
    ImageProcessing,
    Modules,
    Pooling,
    ResNetConfig,
    Sentences,
    TextConfig,
    TokenizerConfig,
    VitConfig,
)
from fljax.models.pretrained.hub import Repository

CONFIG, WEIGHTS = "config.json", "model.safetensors"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
IMAGES = "preprocessor_config.json"
MODULES, ENCODING = "modules.json", "config_sentence_transformers.json"
POOLING, SENTENCES = "1_Pooling/config.json", "sentence_bert_config.json"
"""Only the models of Sentence Transformers have these four."""

M = TypeVar("M", bound=BaseModel)


def _read(schema: type[M], path: Path | None) -> M:
    try:
        return schema.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf") if path else "{}")
    except ValidationError as error:
        problem = error.errors()[0]
        key, given = ".".join(map(str, problem["loc"])), problem["input"]
        found = f"`{key}`" if problem["type"] == "missing" else f"`{key}` is {given!r}" if key else "not usable"
        unknown = problem["type"] == "extra_forbidden"
        reason = "that setting is unknown to fljax" if unknown else problem["msg"].removeprefix("Value error, ")
        raise InputError(f"{path}: {found}. {reason[:1].upper()}{reason[1:]}.") from None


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
    """The files that the architecture needs. The weights come last, so that a refused model is not downloaded."""

    def needed(file: str) -> Path:
        if (path := find(file)) is None:
            raise InputError(f"{name} has no {file}. fljax reads {CONFIG}, one {WEIGHTS} and, for text, {TOKENIZER}.")
        return path

    files: dict[str, Path | None] = {CONFIG: (config := needed(CONFIG))}
    if (schema := _schema(name, config)) is VitConfig:
        files[IMAGES] = needed(IMAGES)
    if issubclass(schema, TextConfig):
        files |= {TOKENIZER: needed(TOKENIZER), POOLING: _pooling(name, find), SENTENCES: find(SENTENCES)}
        if not _read(Sentences, files[SENTENCES]).max_length:
            files[TOKENIZER_CONFIG] = find(TOKENIZER_CONFIG)
    return {file: path for file, path in files.items() if path} | {WEIGHTS: needed(WEIGHTS)}


def _pooling(name: str, find: Callable[[str], Path | None]) -> Path | None:
    """The pooling's file, if there is one. Any other step of Sentence Transformers is refused."""
    if not (listed := find(MODULES)):
        return find(POOLING)
    folders = [module.path for module in _read(Modules, listed).root if module.kind == "Pooling"]
    _read(Encoding, find(ENCODING))
    path = find(f"{folders[0]}/{CONFIG}") if folders else None
    if folders and not path:
        raise InputError(f"{name} has no {folders[0]}/{CONFIG}, which its {MODULES} lists. Copy the whole model.")
    return path


@functools.cache
def _from_hub(name: str, cached_only: bool) -> dict[str, Path]:
    return _gather(name, Repository(name, cached_only).find)


def _lowering(tokenizer: Path) -> Path:
    """A tokenizer that puts texts in lower case: this one if it does, or else a changed copy in the cache."""
    spec = _read(RootModel[dict[str, Any]], tokenizer).root
    first = spec.get("normalizer") or {"normalizers": []}
    steps = first.get("normalizers", [first])
    if any(step.get("type") == "Lowercase" or step.get("lowercase") for step in steps):
        return tokenizer
    spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
    path = cache_dir() / "tokenizers" / f"{fingerprint(spec)}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(spec))
    return path


class Source:
    """A model's files as they stood when it was opened."""

    def __init__(self, name: str, files: dict[str, Path]) -> None:
        self.name, self.files = name, files
        self.config = _read(_schema(name, files[CONFIG]), files[CONFIG])
        self.pooling = _read(Pooling, files.get(POOLING))

    @functools.cached_property
    def digest(self) -> str:
        """The tokenizer's config only cuts texts, which shows in the dataset's digest."""
        return fingerprint({file: sha256(path) for file, path in self.files.items() if file != TOKENIZER_CONFIG}, 64)

    @functools.cached_property
    def preprocessing(self) -> Preprocessing:
        if isinstance(self.config, ResNetConfig):
            return Preprocessing("images", mean=self.config.pretrained_cfg.mean, std=self.config.pretrained_cfg.std)
        if isinstance(self.config, VitConfig):
            images = _read(ImageProcessing, self.files[IMAGES])
            return Preprocessing("images", mean=images.image_mean, std=images.image_std)
        sentences, most = _read(Sentences, self.files.get(SENTENCES)), self.config.positions
        length = sentences.max_length or _read(TokenizerConfig, self.files.get(TOKENIZER_CONFIG)).model_max_length
        tokenizer = _lowering(self.files[TOKENIZER]) if sentences.do_lower_case else self.files[TOKENIZER]
        return Preprocessing("text", tokenizer, int(min(length or most, most)))


@functools.lru_cache(maxsize=1)
def tensors(source: Source) -> dict[str, np.ndarray]:
    """Its weights, under the names that they have in a model without a task's head."""
    try:
        stored = safetensors.numpy.load_file(source.files[WEIGHTS])
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot read {source.files[WEIGHTS]}: {error}. Replace the file.") from None

    def plain(name: str) -> str:
        name = re.sub(r"^((distil)?bert\.|roberta\.|vit\.|model\.)?(transformer\.)?", "", name)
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
