"""Local training on a device's lanes: loading a client, making its batch, one step, and storing its model.

The loops are made of these functions. Rates, seeds, rounds and attacks' float options are data.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import recording, tree
from fljax.engine.local.program import ClientOptimizer, Proximal, Rates, Term, rekeyed, sgd
from fljax.engine.planning.streams import as_key
from fljax.engine.poisoning import Poisoner
from fljax.engine.task import Layout, Task
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied, Update

T = TypeVar("T")
AUGMENT, POISON, DROPOUT, ATTACKER = range(4)
"""What is folded into a batch's key for each use."""
SGD = Configured(sgd)
Program = dict[str, PyTree]
"""How a job trains, as `Lane.begin` takes it."""


class Starts(NamedTuple):
    """What a round's jobs begin from, by cell. Arrays of shape (cells, n + 1, ...) have an entry for each job."""

    model: jax.Array
    optimizer: Configured[ClientOptimizer]
    rates: jax.Array
    """(cells, n + 1, 3), as in `Rates`."""
    terms: tuple[Term, ...]
    """(cells, n + 1, ...)"""
    mask: jax.Array | None
    """The factor on an attacker's steps, if any cell has one."""
    round: jax.Array
    steps: jax.Array
    attacker: jax.Array
    """(cells, n + 1), as in `Cast`."""
    attack: jax.Array
    """Which of `attacks` is the cell's, or -1."""
    attacks: tuple[Poisoner, ...]
    noise: jax.Array | None = None
    """(cells, n + 1, 3): words to fold into the random keys of a user's optimiser."""


class Tampering(NamedTuple):
    """What a lane holds for the attacks that change the loss or project the weights."""

    attacks: tuple[tuple[jax.Array, Poisoner], ...]
    """Each, after whether it is this client's."""
    round: jax.Array
    step: jax.Array
    """The next step's number, from 1."""
    steps: jax.Array

    def applied(self, hook: str, value: T, context: Callable[[T], Supplied]) -> T:
        """`value` after the client's hooks of this name."""

        def through(poisoner: Poisoner, value: T) -> T:
            for fn in poisoner.hooks(hook):
                with recording.collecting(None):
                    new = fn(value, **context(value), round=self.round, step=self.step, last=self.step == self.steps)
                if (got := jax.tree.map(jnp.shape, new)) != (wanted := jax.tree.map(jnp.shape, value)):
                    raise ValueError(f"an attack's `{hook}` must return the shapes it is given, {wanted}, not {got}")
                value = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), new, value)
            return value

        for own, poisoner in self.attacks:
            if poisoner.has(hook):
                value = jax.lax.cond(own, functools.partial(through, poisoner), lambda value: value, value)
        return value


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
    """The global parameters, if a term or an attacker needs them."""
    terms: tuple[Term, ...] = ()
    mask: Update | None = None
    tampering: Tampering | None = None

    @classmethod
    def begin(
        cls,
        layout: Layout,
        buffers: jax.Array,
        params: Update,
        rates: jax.Array,
        noise: jax.Array | None = None,
        **program: PyTree,
    ) -> "Lane":
        lane = cls(buffers, params, None, rates, **program)
        state = lane.transformation.init(lane.for_optimizer(layout, params))
        return lane._replace(optimizer_state=state if noise is None else rekeyed(state, noise))

    @property
    def transformation(self) -> optax.GradientTransformation:
        return self.optimizer(**Rates(*self.rates)._asdict())

    def for_optimizer(self, layout: Layout, update: Update) -> Update:
        """The built-in optimisers treat all weights alike. Any other may work tensor by tensor."""
        return update if self.optimizer.component.builtin else _as_tree(layout, update)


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


def _take(arrays: T, *index: ArrayLike) -> T:
    return jax.tree.map(lambda array: array.at[index].get(mode="promise_in_bounds"), arrays)


