"""What an attack is: its decorator, its result, and what happens around each call."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np

from fljax import recording, tree
from fljax.aggregators.base import Aggregate
from fljax.aggregators.host import Hostable
from fljax.errors import InputError
from fljax.inputs import LOSSES, Input, Taker, supplied_to
from fljax.recording import Records
from fljax.registry import Function, Registry, asks_for, call_by_name
from fljax.tree import PyTree, Supplied, Update, Updates

if TYPE_CHECKING:
    from fljax.data import Dataset


class Attacked(NamedTuple):
    """An update attack's result.

    Args:
        updates: The stacked updates that the server receives.
        state: What a stateful attack is given next round.
    """

    updates: Updates
    state: PyTree = None


class Attacker(Hostable):
    """What attacks on updates and on data share: a state, and a way of training."""

    kind = "attack"
    gradient_mask: Callable[..., Update] | None

    def __init__(
        self,
        fn: Function,
        *,
        init: Function | None = None,
        loss: Callable[..., jax.Array] | None = None,
        project: Callable[..., Update] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.init, self.loss, self.project = init, loss, project

    @property
    def trains(self) -> bool:
        """Whether it changes how an attacker trains."""
        return bool(self.loss or self.project or self.gradient_mask)

    @property
    def training_options(self) -> set[str]:
        return self._options_of(self.loss, self.project, self.gradient_mask)

    def _options_of(self, *hooks: Function | None) -> set[str]:
        return {name for name in self.options if any(hook and asks_for(hook, name) for hook in hooks)}


class Attack(Attacker):
    """A function that replaces the malicious rows of a round's updates. See `attack`."""

    positional = 1
    supplied = supplied_to(Taker.ATTACK)

    def __init__(
        self,
        fn: Function,
        *,
        gradient_mask: Function | None = None,
        flat: bool = False,
        after: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.gradient_mask, self.flat, self.after = gradient_mask, flat, after
        if (self.init is None) == (Input.STATE in self.needs):
            raise InputError(f"{self}: a stateful attack takes `state` and declares `init=`; this one has only one.")

    def _prepare(
        self, updates: Updates, malicious: jax.Array, given: Supplied
    ) -> tuple[Updates, Supplied, dict[str, PyTree]]:
        """The rows as the function sees them, the supplied values with their defaults, and the options."""
        supplied, options = self.split(given)
        malicious = jnp.asarray(malicious)
        n = tree.count(updates)
        if malicious.shape != (n,) or malicious.dtype != bool:
            raise ValueError(f"{self}: malicious must be a boolean mask of shape ({n},), not {malicious!r}")
        defaults = {
            "client_ids": jnp.arange(n),
            "trainable": jax.tree.map(lambda _: True, updates),
            "server_lr": 1.0,
            "staleness": jnp.zeros(n, int),
            **dict.fromkeys(LOSSES),
            "shapes": jax.tree.map(_row_shape, updates),
            "num_rounds": None,
            "state": None,
        }
        supplied = {**{k: v for k, v in defaults.items() if k in self.required}, **supplied, "malicious": malicious}
        rows, seen = tree.view(updates, supplied, self.flat)
        return rows, seen | _flat_probes(supplied, updates) if self.flat else seen, options

    def initial_state(self, updates: Updates, *, malicious: jax.Array, **given: PyTree) -> PyTree:
        """The state before the first round."""
        rows, supplied, options = self._prepare(tree.as_updates(updates), malicious, given)
        return None if self.init is None else self.hook(self.init, {**supplied, **options}, rows)

    def __call__(self, updates: Updates, *, malicious: jax.Array, **given: PyTree) -> Attacked:  # type: ignore[override]
        self.require_state(self.init, given)
        return self.run(tree.as_updates(updates), given | {"malicious": malicious}, keep=False)[0]

    def run(self, updates: Updates, given: Supplied, keep: bool = True) -> tuple[Attacked, Records]:
        """The result, and what the function has recorded. The updates have been through `tree.as_updates`."""
        rows, supplied, options = self._prepare(updates, given["malicious"], given)
        if self.init is not None and supplied.get("state") is None:
            supplied["state"] = self.hook(self.init, {**supplied, **options}, rows)
        with recording.collecting(tree.count(rows), keep) as records:
            result = self.invoke(rows, **self.asked_for(supplied), **options)
        sent, state = result if isinstance(result, Attacked) else Attacked(result)
        stacked, got = jax.tree.map(jnp.shape, rows), jax.tree.map(jnp.shape, sent)
        if got not in (stacked, jax.tree.map(lambda leaf: leaf.shape[1:], rows)):
            raise ValueError(f"{self} must return stacked updates of shapes {stacked}, or one update, not {got}")
        if self.init is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, supplied["state"]):
            raise ValueError(f"{self} must return Attacked(..., state=) with the shapes that `init` gave it")
        sent = tree.unflattener(updates)(sent) if self.flat else sent
        sent = tree.with_counters(tree.where(supplied["malicious"], sent, updates), updates)
        return Attacked(tree.mark_stacked(sent), state), records


