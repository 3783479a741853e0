"""The form of text: rows of token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax.data.forms import PADDING, Form, Kind
from fljax.data.text.vocabulary import Vocabulary
from fljax.errors import InputError


def padded(rows: Sequence[Sequence[int] | np.ndarray], length: int) -> np.ndarray:
    result = np.full((len(rows), length), PADDING, np.int32)
    for place, row in zip(result, rows, strict=True):
        place[: len(row)] = row
    return result


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens(Form):
    """Texts, stored as the int32 ids that attacks and models see, and padded on the right."""

    kind: ClassVar[Kind] = "text"
    dtype: ClassVar[type] = np.int32

    vocabulary: Vocabulary = field(metadata={"static": True})
    length: int = field(metadata={"static": True})
    next_token: bool = field(default=False, metadata={"static": True})

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.randint(key, shape, 0, self.vocab_size, jnp.int32)

    def encode(self, raw: Any) -> np.ndarray:
        """A string, or several. A text to classify keeps its first tokens, and one to continue its last."""
        texts = list(raw) if isinstance(raw, Iterable) and not isinstance(raw, str | Mapping) else [raw]
        if hasattr(raw, "columns") or not all(isinstance(text, str) for text in texts):
            raise InputError("the model takes a string, or a list or a column of strings.")
        rows = list(self.vocabulary.tokenize(texts))
        if empty := [place for place, ids in enumerate(rows) if not ids]:
            raise InputError(f"text {empty[0]} is empty.")
        return self.rows(rows)

    def rows(self, tokenized: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
        """Each text's ids as one stored example."""
        if self.next_token:
            return padded([ids[-self.length :] for ids in tokenized], self.length)
        before, after = self.vocabulary.frame
        room = self.length - len(before) - len(after)
        return padded([np.concatenate([before, ids[:room], after]) for ids in tokenized], self.length)

    def show(self, inputs: np.ndarray) -> list[str]:
        return [self.vocabulary.text(row) for row in inputs]

    def notes(self) -> dict[str, object]:
        own = self.vocabulary
        tokenizer = {"spec": own.spec, "unknown": own.unknown, "rare": own.rare}
        return {"tokenizer": tokenizer, "length": self.length, "continues": self.next_token}

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        own = notes["tokenizer"]
        return cls(Vocabulary(own["spec"], own["unknown"], tuple(own["rare"])), notes["length"], notes["continues"])
