"""What an aggregator or a pre-aggregator is: its decorator, its result, and what happens around each call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators import requires as requirements
from fljax.errors import InputError
from fljax.registry import Component, Registry, call_by_name
from fljax.tree import Update, Updates


class Aggregate(NamedTuple):
    """A rule's result."""

    update: Update
    weights: jax.Array | None = None
    """Non-negative, summing to 1, or to 0 for a zero step. None for a coordinate-wise rule."""
    state: Any = None


class Mixed(NamedTuple):
    """A pre-aggregator's result."""

    updates: Updates
    mixing: jax.Array | None = None
    """A row-stochastic (m, n) matrix, or None where rows keep their identity."""


class Evidence(NamedTuple):
    """How each client's model behaves, in inference mode."""

    anchor_probs: jax.Array
    """(n, m, C): softmax outputs on the server's anchor set."""
    anchor_labels: jax.Array
    """(m,)"""
    local_accuracy: jax.Array
    """(n,): accuracy on the client's own evaluation split."""


class Rule(Component):
    """What aggregators and pre-aggregators share: a condition on n and f, and protection from invalid rows."""

    positional = 1
    supplied_if_required = frozenset({"trainable"})

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        requires: requirements.Requires = (),
        flat: bool = False,
        _zeroed: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.requires = requires
        self.flat = flat
        self._zeroed = _zeroed  # off for a built-in rule that never reads an invalid row, to save a copy of them all

    def check(self, n: int, f: int | None, options: Mapping[str, Any]) -> None:
        """Refuse n and f that the rule is not defined for. `options` are parsed ones."""
        if f is not None and (isinstance(f, bool) or not isinstance(f, int | np.integer) or f < 0):
            raise InputError(f"{self}: f must be a whole number from 0 up, static under jit, not {f!r}.")
        requirements.enforce(repr(self), self.requires, n, f, options)

    def _population(self, given: Mapping[str, Any]) -> dict[str, int]:
        """`num_clients` for a first call that gives only `client_ids`. Refuses ids that an index would misread."""
        missing = "num_clients" not in given and given.get("state") is None
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given["client_ids"])):
            if missing:
                raise TypeError(f"{self} needs num_clients= when client_ids are traced")
            return {}
        ids = np.asarray(given["client_ids"])
        if ids.min() < 0 or ids.max() >= given.get("num_clients", np.inf):
            raise InputError(f"{self}: client_ids must lie between 0 and num_clients - 1, but are {ids.tolist()}.")
        return {"num_clients": int(ids.max()) + 1} if missing else {}

    def _prepare(self, updates: Updates, given: Mapping[str, Any]) -> tuple[Updates, dict[str, Any], dict[str, Any]]:
        """The rows as the function sees them, the supplied values with their defaults, and the options."""
        supplied, options = self.split(given)
        n = tree.count(updates)
        for name in ("valid", "num_samples", "client_ids"):
            if name in supplied:
                supplied[name] = jnp.asarray(supplied[name])
                if supplied[name].shape != (n,):
                    raise ValueError(f"{self}: {name} has shape {supplied[name].shape}, but there are {n} updates")
        if "client_ids" in supplied and "num_clients" in self.needs:
            supplied.update(self._population(given))
        valid = tree.valid_rows(updates) & supplied.get("valid", True)
        supplied = {
            "client_ids": jnp.arange(n),
            "num_clients": n,
            "trainable": jax.tree.map(lambda _: True, updates),
            "state": None,
            **supplied,
            "valid": valid,
            "num_samples": jnp.where(valid, supplied.get("num_samples", 1.0), 0),
        }
        self.asked_for(supplied)
        self.check(n, supplied.get("f"), options)
        rows = tree.keep(updates, valid) if self._zeroed else updates
        if self.flat:
            wanted = {name: value for name, value in supplied.items() if name != "trainable" or name in self.needs}
            return tree.flatten(rows), tree.flatten_supplied(wanted, updates), options
        return rows, supplied, options


