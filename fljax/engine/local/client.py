"""Local training on a device's lanes: loading a client, making its batch, one step, and storing its model.

The loops are made of these functions. Rates, seeds, rounds and attacks' float options are data.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import recording, tree
from fljax.engine.local.jobs import STEP_HOOKS, Jobs, Modifier
from fljax.engine.local.program import ClientOptimizer, Rates, rekeyed, sgd
from fljax.engine.planning.streams import as_key
from fljax.engine.poisoning import Poisoner
from fljax.engine.stacking import over_rows, take
from fljax.engine.task import Layout, Task
from fljax.registry import Configured, same_shapes
from fljax.tree import PyTree, Supplied, Update

AUGMENT, POISON, DROPOUT, HOOKS = range(4)
"""What is folded into a batch's key for each use."""
SGD = Configured(sgd)
Recipe = dict[str, PyTree]
"""How a job trains, as `Lane.begin` takes it."""


class Progress(NamedTuple):
    round: jax.Array
    step: jax.Array
    """The next step's number, from 1."""
    steps: jax.Array


class Lane(NamedTuple):
    """One client in training.

    What is shaped like the parameters is a pytree. Only where Python launches a deep network's steps is it a vector,
    since hundreds of arrays would slow each launch.
    """

    buffers: jax.Array
    params: Update
    optimizer_state: optax.OptState
    rates: jax.Array
    optimizer: Configured[ClientOptimizer] = SGD
    origin: Update | None = None
    """The parameters that the job began with, if a hook asks for them."""
    mask: Update | None = None
    modifiers: tuple[Modifier, ...] = ()
    """Those that have hooks in a step, each with this job's row."""
    progress: Progress | None = None

    @classmethod
    def begin(
        cls,
        layout: Layout,
        buffers: jax.Array,
        params: Update,
        rates: jax.Array,
        noise: jax.Array | None = None,
        **recipe: PyTree,
    ) -> "Lane":
        lane = cls(buffers, params, None, rates, **recipe)
        state = lane.transformation.init(lane.for_optimizer(layout, params))
        return lane._replace(optimizer_state=state if noise is None else rekeyed(state, noise))

    @property
    def transformation(self) -> optax.GradientTransformation:
        return self.optimizer(**Rates(*self.rates)._asdict())

    def for_optimizer(self, layout: Layout, update: Update) -> Update:
        """The built-in optimisers treat all weights alike. Any other may work tensor by tensor."""
        return update if self.optimizer.component.builtin else _as_tree(layout, update)

    def modified(self, layout: Layout, hook: str, value: PyTree, known: Supplied) -> PyTree:
        """`value` after the hooks of this name. They may also ask for it as `loss` or `params`, where it is that."""

        def through(modifier: Modifier, value: PyTree) -> PyTree:
            assert self.progress is not None
            view = (lambda x: x) if modifier.hooks.elementwise else functools.partial(_as_tree, layout)
            round, step, steps = self.progress
            given = {"params": view(self.params), **known, **modifier.by_job}
            given |= {"round": round, "step": step, "last": step == steps}
            given |= {} if self.origin is None else {"global_params": view(self.origin)}
            seen = value if hook == "loss" else view(value)
            for fn in modifier.hooks.hooks(hook):
                itself = {"loss": {"loss": seen}, "project": {"params": seen}}.get(hook, {})
                with recording.collecting(None):
                    seen = same_shapes(f"`{hook}`", fn(seen, **given | itself), seen)
            return _like(value, seen)

        for modifier in self.modifiers:
            if modifier.hooks.has(hook):
                apply = functools.partial(through, modifier)
                everyone = modifier.applies is None
                value = apply(value) if everyone else jax.lax.cond(modifier.applies, apply, lambda x: x, value)
        return value


def _as_tree(layout: Layout, update: Update) -> Update:
    return update if isinstance(update, dict) else layout.unflatten(update)


def _like(params: Update, update: Update) -> Update:
    return tree.ravel(update) if isinstance(update, dict) and not isinstance(params, dict) else update


class Batch(NamedTuple):
    inputs: jax.Array
    labels: jax.Array
    size: jax.Array
    """The number of real examples, which come first."""
    key_bits: jax.Array

    def key(self, use: int) -> jax.Array:
        return jax.random.fold_in(as_key(self.key_bits), use)


