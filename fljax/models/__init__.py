"""Architectures, and the adapter that turns any Flax NNX or Linen module into pure functions."""

from fljax.models import installation as installation  # first, since the others import Flax

# isort: split
from fljax.models import deep as deep
from fljax.models import pretrained as pretrained
from fljax.models import small as small
from fljax.models import text as text
from fljax.models.adapters import Frozen, FrozenBody
from fljax.models.base import MODELS, Model, Preprocessing, as_model, default_model, model, preprocessing
from fljax.models.network import Network, build_network

__all__ = [
    "MODELS",
    "Frozen",
    "FrozenBody",
    "Model",
    "Network",
    "Preprocessing",
    "as_model",
    "build_network",
    "default_model",
    "model",
    "preprocessing",
]
