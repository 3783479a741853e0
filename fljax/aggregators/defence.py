"""A chain of pre-aggregators and the aggregator that ends it."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fljax import recording, tree
from fljax.aggregators.base import Aggregate, Aggregator, PreAggregator
from fljax.errors import InputError
from fljax.inputs import PER_CLIENT
from fljax.recording import REJECTED, Records
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied, Updates


class _Mixing(NamedTuple):
    """What the pre-aggregators leave for the rule."""

    rows: Updates
    supplied: Supplied
    mixings: list[jax.Array]
    """The matrices that led from the clients' rows to these."""
    records: Records
    states: list[PyTree]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Defence:
    """All that the server does to a round's updates. An `f` among a step's options overrides the supplied one.

    Its state is the rule's. If a pre-aggregator has one too, it is a list: the rule's, and then each step's.
    """

    rule: Configured[Aggregator]
    pre: tuple[Configured[PreAggregator], ...] = ()

    @property
    def needs(self) -> set[str]:
        return set().union(self.rule.needs, *(step.needs for step in self.pre))

    @property
    def required(self) -> set[str]:
        """What it needs and has no default for."""
        return set().union(self.rule.component.required, *(step.component.required for step in self.pre))

    @property
    def flat(self) -> bool:
        """Whether every step works on an `(n, d)` matrix, so that a caller need not build the pytree."""
        return self.rule.component.flat and all(step.component.flat for step in self.pre)

    def _states(self, state: PyTree) -> list[PyTree]:
        listed = state is not None and any(step.component.init for step in self.pre)
        return list(state) if listed else [state, *[None] * len(self.pre)]

    def _state(self, states: list[PyTree]) -> PyTree:
        return states if any(step.component.init for step in self.pre) else states[0]

    def _mix(self, updates: Updates, supplied: Supplied, first: bool = False) -> _Mixing:
        """Run the pre-aggregators. With `first`, the states are those before the round, and not those after it."""
        states = self._states(supplied.get("state"))
        supplied = supplied | {"state": states[0]}
        records: Records = {}
        mixings: list[jax.Array] = []
        for position, step in enumerate(self.pre):
            valid = tree.valid_rows(updates) & supplied.get("valid", True)
            counts = jnp.where(valid, supplied.get("num_samples", 1.0), 0)
            own = {name: value for name, value in supplied.items() if name in step.needs or name in ("f", "valid")}
            if "key" in own:
                own["key"] = jax.random.fold_in(own["key"], position)
            if step.component.init:
                own["state"] = (
                    step.component.initial_state(updates, **step.keywords(own)) if first else states[position + 1]
                )
            mixed, noted = step.component.run(updates, step.keywords(own))
            (updates, mixing), states[position + 1] = mixed, own.get("state") if first else mixed.state
            records = _joined(records, noted, mixings)
            if mixing is not None:
                rest: list[Configured[PreAggregator] | Configured[Aggregator]] = [*self.pre[position + 1 :], self.rule]
                for later in rest:
                    if clash := sorted(later.needs & PER_CLIENT):
                        raise InputError(
                            f"{step.component} mixes clients' rows, but {later.component} asks for {clash[0]}, which "
                            f"describes single clients. Take '{step.component.name}' out of `pre`."
                        )
                mixings.append(mixing)
                valid = mixing @ valid.astype(mixing.dtype) > 0
                counts = jnp.matmul(mixing, counts.astype(mixing.dtype), precision="highest")
                supplied = {name: value for name, value in supplied.items() if name not in PER_CLIENT}
            supplied.update(valid=valid, num_samples=counts)
        return _Mixing(updates, supplied, mixings, records, states[1:])

    def __call__(self, updates: Updates, **supplied: PyTree) -> Aggregate:
        """The aggregate, with weights over the original rows."""
        return self.run(tree.as_updates(updates), supplied)[0]

    def run(self, updates: Updates, supplied: Supplied) -> tuple[Aggregate, Records]:
        """The aggregate, and what the steps have recorded about the original rows."""
        rows, supplied, mixings, records, states = self._mix(updates, supplied)
        (update, weights, state), noted = self.rule.component.run(rows, self.rule.keywords(supplied))
        for mixing in reversed(mixings):
            weights = None if weights is None else jnp.matmul(weights, mixing, precision="highest")
        if REJECTED in records and REJECTED not in noted and weights is not None:
            records[REJECTED] |= weights == 0
        return Aggregate(update, weights, self._state([state, *states])), _joined(records, noted, mixings)

    def initial_state(self, updates: Updates, **supplied: PyTree) -> PyTree:
        """The state before the first round."""
        rows, supplied, *_, states = self._mix(updates, supplied, first=True)
        return self._state([self.rule.component.initial_state(rows, **self.rule.keywords(supplied)), *states])

    def check(self, updates: Updates, f: int, num_clients: int, rounds: int | None = None) -> int:
        """Refuse a chain that cannot run on updates of these shapes, or say how many rows reach the aggregator."""

        def trace(updates: Updates) -> Updates:
            one = jax.tree.map(lambda leaf: leaf[0], updates)
            supplied = dict(f=f, num_clients=num_clients, key=jax.random.key(0), global_params=one, root_update=one)
            rows = self._mix(updates, supplied | {"round": 1, "client_lr": 1.0})[0]
            own, options = self.rule.component.split(self.rule.options)
            self.rule.component.check(tree.count(rows), own.get("f", f), {"rounds": rounds} | options)
            return rows

        return tree.count(jax.eval_shape(trace, updates))


def _joined(records: Records, noted: Records, mixings: list[jax.Array]) -> Records:
    """A client is rejected if all rows that it went into are. Of any other value, it gets those rows' mean."""
    for mixing in reversed(mixings):
        for name, value in noted.items():
            if name == REJECTED:
                noted[name] = ~jnp.any((mixing > 0) & ~value[:, None], axis=0)
            elif value.ndim:
                noted[name] = jnp.sum(jnp.where(mixing > 0, mixing * value[:, None], 0), axis=0) / mixing.sum(axis=0)
    if REJECTED in records and REJECTED in noted:
        records = records | {REJECTED: records[REJECTED] | noted.pop(REJECTED)}
    return recording.merged(records, noted)
