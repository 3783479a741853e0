"""Local training on a device's lanes: loading a client, making its batch, one step, and storing its model.

Both loops are made of these functions. Rates, seeds, rounds and attacks' float options are data.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import tree
from fljax.attacks.base import DataAttack
from fljax.data import augment
from fljax.engine.planning.streams import as_key
from fljax.engine.task import Layout, Task, cross_entropy, to_unit
from fljax.registry import Configured
from fljax.tree import PyTree, Update

T = TypeVar("T")
AUGMENT, POISON, DROPOUT = range(3)
"""What is folded into a batch's key for each use."""


class Starts(NamedTuple):
    """What a round's jobs begin from, by cell. A field is None if no cell needs it."""

    model: jax.Array
    rates: jax.Array
    """Learning rate, momentum, weight decay and proximal strength; without the last if no cell has one."""
    correction: jax.Array | None
    """(cells, n + 1, parameters): added to each gradient."""
    mask: jax.Array | None
    """The factor on an attacker's steps."""
    round: jax.Array
    attacker: jax.Array
    """(cells, n + 1), as in `Cast`."""
    attack: jax.Array
    """Which of `attacks` is the cell's, or -1."""
    attacks: tuple[Configured[DataAttack], ...]


class Lane(NamedTuple):
    """One client in training. What is shaped like the parameters is a vector, or a pytree inside a compiled loop."""

    buffers: jax.Array
    params: Update
    velocity: Update
    rates: jax.Array
    origin: Update | None = None
    """The global parameters, for the proximal term."""
    correction: Update | None = None
    mask: Update | None = None

    def unflattened(self, layout: Layout) -> "Lane":
        vectors = self._replace(buffers=None, rates=None)  # type: ignore[arg-type]
        return jax.tree.map(layout.unflatten, vectors)._replace(buffers=self.buffers, rates=self.rates)


class Batch(NamedTuple):
    images: jax.Array
    labels: jax.Array
    size: jax.Array
    """The number of real examples, which come first."""
    key_bits: jax.Array

    def key(self, use: int) -> jax.Array:
        return jax.random.fold_in(as_key(self.key_bits), use)


def _take(array: jax.Array, *index: ArrayLike) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds")