def _row_shape(leaf: jax.Array) -> jax.ShapeDtypeStruct | None:
    """None for a counter, which is no part of a flat row."""
    return jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else None


def _flat_probes(supplied: Supplied, updates: Updates) -> Supplied:
    """`defence` and the losses for an attack that works on an `(n, d)` matrix."""
    flat: Supplied = {}
    unflatten = tree.unflattener(updates)

    def defence(rows: jax.Array) -> Aggregate:
        result = supplied["defence"](tree.mark_stacked(unflatten(rows)))
        return result._replace(update=tree.ravel(result.update))

    if "defence" in supplied:
        flat["defence"] = defence
    for name in LOSSES:
        if supplied.get(name) is not None:
            flat[name] = lambda update, loss=supplied[name]: loss(unflatten(update))
    return flat


class DataAttack(Attacker):
    """A function that poisons one batch of a malicious client. See `data_attack`."""

    positional = 2
    supplied = supplied_to(Taker.DATA_ATTACK)

    def __init__(
        self,
        fn: Function,
        *,
        trigger: Callable[..., jax.Array] | None = None,
        flips: Callable[..., tuple[int, int] | None] | None = None,
        adapt: Function | None = None,
        withhold: Function | None = None,
        gradient_mask: Function | None = None,
        aim: Callable[..., int] | None = None,
        kinds: str | Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.trigger, self.flips, self.adapt, self.withhold = trigger, flips, adapt, withhold
        self.gradient_mask, self.aim = gradient_mask, aim
        self.kinds = (kinds,) if isinstance(kinds, str) else kinds
        if self.init is None and (adapt or Input.STATE in self.needs):
            raise InputError(f"{self} has a state, so it needs `init=` to make the first one.")
        if withhold is None and Input.WITHHELD in self.needs:
            raise InputError(f"{self} asks for `withheld`, so it needs `withhold=` to choose those examples.")
        if trigger is not None and "target_label" not in self.options:
            raise InputError(f"{self} has a trigger, so it needs an option `target_label` to be measured against.")

    @property
    def constants(self) -> Collection[str]:
        return {*super().constants, *self._options_of(self.withhold)}

    def fits(self, kind: str) -> bool:
        """Whether it is defined for this kind of data."""
        return self.kinds is None or kind in self.kinds

    def withheld(self, dataset: "Dataset", options: Mapping[str, PyTree]) -> tuple[np.ndarray, np.ndarray]:
        """Positions of the training examples that `withhold` takes, and of the test examples that ASR is counted on."""
        assert self.withhold is not None
        arrays = dataset.x_train, dataset.y_train, dataset.x_test, dataset.y_test
        chosen = call_by_name(self.withhold, self.parse_options(options), *arrays)
        train, test = (np.arange(len(y), dtype=np.int32)[own] for y, own in zip(arrays[1::2], chosen, strict=True))
        if not len(test) or (Input.WITHHELD in self.needs and not len(train)):
            raise InputError(f"{self} withholds {len(train)} training examples and tests {len(test)}. It needs both.")
        return train, test

    def _values(self, images: jax.Array, given: Supplied) -> tuple[Supplied, dict[str, PyTree]]:
        supplied, options = self.split(given)
        channels = images.shape[-1]
        defaults = {
            "count": len(images),
            "attacker_index": 0,
            "pixel_mean": jnp.zeros(channels),
            "pixel_std": jnp.ones(channels),
        }
        return {**defaults, **supplied}, options

    def __call__(self, images: jax.Array, labels: jax.Array, **given: PyTree) -> tuple[jax.Array, jax.Array]:  # type: ignore[override]
        return self.poison(images, labels, given, keep=False)

    def poison(
        self, images: jax.Array, labels: jax.Array, given: Supplied, keep: bool = True
    ) -> tuple[jax.Array, jax.Array]:
        images, labels = jnp.asarray(images), jnp.asarray(labels)
        supplied, options = self._values(images, given)
        with recording.collecting(None, keep):
            new_images, new_labels = self.invoke(images, labels, **self.asked_for(supplied), **options)
        if (jnp.shape(new_images), jnp.shape(new_labels)) != (images.shape, labels.shape):
            raise ValueError(f"{self} must return (images, labels) of shapes {images.shape} and {labels.shape}")
        return jnp.asarray(new_images, images.dtype), jnp.asarray(new_labels, labels.dtype)

    def stamp(self, images: jax.Array, **given: PyTree) -> jax.Array:
        """Every image with the whole trigger on it, as in evaluation."""
        if self.trigger is None:
            raise TypeError(f"{self} has no trigger")
        supplied, options = self._values(images, given)
        return self.hook(self.trigger, {**supplied, **options}, jnp.asarray(images))

    def mask(self, previous_update: Update, *, context: Supplied | None = None, **options: PyTree) -> Update:
        """The factor on each local step of this round. `context` may hold `global_params`, `round` and `key`."""
        if self.gradient_mask is None:
            raise TypeError(f"{self} has no gradient mask")
        available = {"previous_update": previous_update, **(context or {}), **self.parse_options(options)}
        return call_by_name(self.gradient_mask, available, previous_update)


ATTACKS: Registry[Attack | DataAttack] = Registry("attack")


@overload
def attack(fn: Function, /, **settings: Any) -> Attack: ...
@overload
def attack(**settings: Any) -> Callable[[Function], Attack]: ...
def attack(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(updates, *, malicious, ...)` an attack on updates, and register it under its name.

    `updates` are stacked. A keyword parameter that is named in the manual's table of inputs, such as `malicious`,
    `key` or `defence`, is supplied by the engine, or by the caller of an attack called alone. Any other is an option,
    which needs a default.

    Args:
        fn: Returns stacked updates, one update for all attackers, or `Attacked`. Only malicious rows are taken from it.
        **settings: Any of these.

            - `name`: its name in study files; the function's own by default.
            - `aliases`: other names for it.
            - `version`: names the code of a function that is in no plugin file, so that its cells may be reused.
            - `revision`: raised when a fix changes a built-in's results.
            - `exempt`: properties of `fljax check` that it is not meant to have, each with the reason.
            - `flat`: True to be given an `(n, d)` matrix and `(d,)` vectors in place of pytrees.
            - `host`: True to be given NumPy arrays, for code that JAX cannot trace.
            - `loss`, `project`, `gradient_mask`: how the attackers train, as for `data_attack`.
            - `after`: the data attack that attackers train with when a study names this attack alone.
            - `init`: `init(updates, *, ...) -> state`, for an attack that takes `state`. It may leave `updates` out,
              and ask by name for the attack's options and supplied values. It sets the shapes that the state must
              keep, and should read only the shapes of `updates`.
    """
    return ATTACKS.decorator(Attack, fn, **settings)


@overload
def data_attack(fn: Function, /, **settings: Any) -> DataAttack: ...
@overload
def data_attack(**settings: Any) -> Callable[[Function], DataAttack]: ...
def data_attack(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(images, labels, *, ...)` an attack on a malicious client's batches, and register it under its name.

    `images` are augmented NHWC floats in [0, 1], and `labels` are class numbers. A keyword parameter that is named in
    the manual's table of inputs, such as `key` or `num_classes`, is supplied. Any other is an option with a default.

    Args:
        fn: Returns `(images, labels)` of the same shapes.
        **settings: Any of these.

            - `name`: its name in study files; the function's own by default.
            - `aliases`: other names for it.
            - `version`: names the code of a function that is in no plugin file, so that its cells may be reused.
            - `revision`: raised when a fix changes a built-in's results.
            - `exempt`: properties of `fljax check` that it is not meant to have, each with the reason.
            - `trigger`: `trigger(images, *, ...) -> images`, which stamps test images to measure a backdoor. It may ask
              by name for options and supplied values, and the attack then needs an option `target_label`.
            - `gradient_mask`: `gradient_mask(previous_update, *, ...) -> update`, computed once a round to multiply
              each local step. It may ask by name for options, `global_params`, `round` and `key`.
            - `flips`: `flips(*, ...) -> (source, target)` or None, from the options that it asks for. Without a
              trigger, ASR is then the share of the source class that is read as the target.
            - `init`: `init(images, labels, *, ...) -> state`, such as a trigger to be learned, from 256 of the
              attackers' examples. The attack, `trigger`, `loss` and `project` may then ask for `state`.
            - `adapt`: `adapt(state, images, labels, *, ...) -> state`, called before the training of each round with
              an attacker, on a fresh sample. Like `init`, it may ask for options, `key`, `round`, `global_params`,
              `model(images, params=global_params) -> logits` and `losses(logits, labels)`.
            - `loss`: `loss(loss, *, ...) -> loss`, what an attacker lowers in place of a batch's mean loss. It may ask
              for options, `params`, `global_params`, `images`, `labels`, `logits`, `count`, `model`, `losses`, `key`,
              `round`, `step` (from 1) and `last`.
            - `project`: `project(params, *, ...) -> params`, after each of an attacker's steps. It may ask for options,
              `global_params`, `key`, `round`, `step`, `last` and `honest_length`. That is the median length of the
              last round's honest updates, and infinite in the first. A hook that asks for it is called once more
              when all have trained, with this round's.
            - `withhold`: `withhold(x_train, y_train, x_test, y_test, *, ...) -> (train, test)`, masks or positions in
              a dataset's NumPy arrays. The clients lose the first, which the attack gets as `withheld`, and ASR is
              measured on the second alone. The first may be empty, for a backdoor that is tested on one class.
            - `aim`: `aim(x_train, y_train, *, ...) -> int`, a dataset's `target_label`, where that option is None.
            - `kinds`: the kinds of data that it fits, of `images`, `tables` and `text`; by default all.
            - `host`: True to give it and its trigger NumPy arrays.
    """
    return ATTACKS.decorator(DataAttack, fn, **settings)
