"""Rules that describe each update by a few numbers, and keep those whose numbers are ordinary."""

import functools

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import cosine_distances, cosines, divide, manhattan_distances
from fljax.aggregators.sorting import kth_magnitude
from fljax.aggregators.weighting import (
    StaticShare,
    average,
    clipped_average,
    deviations,
    lowest,
    normalise,
    share_of,
    valid_median,
)
from fljax.options import Positive
from fljax.recording import record


@aggregator(
    flat=True,
    requires="n >= 4",
    exempt={"blatant attack": "Its whitening lets no update stand far out, so a huge one can be among the kept."},
)
def multi_metrics(
    updates: jax.Array, *, global_params: jax.Array, num_samples: jax.Array, valid: jax.Array, keep: StaticShare = 0.3
) -> Aggregate:
    """Mean of the updates that differ least from the others in angle, Manhattan distance and length together.

    With the local models θᵢ = global + xᵢ, client i has tᵢ = Σⱼ ((1 − cos(θᵢ, θⱼ))², ‖xᵢ − xⱼ‖₁, |‖θᵢ‖ − ‖θⱼ‖|). With C
    the sample covariance of the tᵢ, its `score` is tᵢᵀC⁻¹tᵢ, which is not centred. The ⌊keep · n⌋ lowest are averaged
    by their numbers of examples. C lets no update stand far out, so a huge one can be among them. Needs n ≥ 4.

    Departures: these are the features of the authors' code, which differ from the paper's. A singular C, as when few
    updates are distinct, is replaced by its pseudo-inverse. At least one update is kept.

    Reference: Huang, Li, Chen, Shi and Gao, ICCV 2023.

    Args:
        keep: The share of the updates to average. Static under `jit`.

    Examples:
        >>> import jax
        >>> updates = jax.random.normal(jax.random.key(0), (10, 50))
        >>> int((multi_metrics(updates, global_params=updates[0] ** 2).weights > 0).sum())
        3
    """
    scores = _whitened_squares(dissimilarities(updates, global_params, valid), valid)
    record("score", jnp.where(valid, scores, jnp.nan))
    return average(updates, num_samples * lowest(scores, share_of("keep", keep, len(updates)), valid))


@jax.jit
def dissimilarities(updates: jax.Array, model: jax.Array, valid: jax.Array) -> jax.Array:
    """`(n, 3)`: each client's summed differences from the other valid ones."""
    updates, model = jax.lax.stop_gradient((updates, model))
    models = model + updates
    # ‖θᵢ‖ − ‖θ‖, in a form that does not cancel when the update is far shorter than the model.
    growth = divide(
        2 * tree.dots(updates, model) + tree.squared_norms(updates), tree.norms(models) + jnp.linalg.norm(model)
    )
    gaps = jnp.square(cosine_distances(models)), manhattan_distances(updates), jnp.abs(growth[:, None] - growth)
    others = valid & valid[:, None] & ~jnp.eye(len(valid), dtype=bool)
    return jnp.sum(jnp.stack(gaps), axis=-1, where=others).T


@jax.jit
def _whitened_squares(features: jax.Array, valid: jax.Array) -> jax.Array:
    """tᵀC⁻¹t for each row. C is never formed, since that would square the condition number."""
    features = divide(features, jnp.max(features, axis=0))
    centred = tree.keep(features - tree.weighted_sum(features, normalise(valid)), valid)
    spread = jnp.linalg.norm(centred, axis=0)
    whitened = jnp.matmul(divide(features, spread), jnp.linalg.pinv(divide(centred, spread)), precision="highest")
    return (jnp.sum(valid) - 1) * tree.squared_norms(whitened)


@aggregator(flat=True)
def alignins(
    updates: jax.Array,
    *,
    global_params: jax.Array,
    num_samples: jax.Array,
    valid: jax.Array,
    top_share: StaticShare = 0.3,
    lambda_c: Positive = 1.0,
    lambda_s: Positive = 1.0,
) -> Aggregate:
    """Clipped mean of the updates that align as the others do, with the global model and with the majority's signs.

    Let aᵢ = cos(xᵢ, global), and let bᵢ be the share of the ⌊top_share · d⌋ largest magnitudes of xᵢ whose sign is that
    of Σⱼ sign(xⱼ). With z(v) = |v − median v| / std v, an update is kept if z(a) < `lambda_c` and z(b) < `lambda_s`.
    The kept are clipped to the lower median of their norms and averaged by their numbers of examples; if there is
    none, the step is zero. The `score` is the larger of z(a) / `lambda_c` and z(b) / `lambda_s`. The defaults reject
    about half of a round's honest clients.

    Departures: z is 0 where all values are equal, for which the authors' code rejects everyone. Magnitudes that tie
    for the last places share them.

    Reference: Xu, Zhang and Hu, CVPR 2025.

    Args:
        top_share: The share of an update's coordinates whose signs count. Static under `jit`.
        lambda_c: The bound on the cosine, in deviations from the median.
        lambda_s: The bound on the agreement of signs, likewise.

    Examples:
        >>> import jax.numpy as jnp
        >>> updates = jnp.array([[2.0, 1.0], [2.0, 1.0], [-2.0, -1.0]])
        >>> alignins(updates, global_params=jnp.ones(2)).weights.tolist()
        [0.5, 0.5, 0.0]
    """
    agreement = sign_agreement(updates, share_of("top_share", top_share, updates.shape[1]))
    angle, signs = deviations(cosines(updates, global_params), valid), deviations(agreement, valid)
    kept = valid & (angle < lambda_c) & (signs < lambda_s)
    record("score", jnp.where(valid, jnp.maximum(angle / lambda_c, signs / lambda_s), jnp.nan))
    return clipped_average(updates, num_samples * kept, valid_median(tree.norms(updates), kept, lower=True))


@functools.partial(jax.jit, static_argnames="k")
def sign_agreement(updates: jax.Array, k: int) -> jax.Array:
    """The share of each row's k largest magnitudes that have the majority's sign."""
    signs, magnitudes, edge = jnp.sign(updates), jnp.abs(updates), kth_magnitude(updates, k)
    agrees, above, tied = signs == jnp.sign(jnp.sum(signs, axis=0)), magnitudes > edge, magnitudes == edge
    count = functools.partial(jnp.sum, axis=1)
    return (count(agrees & above) + (k - count(above)) * (count(agrees & tied) / count(tied))) / k
