"""Rules that bound how hard one update can pull."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.sorting import column_median
from fljax.aggregators.weighting import average, clipped_average, radius, with_noise
from fljax.options import Count, NonNegative, Positive

SMOOTHING = 0.01
"""The geometric median's ν, as a share of the updates' median distance from its start."""
TINY = 1e-18
"""The least ν. It takes over when most updates are the start itself."""


@aggregator(flat=True, requires="n > 2f", revision=2)
def geometric_median(
    updates: jax.Array,
    *,
    valid: jax.Array,
    nu: Positive | None = None,
    iterations: Count = 8,
    start: Literal["median", "mean", "zero"] = "median",
) -> Aggregate:
    """The point of least summed distance to the updates, approached by smoothed Weiszfeld steps.

    From the coordinate-wise median z, repeat βᵢ = 1 / max(ν, ‖z − xᵢ‖) and z = Σ βᵢxᵢ / Σ βᵢ. Clients count equally.
    Needs n > 2f.

    Departures: the authors take 3 steps from the mean with ν = 1e-6, and ByzFL takes them from zero. A few steps cannot
    come back from a mean that attackers have dragged away, nor leave a point on which attackers sit, such as zero.

    Reference: Pillutla, Kakade and Harchaoui, IEEE Transactions on Signal Processing 2022 (RFA).

    Args:
        nu: ν, which covers z landing on an update; by default a hundredth of the updates' median distance from the
            start. Once all distances are below it, the rule is a plain mean.
        iterations: The number of steps.
        start: The first z: the coordinate-wise `median`, the `mean` or `zero`.

    Examples:
        >>> import jax.numpy as jnp
        >>> round(geometric_median(jnp.array([[1.0], [2.0], [100.0]]), iterations=50).update.item(), 3)
        2.0
    """
    return _weiszfeld(updates, valid, nu, iterations, start)


@functools.partial(jax.jit, static_argnames=("iterations", "start"))
def _weiszfeld(updates: jax.Array, valid: jax.Array, nu: float | None, iterations: int, start: str) -> Aggregate:
    first = column_median(updates) if start == "median" else average(updates, valid & (start == "mean")).update
    least = jnp.maximum(SMOOTHING * radius(updates - first, valid, None), TINY) if nu is None else nu

    def step(_: jax.Array, last: Aggregate) -> Aggregate:
        distances = jnp.maximum(least, tree.norms(updates - last.update))
        # The unit cancels in the mean. It keeps the gradient within float32's range.
        unit = jnp.min(jax.lax.stop_gradient(distances), where=valid, initial=tree.MAX_NORM)
        return average(updates, jnp.where(valid, unit / distances, 0))

    return jax.lax.fori_loop(0, iterations, step, Aggregate(first, jnp.zeros(len(updates), updates.dtype)))


def _origin(updates: jax.Array) -> jax.Array:
    return jnp.zeros_like(updates[0])


@aggregator(flat=True, init=_origin, requires="n > 2f", revision=2)
def centered_clipping(
    updates: jax.Array,
    *,
    state: jax.Array,
    valid: jax.Array,
    gossip: bool,
    tau: Positive | None = None,
    iterations: Count = 1,
) -> Aggregate:
    """The previous aggregate, moved by the mean of the updates' clipped differences from it.

    The state v starts at 0. Each iteration sets v ← v + meanᵢ clip(xᵢ − v, τ). The weights are those of the clipped
    differences, and so are equal. Needs n > 2f; the analysis also assumes client momentum. Under a `topology`, v starts
    every round at the node's own model, which is ClippedGossip (He, Karimireddy and Jaggi, 2022).

    Departures: the authors' τ is a constant, 100 in units of summed gradients. Updates are far shorter, so that would
    clip nothing. The whole median distance is too wide: attackers then push v far enough to lengthen the next round's
    distances, and the radius runs away.

    Reference: Karimireddy, He and Jaggi, ICML 2021.

    Args:
        tau: τ, the radius; by default half the median of ‖xᵢ − v‖ in each iteration.
        iterations: The number of iterations in a round.

    Examples:
        >>> import jax.numpy as jnp
        >>> centered_clipping(jnp.array([[1.0], [1.0], [2.0], [64.0]]), tau=2.0).update.tolist()
        [1.5]
    """
    return _recentre(updates, jnp.zeros_like(state) if gossip else state, valid, tau, iterations)


@functools.partial(jax.jit, static_argnames="iterations")
def _recentre(updates: jax.Array, centre: jax.Array, valid: jax.Array, tau: float | None, iterations: int) -> Aggregate:
    def step(centre: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        limit = radius(updates - centre, valid, None) / 2 if tau is None else tau
        move = clipped_average(updates - centre, valid, limit)
        return centre + move.update, move.weights

    centre, weights = jax.lax.scan(step, centre, length=iterations)
    return Aggregate(jnp.where(jnp.any(valid), centre, 0), weights[-1], centre)


@aggregator(flat=True, revision=2)
def norm_clipping(
    updates: jax.Array,
    *,
    valid: jax.Array,
    key: jax.Array | None = None,
    max_norm: Positive | None = None,
    noise_std: NonNegative = 0.0,
) -> Aggregate:
    """Mean of the updates, each cut to one length, with optional noise ("weak DP").

    The aggregate is meanᵢ clip(xᵢ, M) + N(0, σ²I), the noise added once. A client's influence is at most M / n. The
    weights are those of the clipped updates, and so are equal. The noise gives no formal privacy.

    Departures: the paper's M is a constant, such as 3, that suits its own task. The default suits any, but needs an
    honest majority.

    Reference: Sun, Kairouz, Suresh and McMahan, arXiv 1911.07963.

    Args:
        max_norm: M, the longest that an update may be; by default the round's median length.
        noise_std: σ, the noise's deviation; 0.025 is the usual weak DP. Above 0, a call needs `key`.

    Examples:
        >>> import jax.numpy as jnp
        >>> norm_clipping(jnp.array([[1.0], [64.0]]), max_norm=2.0).update.tolist()
        [1.5]
    """
    return with_noise(clipped_average(updates, valid, radius(updates, valid, max_norm)), key, noise_std)
