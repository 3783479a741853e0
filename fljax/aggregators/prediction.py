"""FLDetector, which bans the clients whose updates are hard to predict from their earlier ones."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import divide
from fljax.aggregators.weighting import average, normalise
from fljax.options import Count, Index
from fljax.recording import RESTART, record

WAIT = 20
"""The rounds before the first test, in the authors' code."""
REFERENCE_SAMPLES = 10
"""The uniform samples that the gap statistic compares the scores with."""


class Dossier(NamedTuple):
    """What `fldetector` remembers. Along an axis of `window`, the oldest comes first."""

    rounds: jax.Array
    model: jax.Array
    aggregate: jax.Array
    model_changes: jax.Array
    """(window, d)"""
    aggregate_changes: jax.Array
    """(window, d)"""
    expected: jax.Array
    """(num_clients, d): each client's last update, carried forward to the last round's model."""
    seen: jax.Array
    """(num_clients,): how many valid updates each has sent."""
    errors: jax.Array
    """(num_clients, window): its latest shares of a round's prediction error."""
    banned: jax.Array
    moved: jax.Array
    """(num_clients,): the summed lengths of what each has added to the aggregates."""


def _empty(updates: jax.Array, *, num_clients: int, window: int) -> Dossier:
    vector, pairs = jnp.zeros_like(updates[0]), jnp.zeros_like(updates, shape=(window, updates.shape[1]))
    return Dossier(
        jnp.int32(0),
        vector,
        vector,
        pairs,
        pairs,
        expected=jnp.zeros_like(updates, shape=(num_clients, len(vector))),
        seen=jnp.zeros(num_clients, jnp.int32),
        errors=jnp.zeros_like(updates, shape=(num_clients, window)),
        banned=jnp.zeros(num_clients, bool),
        moved=jnp.zeros(num_clients, updates.dtype),
    )


