"""The attackers' side of local training: their batches, their way of training, and the trigger that they learn."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fljax import recording, tree
from fljax.aggregators.weighting import valid_median
from fljax.attacks.base import Attacker, DataAttack
from fljax.engine.planning.plan import Cast
from fljax.engine.planning.streams import Stream, as_key
from fljax.engine.server import first_or_kept, strongly_typed
from fljax.engine.task import Task
from fljax.inputs import Input
from fljax.recording import Records
from fljax.registry import Configured, call_by_name
from fljax.tree import PyTree, Supplied, Update

HONEST_LENGTH = "honest_length"
BATCHES = 8
"""The attackers' sample is poisoned in so many parts, which they take in turn."""


class Learned(NamedTuple):
    """What a data attack with `init` carries from round to round."""

    state: PyTree
    unattacked: jax.Array
    """The global model as it was when attackers first took part."""
    begun: jax.Array


class Poisoner(NamedTuple):
    """A cell's attack, as far as it reaches into local training."""

    attack: Configured[DataAttack] | None
    training: tuple[Configured[Attacker], ...] = ()
    """The attacks after it that bring a way of training."""
    withheld: np.ndarray | None = None
    """Positions of the training examples that only the attackers hold."""
    state: PyTree = None
    honest_length: jax.Array | None = None

    @property
    def learns(self) -> bool:
        return bool(self.attack and self.attack.component.init)

    @property
    def follows_honest_length(self) -> bool:
        hooks = (attack.component.project for attack in (self.attack, *self.training) if attack)
        return any(hook and HONEST_LENGTH in inspect.signature(hook).parameters for hook in hooks)

    def hooks(self, name: str) -> Iterator[Callable[..., PyTree]]:
        """Each attack's hook of this name, as a function of its data and of all that it may ask for."""
        for attack in (self.attack, *self.training):
            if attack and (hook := getattr(attack.component, name)):
                own = attack.component.parse_options(attack.options)
                own |= {Input.STATE: self.state} if attack is self.attack and self.learns else {}
                own = own if self.honest_length is None else {HONEST_LENGTH: self.honest_length} | own
                yield functools.partial(_call_hook, hook, own)

    def has(self, *hooks: str) -> bool:
        return any(
            getattr(attack.component, name) for attack in (self.attack, *self.training) if attack for name in hooks
        )

    def supplied(self, task: Task) -> Supplied:
        """What the data attack and its trigger may ask for, whatever the batch."""
        assert self.attack is not None
        values = {"num_classes": task.num_classes, "form": task.form, **task.form.attack_inputs()}
        values |= {} if self.withheld is None else {"withheld": task.examples(self.withheld)[0]}
        return values | ({"state": self.state} if self.learns else {})

    def poison(self, task: Task, inputs: jax.Array, labels: jax.Array, **batch: PyTree) -> tuple[jax.Array, jax.Array]:
        assert self.attack is not None
        return self.attack.component.poison(inputs, labels, self.attack.keywords(self.supplied(task) | batch))


def _call_hook(hook: Callable[..., PyTree], own: Supplied, *data: PyTree, **available: PyTree) -> PyTree:
    return call_by_name(hook, available | own, *data)


def _first_state(task: Task, poisoner: Poisoner, cast: Cast, model: jax.Array) -> PyTree:
    [init] = poisoner.hooks("init")
    data, context = _view(task, poisoner, cast, model)
    return strongly_typed(init(*data, **context | {"key": jax.random.fold_in(context["key"], 1)}))


def first_learned(task: Task, poisoner: Poisoner, cast: Cast, model: jax.Array) -> Learned:
    return Learned(_first_state(task, poisoner, cast, model), model, jnp.zeros((), bool))


def _view(task: Task, poisoner: Poisoner, cast: Cast, model: jax.Array) -> tuple[tuple[jax.Array, ...], Supplied]:
    """A sample of the attackers' examples, and all else that `init` and `adapt` may ask for."""
    (inputs, labels), (buffers, params) = task.examples(cast.attacker_examples), task.split(model)

    def infer(inputs: jax.Array, params: Update = params) -> jax.Array:
        return task.logits(params, buffers, inputs)

    context = {"model": infer, "losses": task.losses, "global_params": params, "round": cast.round}
    context["key"] = as_key(cast.key_bits(Stream.ADAPT))
    return (inputs, labels), {name: x for name, x in poisoner.supplied(task).items() if name != "state"} | context


def adapt(task: Task, poisoner: Poisoner, cast: Cast, model: jax.Array, learned: Learned) -> tuple[Learned, Records]:
    """The data attack's state for this round. It adapts only in a round in which an attacker takes part."""
    assert poisoner.attack is not None
    component = poisoner.attack.component
    state = first_or_kept(cast, lambda: _first_state(task, poisoner, cast, model), learned.state)

    def adapted() -> tuple[PyTree, Records]:
        data, context = _view(task, poisoner, cast, model)
        with recording.collecting(len(cast.clients)) as records:
            new = _call_hook(component.adapt, component.parse_options(poisoner.attack.options), state, *data, **context)  # type: ignore[arg-type, union-attr]
        if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, state):
            raise ValueError(f"{component}: `adapt` must return a state with the shapes that `init` gave it")
        return jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), new, state), records

    present, records = cast.malicious.any(), {}
    if component.adapt:
        state, records = if_present(present, adapted, state)
    return Learned(state, jnp.where(learned.begun, learned.unattacked, model), learned.begun | present), records


