"""Many small arrays as a few. Python pays for each array that a program returns, and each is a transfer from a card."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Named arrays, joined into one for each type. They may gain leading axes, and may be brought to the host."""

    by_type: dict[str, jax.Array]
    places: tuple[tuple[str, str, int, tuple[int, ...]], ...] = field(metadata={"static": True})
    """Each array's name, type, start and shape."""

    @classmethod
    def of(cls, arrays: Mapping[str, jax.Array]) -> "Packed":
        parts: dict[str, list[jax.Array]] = {}
        places = []
        for name, array in sorted(arrays.items()):
            own = parts.setdefault(array.dtype.name, [])
            places.append((name, array.dtype.name, sum(map(len, own)), array.shape))
            own.append(array.ravel())
        return cls({dtype: jnp.concatenate(own) for dtype, own in parts.items()}, tuple(places))

    def unpacked(self) -> dict[str, jax.Array]:
        lead = next(iter(self.by_type.values())).shape[:-1]
        return {
            name: self.by_type[dtype][..., start : start + math.prod(shape)].reshape(lead + shape)
            for name, dtype, start, shape in self.places
        }
