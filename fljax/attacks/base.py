"""What an attack is: its decorator, its result, and what happens around each call."""

from collections.abc import Callable
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp

from fljax import tree
from fljax.errors import InputError
from fljax.registry import Component, Registry, call_by_name
from fljax.tree import Update, Updates


class Attacked(NamedTuple):
    """An update attack's result."""

    updates: Updates
    state: Any = None


class Attack(Component):
    """A function that replaces the malicious rows of a round's updates. See `attack`."""

    kind = "attack"
    positional = 1
    supplied = frozenset({"malicious", "key", "round", "state", "global_params", "previous_update", "f", "defence"})
    supplied_if_required = frozenset({"client_ids", "trainable", "server_lr", "attacker_loss"})

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        init: Callable[..., Any] | None = None,
        flat: bool = False,
        after: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.init = init
        self.flat = flat
        self.after = after
        if (init is None) == ("state" in self.needs):
            raise InputError(f"{self}: a stateful attack takes `state` and declares `init=`; this one has only one.")

    def _prepare(
        self, updates: Updates, malicious: jax.Array, given: dict[str, Any]
    ) -> tuple[Updates, dict[str, Any], dict[str, Any]]:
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
        if self.flat:
            return tree.flatten(updates), _flat_view(supplied, updates), options
        return updates, supplied, options

    def initial_state(self, updates: Updates, *, malicious: jax.Array, **given: Any) -> Any:
        """The state before the first round."""
        rows, supplied, options = self._prepare(tree.as_float(updates), malicious, given)
        return None if self.init is None else call_by_name(self.init, {**supplied, **options}, rows)

    def __call__(self, updates: Updates, *, malicious: jax.Array, **given: Any) -> Attacked:  # type: ignore[override]
        updates = tree.as_float(updates)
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
        return Attacked(tree.where(supplied["malicious"], sent, updates), state)


def _flat_view(supplied: dict[str, Any], updates: Updates) -> dict[str, Any]:
    """Supplied values for an attack that works on an `(n, d)` matrix."""
    flat = tree.flatten_supplied(supplied, updates)
    unflatten = tree.unflattener(updates)

    def defence(rows: jax.Array) -> Any:
        result = supplied["defence"](unflatten(rows))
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
    supplied = frozenset({"key", "round", "num_classes", "attacker_index", "count", "pixel_mean", "pixel_std"})

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        trigger: Callable[..., jax.Array] | None = None,
        gradient_mask: Callable[..., Update] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.trigger = trigger
        self.gradient_mask = gradient_mask
        if trigger is not None and "target_label" not in self.options:
            raise InputError(f"{self} has a trigger, so it needs an option `target_label` to be measured against.")

    def _values(self, images: jax.Array, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        supplied, options = self.split(given)
        channels = images.shape[-1]
        defaults = {
            "count": len(images),
            "attacker_index": 0,
            "pixel_mean": jnp.zeros(channels),
            "pixel_std": jnp.ones(channels),
        }
        return {**defaults, **supplied}, options

    def __call__(self, images: jax.Array, labels: jax.Array, **given: Any) -> tuple[jax.Array, jax.Array]:  # type: ignore[override]
        images, labels = jnp.asarray(images), jnp.asarray(labels)
        supplied, options = self._values(images, given)
        new_images, new_labels = self.fn(images, labels, **self.asked_for(supplied), **options)
        if (jnp.shape(new_images), jnp.shape(new_labels)) != (images.shape, labels.shape):
            raise ValueError(f"{self} must return (images, labels) of shapes {images.shape} and {labels.shape}")
        return jnp.asarray(new_images, images.dtype), jnp.asarray(new_labels, labels.dtype)

    def stamp(self, images: jax.Array, **given: Any) -> jax.Array:
        """Every image with the whole trigger on it, as in evaluation."""
        if self.trigger is None:
            raise TypeError(f"{self} has no trigger")
        supplied, options = self._values(images, given)
        return call_by_name(self.trigger, {**supplied, **options}, jnp.asarray(images))

    def mask(self, previous_update: Update, *, context: dict[str, Any] | None = None, **options: Any) -> Update:
        """The factor on each local step of this round. `context` may hold `global_params`, `round` and `key`."""
        if self.gradient_mask is None:
            raise TypeError(f"{self} has no gradient mask")
        available = {"previous_update": previous_update, **(context or {}), **self.parse_options(options)}
        return call_by_name(self.gradient_mask, available, previous_update)


ATTACKS: Registry[Attack | DataAttack] = Registry("attack")


@overload
def attack(fn: Callable[..., Any], /, **settings: Any) -> Attack: ...
@overload
def attack(**settings: Any) -> Callable[[Callable[..., Any]], Attack]: ...
def attack(fn: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make `fn(updates, *, malicious, ...)` an attack, and register it under its name.

    Args:
        fn: Returns stacked updates, one update for all attackers, or `Attacked`. Only malicious rows are taken from it.
        **settings: Those of `Component` (`name`, `revision`, `version`, `exempt`), and:
            `init`, which makes a stateful attack's first state from the updates and the names that it asks for;
            `flat=True`, to be given an `(n, d)` matrix and `(d,)` vectors in place of pytrees;
            `after`, the data attack that attackers train with when a study names this attack alone.
    """
    return ATTACKS.decorator(Attack, fn, **settings)


@overload
def data_attack(fn: Callable[..., Any], /, **settings: Any) -> DataAttack: ...
@overload
def data_attack(**settings: Any) -> Callable[[Callable[..., Any]], DataAttack]: ...
def data_attack(fn: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make `fn(images, labels, *, ...) -> (images, labels)` an attack on a batch of NHWC floats in [0, 1].

    Args:
        fn: Poisons one batch. Its first `count` examples are real, and the rest are filler.
        **settings: Those of `Component` (`name`, `revision`, `version`, `exempt`), and:
            `trigger(images, ...)`, which stamps test images and may ask for the attack's options;
            `gradient_mask(previous_update, ...)`, which is computed once a round and multiplies each local step.
    """
    return ATTACKS.decorator(DataAttack, fn, **settings)
