"""Importing this module loads Flax, and explains the usual failure: a JAX newer than that Flax knows."""

from importlib.metadata import version

from fljax.errors import InputError

try:
    from flax import nnx as nnx
    from flax import struct as struct
except ModuleNotFoundError as error:
    raise InputError(f"Flax does not load ({error}). Install fljax again, with its dependencies.") from error
except (ImportError, AttributeError) as error:
    raise InputError(
        f"Flax {version('flax')} does not load under JAX {version('jax')} ({error}). Install fljax again, with its "
        "`cuda` or `tpu` extra on an accelerator, and pip will choose versions that work together."
    ) from error
