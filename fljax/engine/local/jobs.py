"""A job is one client's local training: a start model, batches, an optimiser, and whatever modifies its steps."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fljax.engine.local.program import ClientOptimizer
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied

STEP_HOOKS = ("loss", "estimate", "gradient", "project")
"""Each gets a value of a local step, and returns another in its place. They are called in this order."""


class Hooks(Protocol):
    """A pytree of functions that reach into local training, such as an attack's or a client algorithm's."""

    @property
    def elementwise(self) -> bool:
        """Whether they treat all weights alike, and so take a vector as well as a pytree."""

    def hooks(self, name: str) -> Iterator[Callable[..., PyTree]]:
        """The functions of this name. Each takes its value, and by keyword all that it may ask for."""

    def has(self, *names: str) -> bool: ...

    def asks_for(self, name: str) -> bool:
        """Whether a function among `STEP_HOOKS` takes this input."""


class Modifier(NamedTuple):
    """A change to how some of a cell's jobs train."""

    hooks: Hooks
    applies: jax.Array | None
    """(n + 1,) bool, or None for every job."""
    by_job: Supplied
    """(n + 1, ...): further inputs of the hooks."""
    mask: jax.Array | None = None
    """A factor on each parameter's steps."""


class Jobs(NamedTuple):
    """One cell's jobs: its n clients', and then the server's root run. `joined` adds an axis of cells."""

    models: jax.Array
    """(m, w): the models that jobs start from. When joined, those of all cells follow one another."""
    start: jax.Array
    """(n + 1,): each job's row of `models`."""
    optimizer: Configured[ClientOptimizer]
    rates: jax.Array
    """(n + 1, 3), as in `Rates`."""
    steps: jax.Array
    """(n + 1,)"""
    round: jax.Array
    noise: jax.Array | None
    """(n + 1, 3): words to fold into the random keys of a user's optimiser."""
    modifiers: dict[str, Modifier]
    """They apply in the order of their names."""


def _kind(modifier: Modifier) -> Hashable:
    return jax.tree.structure(modifier), tuple(leaf.shape[1:] for leaf in jax.tree.leaves(modifier))


def _for_all(teams: Sequence[Jobs], own: Sequence[Modifier | None]) -> Modifier:
    """One modifier over all cells. A team that lacks it gets another's values, which apply to none of its jobs."""
    like, everyone = next(filter(None, own)), None not in own

    def of_team(team: Jobs, modifier: Modifier | None) -> Modifier:
        if modifier is None:
            filler = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[0], (len(team.start), *leaf.shape[1:])), like)
            return filler._replace(applies=jnp.zeros(team.start.shape, bool))
        return modifier if everyone or modifier.applies is not None else modifier._replace(applies=team.start >= 0)

    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *map(of_team, teams, own))


def joined(teams: Sequence[Jobs]) -> Jobs:
    """The jobs of several teams, each stacked over its cells, as those of one."""
    by_kind = [{(name, _kind(own)): own for name, own in team.modifiers.items()} for team in teams]
    kinds = dict.fromkeys(kind for own in by_kind for kind in own)
    modifiers = {f"{kind[0]} {n}": _for_all(teams, [own.get(kind) for own in by_kind]) for n, kind in enumerate(kinds)}
    bare = (team._replace(models=team.models.reshape(-1, team.models.shape[-1]), modifiers={}) for team in teams)
    jobs = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *bare)
    counts = np.concatenate([np.full(len(team.models), team.models.shape[1]) for team in teams])
    return jobs._replace(start=jobs.start + (np.cumsum(counts) - counts)[:, None].astype(np.int32), modifiers=modifiers)