class Aggregator(Rule):
    """A function from stacked updates to one update. See `aggregator`."""

    kind = "aggregator"
    supplied = frozenset(
        {"f", "num_samples", "valid", "client_ids", "num_clients", "key", "global_params"}
        | {"root_update", "evidence", "reported_evidence", "state"}
    )

    def __init__(self, fn: Callable[..., Any], *, init: Callable[..., Any] | None = None, **settings: Any) -> None:
        super().__init__(fn, **settings)
        self.init = init
        if (init is None) == ("state" in self.needs):
            raise InputError(f"{self}: a stateful rule takes `state` and declares `init=`; this one has only one.")
        asked_by_init = set(inspect.signature(init).parameters) if init else set()
        self._only_for_init = (asked_by_init & self.supplied) - self.needs
        self.needs |= self._only_for_init

    def asked_for(self, supplied: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in super().asked_for(supplied).items() if name not in self._only_for_init}

    def initial_state(self, updates: Updates, **given: Any) -> Any:
        """The state before the first round."""
        rows, supplied, options = self._prepare(tree.as_float(updates), given)
        return None if self.init is None else call_by_name(self.init, {**supplied, **options}, rows)

    def __call__(self, updates: Updates, **given: Any) -> Aggregate:  # type: ignore[override]
        updates = tree.as_float(updates)
        rows, supplied, options = self._prepare(updates, given)
        if self.init is not None and supplied["state"] is None:
            supplied["state"] = call_by_name(self.init, {**supplied, **options}, rows)
        result = self.fn(rows, **self.asked_for(supplied), **options)
        update, weights, state = result if isinstance(result, Aggregate) else Aggregate(result)
        want, got = jax.tree.map(lambda leaf: leaf.shape[1:], rows), jax.tree.map(jnp.shape, update)
        if want != got:
            raise ValueError(f"{self} must return one update, of shapes {want}, but returned {got}")
        if weights is not None and jnp.shape(weights) != (tree.count(rows),):
            raise ValueError(f"{self} must return one weight per row, but returned shape {jnp.shape(weights)}")
        if self.init is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, supplied["state"]):
            raise ValueError(f"{self} must return Aggregate(..., state=) with the shapes that `init` gave it")
        if self.flat:
            update = tree.unflattener(updates)(update)
        return Aggregate(jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), update, updates), weights, state)


class PreAggregator(Rule):
    """A function from stacked updates to new rows for an aggregator. See `pre_aggregator`."""

    kind = "pre-aggregator"
    supplied = frozenset(
        {"f", "num_samples", "valid", "client_ids", "num_clients", "key", "global_params", "root_update"}
    )

    def __call__(self, updates: Updates, **given: Any) -> Mixed:  # type: ignore[override]
        updates = tree.as_float(updates)
        rows, supplied, options = self._prepare(updates, given)
        result = self.fn(rows, **self.asked_for(supplied), **options)
        mixed, mixing = result if isinstance(result, Mixed) else Mixed(result)
        m, n = tree.count(mixed), tree.count(rows)
        if (m != n) if mixing is None else (jnp.shape(mixing) != (m, n)):
            raise ValueError(f"{self} turns {n} rows into {m}, so it must return Mixed(rows, mixing) with ({m}, {n})")
        return Mixed(tree.unflattener(updates)(mixed) if self.flat else mixed, mixing)


AGGREGATORS: Registry[Aggregator] = Registry("aggregator")
PRE_AGGREGATORS: Registry[PreAggregator] = Registry("pre-aggregator")


@overload
def aggregator(fn: Callable[..., Any], /, **settings: Any) -> Aggregator: ...
@overload
def aggregator(**settings: Any) -> Callable[[Callable[..., Any]], Aggregator]: ...
def aggregator(fn: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make `fn(updates, *, ...)` an aggregator, and register it under its name.

    Args:
        fn: Returns an `Aggregate`, or a bare update.
        **settings: Those of `Component` (`name`, `revision`, `version`, `exempt`), and:
            `requires`, the condition on n and f, such as `"n >= 2f + 3"`;
            `init`, which makes a stateful rule's first state from the updates and the names that it asks for;
            `flat=True`, to be given an `(n, d)` matrix and `(d,)` vectors in place of pytrees.
    """
    return AGGREGATORS.decorator(Aggregator, fn, **settings)


@overload
def pre_aggregator(fn: Callable[..., Any], /, **settings: Any) -> PreAggregator: ...
@overload
def pre_aggregator(**settings: Any) -> Callable[[Callable[..., Any]], PreAggregator]: ...
def pre_aggregator(fn: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make `fn(updates, *, ...) -> Mixed` a pre-aggregator. The settings are those of `aggregator`, but for `init`."""
    return PRE_AGGREGATORS.decorator(PreAggregator, fn, **settings)
