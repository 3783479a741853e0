"""The programs that run on the lanes: making a batch, poisoning it, and one step of SGD on every lane at once.

They are driven from Python, because on a CPU, convolutions' gradients run about 30 times slower inside a compiled loop.
Only a network without convolutions, whose step costs little more than a dispatch, takes several steps in one call.
Rates, seeds and rounds are data, and poisoning is a program of its own, so the step compiles once for a task.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from fljax.attacks.base import DataAttack
from fljax.data import Augmentation, augment
from fljax.engine.streams import as_key
from fljax.engine.task import LANES, SPLIT, WHOLE, FlatNetwork, Pixels, to_unit
from fljax.registry import Configured

AUGMENT, POISON, DROPOUT = range(3)
"""What is folded into a batch's key for each use."""


class Extras(NamedTuple):
    """Vectors that only some cells' steps read. Each one that is present makes another compiled step."""

    origin: Any = None
    """The global parameters, for the proximal term."""
    correction: Any = None
    mask: Any = None


class Start(NamedTuple):
    """What a client's training begins from."""

    model: jax.Array
    rates: Any
    extras: Extras


class Lane(NamedTuple):
    """One client in training."""

    buffers: jax.Array
    params: Any
    velocity: Any
    rates: jax.Array
    """Learning rate, momentum, weight decay and proximal strength."""
    extras: Extras


class Batch(NamedTuple):
    images: jax.Array
    labels: jax.Array
    size: jax.Array
    """The number of real examples, which come first."""
    key_bits: jax.Array

    def key(self, use: int) -> jax.Array:
        return jax.random.fold_in(as_key(self.key_bits), use)


def _pick(arrays: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], arrays)


def _on_lanes(fn: Callable[..., Any], mesh: Mesh, shared: Any, *split: Any) -> Any:
    """`fn(shared, ...)` for every lane: each device takes its share of the lanes, under `vmap`."""
    mapped = jax.vmap(fn, in_axes=(None, *[0] * len(split)))
    specs = (WHOLE, *[SPLIT] * len(split))
    return jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)(shared, *split)


@functools.partial(jax.jit, static_argnums=(0, 1))
def gather(mesh: Mesh, policy: Augmentation | None, images: jax.Array, labels: jax.Array, orders: jax.Array) -> Batch:
    """The batches of `(lanes, steps)` orders. An order is examples' positions, their count, and two words of key."""

    def one(data: tuple[jax.Array, jax.Array], order: jax.Array) -> Batch:
        chosen, answers = (array.at[order[:-3]].get(mode="promise_in_bounds") for array in data)
        batch = Batch(to_unit(chosen), answers, order[-3].astype(jnp.int32), order[-2:])
        return batch._replace(images=augment(batch.images, batch.key(AUGMENT), policy)) if policy else batch

    return _on_lanes(jax.vmap(one, (None, 0)), mesh, (images, labels), orders)


