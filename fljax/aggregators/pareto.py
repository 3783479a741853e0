"""FedPareto, which weighs clients by four objectives at once."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import AfterValidator, ConfigDict, with_config
from typing_extensions import TypedDict

from fljax import metrics, tree
from fljax.aggregators.base import Aggregate, Evidence, aggregator
from fljax.aggregators.geometry import cosines
from fljax.aggregators.weighting import normalise
from fljax.options import Count, Fraction, NonNegative


@with_config(ConfigDict(extra="forbid"))
class ObjectiveWeights(TypedDict, total=False):
    accuracy: NonNegative
    calibration: NonNegative
    fairness: NonNegative
    robustness: NonNegative


STUDY_WEIGHTS: ObjectiveWeights = {"accuracy": 0.5, "calibration": 0.2, "fairness": 0.1, "robustness": 0.2}


def _completed(weights: ObjectiveWeights) -> ObjectiveWeights:
    return {**STUDY_WEIGHTS, **weights}


class Settings(NamedTuple):
    """The options that may be traced."""

    objective_weights: ObjectiveWeights
    fairness_strength: float
    pareto_bonus: float
    trust_penalty: float
    temperature: float
    entropy_reg: float
    reliability_momentum: float


def _neutral_reliability(*, num_clients: int) -> jax.Array:
    return jnp.full(num_clients, 0.5, jnp.float32)


@aggregator(flat=True, init=_neutral_reliability, _root_by_epochs=True)
def fedpareto(
    updates: jax.Array,
    *,
    reported_evidence: Evidence,
    root_update: jax.Array,
    state: jax.Array,
    client_ids: jax.Array,
    valid: jax.Array,
    objective_weights: Annotated[ObjectiveWeights, AfterValidator(_completed)] = STUDY_WEIGHTS,
    fairness_strength: NonNegative = 0.15,
    pareto_bonus: NonNegative = 0.05,
    trust_penalty: NonNegative = 0.1,
    temperature: NonNegative = 1.0,
    entropy_reg: Fraction = 0.25,
    reliability_momentum: Fraction = 0.9,
    ece_bins: Count = 15,
) -> Aggregate:
    """Mean weighted by each client's accuracy, calibration, fairness and robustness, judged on its local model.

    The objectives are anchor accuracy, −ECE on the anchor set, 1 − local accuracy, and ½ max(0, cos(xᵢ, r)) + ½ ρᵢ,
    for the root update r and the client's reliability ρᵢ. Rescaled to [0, 1] over the round, they are A, C, F and R.
    The score is sᵢ = w_A Aᵢ + w_C Cᵢ + w_F φ Fᵢ + w_R Rᵢ + b / rankᵢ − p (1 − Rᵢ), where rankᵢ is 1 plus the number
    of clients that dominate i. With v the Euclidean projection of exp(T s) onto the simplex, the weights are
    wᵢ = (1 − e) vᵢ + e / n. The state is ρ, which starts at 0.5 and moves to μ ρᵢ + (1 − μ)(wᵢ + Rᵢ) / 2. A client
    with an invalid update or non-finite evidence is left out of all this, with wᵢ = Rᵢ = 0.

    There is no guarantee for any f, since each client keeps a weight of e / n. The evidence describes the local
    model before an attack changed its update, as published; see `fedpareto_verified`.

    Reference: Mazumdar, Rakesh and Samanta, arXiv 2608.11423, as defined by the code of RobustFL-Bench.

    Args:
        objective_weights: w_A, w_C, w_F and w_R, as `accuracy`, `calibration`, `fairness` and `robustness`. Those left
            out keep their defaults.
        fairness_strength: φ, a further factor on fairness.
        pareto_bonus: b, the bonus of a client that none dominates.
        trust_penalty: p, the penalty on low robustness.
        temperature: T, which multiplies the scores.
        entropy_reg: e, the share of the weight that is spread evenly.
        reliability_momentum: μ, the share of a client's reliability that a round keeps.
        ece_bins: Bins of the calibration error.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fljax import Evidence
        >>> evidence = Evidence(jnp.array([[[0.9, 0.1]], [[0.1, 0.9]]]), jnp.array([0]), jnp.array([0.8, 0.8]))
        >>> updates = jnp.array([[1.0], [-1.0]])
        >>> fedpareto(updates, reported_evidence=evidence, root_update=jnp.ones(1)).weights.tolist()
        [0.875, 0.125]
    """
    settings = Settings(
        objective_weights,
        fairness_strength,
        pareto_bonus,
        trust_penalty,
        temperature,
        entropy_reg,
        reliability_momentum,
    )
    return _aggregate(updates, reported_evidence, root_update, state, client_ids, valid, settings, ece_bins)


@aggregator(flat=True, init=_neutral_reliability, _root_by_epochs=True)
def fedpareto_verified(
    updates: jax.Array,
    *,
    evidence: Evidence,
    root_update: jax.Array,
    state: jax.Array,
    client_ids: jax.Array,
    valid: jax.Array,
    objective_weights: Annotated[ObjectiveWeights, AfterValidator(_completed)] = STUDY_WEIGHTS,
    fairness_strength: NonNegative = 0.15,
    pareto_bonus: NonNegative = 0.05,
    trust_penalty: NonNegative = 0.1,
    temperature: NonNegative = 1.0,
    entropy_reg: Fraction = 0.25,
    reliability_momentum: Fraction = 0.9,
    ece_bins: Count = 15,
) -> Aggregate:
    """FedPareto, judged on the model that each submitted update really gives.

    The formula and the options are those of `fedpareto`. The evidence describes the global model plus the submitted
    update, so an attacker cannot show one model and send another. There is still no guarantee for any f.

    Reference: a variant, made for fljax, of Mazumdar, Rakesh and Samanta, arXiv 2608.11423.

    Args:
        objective_weights: The weights of `accuracy`, `calibration`, `fairness` and `robustness` in the score.
        fairness_strength: φ, a further factor on fairness.
        pareto_bonus: b, the bonus of a client that none dominates.
        trust_penalty: p, the penalty on low robustness.
        temperature: T, which multiplies the scores.
        entropy_reg: e, the share of the weight that is spread evenly.
        reliability_momentum: μ, the share of a client's reliability that a round keeps.
        ece_bins: Bins of the calibration error.

    Examples:
        >>> import jax.numpy as jnp
        >>> from fljax import Evidence
        >>> evidence = Evidence(jnp.array([[[0.9, 0.1]], [[0.1, 0.9]]]), jnp.array([0]), jnp.array([0.8, 0.8]))
        >>> fedpareto_verified(jnp.array([[1.0], [-1.0]]), evidence=evidence, root_update=jnp.ones(1)).update.tolist()
        [0.75]
    """
    settings = Settings(
        objective_weights,
        fairness_strength,
        pareto_bonus,
        trust_penalty,
        temperature,
        entropy_reg,
        reliability_momentum,
    )
    return _aggregate(updates, evidence, root_update, state, client_ids, valid, settings, ece_bins)


@functools.partial(jax.jit, static_argnames="bins")
def _aggregate(
    updates: jax.Array,
    evidence: Evidence,
    root_update: jax.Array,
    state: jax.Array,
    client_ids: jax.Array,
    valid: jax.Array,
    settings: Settings,
    bins: int,
) -> Aggregate:
    probs, labels, local_accuracy = map(jnp.asarray, evidence)
    if probs.shape[:2] != (len(updates), len(labels)) or local_accuracy.shape != valid.shape:
        shapes = probs.shape, labels.shape, local_accuracy.shape
        raise ValueError(f"evidence on n = {len(updates)} updates has shapes (n, m, C), (m,) and (n,), not {shapes}")
    valid &= jnp.all(jnp.isfinite(probs), axis=(1, 2)) & jnp.isfinite(local_accuracy)
    evidence = Evidence(tree.keep(probs, valid), labels, tree.keep(local_accuracy, valid))
    reliability = state[client_ids]
    table = objectives(evidence, cosines(updates, root_update), reliability, valid, bins)
    sharp = _project_exponentials(settings.temperature * scores(table, valid, settings), valid)
    weights = (1 - settings.entropy_reg) * sharp + settings.entropy_reg * normalise(valid)
    momentum = settings.reliability_momentum
    reliability = momentum * reliability + (1 - momentum) * (weights + table[:, 3]) / 2
    state = state.at[client_ids].set(reliability.astype(state.dtype))
    return Aggregate(tree.weighted_sum(updates, weights), weights, state)


def objectives(evidence: Evidence, cosine: jax.Array, reliability: jax.Array, valid: jax.Array, bins: int) -> jax.Array:
    """The `(n, 4)` table of A, C, F and R, each rescaled over the valid rows. A constant column is 0."""
    probs, labels, local_accuracy = evidence
    accuracy = jax.vmap(lambda p: metrics.accuracy(jnp.argmax(p, axis=-1), labels))(probs)
    ece = jax.vmap(lambda p: metrics.ece(p, labels, bins=bins))(probs)
    raw = jnp.stack([accuracy, -ece, 1 - local_accuracy, (jnp.maximum(cosine, 0) + reliability) / 2], axis=1)
    raw = jnp.where(valid[:, None], raw, raw[jnp.argmax(valid)])  # a copy of a valid row moves neither extreme
    low, span = jnp.min(raw, axis=0), jnp.ptp(raw, axis=0)
    varies = span > 1e-8 + 1e-5 * jnp.abs(low)
    return jnp.where(varies & valid[:, None], (raw - low) / jnp.where(varies, span, 1), 0)


def pareto_ranks(table: jax.Array, valid: jax.Array) -> jax.Array:
    """1 plus the number of valid rows that are no worse in every objective and better in one."""
    dominates = jnp.all(table >= table[:, None], axis=-1) & jnp.any(table > table[:, None], axis=-1)
    return 1 + jnp.sum(dominates & valid, axis=1)


def scores(table: jax.Array, valid: jax.Array, settings: Settings) -> jax.Array:
    """Each client's score s."""
    accuracy, calibration, fairness, robustness = table.T
    weights = _completed(settings.objective_weights)
    return (
        weights["accuracy"] * accuracy
        + weights["calibration"] * calibration
        + weights["fairness"] * settings.fairness_strength * fairness
        + weights["robustness"] * robustness
        + settings.pareto_bonus / pareto_ranks(table, valid)
        - settings.trust_penalty * (1 - robustness)
    )


def _project_exponentials(exponents: jax.Array, valid: jax.Array) -> jax.Array:
    """The point of the simplex over the valid rows that is nearest to exp(exponents)."""
    # A common shift leaves the projection as it is, and whatever lies 1 below the largest entry gets nothing.
    exponents = jnp.where(valid, exponents, jnp.min(exponents))
    top = jnp.max(exponents)
    shifted = jnp.exp(jnp.minimum(top, 40)) * jnp.expm1(exponents - top)
    shifted = jnp.where(valid, jnp.maximum(shifted, -2), -2)
    level = jnp.max((jnp.cumsum(jnp.sort(shifted, descending=True)) - 1) / jnp.arange(1, len(valid) + 1))
    return jnp.where(valid, jnp.maximum(shifted - level, 0), 0)