def _cell_and_row(starts: Starts, job: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.divmod(jnp.maximum(job, 0), starts.attacker.shape[1])


def fresh_lanes(task: Task, starts: Starts, jobs: jax.Array) -> Lane:
    """Lanes at the start of these jobs, which keep nothing of the jobs before."""

    def one(job: jax.Array) -> Lane:
        cell, row = _cell_and_row(starts, job)
        buffers, params = jnp.split(_take(starts.model, cell), [task.net.buffers.size])
        rates, attacks = _take(starts.rates, cell), _take(starts.attacker, cell, row) >= 0
        return Lane(
            buffers,
            params,
            jnp.zeros_like(params),
            rates,
            origin=params if len(rates) == 4 else None,
            correction=None if starts.correction is None else _take(starts.correction, cell, row),
            mask=None if starts.mask is None else jnp.where(attacks, _take(starts.mask, cell), 1),
        )

    return over_rows(one, jobs)


def over_rows(fn: Callable[..., T], *stacked: PyTree) -> T:
    """`jax.vmap(fn)(*stacked)`. A single row is not batched, so that a CPU gets plain slices and products."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(fn)(*stacked)
    return as_one(fn(*only(stacked)))


def as_one(row: T) -> T:
    return jax.tree.map(lambda leaf: leaf[None], row)


def only(stacked: T) -> T:
    return jax.tree.map(lambda leaf: leaf[0], stacked)


def store(task: Task, models: jax.Array, lanes: Lane, slots: jax.Array) -> jax.Array:
    """`models`, with each lane's model in its slot. A slot past the end takes nothing."""
    trained = over_rows(lambda lane: jnp.concatenate([lane.buffers, task.net.params.ravel(lane.params)]), lanes)
    return models.at[slots].set(trained, mode="drop")


@jax.jit
def poison(task: Task, attack: Configured[DataAttack], batch: Batch, round: ArrayLike, attacker: ArrayLike) -> Batch:
    images, labels = attack(
        batch.images,
        batch.labels,
        key=batch.key(POISON),
        round=round,
        attacker_index=attacker,
        count=batch.size,
        num_classes=task.num_classes,
        pixel_mean=task.pixels.mean,
        pixel_std=task.pixels.std,
    )
    return batch._replace(images=images, labels=labels)


def batches(task: Task, starts: Starts, orders: jax.Array, jobs: jax.Array) -> Batch:
    """Each lane's batch: gathered, augmented and, for an attacker, poisoned."""

    def gather(order: jax.Array) -> Batch:
        images, labels = (_take(array, order[:-3]) for array in (task.x_train, task.y_train))
        # The minimum keeps the scaling from fusing with the normalisation, which would round apart from attacked cells.
        batch = Batch(jnp.minimum(to_unit(images), 1), labels, order[-3].astype(jnp.int32), order[-2:])
        if task.augmentation:
            return batch._replace(images=augment(batch.images, batch.key(AUGMENT), task.augmentation))
        return batch

    def poisoned(attack: Configured[DataAttack], batch: Batch, cell: jax.Array, attacker: jax.Array) -> Batch:
        own = jax.tree.map(lambda option: option[cell], attack)
        changed = poison(task, own, batch, starts.round[cell], jnp.maximum(attacker, 0))
        return jax.tree.map(functools.partial(jnp.where, attacker >= 0), changed, batch)

    made = over_rows(gather, orders)
    cells, rows = _cell_and_row(starts, jobs)
    for number, attack in enumerate(starts.attacks):
        attackers = jnp.where((jobs >= 0) & (starts.attack[cells] == number), starts.attacker[cells, rows], -1)
        apply = functools.partial(over_rows, functools.partial(poisoned, attack))
        made = jax.lax.cond(jnp.any(attackers >= 0), apply, lambda made, *_: made, made, cells, attackers)
    return made


def _descend(lane: Lane, gradient: Update) -> Lane:
    lr, momentum, weight_decay, *proximal = lane.rates
    if proximal:
        gradient = optax.tree.add_scale(gradient, proximal[0], optax.tree.sub(lane.params, lane.origin))
    if lane.correction is not None:
        gradient = optax.tree.add(gradient, lane.correction)
    sgd = optax.chain(optax.add_decayed_weights(weight_decay), optax.trace(momentum), optax.scale(-lr))
    change, state = sgd.update(gradient, optax.tree.set(sgd.init(lane.params), trace=lane.velocity), lane.params)
    params = optax.apply_updates(lane.params, change if lane.mask is None else optax.tree.mul(change, lane.mask))
    return lane._replace(params=params, velocity=optax.tree.get(state, "trace"))


@jax.jit
def step(task: Task, lanes: Lane, batches: Batch, busy: jax.Array) -> Lane:
    """One step on every busy lane. A short batch is filled by repeating its real examples, at loss weight 0."""
    net = task.net

    def loss(params: Update, buffers: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        position = jnp.arange(len(batch.labels))
        real, source = position < batch.size, position % batch.size
        images = task.pixels.normalise(_take(batch.images, source))
        logits, buffers = task.train_logits(params, buffers, images, real, batch.key(DROPOUT))
        return jnp.sum(jnp.where(real, cross_entropy(logits, batch.labels[source]), 0)) / batch.size, buffers

    def summed(params: Update) -> tuple[jax.Array, jax.Array]:
        losses, buffers = over_rows(loss, params, lanes.buffers, batches)
        return losses.sum(), buffers

    # Lanes are independent, so this equals `vmap(grad)`, which would hide the kernels' gradients from cuDNN.
    flat = not isinstance(lanes.params, dict)
    gradients, buffers = jax.grad(summed, has_aux=True)(net.params.unflatten(lanes.params) if flat else lanes.params)
    if flat:  # the barrier keeps the concatenation a plain copy; fused into the optimiser, it branches on every element
        gradients = jax.lax.optimization_barrier(over_rows(net.params.ravel, gradients))
    stepped = over_rows(_descend, lanes._replace(buffers=buffers), gradients)
    if len(busy) == 1:  # a device's only lane is stored as soon as it ends
        return stepped
    buffers, params = tree.where(busy, stepped[:2], lanes[:2])
    return stepped._replace(buffers=buffers, params=params)
