"""Rules that run each client's model on the server's anchor set."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators.base import Aggregate, aggregator
from fljax.aggregators.geometry import divide
from fljax.aggregators.inspector import Inspector
from fljax.aggregators.last_layer import reads
from fljax.aggregators.spectral import draw_coordinates
from fljax.aggregators.weighting import average, lowest
from fljax.errors import InputError
from fljax.options import Count, NonNegative
from fljax.recording import record

_RUNS_THE_MODEL = {"scale": "It judges the model that an update gives, and a longer update gives another."}


def _anchor_size(rule: str, inspector: Inspector, least: int) -> int:
    if (size := len(inspector.labels)) < least:
        raise InputError(f"{rule} needs {least} anchor examples, but there are {size}. Raise server.anchor_size.")
    return size


@aggregator(flat=True, requires="n > f", revision=2, exempt=_RUNS_THE_MODEL)
def zeno(
    updates: jax.Array,
    *,
    f: int,
    valid: jax.Array,
    key: jax.Array,
    client_lr: float,
    inspector: Inspector,
    batch_size: Count = 4,
    rho: NonNegative = 0.005,
    penalty: Literal["sum", "mean"] = "sum",
) -> Aggregate:
    """Mean of the n − f updates that most lower the loss on a fresh batch of the server's.

    With η the local rate and L the loss on a batch drawn from the anchor set, an update's `score` is
    L(global) − L(global + xᵢ) − ρ‖xᵢ/η‖², with ρ = `rho` · η. Here a higher score is better. It tolerates a
    faulty majority, and needs only n > f.

    Departures: the paper has one local step in a round. A model whose loss is not finite is never taken. The penalty is
    the paper's. The authors' code divides it by the model's size, and then accepts a huge update that leaves the loss
    as it is, such as one ReLU layer times 20 and the next divided by 20.

    Reference: Xie, Koyejo and Gupta, ICML 2019. The other defaults are those of their code.

    Args:
        batch_size: The examples that score a round. So few give noisy scores.
        rho: ρ as a multiple of η.
        penalty: The `sum` of the coordinates' squares, or their `mean` as in the authors' code.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import Inspector
        >>> inspector = Inspector.of(lambda kernel, x: x @ kernel, jnp.zeros((2, 2)), jnp.eye(2), jnp.arange(2))
        >>> updates = jnp.array([[-1.0, 0, 0, -1], [1, 0, 0, 1], [-1, 0, 0, -1]])
        >>> zeno(updates, f=2, key=jax.random.key(0), client_lr=0.1, inspector=inspector, batch_size=2).weights.tolist()
        [0.0, 1.0, 0.0]
    """
    [batch] = draw_coordinates(key, _anchor_size("zeno", inspector, batch_size), batch_size, 1)
    inputs, labels, rows = inspector.inputs[batch], inspector.labels[batch], jax.lax.stop_gradient(updates)

    def loss(update: jax.Array) -> jax.Array:
        return jnp.mean(inspector.losses(inspector.infer(update, inputs), labels))

    squares = tree.squared_norms(rows) / (rows.shape[1] if penalty == "mean" else 1)
    scores = loss(jnp.zeros_like(rows[0])) - jax.lax.map(loss, rows) - rho * divide(squares, jnp.asarray(client_lr))
    usable = valid & jnp.isfinite(scores)
    record("score", jnp.where(usable, scores, jnp.nan))
    return average(updates, lowest(-scores, len(updates) - f, usable))


@aggregator(flat=True, requires="n >= 4", exempt=_RUNS_THE_MODEL)
def flare(updates: jax.Array, *, valid: jax.Array, inspector: Inspector, examples: Count = 200) -> Aggregate:
    """Mean that favours the clients whose models represent one class as the others' do.

    Rᵢ holds what enters the output layer of global + xᵢ, of width h, for anchor examples of one class. Two clients
    are as far apart as the unbiased MMD²(Rᵢ, Rⱼ) under the kernel exp(−‖u − v‖²/h). Each votes for its ⌊n/2⌋ − 1
    nearest others. The votes c are the `score`, and the weights are softmax(c / mean c), so that no valid client is
    rejected. The model must end in a dense layer, and more than that layer must be trained. Needs n ≥ 4.

    Departures: the class is the anchor set's commonest, so there are often fewer examples than `examples`. The authors'
    code raises a negative MMD² to 0, where similar models then tie; here the estimates themselves are ranked. A model
    with features that are not finite counts as invalid. In next-token prediction the class is the next token.

    Reference: Wang, Xiao, Chen, Hu, Lou and Hou, AsiaCCS 2022.

    Args:
        examples: The most anchor examples to use.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from fljax.aggregators import Inspector
        >>> inputs, labels = jnp.eye(3), jnp.zeros(3, int)
        >>> inspector = Inspector.of(lambda w, x: jnp.tanh(x @ w[0]) @ w[1], jnp.zeros((2, 3, 3)), inputs, labels)
        >>> updates = 0.01 * jax.random.normal(jax.random.key(0), (6, 18))
        >>> int(flare(updates.at[2].add(1), inspector=inspector).weights.argmin())
        2
    """
    _anchor_size("flare", inspector, 2)
    chosen, real = _one_class(inspector.labels, examples)

    @jax.jit
    def represent(update: jax.Array) -> jax.Array:
        return tree.keep(inspector.features(update, inspector.inputs[chosen]), real)

    if not reads(represent, updates[0]):
        raise InputError(
            "flare compares what enters the models' output layers, but only that layer is trained, so all are alike. "
            "Train more of the model, or choose another rule."
        )
    features = jax.lax.map(represent, jax.lax.stop_gradient(updates))
    usable = valid & tree.valid_rows(features)
    distances = mean_discrepancies(tree.keep(features, usable), real)
    others = usable & usable[:, None] & ~jnp.eye(len(valid), dtype=bool)
    votes = jnp.sum(lowest(distances, jnp.maximum(jnp.sum(usable) // 2 - 1, 1), others), axis=0)
    record("score", jnp.where(usable, votes, jnp.nan))
    return average(updates, usable * jnp.exp(divide(votes * jnp.sum(usable), jnp.sum(votes))))


def _one_class(labels: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
    """The positions of up to `most` examples of the commonest class, then filler; and which are not filler."""
    classes, counts = jnp.unique(labels, return_counts=True, size=len(labels))
    members = labels == classes[jnp.argmax(counts)]
    chosen = jnp.argsort(~members, stable=True)[:most]
    return chosen, members[chosen]


@jax.jit
def mean_discrepancies(features: jax.Array, real: jax.Array) -> jax.Array:
    """The `(n, n)` unbiased MMD² between `(n, m, h)` samples, over the `real` ones of the m."""
    n, m, width = features.shape
    first, second = np.triu_indices(n)
    squares = jnp.sum(jnp.square(features), axis=-1)

    def mean_kernel(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        i, j = pair
        gaps = squares[i][:, None] + squares[j] - 2 * jnp.matmul(features[i], features[j].T, precision="highest")
        counted = real & real[:, None] & ~(jnp.eye(m, dtype=bool) & (i == j))
        # The kernel less 1, which cancels below, and so leaves float32's digits to the differences.
        return divide(jnp.sum(jnp.expm1(-jnp.maximum(gaps, 0) / width), where=counted), jnp.sum(counted))

    upper = jax.lax.map(mean_kernel, (first, second))
    means = jnp.zeros((n, n), upper.dtype).at[first, second].set(upper).at[second, first].set(upper)
    return jnp.diagonal(means)[:, None] + jnp.diagonal(means) - 2 * means
