"""What an aggregator or a pre-aggregator is: its decorator, its result, and what happens around each call."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np

from fljax import recording, tree
from fljax.aggregators import requires as requirements
from fljax.aggregators.host import Hostable
from fljax.aggregators.objects import carried
from fljax.aggregators.preparation import Preparation
from fljax.errors import InputError
from fljax.inputs import Input, Taker, supplied_to
from fljax.recording import Records
from fljax.registry import Function, Registry
from fljax.tree import PyTree, Supplied, Update, Updates


class Aggregate(NamedTuple):
    """A rule's result.

    Args:
        update: The step for the server to take, shaped like one update.
        weights: `(n,)`, non-negative, summing to 1, or to 0 for a zero step. None for a coordinate-wise rule.
        state: What a stateful rule is given next round.
    """

    update: Update
    weights: jax.Array | None = None
    state: PyTree = None


def with_state(result: Aggregate | Update, state: PyTree) -> Aggregate:
    return (result if isinstance(result, Aggregate) else Aggregate(result))._replace(state=state)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixed:
    """A pre-aggregator's result, which unpacks as `updates, mixing`.

    Args:
        updates: The m new rows.
        mixing: A row-stochastic `(m, n)` matrix, or None where rows keep their identity.
        state: What a stateful pre-aggregator is given next round.
    """

    updates: Updates
    mixing: jax.Array | None = None
    state: PyTree = None

    def __iter__(self) -> Iterator[PyTree]:
        return iter((self.updates, self.mixing))

    def __getitem__(self, index: int | slice) -> PyTree:
        return tuple(self)[index]


class Evidence(NamedTuple):
    """How each client's model behaves, in inference mode.

    Args:
        anchor_probs: `(n, m, C)`, softmax outputs on the server's anchor set.
        anchor_labels: `(m,)`, that set's labels.
        local_accuracy: `(n,)`, accuracy on the client's own evaluation split.
    """

    anchor_probs: jax.Array
    anchor_labels: jax.Array
    local_accuracy: jax.Array


class Rule(Hostable):
    """What aggregators and pre-aggregators share: a condition on n and f, and protection from invalid rows."""

    positional = 1
    _only_for_init: Collection[str] = ()

    def __init__(
        self,
        fn: Function,
        *,
        requires: requirements.Requires = (),
        flat: bool = False,
        init: Function | None = None,
        _zeroed: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.requires = requires
        self.flat = flat
        self._zeroed = _zeroed  # off for a built-in rule that never reads an invalid row, to save a copy of them all
        self.init = init
        if (init is None) == (Input.STATE in self.needs):
            raise InputError(f"{self}: a stateful rule takes `state` and declares `init=`; this one has only one.")

    def _need_what_init_asks_for(self) -> None:
        asked_by_init = set(inspect.signature(self.init).parameters) if self.init else set()
        self._only_for_init = (asked_by_init & self.supplied) - self.needs
        self.needs |= self._only_for_init

    def asked_for(self, supplied: Mapping[str, PyTree]) -> Supplied:
        return {name: value for name, value in super().asked_for(supplied).items() if name not in self._only_for_init}

    def initial_state(self, updates: Updates, **given: PyTree) -> PyTree:
        """The state before the first round."""
        rows, supplied, options = self._prepare(tree.as_updates(updates), given)
        return None if self.init is None else self.hook(self.init, {**supplied, **options}, rows)

    def _invoked(self, updates: Updates, given: Supplied, keep: bool) -> tuple[PyTree, Updates, Supplied, Records]:
        """The function's result, the rows and the supplied values that it was given, and what it has recorded."""
        rows, supplied, options = self._prepare(updates, given)
        if self.init is not None and supplied["state"] is None:
            supplied["state"] = self.hook(self.init, {**supplied, **options}, rows)
        with recording.collecting(tree.count(rows), keep) as records:
            result = self.invoke(rows, **self.asked_for(supplied), **options)
        state = result.state if isinstance(result, Aggregate | Mixed) else None
        if self.init is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, supplied["state"]):
            returned = "Aggregate" if isinstance(self, Aggregator) else "Mixed"
            raise ValueError(f"{self} must return {returned}(..., state=) with the shapes that `init` gave it")
        return result, rows, supplied, records

    def check(self, n: int, f: int | None, options: Mapping[str, PyTree]) -> None:
        """Refuse n and f that the rule is not defined for. `options` are parsed ones."""
        if f is not None and (isinstance(f, bool) or not isinstance(f, int | np.integer) or f < 0):
            raise InputError(f"{self}: f must be a whole number from 0 up, static under jit, not {f!r}.")
        requirements.enforce(repr(self), self.requires, n, f, options)

    def _population(self, given: Mapping[str, PyTree]) -> dict[str, int]:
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

    def _prepare(self, updates: Updates, given: Mapping[str, PyTree]) -> tuple[Updates, Supplied, dict[str, PyTree]]:
        """The rows as the function sees them, the supplied values with their defaults, and the options."""
        supplied, options = self.split(given)
        n = tree.count(updates)
        for name in ("valid", "num_samples", "client_ids", "staleness"):
            if name in supplied:
                supplied[name] = jnp.asarray(supplied[name])
                if supplied[name].shape != (n,):
                    raise ValueError(f"{self}: {name} has shape {supplied[name].shape}, but there are {n} updates")
        if "client_ids" in supplied and Input.NUM_CLIENTS in self.needs:
            supplied.update(self._population(given))
        valid = tree.valid_rows(updates) & supplied.get("valid", True)
        supplied = {
            "client_ids": jnp.arange(n),
            "num_clients": n,
            "staleness": jnp.zeros(n, int),
            "trainable": jax.tree.map(lambda _: True, updates),
            "state": None,
            "num_rounds": None,
            "gossip": False,
            **supplied,
            "valid": valid,
            "num_samples": jnp.where(valid, supplied.get("num_samples", 1.0), 0),
        }
        self.asked_for(supplied)
        self.check(n, supplied.get("f"), options)
        rows = tree.keep(updates, valid) if self._zeroed else updates
        wanted = {name: value for name, value in supplied.items() if name != "trainable" or name in self.needs}
        return *tree.view(rows, wanted if self.flat else supplied, self.flat), options