def _cell_and_row(jobs: Jobs, job: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.divmod(jnp.maximum(job, 0), jobs.start.shape[1])


def _for_job(modifier: Modifier, cell: jax.Array, row: jax.Array) -> Modifier:
    hooks, mask = take((modifier.hooks, modifier.mask), cell)
    return Modifier(hooks, *take((modifier.applies, modifier.by_job), cell, row), mask)


def _recipe(task: Task, jobs: Jobs, flat: bool, job: jax.Array) -> Recipe:
    (cell, row), view = _cell_and_row(jobs, job), task.net.params.view(flat)
    modifiers = [_for_job(modifier, cell, row) for _, modifier in sorted(jobs.modifiers.items())]
    masks = [jnp.where(modifier.applies, modifier.mask, 1) for modifier in modifiers if modifier.mask is not None]  # type: ignore[arg-type]

    def for_steps(modifier: Modifier) -> Modifier:
        vectors = modifier.hooks.elementwise
        by_job = jax.tree.map(lambda leaf: view(leaf) if vectors and leaf.ndim else leaf, modifier.by_job)
        return modifier._replace(by_job=by_job, mask=None)

    hooked = tuple(for_steps(modifier) for modifier in modifiers if modifier.hooks.has(*STEP_HOOKS))
    return {
        "rates": take(jobs.rates, cell, row),
        "optimizer": jobs.optimizer,
        "noise": take(jobs.noise, cell, row),
        "mask": view(functools.reduce(jnp.multiply, masks)) if masks else None,
        "modifiers": hooked,
        "progress": Progress(take(jobs.round, cell), jnp.int32(1), take(jobs.steps, cell, row)) if hooked else None,
    }


def _begin(task: Task, model: jax.Array, recipe: Recipe, flat: bool) -> Lane:
    layout, (buffers, params) = task.net.params, jnp.split(model, [task.net.buffers.size])
    params = layout.view(flat)(params)
    anchored = any(modifier.hooks.asks_for("global_params") for modifier in recipe["modifiers"])
    return Lane.begin(layout, buffers, params, origin=params if anchored else None, **recipe)


def _start(jobs: Jobs, job: jax.Array) -> jax.Array:
    return take(jobs.start, *_cell_and_row(jobs, job))


def fresh_lanes(task: Task, jobs: Jobs, numbers: jax.Array, flat: bool = True) -> Lane:
    """Lanes at the start of the jobs of these numbers, which keep nothing of the jobs before."""

    def one(job: jax.Array) -> Lane:
        return _begin(task, take(jobs.models, _start(jobs, job)), _recipe(task, jobs, flat, job), flat)

    return over_rows(one, numbers)


def _model(task: Task, lane: Lane) -> jax.Array:
    return task.net.whole.ravel((lane.buffers, lane.params))


def store(task: Task, models: jax.Array, lanes: Lane, slots: jax.Array) -> jax.Array:
    """`models`, with each lane's model in its slot. A slot past the end takes nothing."""
    return models.at[slots].set(over_rows(functools.partial(_model, task), lanes), mode="drop")


@jax.jit
def poison(task: Task, poisoner: Poisoner, batch: Batch, round: ArrayLike, attacker: ArrayLike) -> Batch:
    context = {"key": batch.key(POISON), "round": round, "attacker_index": attacker, "count": batch.size}
    inputs, labels = poisoner.poison(task, batch.inputs, batch.labels, **context)
    return batch._replace(inputs=inputs, labels=labels)


def batches(task: Task, jobs: Jobs, orders: jax.Array, numbers: jax.Array) -> Batch:
    """Each lane's batch: gathered, augmented and, for an attacker, poisoned; then past any frozen part of the model."""

    def gather(order: jax.Array) -> Batch:
        batch = Batch(None, None, order[-3].astype(jnp.int32), order[-2:])  # type: ignore[arg-type]
        inputs, labels = task.batch(order[:-3], batch.key(AUGMENT))
        return batch._replace(inputs=inputs, labels=labels)

    def embedded(batch: Batch) -> Batch:
        return batch._replace(inputs=task.embed(batch.inputs))

    def poisoned(poisoner: Poisoner, batch: Batch, order: jax.Array, cell: jax.Array, attacker: jax.Array) -> Batch:
        source = gather(order) if task.cached else batch
        changed = poison(task, take(poisoner, cell), source, jobs.round[cell], jnp.maximum(attacker, 0))
        if task.cached:
            same = jnp.all(changed.inputs == source.inputs)
            changed = jax.lax.cond(same, lambda: changed._replace(inputs=batch.inputs), lambda: embedded(changed))
        return jax.tree.map(functools.partial(jnp.where, attacker >= 0), changed, batch)

    made = over_rows(gather, orders)
    made = made._replace(inputs=task.stored(orders[:, :-3])) if task.cached else made
    cells, rows = _cell_and_row(jobs, numbers)
    for poisoner, applies, by_job, _ in jobs.modifiers.values():
        if isinstance(poisoner, Poisoner) and poisoner.attack and applies is not None:
            attackers = jnp.where((numbers >= 0) & applies[cells, rows], by_job["attacker_index"][cells, rows], -1)
            apply = functools.partial(over_rows, functools.partial(poisoned, poisoner))
            made = jax.lax.cond(jnp.any(attackers >= 0), apply, lambda made, *_: made, made, orders, cells, attackers)
    return made if task.cached else over_rows(embedded, made)


def _loss(task: Task, params: Update, lane: Lane, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The loss, and the new statistics. A short batch is filled by repeating its real examples, at loss weight 0."""
    position = jnp.arange(len(batch.labels))
    real, source = position < batch.size, position % jnp.maximum(batch.size, 1)
    inputs, labels = take(batch.inputs, source), batch.labels[source]
    logits, buffers = task.train_logits(params, lane.buffers, inputs, real, batch.key(DROPOUT))
    mean = task.batch_loss(logits, labels, real, batch.size)

    def model(inputs: jax.Array, params: Update = params) -> jax.Array:
        return task.logits(params, lane.buffers, inputs)

    known = {"params": params, "key": batch.key(HOOKS), "count": batch.size, "model": model, "losses": task.losses}
    known |= {"images": inputs, "labels": labels, "logits": logits}
    return lane.modified(task.net.params, "loss", mean, known), buffers


def _descend(task: Task, lane: Lane, gradient: Update, batch: Batch) -> Lane:
    layout, key = task.net.params, batch.key(HOOKS)

    def by_example(combine: Callable[..., Update]) -> Update:
        """`combine(gradient, examples, real)`, where `gradient` takes one of the batch's examples."""

        def loss(params: Update, inputs: jax.Array, label: jax.Array, bits: jax.Array) -> jax.Array:
            real = jnp.ones(1, bool)
            logits, _ = task.train_logits(params, lane.buffers, inputs[None], real, as_key(bits))
            return task.batch_loss(logits, label[None], real, jnp.int32(1))

        one = functools.partial(jax.grad(loss), _as_tree(layout, lane.params))
        bits = jax.random.bits(jax.random.fold_in(key, 4), (len(batch.labels), 2), jnp.uint32)
        return combine(one, (batch.inputs, batch.labels, bits), jnp.arange(len(bits)) < batch.size)

    gradient = lane.modified(
        layout, "estimate", gradient, {"key": jax.random.fold_in(key, 3), "by_example": by_example}
    )
    known = {"key": jax.random.fold_in(key, 2), "loss": lambda params: _loss(task, params, lane, batch)[0]}
    gradient = lane.modified(layout, "gradient", gradient, known)
    seen = (lane.for_optimizer(layout, update) for update in (gradient, lane.params))
    change, state = lane.transformation.update(next(seen), lane.optimizer_state, next(seen))
    change = _like(lane.params, change)
    params = optax.apply_updates(lane.params, change if lane.mask is None else optax.tree.mul(change, lane.mask))
    params = lane.modified(layout, "project", params, {"key": jax.random.fold_in(key, 1)})
    progress = lane.progress and lane.progress._replace(step=lane.progress.step + 1)
    return lane._replace(params=params, optimizer_state=state, progress=progress)


@jax.jit
def step(task: Task, lanes: Lane, batches: Batch, busy: jax.Array) -> Lane:
    """One step on every busy lane."""
    layout = task.net.params

    def summed(params: Update) -> tuple[jax.Array, jax.Array]:
        losses, buffers = over_rows(functools.partial(_loss, task), params, lanes, batches)
        return losses.sum(), buffers

    # Lanes are independent, so this equals `vmap(grad)`, which would hide a stock kernel's gradient from cuDNN.
    gradients, buffers = jax.grad(summed, has_aux=True)(_as_tree(layout, lanes.params))
    if not isinstance(lanes.params, dict):
        gradients = over_rows(layout.ravel, gradients)
    stepped = over_rows(functools.partial(_descend, task), lanes._replace(buffers=buffers), gradients, batches)
    if len(busy) == 1:  # a device's only lane is stored as soon as it ends
        return stepped
    buffers, params = tree.where(busy, stepped[:2], lanes[:2])
    return stepped._replace(buffers=buffers, params=params)


class SingleSteps(NamedTuple):
    """Jobs of one step, by lane."""

    start: jax.Array
    recipe: Recipe
    batch: Batch


def single_steps(task: Task, jobs: Jobs, orders: jax.Array, numbers: jax.Array) -> SingleSteps:
    recipes = over_rows(functools.partial(_recipe, task, jobs, False), numbers)
    return SingleSteps(_start(jobs, numbers), recipes, batches(task, jobs, orders, numbers))


@functools.partial(jax.jit, static_argnums=0)
def step_once(sharing: int, task: Task, models: jax.Array, jobs: SingleSteps) -> jax.Array:
    """Each lane's model after one step from its start. Every `sharing` lanes in a row start from one model.

    They read one copy of its weights, so their forward pass and input gradients are those of one large batch.
    """

    def one(model: jax.Array, job: SingleSteps) -> jax.Array:
        lane = _begin(task, model, job.recipe, flat=False)
        gradient, buffers = jax.grad(_loss, 1, has_aux=True)(task, lane.params, lane, job.batch)
        return _model(task, _descend(task, lane._replace(buffers=buffers), gradient, job.batch))

    def of_one_model(jobs: SingleSteps) -> jax.Array:
        return over_rows(functools.partial(one, take(models, jobs.start[0])), jobs)

    runs = jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // sharing, sharing, *leaf.shape[1:]), jobs)
    return over_rows(of_one_model, runs).reshape(len(jobs.start), -1)
