"""Tokenizers of the `tokenizers` library: learned from the training text, or read from a tokenizer.json file."""

import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from fljax.errors import InputError, optional

UNKNOWN = "[UNK]"
BATCH = 1024

_ALONE = r"!-&(-/:-@\[-`{-¿×÷" + "\u2010-\u2bff\u3001-\u30ff\u3400-\u9fff\U0001f000-\U0001faff"
"""Punctuation, symbols, emoji, and scripts that are written without spaces."""
_WORD = rf"[^\s'{_ALONE}]+(?:'[^\s'{_ALONE}]+)*|\S"
"""It names its characters, since Python and the library disagree on what a letter is."""
_WORD_IN_PYTHON = re.compile(_WORD.replace(r"\s", r"\t-\r \x85\u1680"))
"""Python would also take four control characters for spaces. Other spaces are gone after NFKC, or are in `_ALONE`."""

# A learned tokenizer is written out here, in the format of tokenizers 1.0, since its text counts in a cell's name and
# so must not depend on the library's version.
_UNUSED = dict.fromkeys(("decoder", "padding", "piece_normalizer", "post_processor", "role_to_token", "truncation"))
_CHARACTERS = {
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "FixedLength", "length": 1},
    "decoder": {"type": "Fuse"},
}
_APOSTROPHES = {"type": "Replace", "pattern": {"String": "’"}, "content": "'"}
_PATTERN = {"Regex": {"pattern": _WORD, "syntax": "fancy_regex"}}
_WORDS = {
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}, _APOSTROPHES]},
    "pre_tokenizer": {"type": "Split", "pattern": _PATTERN, "behavior": "Removed", "invert": True},
}


def _words(text: str) -> list[str]:
    """As the library splits them. It lowers each letter alone, and so never makes a final sigma."""
    return _WORD_IN_PYTHON.findall(unicodedata.normalize("NFKC", text).replace("Σ", "σ").lower().replace("’", "'"))


@dataclass(frozen=True)
class Vocabulary:
    """A dataset's tokenizer.

    Args:
        spec: The tokenizer, as the text of a tokenizer.json file.
        unknown: The id that stands for all that is not in the vocabulary, if there is one.
        rare: The ids of up to eight tokens that are rarest in the training examples, the rarest last.
    """

    spec: str = field(repr=False)
    unknown: int | None = None
    rare: tuple[int, ...] = ()

    @classmethod
    def learn(cls, texts: Iterable[str], size: int, *, characters: bool = False) -> Self:
        """The most frequent words, in lower case, or characters. Ties go by spelling, so every process learns alike.

        Args:
            texts: The training texts.
            size: The most tokens, of which one is for all the others.
            characters: Whether tokens are characters and not words.
        """
        optional("tokenizers", "text")
        counts = Counter[str]()
        for text in texts:
            counts.update(unicodedata.normalize("NFC", text) if characters else _words(text))
        tokens = [UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token))][:size]
        model = {"type": "WordLevel", "unk_token": UNKNOWN, "vocab": {token: n for n, token in enumerate(tokens)}}
        spec: dict[str, object] = {"version": "2.0", "added_tokens": [], "model": model, **_UNUSED}
        return cls(json.dumps(spec | (_CHARACTERS if characters else _WORDS), sort_keys=True), unknown=0)

    @classmethod
    def read(cls, path: Path) -> Self:
        """The tokenizer in a file.

        Args:
            path: A tokenizer.json file.
        """
        optional("tokenizers", "text")
        try:
            spec = path.read_text(encoding="utf-8-sig")
            tokenizer, model = _opened(spec).tokenizer, json.loads(spec)["model"]
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the tokenizer {path}: {error}.") from None
        return cls(spec, tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id"))

    @property
    def size(self) -> int:
        return _opened(self.spec).tokenizer.get_vocab_size()

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text to classify, such as `[CLS]` and `[SEP]`."""
        [bare], [framed] = (_opened(self.spec).encode(["a"], framed) for framed in (False, True))
        start = next(place for place in range(len(framed) + 1) if framed[place : place + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def tokenize(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Each text's ids, without the frame. A special token's name in a text is plain text.

        Args:
            texts: Texts of any length.
        """
        for start in range(0, len(texts), BATCH):
            yield from _opened(self.spec).encode(texts[start : start + BATCH], framed=False)

    def ids(self, phrase: str) -> list[int]:
        """The ids of a phrase, which is refused unless every token of it is known.

        Args:
            phrase: A word or more.
        """
        [ids] = self.tokenize([phrase])
        if not ids:
            raise InputError(f"the phrase {phrase!r} has no token.")
        if self.unknown in ids:
            words = phrase.split()
            strange = [word for word, own in zip(words, self.tokenize(words), strict=True) if self.unknown in own]
            raise InputError(
                f"the vocabulary of {self.size:,} tokens cannot express {', '.join(map(repr, strange or [phrase]))}, "
                "which would be read like any other unknown text. Choose a phrase from the training text, or raise "
                "dataset.vocab_size."
            )
        return ids

    def text(self, ids: Iterable[int]) -> str:
        """What these tokens spell.

        Args:
            ids: Token ids. Padding is passed over.
        """
        return _opened(self.spec).tokenizer.decode([int(n) for n in ids if n >= 0], skip_special_tokens=False)


class _Opened(NamedTuple):
    """A tokenizer of any version of the library, with the keywords that make it neither pad nor cut."""

    tokenizer: Any
    keywords: dict[str, object]

    def encode(self, texts: Sequence[str], framed: bool) -> list[list[int]]:
        return [own.ids for own in self.tokenizer.encode_batch(texts, add_special_tokens=framed, **self.keywords)]


@functools.lru_cache(maxsize=8)
def _opened(spec: str) -> _Opened:
    """Transformers, and so Colab, needs a version before 1.0."""
    library = optional("tokenizers", "text")
    if hasattr(library.Tokenizer, "compile"):
        keywords: dict[str, object] = {"encode_special_tokens": True, "padding": None, "truncation": None}
        return _Opened(library.Tokenizer.from_str(spec).compile(), keywords)
    try:
        tokenizer = library.Tokenizer.from_str(_in_first_format(spec, library.__version__))
    except Exception as error:  # these versions raise nothing narrower
        raise InputError(str(error)) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return _Opened(tokenizer, {})


def _in_first_format(spec: str, installed: str) -> str:
    """A tokenizer as versions before 1.0 read it. Of the later format, only what `learn` writes is known to agree."""
    parts = json.loads(spec)
    if parts.get("version") != "2.0":
        return spec
    if not any((_UNUSED | kind).items() <= parts.items() for kind in (_WORDS, _CHARACTERS)):
        raise InputError(f"it was saved by tokenizers 1.0 or later, and {installed} is installed. Upgrade tokenizers")
    if "pattern" in parts["pre_tokenizer"]:
        parts["pre_tokenizer"]["pattern"] = {"Regex": _WORD}
    return json.dumps({key: value for key, value in parts.items() if value is not None} | {"version": "1.0"})