def if_present(present: jax.Array, fn: Callable[[], tuple[PyTree, Records]], otherwise: PyTree) -> PyTree:
    """`fn()` in a round with attackers. In any other, `otherwise` and blank records."""
    once = jax.jit(fn)
    blank = recording.blank(once.eval_shape()[1])
    return jax.lax.cond(present, once, lambda: (otherwise, blank))


def _differ(examples: jax.Array, others: jax.Array) -> jax.Array:
    return (examples != others).reshape(len(examples), -1).any(axis=1)


def poisoned_loss(task: Task, poisoner: Poisoner, cast: Cast) -> Callable[[jax.Array], jax.Array]:
    """A model's mean loss on the examples that the data attack changes, up to half of the attackers' sample."""
    clean = task.examples(cast.attacker_examples)
    size, present = len(cast.attacker_examples) // BATCHES, jnp.argsort(~cast.malicious)

    def poison(number: jax.Array, inputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        attacker = jnp.asarray(cast.attacker)[present[number % jnp.maximum(cast.malicious.sum(), 1)]]
        key = jax.random.fold_in(as_key(cast.key_bits(Stream.ADAPT)), 2 + number)
        batch = {"key": key, "round": cast.round, "count": jnp.int32(size), "attacker_index": jnp.maximum(attacker, 0)}
        return poisoner.poison(task, inputs, labels, **batch)

    parts = jax.vmap(poison)(jnp.arange(BATCHES), *(x.reshape(BATCHES, size, *x.shape[1:]) for x in clean))
    inputs, labels = (part.reshape(x.shape) for part, x in zip(parts, clean, strict=True))
    changed = _differ(inputs, clean[0]) | _differ(labels, clean[1])
    first = jnp.argsort(~changed)[: task.objective.chunk(len(changed) // 2, inputs.shape[1:])]
    embedded, labels, changed = task.embed(inputs[first]), labels[first], changed[first]
    return lambda model: task.batch_loss(task.forward(model)(embedded), labels, changed, jnp.maximum(changed.sum(), 1))


def gradient_mask(task: Task, poisoner: Poisoner, cast: Cast, model: jax.Array, previous: jax.Array) -> jax.Array:
    """The attackers' factor on each parameter's local steps in this round."""
    layout, key = task.net.params, as_key(cast.key_bits(Stream.GRADIENT_MASK))
    last = layout.unflatten(previous[-layout.size :])
    context = {"previous_update": last, "global_params": task.split(model)[1], "round": cast.round, "key": key}

    def vector(hook: Callable[..., Update]) -> jax.Array:
        full = jax.tree.map(lambda x, leaf: jnp.broadcast_to(x, leaf.shape), hook(last, **context), layout.shapes)
        return tree.ravel(full).astype(jnp.float32)

    return functools.reduce(jnp.multiply, map(vector, poisoner.hooks("gradient_mask")))


def project_again(
    task: Task, poisoner: Poisoner, cast: Cast, model: jax.Array, updates: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The updates with the attackers' projected, now that the honest ones' median length is known; and that length."""
    origin, key = task.split(model)[1], jax.random.fold_in(as_key(cast.key_bits(Stream.GRADIENT_MASK)), 1)
    statistics, trained = jnp.split(updates, [updates.shape[1] - task.net.params.size], axis=1)
    honest = tree.valid_rows(updates) & ~cast.malicious
    length = jnp.where(honest.any(), valid_median(tree.norms(trained), honest), poisoner.honest_length)  # type: ignore[arg-type]

    def projected(update: jax.Array, client: jax.Array, step: jax.Array) -> jax.Array:
        known = {"global_params": origin, "key": jax.random.fold_in(key, client), "round": cast.round, "step": step}
        params = optax.tree.add(origin, task.net.params.unflatten(update))
        for hook in poisoner._replace(honest_length=length).hooks("project"):
            params = hook(params, params=params, last=jnp.array(True), **known)
        return tree.ravel(optax.tree.sub(params, origin))

    sent = tree.where(cast.malicious, jax.vmap(projected)(trained, cast.clients, cast.steps[:-1]), trained)
    return jnp.concatenate([statistics, sent], axis=1), length


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backdoor:
    """How a backdoor is measured."""

    poisoner: Poisoner
    tested: np.ndarray | None = None
    """Positions of the test examples that count; by default all."""
    compares: bool = field(default=False, metadata={"static": True})
    """Whether the trigger is learned and the attack meets a trained model, on which the trigger is then tried too."""

    @property
    def target(self) -> ArrayLike:
        assert self.poisoner.attack is not None
        return self.poisoner.attack.value("target_label")

    def positions(self, task: Task) -> np.ndarray:
        return np.arange(len(task.y_test), dtype=np.int32) if self.tested is None else self.tested


@jax.jit
def triggered(task: Task, backdoor: Backdoor, learned: Learned | None, positions: jax.Array) -> jax.Array:
    """These test inputs, stamped. Each has a key of its own, so that a random trigger does not depend on the chunks."""
    poisoner = backdoor.poisoner._replace(state=learned and learned.state)
    attack, supplied = poisoner.attack, poisoner.supplied(task)
    assert attack is not None

    def stamp(example: jax.Array, position: jax.Array) -> jax.Array:
        key = as_key(jnp.array([0, position], jnp.uint32))
        stamped = attack.component.stamp(example[None], **attack.keywords(supplied | {"key": key}))
        return jnp.asarray(stamped[0], example.dtype)

    return jax.vmap(stamp)(task.examples(positions, test=True)[0], positions)
