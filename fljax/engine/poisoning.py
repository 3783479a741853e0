"""The attackers' side of local training: their batches, their way of training, and how their backdoor is measured."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fljax import attacks, recording, tree
from fljax.attacks.base import Attacker, DataAttack
from fljax.engine.planning.plan import Cohort
from fljax.engine.planning.streams import Stream, as_key
from fljax.engine.round import HONEST_LENGTH, LEARNED, Round, Setup
from fljax.engine.task import Task
from fljax.inputs import Input
from fljax.recording import Records
from fljax.registry import Configured, asks_for, call_by_name
from fljax.tree import PyTree, Supplied, Update

BATCHES = 8
"""The attackers' sample is poisoned in so many parts, which they take in turn."""


class Poisoner(NamedTuple):
    """A cell's attack, as far as it reaches into local training."""

    attack: Configured[DataAttack] | None
    training: tuple[Configured[Attacker], ...] = ()
    """The attacks after it that bring a way of training."""
    withheld: np.ndarray | None = None
    """Positions of the training examples that only the attackers hold."""
    state: PyTree = None
    honest_length: jax.Array | None = None

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        data, training, update, _ = cell.settings.attack
        training = (*training, *([update] if update and update.component.trains else []))
        return cls(data, training, cell.splits.withheld and cell.splits.withheld[0]) if data or training else None

    @property
    def elementwise(self) -> bool:
        return False

    @property
    def learns(self) -> bool:
        return bool(self.attack and self.attack.component.init)

    @property
    def needs(self) -> set[str]:
        """The stages whose state it reads."""
        follows = any(HONEST_LENGTH in inspect.signature(fn).parameters for _, fn in self._functions("project"))
        asked = {LEARNED: self.learns, HONEST_LENGTH: follows, Input.PREVIOUS_UPDATE.value: self.has("gradient_mask")}
        return {name for name, wanted in asked.items() if wanted}

    def knowing(self, round: Round) -> Self:
        learned = round.stages.get(LEARNED)
        return self._replace(state=learned and learned.state, honest_length=round.stages.get(HONEST_LENGTH))

    def _functions(self, *names: str) -> list[tuple[Configured, Callable[..., PyTree]]]:
        parts = filter(None, (self.attack, *self.training))
        return [(part, fn) for part in parts for name in names if (fn := getattr(part.component, name, None))]

    def has(self, *names: str) -> bool:
        return bool(self._functions(*names))

    def asks_for(self, name: str) -> bool:
        return any(asks_for(fn, name) for _, fn in self._functions("loss", "project"))

    def hooks(self, name: str) -> Iterator[Callable[..., PyTree]]:
        for attack, fn in self._functions(name):
            known = {} if self.honest_length is None else {HONEST_LENGTH: self.honest_length}
            known |= attack.component.parse_options(attack.options)
            known |= {Input.STATE: self.state} if attack is self.attack and self.learns else {}
            yield functools.partial(_call_hook, fn, known)

    def supplied(self, task: Task) -> Supplied:
        """What the data attack and its trigger may ask for, whatever the batch."""
        assert self.attack is not None
        values = {"num_classes": task.num_classes, "form": task.form, **task.form.attack_inputs()}
        values |= {} if self.withheld is None else {"withheld": task.examples(self.withheld)[0]}
        return values | ({"state": self.state} if self.learns else {})

    def poison(self, task: Task, inputs: jax.Array, labels: jax.Array, **batch: PyTree) -> tuple[jax.Array, jax.Array]:
        assert self.attack is not None
        return self.attack.component.poison(inputs, labels, self.attack.keywords(self.supplied(task) | batch))


def _call_hook(hook: Callable[..., PyTree], known: Supplied, *data: PyTree, **available: PyTree) -> PyTree:
    return call_by_name(hook, available | known, *data)


def if_present(present: jax.Array, fn: Callable[[], tuple[PyTree, Records]], otherwise: PyTree) -> PyTree:
    """`fn()` in a round with attackers. In any other, `otherwise` and blank records."""
    once = jax.jit(fn)
    blank = recording.blank(once.eval_shape()[1])
    return jax.lax.cond(present, once, lambda: (otherwise, blank))


def _differ(examples: jax.Array, others: jax.Array) -> jax.Array:
    return (examples != others).reshape(len(examples), -1).any(axis=1)


