"""Architectures, and the adapter that turns any Flax NNX or Linen module into pure functions."""

from fljax.models import installation as installation  # first, since the others import Flax

# isort: split
from fljax.models import deep as deep
from fljax.models import small as small
from fljax.models.base import MODELS, Model, as_model, model
from fljax.models.network import Network, build_network

__all__ = ["MODELS", "Model", "Network", "as_model", "build_network", "model"]
