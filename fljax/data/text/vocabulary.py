"""Tokenizers of the `tokenizers` library: learned from the training text, or read from a tokenizer.json file."""

import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fljax.errors import InputError, optional

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

UNKNOWN = "[UNK]"
BATCH = 1024

_ALONE = r"!-&(-/:-@\[-`{-¿×÷" + "\u2010-\u2bff\u3001-\u30ff\u3400-\u9fff\U0001f000-\U0001faff"
"""Punctuation, symbols, emoji, and scripts that are written without spaces."""
_WORD = rf"[^\s'{_ALONE}]+(?:'[^\s'{_ALONE}]+)*|\S"
"""It names its characters, since Python and the library disagree on what a letter is."""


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
        library, counts = optional("tokenizers", "text"), Counter[str]()
        for text in texts:
            if characters:
                counts.update(unicodedata.normalize("NFC", text))
            else:
                counts.update(re.findall(_WORD, unicodedata.normalize("NFKC", text).lower().replace("’", "'")))
        tokens = [UNKNOWN, *sorted(counts, key=lambda token: (-counts[token], token))][:size]
        tokenizer = library.Tokenizer(library.models.WordLevel({token: n for n, token in enumerate(tokens)}, UNKNOWN))
        normalizers = library.normalizers
        if characters:
            tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), library.decoders.Fuse()
            tokenizer.pre_tokenizer = library.pre_tokenizers.FixedLength(1)
        else:
            steps = normalizers.NFKC(), normalizers.Lowercase(), normalizers.Replace("’", "'")
            tokenizer.normalizer = normalizers.Sequence(steps)
            tokenizer.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(_WORD), "removed", invert=True)
        return cls(json.dumps(json.loads(tokenizer.to_str()), sort_keys=True), unknown=0)

    @classmethod
    def read(cls, path: Path) -> Self:
        """The tokenizer in a file.

        Args:
            path: A tokenizer.json file.
        """
        optional("tokenizers", "text")
        try:
            spec = path.read_text(encoding="utf-8-sig")
            tokenizer, model = _compiled(spec), json.loads(spec)["model"]
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the tokenizer {path}: {error}.") from None
        return cls(spec, tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id"))

    @property
    def size(self) -> int:
        return _compiled(self.spec).get_vocab_size()

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text to classify, such as `[CLS]` and `[SEP]`."""
        [bare], framed = self.tokenize(["a"]), _compiled(self.spec).encode("a", padding=None, truncation=None).ids
        start = next(place for place in range(len(framed) + 1) if framed[place : place + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    def tokenize(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Each text's ids, without the frame. A special token's name in a text is plain text.

        Args:
            texts: Texts of any length.
        """
        for start in range(0, len(texts), BATCH):
            batch = texts[start : start + BATCH]
            encodings = _compiled(self.spec).encode_batch(
                batch, add_special_tokens=False, encode_special_tokens=True, padding=None, truncation=None
            )
            yield from (encoding.ids for encoding in encodings)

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
        return _compiled(self.spec).decode([int(n) for n in ids if n >= 0], skip_special_tokens=False)


@functools.lru_cache(maxsize=8)
def _compiled(spec: str) -> "CompiledTokenizer":
    return optional("tokenizers", "text").Tokenizer.from_str(spec).compile()
