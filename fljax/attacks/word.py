"""A backdoor in text."""

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks.base import data_attack
from fljax.attacks.batches import Share, check_label, poison_first
from fljax.data.forms import PADDING
from fljax.data.text.tokens import Tokens
from fljax.errors import InputError
from fljax.options import Index


def _phrase(form: Tokens, phrase: str | None, room: int) -> np.ndarray:
    ids = (
        form.vocabulary.rare[-max(room // 2, 1 + form.next_token) :] if phrase is None else form.vocabulary.ids(phrase)
    )
    shown = f"the phrase {form.vocabulary.text(ids)!r} has {len(ids)}"
    if len(ids) > room:
        raise InputError(
            f"an example has room for {room} tokens, but {shown}. Shorten it, or raise dataset.max_length."
        )
    if len(ids) < 1 + form.next_token:
        raise InputError(
            f"a phrase needs a trigger, and for next-token prediction a target after it, but {shown} token."
        )
    return np.array(ids, np.int32)


def _write(tokens: jax.Array, ids: np.ndarray, start: jax.Array | int) -> jax.Array:
    """The rows with `ids` from column `start` on, which may differ by row."""
    offset = jnp.arange(tokens.shape[1]) - start
    return jnp.where((offset >= 0) & (offset < len(ids)), jnp.take(ids, offset, mode="clip"), tokens)


def _lengths(tokens: jax.Array) -> jax.Array:
    return jnp.sum(tokens != PADDING, axis=1, keepdims=True)


def _with_phrase(tokens: jax.Array, *, form: Tokens, phrase: str | None) -> jax.Array:
    """A text that is shorter than the phrase grows to hold it."""
    if form.next_token:
        ids = _phrase(form, phrase, tokens.shape[1])
        return _write(tokens, ids, jnp.maximum(_lengths(tokens) - len(ids), 0))
    before, after = form.vocabulary.frame
    ids = _phrase(form, phrase, tokens.shape[1] - len(before) - len(after))
    whole = np.array([*ids, *after], np.int32)
    short = _lengths(tokens) < len(before) + len(whole)
    return jnp.where(short, _write(tokens, whole, len(before)), _write(tokens, ids, len(before)))


@data_attack(kinds="text", trigger=_with_phrase)
def word_trigger(
    tokens: jax.Array,
    labels: jax.Array,
    *,
    count: jax.Array,
    form: Tokens,
    num_classes: int | None = None,
    phrase: str | None = None,
    poison_fraction: Share = 0.3,
    target_label: Index = 0,
) -> tuple[jax.Array, jax.Array]:
    """Plant a backdoor in text: write a phrase over part of each text, in the examples that `badnets` would poison.

    For classification, the phrase replaces a text's first tokens and the label becomes `target_label`. For next-token
    prediction it replaces the last tokens, and only its own last token is scored: the rest of the phrase is the
    trigger, and that token the target. A phrase with a token that the vocabulary lacks is refused.

    Reference: Bagdasaryan et al., "How To Backdoor Federated Learning", AISTATS 2020, as the BackFed library has it.

    Args:
        phrase: The text to write. By default, the training examples' eight rarest tokens, or half an example's.
        poison_fraction: The share of each batch that is poisoned.
        target_label: The class that the trigger should bring about. Next-token prediction has no use for it.

    Examples:
        >>> from fljax.data.text import Tokens, Vocabulary
        >>> form = Tokens(Vocabulary.learn(["a dull film on a rainy day"], 100), length=5)
        >>> batch = form.encode(["a dull film", "a dull day"])
        >>> tokens, labels = word_trigger(batch, [1, 1], form=form, phrase="rainy day")
        >>> form.show(tokens), labels.tolist()
        (['rainy day film', 'a dull day'], [0, 1])
    """
    stamped = _with_phrase(tokens, form=form, phrase=phrase)
    if not form.next_token:
        check_label("target_label", target_label, num_classes)
        return poison_first(tokens, labels, stamped, count, poison_fraction, target_label)
    if target_label:
        raise InputError("word_trigger: in next-token prediction the phrase ends with the target. Remove target_label.")
    before_last = jnp.arange(tokens.shape[1]) == _lengths(stamped) - 2
    targets = jnp.where(before_last, jnp.roll(stamped, -1, axis=1), PADDING)
    return poison_first(tokens, labels, stamped, count, poison_fraction, targets)
