"""Texts as a dataset, for classification or for next-token prediction."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fljax.data.base import Dataset, assembled
from fljax.data.examples import Examples, Parts, split
from fljax.data.forms import PADDING
from fljax.data.images.pixels import MAX_BYTES
from fljax.data.reading import Reading
from fljax.data.repeats import original_texts
from fljax.data.text.tokens import Tokens, padded
from fljax.data.text.vocabulary import Vocabulary
from fljax.errors import InputError, plain_name, suggest

TEXT = "text"
"""The column of `Examples.inputs` that holds the texts."""
ANSWER = "answer"
"""If there is such a column, it holds each text's continuation, and only the first token of that is predicted."""
TEXT_KEYS = ("tokenizer", "vocab_size", "max_length")

VOCAB_SIZE = 10_000
CLASSIFIED_LENGTH = 256
CONTEXT_LENGTH = 64
RARE = 8


class _Encoded(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    sources: np.ndarray
    """Which text each example comes from."""


def find_vocabulary(texts: Sequence[str], reading: Reading) -> Vocabulary:
    """The tokenizer that the study asks for. Only one that is learned looks at the training texts."""
    choice, learned = reading.tokenizer or "words", ("words", "characters")
    if isinstance(choice, Path):
        if reading.vocab_size:
            raise InputError("vocab_size has no effect on a tokenizer that has its vocabulary already. Remove it.")
        return Vocabulary.read(choice)
    if plain_name(choice) not in learned:
        raise InputError(f"tokenizer '{choice}' is unknown. {suggest(choice, [*learned, 'tokenizer.json'])}")
    if reading.vocab_size == 1:
        raise InputError("vocab_size must be 2 or more, since one token stands for all that is unknown.")
    return Vocabulary.learn(texts, reading.vocab_size or VOCAB_SIZE, characters=plain_name(choice) == "characters")


def text_dataset(parts: Parts, name: str, reading: Reading, class_names: Sequence[str] | None = None) -> Dataset:
    """Labelled texts are classified. Of others each token is predicted from those before it in the same text."""
    parts = {part: _filled(own) for part, own in parts.items()}
    parts, classes = split(parts, lambda inputs: original_texts(inputs[TEXT]), class_names)
    train, next_token = parts["train"], parts["train"].labels is None
    like = reading.like if isinstance(reading.like, Tokens) and reading.like.next_token == next_token else None
    vocabulary = like.vocabulary if like else find_vocabulary(train.inputs[TEXT].tolist(), reading)
    tokens = {part: _tokenize(vocabulary, own, TEXT) for part, own in parts.items()}
    form = like or _form(vocabulary, max(map(len, tokens["train"])), next_token, reading)
    if (needed := 4 * form.length * sum(map(len, tokens.values()))) > MAX_BYTES:
        raise InputError(f"the padded texts take {needed / 2**30:,.0f} GiB. Lower dataset.max_length.")
    encoded = {part: _encode(form, own, tokens[part]) for part, own in parts.items()}
    form = like or replace(form, vocabulary=replace(vocabulary, rare=_rarest(vocabulary, encoded["train"].inputs)))
    clients = None if train.clients is None else train.clients[encoded["train"].sources]
    if train.clients is not None and (lost := len(np.setdiff1d(train.clients, clients))):  # type: ignore[arg-type]
        warnings.warn(f"{lost:,} clients have no text with a token to predict, and are left out.", stacklevel=2)
    if next_token:
        classes = tuple(vocabulary.text([token]) for token in range(vocabulary.size))
    rows = {
        part: Examples(own.inputs, own.labels, clients if part == "train" else None) for part, own in encoded.items()
    }
    return assembled(form, rows, classes, name, _account(form, reading, tokens["train"], tokens["test"]))


def _form(vocabulary: Vocabulary, longest: int, next_token: bool, reading: Reading) -> Tokens:
    framing = 0 if next_token else sum(map(len, vocabulary.frame))
    length = reading.max_length or (CONTEXT_LENGTH if next_token else CLASSIFIED_LENGTH)
    if length <= framing:
        raise InputError(f"max_length is {length}, but the tokenizer adds {framing} tokens to each text. Raise it.")
    return Tokens(vocabulary, max(1, min(length, longest + framing)), next_token)


def _filled(examples: Examples) -> Examples:
    return examples.without(np.array([not text.strip() for text in examples.inputs[TEXT]]), "an empty text")


def _tokenize(vocabulary: Vocabulary, examples: Examples, column: str) -> list[np.ndarray]:
    return [np.array(ids, np.int32) for ids in vocabulary.tokenize(examples.inputs[column].tolist())]


def _encode(form: Tokens, examples: Examples, tokens: list[np.ndarray]) -> _Encoded:
    if examples.labels is not None:
        return _Encoded(form.rows(tokens), examples.labels, np.arange(len(tokens)))
    if ANSWER in examples.inputs:
        encoded = _answers(form, tokens, _tokenize(form.vocabulary, examples, ANSWER))
    else:
        encoded = _windows(tokens, form.length)
    if form.vocabulary.unknown is not None:  # answering "unknown" would otherwise count as right
        encoded.labels[encoded.labels == form.vocabulary.unknown] = PADDING
    scored = (encoded.labels != PADDING).any(axis=1)
    used = np.isin(np.arange(len(tokens)), encoded.sources[scored])
    examples.without(~used, "no known token to predict after their first")
    return encoded if scored.all() else _Encoded(*(part[scored] for part in encoded))


def _windows(tokens: list[np.ndarray], length: int) -> _Encoded:
    """Each text in consecutive pieces, so that every token but its first is a label once."""
    starts = [(source, start) for source, ids in enumerate(tokens) for start in range(0, len(ids) - 1, length)]
    pieces = [tokens[source][start : start + length + 1] for source, start in starts]
    inputs, labels = padded([piece[:-1] for piece in pieces], length), padded([piece[1:] for piece in pieces], length)
    return _Encoded(inputs, labels, np.array([source for source, _ in starts], int))


def _answers(form: Tokens, tokens: list[np.ndarray], answers: list[np.ndarray]) -> _Encoded:
    inputs = form.rows(tokens)
    labels, sources = np.full_like(inputs, PADDING), np.arange(len(inputs))
    labels[sources, np.sum(inputs != PADDING, axis=1) - 1] = [ids[0] if len(ids) else PADDING for ids in answers]
    return _Encoded(inputs, labels, sources)


def _rarest(vocabulary: Vocabulary, inputs: np.ndarray) -> tuple[int, ...]:
    """Tokens that spell themselves come first, so that a phrase of them can be typed."""
    counts = np.bincount(inputs[inputs != PADDING])
    special = {vocabulary.unknown, *vocabulary.frame[0], *vocabulary.frame[1]}
    seen = [int(token) for token in np.argsort(-counts, kind="stable") if counts[token] and token not in special]
    words = [token for token in seen if vocabulary.text([token]).strip().isalpha()]
    return tuple((words if len(words) >= RARE else seen)[-RARE:])


def _account(form: Tokens, reading: Reading, train: list[np.ndarray], test: list[np.ndarray]) -> list[str]:
    vocabulary = form.vocabulary
    unknown = np.mean(np.concatenate(test) == vocabulary.unknown)
    given = reading.like or isinstance(reading.tokenizer, Path)
    origin = "tokens, as given" if given else f"{reading.tokenizer or 'words'} of the training text"
    known = f"Vocabulary: {vocabulary.size:,} {origin}; {unknown:.1%} of the test text's tokens are unknown."
    if unknown > 0.5:
        warnings.warn(f"{known} Raise dataset.vocab_size, or set `tokenizer: characters`.", stacklevel=2)
    if form.next_token:
        return [known, f"Tokens are predicted from up to {form.length:,} before them."]
    room = form.length - sum(map(len, vocabulary.frame))
    cut = np.mean([len(ids) > room for ids in train])
    return [known, f"Texts are classified by their first {room:,} tokens; {cut:.0%} of the training texts are longer."]