class Aggregator(Rule):
    """A function from stacked updates to one update. See `aggregator`."""

    kind = "aggregator"
    supplied = supplied_to(Taker.AGGREGATOR)

    def __init__(
        self,
        fn: Function,
        *,
        prepare: Preparation | None = None,
        restarts: bool = False,
        _root_by_epochs: bool = False,
        **settings: Any,
    ) -> None:
        if isinstance(fn, type):
            if not settings.get("host") or "init" in settings:
                raise InputError(f"the class {fn.__name__} keeps its own state, so it needs host=True and no init=.")
            fn, settings["init"] = carried(fn, fn.__call__, with_state)
        super().__init__(fn, **settings)
        self.prepare = prepare
        self.restarts = restarts or None  # an attribute that is None is no part of a live function's fingerprint
        self.root_by_epochs = _root_by_epochs or None  # for a rule that reads only the root update's direction
        self._need_what_init_asks_for()

    def __call__(self, updates: Updates, **given: PyTree) -> Aggregate:  # type: ignore[override]
        self.require_state(self.init, given)
        return self.run(tree.as_updates(updates), given, keep=False)[0]

    def run(self, updates: Updates, given: Supplied, keep: bool = True) -> tuple[Aggregate, Records]:
        """The result, and what the function has recorded. The updates have been through `tree.as_updates`."""
        result, rows, supplied, records = self._invoked(updates, given, keep)
        update, weights, state = result if isinstance(result, Aggregate) else Aggregate(result)
        want, got = jax.tree.map(lambda leaf: leaf.shape[1:], rows), jax.tree.map(jnp.shape, update)
        if want != got:
            raise ValueError(f"{self} must return one update, of shapes {want}, but returned {got}")
        if weights is not None and jnp.shape(weights) != (tree.count(rows),):
            raise ValueError(f"{self} must return one weight per row, but returned shape {jnp.shape(weights)}")
        if self.host:
            update = _straight_through(
                update, rows, supplied["valid"] / tree.count(rows) if weights is None else weights
            )
        if self.flat:
            update = tree.unflattener(updates)(update)
        update = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), update, updates)
        update = tree.with_counters(update, updates, supplied["valid"] if weights is None else weights)
        return Aggregate(update, weights, state), records


def _straight_through(update: Update, rows: Updates, weights: jax.Array) -> Update:
    """The update, with the gradient of a weighted sum, so that an adaptive attack has one to follow."""
    linear = tree.weighted_sum(rows, weights)
    return jax.tree.map(lambda value, x: value + (x - jax.lax.stop_gradient(x)), update, linear)