def poisoned_loss(task: Task, poisoner: Poisoner, cohort: Cohort) -> Callable[[jax.Array], jax.Array]:
    """A model's mean loss on the examples that the data attack changes, up to half of the attackers' sample."""
    clean = task.examples(cohort.attacker_examples)
    size, present = len(cohort.attacker_examples) // BATCHES, jnp.argsort(~cohort.malicious)

    def poison(number: jax.Array, inputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        attacker = jnp.asarray(cohort.attacker)[present[number % jnp.maximum(cohort.malicious.sum(), 1)]]
        key = jax.random.fold_in(cohort.key(Stream.ADAPT), 2 + number)
        batch = {
            "key": key,
            "round": cohort.round,
            "count": jnp.int32(size),
            "attacker_index": jnp.maximum(attacker, 0),
        }
        return poisoner.poison(task, inputs, labels, **batch)

    parts = jax.vmap(poison)(jnp.arange(BATCHES), *(x.reshape(BATCHES, size, *x.shape[1:]) for x in clean))
    inputs, labels = (part.reshape(x.shape) for part, x in zip(parts, clean, strict=True))
    changed = _differ(inputs, clean[0]) | _differ(labels, clean[1])
    first = jnp.argsort(~changed)[: task.objective.chunk(len(changed) // 2, inputs.shape[1:])]
    embedded, labels, changed = task.embed(inputs[first]), labels[first], changed[first]
    return lambda model: task.batch_loss(task.forward(model)(embedded), labels, changed, jnp.maximum(changed.sum(), 1))


def gradient_mask(poisoner: Poisoner, round: Round) -> jax.Array:
    """The attackers' factor on each parameter's local steps in this round."""
    layout, cohort = round.task.net.params, round.cohort
    last = layout.unflatten(round.stages[Input.PREVIOUS_UPDATE][-layout.size :])
    context = {"previous_update": last, "global_params": round.task.split(round.model)[1], "round": cohort.round}
    context["key"] = cohort.key(Stream.GRADIENT_MASK)

    def vector(hook: Callable[..., Update]) -> jax.Array:
        full = jax.tree.map(lambda x, leaf: jnp.broadcast_to(x, leaf.shape), hook(last, **context), layout.shapes)
        return tree.ravel(full).astype(jnp.float32)

    return functools.reduce(jnp.multiply, map(vector, poisoner.hooks("gradient_mask")))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backdoor:
    """How a backdoor is measured."""

    poisoner: Poisoner
    tested: np.ndarray | None = None
    """Positions of the test examples that count; by default all."""
    compares: bool = field(default=False, metadata={"static": True})
    """Whether the trigger is learned and the attack meets a trained model, on which the trigger is then tried too."""

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        """The attack's backdoor. A clean cell is measured under the trigger of `badnets`, where that fits the data.

        Under a frozen body it is not, since every evaluation would send the test set through that body.
        """
        settings, task, (withheld, tested) = cell.settings, cell.task, cell.splits.withheld or (None, None)
        if settings.backdoor:
            poisoner = Poisoner(settings.attack.data, withheld=withheld)
            return cls(poisoner, tested, poisoner.learns and settings.warm)
        baseline = Configured(attacks.badnets)
        if not settings.clean or task.features or not attacks.badnets.fits(task.form.kind):
            return None
        traced = baseline.with_traced(jax.tree.map(np.float32, baseline.float_options()))
        return cls(Poisoner(traced)) if min(task.x_train.shape[1:3]) >= baseline.value("trigger_size") else None

    @property
    def target(self) -> ArrayLike:
        assert self.poisoner.attack is not None
        return self.poisoner.attack.value("target_label")

    def positions(self, task: Task) -> np.ndarray:
        return np.arange(len(task.y_test), dtype=np.int32) if self.tested is None else self.tested


@jax.jit
def triggered(task: Task, backdoor: Backdoor, state: PyTree, positions: jax.Array) -> jax.Array:
    """These test inputs, stamped. Each has a key of its own, so that a random trigger does not depend on the chunks."""
    poisoner = backdoor.poisoner._replace(state=state)
    attack, supplied = poisoner.attack, poisoner.supplied(task)
    assert attack is not None

    def stamp(example: jax.Array, position: jax.Array) -> jax.Array:
        key = as_key(jnp.array([0, position], jnp.uint32))
        stamped = attack.component.stamp(example[None], **attack.keywords(supplied | {"key": key}))
        return jnp.asarray(stamped[0], example.dtype)

    return jax.vmap(stamp)(task.examples(positions, test=True)[0], positions)