def poison_batch(
    attack: Configured[DataAttack], num_classes: int, pixels: Pixels, batch: Batch, control: jax.Array
) -> Batch:
    """The batch, poisoned if `control` (active, round, attacker index) says so."""
    images, labels = attack(
        batch.images,
        batch.labels,
        key=batch.key(POISON),
        round=control[1],
        attacker_index=control[2],
        count=batch.size,
        num_classes=num_classes,
        pixel_mean=pixels.mean,
        pixel_std=pixels.std,
    )
    active = control[0] == 1
    return batch._replace(
        images=jnp.where(active, images, batch.images), labels=jnp.where(active, labels, batch.labels)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def poison(
    mesh: Mesh, attack: Configured[DataAttack], num_classes: int, pixels: Pixels, batch: Batch, control: jax.Array
) -> Batch:
    each = jax.vmap(functools.partial(poison_batch, attack, num_classes), (None, 0, 0))
    return _on_lanes(each, mesh, pixels, batch, control)


def local_step(net: FlatNetwork, pixels: Pixels, lane: Lane, batch: Batch) -> Lane:
    """One client's step. A short batch is filled by repeating its real examples, at loss weight 0.

    The lane's parameters, and all that is shaped like them, are either vectors or pytrees.
    """
    position = jnp.arange(len(batch.labels))
    real, source = position < batch.size, position % batch.size
    images = pixels.normalise(batch.images.at[source].get(mode="promise_in_bounds"))

    def loss(params: Any) -> tuple[jax.Array, Any]:
        buffers = net.buffers.unflatten(lane.buffers)
        logits, buffers = net.network.apply(params, buffers, images, train=True, mask=real, key=batch.key(DROPOUT))
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch.labels[source], logits.shape[-1]))
        return jnp.sum(jnp.where(real, losses, 0)) / batch.size, buffers

    flat = not isinstance(lane.params, dict)
    gradient, buffers = jax.grad(loss, has_aux=True)(net.params.unflatten(lane.params) if flat else lane.params)
    if flat:  # the barrier keeps the concatenation a plain copy; fused into the optimiser, it branches on every element
        gradient = jax.lax.optimization_barrier(net.params.ravel(gradient))
    lr, momentum, weight_decay, proximal = lane.rates
    origin, correction, mask = lane.extras
    if origin is not None:
        gradient = optax.tree.add_scale(gradient, proximal, optax.tree.sub(lane.params, origin))
    if correction is not None:
        gradient = optax.tree.add(gradient, correction)
    sgd = optax.chain(optax.add_decayed_weights(weight_decay), optax.trace(momentum), optax.scale(-lr))
    change, state = sgd.update(gradient, optax.tree.set(sgd.init(lane.params), trace=lane.velocity), lane.params)
    params = optax.apply_updates(lane.params, change if mask is None else optax.tree.mul(change, mask))
    return lane._replace(buffers=net.buffers.ravel(buffers), params=params, velocity=optax.tree.get(state, "trace"))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def train(mesh: Mesh, net: FlatNetwork, pixels: Pixels, lanes: Lane, batches: Batch) -> Lane:
    """Step every lane on its one batch."""
    return _on_lanes(functools.partial(local_step, net), mesh, pixels, lanes, _pick(batches, np.s_[:, 0]))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def train_span(
    mesh: Mesh, net: FlatNetwork, pixels: Pixels, velocity: Any, starts: Start, batches: Batch, spans: jax.Array
) -> tuple[jax.Array, Any]:
    """Each device's model and velocity after a span of its batches: the first, the end, and whether a client begins.

    The devices' arrays lie end to end, in `velocity`, `starts` and the result.
    """

    def on_device(pixels: Pixels, velocity: Any, start: Start, batches: Batch, spans: jax.Array) -> Any:
        first, end, fresh = spans[0]
        lane = fresh_lane(net, *start)
        params, extras = jax.tree.map(net.params.unflatten, (lane.params, lane.extras))
        velocity = jax.tree.map(lambda leaf, like: jnp.where(fresh, 0, leaf).reshape(like.shape), velocity, params)

        def step(number: jax.Array, lane: Lane) -> Lane:  # a lane's batches taken outside the loop would be copied
            return local_step(net, pixels, lane, _pick(batches, (0, number)))

        lane = jax.lax.fori_loop(first, end, step, lane._replace(params=params, velocity=velocity, extras=extras))
        return jnp.concatenate([lane.buffers, net.params.ravel(lane.params)]), jax.tree.map(
            jnp.atleast_1d, lane.velocity
        )

    program = jax.shard_map(on_device, mesh=mesh, in_specs=(WHOLE, *[SPLIT] * 4), out_specs=SPLIT, check_vma=False)
    return program(pixels, velocity, starts, batches, spans)


def fresh_lane(net: FlatNetwork, model: jax.Array, rates: jax.Array, extras: Extras) -> Lane:
    buffers, params = jnp.split(model, [net.buffers.size])
    return Lane(buffers, params, jnp.zeros_like(params), rates, extras)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def make_lanes(mesh: Mesh, net: FlatNetwork, count: int, model: jax.Array, rates: jax.Array, extras: Extras) -> Lane:
    """`count` lanes that all start from `model`."""
    return _on_lanes(lambda start, _: fresh_lane(net, *start), mesh, (model, rates, extras), jnp.arange(count))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def load(
    mesh: Mesh, net: FlatNetwork, lanes: Lane, number: jax.Array, model: jax.Array, rates: jax.Array, extras: Extras
) -> Lane:
    """Start a client on one lane, and leave nothing there of the one before."""

    def on_device(lanes: Lane, number: jax.Array, new: Lane) -> Lane:
        device, slot = jnp.divmod(number, len(lanes.params))

        def write(leaf: jax.Array, value: jax.Array) -> jax.Array:
            if mesh.size > 1:
                value = jnp.where(device == jax.lax.axis_index(LANES), value, leaf[slot])
            return jax.lax.dynamic_update_index_in_dim(leaf, value, slot, axis=0)

        return jax.tree.map(write, lanes, new)

    program = jax.shard_map(on_device, mesh=mesh, in_specs=(SPLIT, WHOLE, WHOLE), out_specs=SPLIT, check_vma=False)
    return program(lanes, number, fresh_lane(net, model, rates, extras))


@functools.partial(jax.jit, static_argnums=0)
def unload(mesh: Mesh, buffers: jax.Array, params: jax.Array, slot: jax.Array) -> jax.Array:
    """On each device, the model in its lane `slot`."""

    def on_device(buffers: jax.Array, params: jax.Array, slot: jax.Array) -> jax.Array:
        return jnp.concatenate([buffers[slot], params[slot]])

    program = jax.shard_map(on_device, mesh=mesh, in_specs=(SPLIT, SPLIT, WHOLE), out_specs=SPLIT, check_vma=False)
    return program(buffers, params, slot)