class PreAggregator(Rule):
    """A function from stacked updates to new rows for an aggregator. See `pre_aggregator`."""

    kind = "pre-aggregator"
    supplied = supplied_to(Taker.PRE_AGGREGATOR)

    def __init__(self, fn: Function, **settings: Any) -> None:
        super().__init__(fn, **settings)
        if self.init:
            self._need_what_init_asks_for()

    def __call__(self, updates: Updates, **given: PyTree) -> Mixed:  # type: ignore[override]
        self.require_state(self.init, given)
        return self.run(tree.as_updates(updates), given, keep=False)[0]

    def run(self, updates: Updates, given: Supplied, keep: bool = True) -> tuple[Mixed, Records]:
        """The result, and what the function has recorded. The updates have been through `tree.as_updates`."""
        result, rows, _, records = self._invoked(updates, given, keep)
        result = result if isinstance(result, Mixed) else Mixed(result)
        mixed, mixing = result
        m, n = tree.count(mixed), tree.count(rows)
        if (m != n) if mixing is None else (jnp.shape(mixing) != (m, n)):
            raise ValueError(f"{self} turns {n} rows into {m}, so it must return Mixed(rows, mixing) with ({m}, {n})")
        mixed = tree.with_counters(tree.unflattener(updates)(mixed) if self.flat else mixed, updates, mixing)
        return replace(result, updates=tree.mark_stacked(mixed)), records


AGGREGATORS: Registry[Aggregator] = Registry("aggregator")
PRE_AGGREGATORS: Registry[PreAggregator] = Registry("pre-aggregator")


@overload
def aggregator(fn: Function, /, **settings: Any) -> Aggregator: ...
@overload
def aggregator(**settings: Any) -> Callable[[Function], Aggregator]: ...
def aggregator(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(updates, *, ...)` an aggregator, and register it under its name. Use it bare or with settings.

    `updates` are stacked, with invalid rows zeroed. A keyword parameter that is named in the manual's table of inputs,
    such as `f`, `valid`, `num_samples` or `root_update`, is supplied by the engine, or by the caller of a rule called
    alone. Any other is an option, which needs a default.

    Args:
        fn: Returns an `Aggregate`, or a bare update. With `host=True` it may be a class, of which each cell gets an
            object to call in every round. Its constructor's parameters are then inputs and options too.
        **settings: Any of these.

            - `name`: its name in study files; the function's own by default.
            - `aliases`: other names for it.
            - `version`: names the code of a function that is in no plugin file, so that its cells may be reused.
            - `revision`: raised when a fix changes a built-in's results.
            - `exempt`: properties of `fljax check` that it is not meant to have, each with the reason.
            - `requires`: the condition on n, f and options, as text such as `"n >= 2f + 3"`, a predicate, or several.
            - `flat`: True to be given an `(n, d)` matrix and `(d,)` vectors in place of pytrees.
            - `host`: True to be given NumPy arrays, for code that JAX cannot trace, such as scikit-learn's. It may
              return PyTorch's tensors.
            - `init`: `init(updates, *, ...) -> state`, for a rule that takes `state`. It may leave `updates` out, and
              ask by name for supplied values and for the rule's options. It sets the shapes that the state must keep,
              and should read only the shapes of `updates`.
            - `prepare`: a `fljax.aggregators.preparation.Preparation`, whose work a study does once for each task.
            - `restarts`: True for a rule that may `record("restart", True)`, upon which the server goes back to its
              first model and its optimiser's first state.

    Examples:
        >>> def first_state(updates, *, num_clients):
        ...     return jnp.zeros(num_clients)
        >>> @aggregator(flat=True, init=first_state)
        ... def counting_mean(updates, *, state, client_ids):
        ...     return Aggregate(updates.mean(0), state=state.at[client_ids].add(1))
        >>> counting_mean(jnp.ones((2, 5)), client_ids=[0, 2], num_clients=3).state.tolist()
        [1.0, 0.0, 1.0]
    """
    return AGGREGATORS.decorator(Aggregator, fn, **settings)


@overload
def pre_aggregator(fn: Function, /, **settings: Any) -> PreAggregator: ...
@overload
def pre_aggregator(**settings: Any) -> Callable[[Function], PreAggregator]: ...
def pre_aggregator(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(updates, *, ...)` a pre-aggregator, which turns the updates into new rows for an aggregator.

    It takes inputs, options and a state as an `aggregator` does, but no evidence.

    Args:
        fn: Returns `Mixed`, or bare stacked updates whose rows keep their identity.
        **settings: Those of `aggregator` but `prepare` and `restarts`.
    """
    return PRE_AGGREGATORS.decorator(PreAggregator, fn, **settings)