def _cell_and_row(starts: Starts, job: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.divmod(jnp.maximum(job, 0), starts.attacker.shape[1])


def _program(task: Task, starts: Starts, flat: bool, job: jax.Array) -> Program:
    (cell, row), view = _cell_and_row(starts, job), task.net.params.view(flat)
    attacks, terms = _take(starts.attacker, cell, row) >= 0, _take(starts.terms, cell, row)
    hooked = tuple(
        (attacks & (_take(starts.attack, cell) == number), _take(poisoner, cell))
        for number, poisoner in enumerate(starts.attacks)
        if poisoner.has("loss", "project")
    )
    progress = _take(starts.round, cell), jnp.int32(1), _take(starts.steps, cell, row)
    return {
        "rates": _take(starts.rates, cell, row),
        "optimizer": starts.optimizer,
        "noise": _take(starts.noise, cell, row),
        "terms": jax.tree.map(lambda leaf: view(leaf) if leaf.ndim else leaf, terms),
        "mask": None if starts.mask is None else view(jnp.where(attacks, _take(starts.mask, cell), 1)),
        "tampering": Tampering(hooked, *progress) if hooked else None,
    }


def _begin(task: Task, model: jax.Array, program: Program, flat: bool) -> Lane:
    layout, (buffers, params) = task.net.params, jnp.split(model, [task.net.buffers.size])
    params = layout.view(flat)(params)
    anchored = program["tampering"] or any(isinstance(term, Proximal) for term in program["terms"])
    return Lane.begin(layout, buffers, params, origin=params if anchored else None, **program)


def fresh_lanes(task: Task, starts: Starts, jobs: jax.Array, flat: bool = True) -> Lane:
    """Lanes at the start of these jobs, which keep nothing of the jobs before."""

    def one(job: jax.Array) -> Lane:
        model = _take(starts.model, _cell_and_row(starts, job)[0])
        return _begin(task, model, _program(task, starts, flat, job), flat)

    return over_rows(one, jobs)


def over_rows(fn: Callable[..., T], *stacked: PyTree) -> T:
    """`jax.vmap(fn)(*stacked)`. A single row is not batched, so that a CPU gets plain slices and products."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(fn)(*stacked)
    return as_one(fn(*only(stacked)))


def as_one(row: T) -> T:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], row)


def only(stacked: T) -> T:
    return jax.tree.map(lambda leaf: leaf[0], stacked)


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


def batches(task: Task, starts: Starts, orders: jax.Array, jobs: jax.Array) -> Batch:
    """Each lane's batch: gathered, augmented and, for an attacker, poisoned; then past any frozen part of the model."""

    def gather(order: jax.Array) -> Batch:
        batch = Batch(None, None, order[-3].astype(jnp.int32), order[-2:])  # type: ignore[arg-type]
        inputs, labels = task.batch(order[:-3], batch.key(AUGMENT))
        return batch._replace(inputs=inputs, labels=labels)

    def embedded(batch: Batch) -> Batch:
        return batch._replace(inputs=task.embed(batch.inputs))

    def poisoned(poisoner: Poisoner, batch: Batch, order: jax.Array, cell: jax.Array, attacker: jax.Array) -> Batch:
        own, source = _take(poisoner, cell), gather(order) if task.cached else batch
        changed = poison(task, own, source, starts.round[cell], jnp.maximum(attacker, 0))
        if task.cached:
            same = jnp.all(changed.inputs == source.inputs)
            changed = jax.lax.cond(same, lambda: changed._replace(inputs=batch.inputs), lambda: embedded(changed))
        return jax.tree.map(functools.partial(jnp.where, attacker >= 0), changed, batch)

    made = over_rows(gather, orders)
    made = made._replace(inputs=task.stored(orders[:, :-3])) if task.cached else made
    cells, rows = _cell_and_row(starts, jobs)
    for number, poisoner in enumerate(starts.attacks):
        if poisoner.attack:
            attackers = jnp.where((jobs >= 0) & (starts.attack[cells] == number), starts.attacker[cells, rows], -1)
            apply = functools.partial(over_rows, functools.partial(poisoned, poisoner))
            made = jax.lax.cond(jnp.any(attackers >= 0), apply, lambda made, *_: made, made, orders, cells, attackers)
    return made if task.cached else over_rows(embedded, made)


def _descend(layout: Layout, lane: Lane, gradient: Update, key: jax.Array) -> Lane:
    for term in lane.terms:
        gradient = term.added_to(gradient, lane.params, lane.origin)
    seen = (lane.for_optimizer(layout, update) for update in (gradient, lane.params))
    change, state = lane.transformation.update(next(seen), lane.optimizer_state, next(seen))
    change = _like(lane.params, change)
    params = optax.apply_updates(lane.params, change if lane.mask is None else optax.tree.mul(change, lane.mask))
    if tampering := lane.tampering:
        if any(poisoner.has("project") for _, poisoner in tampering.attacks):
            known = {"global_params": _as_tree(layout, lane.origin), "key": key}
            projected = tampering.applied("project", _as_tree(layout, params), lambda now: known | {"params": now})
            params = _like(params, projected)
        tampering = tampering._replace(step=tampering.step + 1)
    return lane._replace(params=params, optimizer_state=state, tampering=tampering)


def _loss(task: Task, params: Update, lane: Lane, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The loss, and the new statistics. A short batch is filled by repeating its real examples, at loss weight 0."""
    position = jnp.arange(len(batch.labels))
    real, source = position < batch.size, position % batch.size
    inputs, labels = _take(batch.inputs, source), batch.labels[source]
    logits, buffers = task.train_logits(params, lane.buffers, inputs, real, batch.key(DROPOUT))
    mean = task.batch_loss(logits, labels, real, batch.size)
    if not lane.tampering:
        return mean, buffers

    def model(inputs: jax.Array, params: Update = params) -> jax.Array:
        return task.logits(params, lane.buffers, inputs)

    known = {"params": params, "global_params": _as_tree(task.net.params, lane.origin), "key": batch.key(ATTACKER)}
    known |= {"images": inputs, "labels": labels, "logits": logits, "model": model, "losses": task.losses}
    return lane.tampering.applied("loss", mean, lambda now: known | {"loss": now, "count": batch.size}), buffers


def _apply(layout: Layout, lane: Lane, gradient: Update, batch: Batch) -> Lane:
    return _descend(layout, lane, gradient, jax.random.fold_in(batch.key(ATTACKER), 1))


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
    stepped = over_rows(functools.partial(_apply, layout), lanes._replace(buffers=buffers), gradients, batches)
    if len(busy) == 1:  # a device's only lane is stored as soon as it ends
        return stepped
    buffers, params = tree.where(busy, stepped[:2], lanes[:2])
    return stepped._replace(buffers=buffers, params=params)


class SingleSteps(NamedTuple):
    """Jobs of one step, by lane."""

    cell: jax.Array
    program: Program
    batch: Batch


def single_steps(task: Task, starts: Starts, orders: jax.Array, jobs: jax.Array) -> SingleSteps:
    programs = over_rows(functools.partial(_program, task, starts, False), jobs)
    return SingleSteps(_cell_and_row(starts, jobs)[0], programs, batches(task, starts, orders, jobs))


@functools.partial(jax.jit, static_argnums=0)
def step_once(sharing: int, task: Task, models: jax.Array, jobs: SingleSteps) -> jax.Array:
    """Each lane's model after one step from its cell's. Every `sharing` lanes in a row are of one cell.

    They read one copy of its weights, so their forward pass and input gradients are those of one large batch.
    """

    def one(model: jax.Array, job: SingleSteps) -> jax.Array:
        lane = _begin(task, model, job.program, flat=False)
        gradient, buffers = jax.grad(_loss, 1, has_aux=True)(task, lane.params, lane, job.batch)
        return _model(task, _apply(task.net.params, lane._replace(buffers=buffers), gradient, job.batch))

    def of_one_cell(jobs: SingleSteps) -> jax.Array:
        return over_rows(functools.partial(one, _take(models, jobs.cell[0])), jobs)

    runs = jax.tree.map(lambda leaf: leaf.reshape(len(leaf) // sharing, sharing, *leaf.shape[1:]), jobs)
    return over_rows(of_one_cell, runs).reshape(len(jobs.cell), -1)
