"""Text: its tokenizers, and its examples for classification and for next-token prediction."""

from fljax.data.text.tokens import Tokens
from fljax.data.text.vocabulary import Vocabulary

__all__ = ["Tokens", "Vocabulary"]