@aggregator(
    flat=True,
    init=_empty,
    requires="rounds > start",
    restarts=True,
    revision=2,
    exempt={"blatant attack": "It is FedAvg until it has watched the clients for some rounds."},
)
def fldetector(
    updates: jax.Array,
    *,
    state: Dossier,
    global_params: jax.Array,
    client_ids: jax.Array,
    num_samples: jax.Array,
    valid: jax.Array,
    key: jax.Array,
    num_rounds: int | None,
    window: Count = 10,
    start: Index | None = None,
    restart: bool | Literal["auto"] = "auto",
) -> Aggregate:
    """FedAvg, without the clients whose updates have stood out as hard to predict.

    An L-BFGS matrix B is built from the last `window` changes of the global model θ and of the aggregate. A client's
    update is predicted as its last one plus B(θₜ − θₜ₋₁). Its `score` is its share of the round's summed prediction
    errors, averaged over `window` rounds. After round `start`, once the gap statistic finds two clusters among the
    scores, 2-means splits them, the higher group is banned for good, and training starts again from the first model.
    That happens once, so a false alarm is final. The state holds num_clients + 2 · window + 2 vectors of the model's
    size.

    Departures: the paper trains for its full length after a restart, and here the rounds before it are spent. So after
    a tenth of the rounds, a ban restarts training only if the banned clients made over half of the model's movement.
    The paper has every client in every round. Here an absent client's prediction moves on by each round's
    B(θₜ − θₜ₋₁), its score is the mean over its own last `window` errors, and shares are scaled by the part of the
    round that has a prediction.

    Reference: Zhang, Cao, Jia and Gong, KDD 2022.

    Args:
        window: N, how many pairs of changes make B, and how many errors make a score.
        start: The rounds before the first test; by default the authors' 20, or a quarter of a shorter run.
        restart: Whether a ban restarts training. `true` always does, as in the paper.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> state, given = None, dict(global_params=jnp.zeros(2), key=jax.random.key(0), start=2)
        >>> for sign in (1, -1, 1):  # the last client keeps changing its mind
        ...     updates = jnp.ones((5, 2)).at[4].multiply(sign)
        ...     _, weights, state = fldetector(updates, state=state, **given)
        >>> weights.tolist()
        [0.25, 0.25, 0.25, 0.25, 0.0]
    """
    if start is None:
        start = WAIT if num_rounds is None else min(WAIT, max(num_rounds // 4, 1))
    rows, model = jax.lax.stop_gradient((updates, global_params))
    change = jnp.where(state.rounds > 0, model - state.model, 0)
    expected = state.expected + hessian_product(state.model_changes, state.aggregate_changes, change)
    known = valid & (state.seen[client_ids] > 0)
    shares = normalise(jnp.where(known, tree.norms(expected[client_ids] - rows), 0)) * jnp.mean(known)
    own = state.errors[client_ids]
    own = tree.where(known, jnp.concatenate([own[:, 1:], shares[:, None]], axis=1), own)
    errors, seen = state.errors.at[client_ids].set(own), state.seen.at[client_ids].add(valid)

    scores = divide(jnp.sum(errors, axis=1), jnp.minimum(seen - 1, window))
    testing = (state.rounds >= start) & ~jnp.any(state.banned)
    banned = jnp.where(testing, upper_cluster(scores, seen > 1, key), state.banned)
    record("score", jnp.where(seen > 1, scores, jnp.nan)[client_ids])
    early = num_rounds is None or 10 * state.rounds < num_rounds
    repays = early | (2 * jnp.sum(state.moved, where=banned) > jnp.sum(state.moved))
    record(RESTART, testing & jnp.any(banned) & (repays if restart == "auto" else restart))
    update, weights, _ = average(updates, num_samples * ~banned[client_ids])

    aggregate = jax.lax.stop_gradient(update)
    s, y = (
        jnp.concatenate([old[1:], jnp.where(state.rounds > 0, new, 0)[None]])
        for old, new in [(state.model_changes, change), (state.aggregate_changes, aggregate - state.aggregate)]
    )
    expected = expected.at[client_ids].set(tree.where(valid, rows, expected[client_ids]))
    moved = state.moved.at[client_ids].add(jax.lax.stop_gradient(weights) * tree.norms(rows))
    after = Dossier(state.rounds + 1, model, aggregate, s, y, expected, seen, errors, banned, moved)
    return Aggregate(update, weights, after)


@jax.jit
def hessian_product(model_changes: jax.Array, aggregate_changes: jax.Array, change: jax.Array) -> jax.Array:
    """B · change, for the BFGS matrix of these pairs (s, y). Pairs of zeros are passed over, and a wild result is 0.

    Every vector in the recursion is a combination of the given ones, so it runs on their inner products alone.
    """
    count = len(model_changes)
    arguments = jnp.concatenate([model_changes, change[None]])
    inner = jnp.concatenate(
        [jnp.matmul(arguments, basis.T, precision="highest") for basis in (arguments, aggregate_changes)], axis=1
    )

    def over(numerator: jax.Array, denominator: jax.Array) -> jax.Array:  # for updates, yᵀs is usually negative
        return divide(numerator * jnp.sign(denominator), jnp.abs(denominator))

    def add_pair(pair: jax.Array, images: jax.Array) -> jax.Array:
        """`images` has B times each argument, as coefficients of the arguments and of the y."""
        with_image, with_y = jnp.matmul(inner, images[pair], precision="highest"), inner[:, count + 1 + pair]
        images -= over(with_image, with_image[pair])[:, None] * images[pair]
        return images.at[:, count + 1 + pair].add(over(with_y, with_y[pair]))

    sigma = over(inner[count - 1, -1], inner[count - 1, count - 1])
    images = jax.lax.fori_loop(0, count, add_pair, sigma * jnp.eye(count + 1, 2 * count + 1, dtype=inner.dtype))
    product = sum(map(tree.weighted_sum, (arguments, aggregate_changes), jnp.split(images[-1], [count + 1])))
    return jnp.where(tree.valid_rows(product[None]), product, 0)  # type: ignore[index]


def _two_means(values: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The upper group of the best split of the counted values, and the inertia of one group and of those two."""

    def centred(group: jax.Array) -> jax.Array:
        return jnp.where(group, values - jnp.sum(normalise(group) * values), 0)

    order, below = jnp.argsort(jnp.where(counted, values, jnp.inf)), jnp.arange(1.0, len(values) + 1)
    gains = divide(jnp.square(jnp.cumsum(centred(counted)[order])), below * (jnp.sum(counted) - below))
    upper = counted & (values > values[order[jnp.argmax(gains)]])
    return upper, tree.squared_norms(jnp.stack([centred(counted), centred(upper) + centred(counted & ~upper)]))


@jax.jit
def upper_cluster(scores: jax.Array, counted: jax.Array, key: jax.Array) -> jax.Array:
    """The higher of two clusters among the counted scores, or nobody if the gap statistic finds only one."""
    scores = jnp.where(counted, scores - jnp.min(scores, where=counted, initial=jnp.inf), 0)
    upper, inertia = _two_means(divide(scores, jnp.max(scores)), counted)
    samples, count = jax.random.uniform(key, (REFERENCE_SAMPLES, len(scores))), jnp.sum(counted)
    _, references = jax.vmap(_two_means, (0, None))(samples, jnp.arange(len(scores)) < count)
    one, two = jnp.log(jnp.mean(references, axis=0)) - jnp.log(inertia)
    margin = (1 + 1 / REFERENCE_SAMPLES) ** 0.5 * jnp.std(jnp.log(references[:, 1]))
    return upper & (count > 2) & (one < two - margin)
