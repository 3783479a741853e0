"""What an attack is: its decorator, its result, and what happens around each call."""

from collections.abc import Callable
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.aggregators.base import Aggregate, Function
from fljax.errors import InputError
from fljax.inputs import Input, Taker, supplied_to
from fljax.registry import Component, Registry, call_by_name
from fljax.tree import PyTree, Supplied, Update, Updates


class Attacked(NamedTuple):
    """An update attack's result.

    Args:
        updates: The stacked updates that the server receives.
        state: What a stateful attack is given next round.
    """

    updates: Updates
    state: PyTree = None


class Attack(Component):
    """A function that replaces the malicious rows of a round's updates. See `attack`."""

    kind = "attack"
    positional = 1
    supplied, supplied_if_required = supplied_to(Taker.ATTACK)

    def __init__(
        self,
        fn: Function,
        *,
        init: Function | None = None,
        flat: bool = False,
        after: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.init = init
        self.flat = flat
        self.after = after
        if (init is None) == (Input.STATE in self.needs):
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
            "attacker_loss": None,
            "state": None,
        }
        supplied = {**{k: v for k, v in defaults.items() if k in self.required}, **supplied, "malicious": malicious}
        rows, seen = tree.view(updates, supplied, self.flat)
        return rows, seen | _flat_probes(supplied, updates) if self.flat else seen, options

    def initial_state(self, updates: Updates, *, malicious: jax.Array, **given: PyTree) -> PyTree:
        """The state before the first round."""
        rows, supplied, options = self._prepare(tree.as_updates(updates), malicious, given)
        return None if self.init is None else call_by_name(self.init, {**supplied, **options}, rows)

    def __call__(self, updates: Updates, *, malicious: jax.Array, **given: PyTree) -> Attacked:  # type: ignore[override]
        updates = tree.as_updates(updates)
        rows, supplied, options = self._prepare(updates, malicious, given)
        if self.init is not None and supplied.get("state") is None:
            supplied["state"] = call_by_name(self.init, {**supplied, **options}, rows)
        result = self.fn(rows, **self.asked_for(supplied), **options)
        sent, state = result if isinstance(result, Attacked) else Attacked(result)
        stacked, got = jax.tree.map(jnp.shape, rows), jax.tree.map(jnp.shape, sent)
        if got not in (stacked, jax.tree.map(lambda leaf: leaf.shape[1:], rows)):
            raise ValueError(f"{self} must return stacked updates of shapes {stacked}, or one update, not {got}")
        if self.init is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, supplied["state"]):
            raise ValueError(f"{self} must return Attacked(..., state=) with the shapes that `init` gave it")
        sent = tree.unflattener(updates)(sent) if self.flat else sent
        sent = tree.with_counters(tree.where(supplied["malicious"], sent, updates), updates)
        return Attacked(tree.mark_stacked(sent), state)


def _flat_probes(supplied: Supplied, updates: Updates) -> Supplied:
    """`defence` and `attacker_loss` for an attack that works on an `(n, d)` matrix."""
    flat: Supplied = {}
    unflatten = tree.unflattener(updates)

    def defence(rows: jax.Array) -> Aggregate:
        result = supplied["defence"](tree.mark_stacked(unflatten(rows)))
        return result._replace(update=tree.ravel(result.update))

    if "defence" in supplied:
        flat["defence"] = defence
    if supplied.get("attacker_loss") is not None:
        flat["attacker_loss"] = lambda update: supplied["attacker_loss"](unflatten(update))
    return flat


class DataAttack(Component):
    """A function that poisons one batch of a malicious client. See `data_attack`."""

    kind = "attack"
    positional = 2
    supplied, supplied_if_required = supplied_to(Taker.DATA_ATTACK)

    def __init__(
        self,
        fn: Function,
        *,
        trigger: Callable[..., jax.Array] | None = None,
        gradient_mask: Callable[..., Update] | None = None,
        flips: Callable[..., tuple[int, int] | None] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.trigger, self.flips = trigger, flips
        self.gradient_mask = gradient_mask
        if trigger is not None and "target_label" not in self.options:
            raise InputError(f"{self} has a trigger, so it needs an option `target_label` to be measured against.")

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
        images, labels = jnp.asarray(images), jnp.asarray(labels)
        supplied, options = self._values(images, given)
        new_images, new_labels = self.fn(images, labels, **self.asked_for(supplied), **options)
        if (jnp.shape(new_images), jnp.shape(new_labels)) != (images.shape, labels.shape):
            raise ValueError(f"{self} must return (images, labels) of shapes {images.shape} and {labels.shape}")
        return jnp.asarray(new_images, images.dtype), jnp.asarray(new_labels, labels.dtype)

    def stamp(self, images: jax.Array, **given: PyTree) -> jax.Array:
        """Every image with the whole trigger on it, as in evaluation."""
        if self.trigger is None:
            raise TypeError(f"{self} has no trigger")
        supplied, options = self._values(images, given)
        return call_by_name(self.trigger, {**supplied, **options}, jnp.asarray(images))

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
    """
    return ATTACKS.decorator(DataAttack, fn, **settings)
