"""Finding a change of a network's weights that leaves its function as it is."""

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators.geometry import divide
from fljax.tree import PyTree


def rescaling(weights: jax.Array, gradient: jax.Array, shapes: PyTree) -> jax.Array:
    """Exponents v, one for each weight, such that c^v · weights computes the same for any c > 0, if there are any.

    A ReLU layer times c is undone by the next layer's kernel over c. Then the loss does not change with c, so both have
    the same ⟨weights, gradient⟩. That finds such a pair in any pytree, whatever its names and order.
    """
    paths, leaves = zip(*jax.tree.leaves_with_path(shapes), strict=True)
    sizes = [int(np.prod(leaf.shape)) for leaf in leaves]
    layers = [path[:-1] or path for path in paths]
    in_layer = np.array([[own == layer for own in layers] for layer in dict.fromkeys(layers)])
    is_kernel = np.array([len(leaf.shape) > 1 for leaf in leaves])
    pulls = jnp.stack([part.sum() for part in jnp.split(weights * gradient, np.cumsum(sizes)[:-1])])
    by_layer = jnp.sum(in_layer * pulls, axis=1, keepdims=True)
    mismatch = jnp.where(is_kernel & ~in_layer, divide(jnp.abs(by_layer - pulls), jnp.abs(pulls)), jnp.inf)
    layer, kernel = jnp.unravel_index(jnp.argmin(jnp.where(pulls == 0, jnp.inf, mismatch)), mismatch.shape)
    exponents = jnp.asarray(in_layer, weights.dtype)[layer] - (jnp.arange(len(leaves)) == kernel)
    return jnp.concatenate([jnp.full(size, exponent) for size, exponent in zip(sizes, exponents, strict=True)])
