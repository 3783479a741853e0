"""Made-up images, tables and text, and a small model for each."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fljax.check.samples import CLASSES
from fljax.data.forms import Form, Pixels
from fljax.data.tables import Column, Columns
from fljax.data.text import Tokens, Vocabulary
from fljax.errors import InputError, suggest
from fljax.tree import PyTree

SIZE, HIDDEN = 256, 8
WORDS = "the a this film story day was is not very good bad long quiet and but i it of".split()  # noqa: SIM905


class Examples(NamedTuple):
    """A dataset, as it is stored."""

    form: Form
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def inputs(self, positions: np.ndarray | slice) -> jax.Array:
        """Training examples, as attacks see them."""
        return self.form.decode(jnp.asarray(self.x_train[positions]))

    def params(self, seed: int) -> PyTree:
        width = self.form.vocab_size or self.x_train[0].size
        rng, layers = np.random.default_rng([5, seed]), {"dense": (width, HIDDEN), "head": (HIDDEN, CLASSES)}
        return {
            name: {"kernel": rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, "bias": np.zeros(shape[1], "f4")}
            for name, shape in layers.items()
        }

    def logits(self, inputs: jax.Array, params: PyTree) -> jax.Array:
        x = jax.nn.one_hot(inputs, size).mean(axis=1) if (size := self.form.vocab_size) else self.form.normalise(inputs)
        hidden = jnp.tanh(x.reshape(len(x), -1) @ params["dense"]["kernel"] + params["dense"]["bias"])
        return hidden @ params["head"]["kernel"] + params["head"]["bias"]


def _images(rng: np.random.Generator, names: list[str]) -> tuple[Form, np.ndarray]:
    form = Pixels(np.full(3, 0.5, np.float32), np.full(3, 0.25, np.float32), (32, 32, 3))
    brightness = rng.integers(128, 256, (2 * SIZE, 1, 1, 1))  # as in real data, some direction stands out
    return form, rng.integers(0, brightness, (2 * SIZE, *form.shape)).astype(np.uint8)


def _table(rng: np.random.Generator, names: list[str]) -> tuple[Form, np.ndarray]:
    numbers = [Column(name) for name in dict.fromkeys([*names, *(f"x{place}" for place in range(12))])]
    categories = np.eye(3)[rng.integers(0, 3, 2 * SIZE)]
    correlated = 0.8 * rng.normal(size=(2 * SIZE, 1)) + 0.6 * rng.normal(size=(2 * SIZE, len(numbers)))
    rows = np.concatenate([correlated, categories], axis=1, dtype=np.float32)
    return Columns((*numbers, Column("made-up category", ("a", "b", "c")))), rows


def _text(rng: np.random.Generator, names: list[str]) -> tuple[Form, np.ndarray]:
    texts, rare = [" ".join(rng.choice(WORDS, rng.integers(4, 32))) for _ in range(2 * SIZE)], "cf mn tq"
    learned = Vocabulary.learn([*texts, *names, rare], 1000)
    form = Tokens(Vocabulary(learned.spec, learned.unknown, tuple(learned.ids(rare))), length=32)
    return form, form.encode(texts)


_MAKERS = {"images": _images, "tables": _table, "text": _text}


def _strings(values: Iterable[object]) -> list[str]:
    nested = (_strings(value) if isinstance(value, list | tuple | dict) else [value] for value in values)
    return [value for own in nested for value in own if isinstance(value, str)]


def made_up(kind: str, options: Iterable[object]) -> Examples:
    """The strings among an attack's options may name columns or words, so a table or a vocabulary has them too."""
    if kind not in _MAKERS:
        raise InputError(f"unknown kind of data '{kind}'. {suggest(kind, _MAKERS)}")
    form, stored = _MAKERS[kind](np.random.default_rng(0), _strings(options))
    labels = np.arange(SIZE, dtype=np.int32) % CLASSES
    return Examples(form, stored[:SIZE], labels, stored[SIZE:], labels)
