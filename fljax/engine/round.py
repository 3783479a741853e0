"""What a round knows, and what a stage of it is. Both describe one cell; `teams.py` runs them for many."""

import functools
from collections.abc import Collection
from typing import Annotated, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fljax import recording, tree
from fljax.aggregators import Aggregate, Evidence
from fljax.engine.packing import Packed
from fljax.engine.planning.plan import Cohort
from fljax.engine.planning.population import Splits
from fljax.engine.planning.streams import Stream
from fljax.engine.settings import AttackChain, Settings
from fljax.engine.task import Layout, Task
from fljax.models.installation import struct
from fljax.recording import Records
from fljax.registry import is_key
from fljax.tree import PyTree, Supplied

Model = Annotated[jax.Array, "(w,): the batch-norm statistics, and then the parameters"]
Vector = Annotated[jax.Array, "(d,): the tail of a model that rules and attacks see"]
Rows = Annotated[jax.Array, "(n, d): a vector for each of the round's clients"]
ATTACK, LEARNED, HONEST_LENGTH = BY_GROUP = ("attack", "learned", "honest_length")
"""The names of the attackers' states, which have an entry for each group."""
TABLES = ("stages", "clients", "to_keep", "records")
"""The fields of `Round` that are dictionaries."""


class State(NamedTuple):
    """All that a cell carries from round to round. It holds no random state: draws follow from seed and round.

    Attributes:
        round: The rounds done.
        model: One vector: the batch-norm statistics, and then the parameters.
        stages: Each stage's state, by its name.
        clients: What the clients keep, by the name of a stage. Every array has a row for each client.
    """

    round: jax.Array
    model: Model
    stages: dict[str, PyTree]
    clients: dict[str, PyTree]


class Round(NamedTuple):
    """One cell's round, as far as it has got. A field is None until a stage gives it, and for a stage that does not
    need it. Most have the name under which rules and attacks ask for them."""

    task: Task = None  # type: ignore[assignment]
    model: Model = None  # type: ignore[assignment]
    cohort: Cohort = None  # type: ignore[assignment]
    stages: dict[str, PyTree] = {}  # noqa: RUF012
    clients: dict[str, PyTree] = {}  # noqa: RUF012
    """These two are as in `State`."""

    start_models: Annotated[jax.Array, "(n + 1, w): if the jobs do not all start from `model`"] | None = None
    local_models: Annotated[jax.Array, "(n, w), and a row for the root run if there is one"] | None = None
    updates: Rows = None  # type: ignore[assignment]
    statistics: Annotated[jax.Array, "(n, w - d): batch-norm statistics that are kept apart"] = None  # type: ignore[assignment]
    root_update: Vector | None = None
    client_lr: ArrayLike | None = None
    reported_evidence: Evidence | None = None
    evidence: Evidence | None = None
    aggregate: Aggregate | None = None
    accepted: Annotated[jax.Array, "(n,): the rows that the rule was given as valid"] | None = None
    step: Vector | None = None

    to_keep: dict[str, PyTree] = {}  # noqa: RUF012
    """New rows of `clients` for this round's clients."""
    records: Records = {}  # noqa: RUF012
    """Diagnostics, by their columns. When a program ends, they move to `logged`."""
    logged: tuple[Packed, ...] = ()

    @property
    def layout(self) -> Layout:
        """How the updates lie in their rows."""
        net = self.task.net
        return net.params if self.updates.shape[1] == net.params.size else net.whole

    @property
    def global_params(self) -> Vector:
        return self.model[-self.layout.size :]

    @property
    def valid(self) -> jax.Array:
        return tree.valid_rows(self.updates) & jnp.isfinite(self.statistics).all(axis=1)

    @property
    def submitted_models(self) -> jax.Array:
        """The models that the updates describe."""
        return jnp.concatenate([self.statistics, self.global_params + self.updates], axis=1)

    @property
    def own_models(self) -> jax.Array:
        """The same, where each client has started from a model of its own."""
        assert self.start_models is not None
        starts = self.start_models[:-1, self.statistics.shape[1] :]
        return jnp.concatenate([self.statistics, starts + self.updates], axis=1)

    def inputs(self, flat: bool, stream: Stream) -> Supplied:
        """What rules and attacks may ask for, as far as this round has it. `fljax/inputs.py` describes each."""
        layout, cohort = self.layout, self.cohort
        vectors = {
            "global_params": self.global_params,
            "root_update": self.root_update,
            "previous_update": self.stages.get("previous_update"),
        }
        inputs = {
            **{name: layout.view(flat)(vector) for name, vector in vectors.items() if vector is not None},
            "key": cohort.key(stream),
            "round": cohort.round,
            "client_ids": cohort.clients,
            "num_samples": cohort.num_samples,
            "staleness": cohort.staleness,
            "malicious": cohort.malicious,
            "trainable": layout.trainable_mask() if flat else layout.trainable,
            "shapes": layout.shapes,
            "client_lr": self.client_lr,
            "evidence": self.evidence,
            "reported_evidence": self.reported_evidence,
        }
        return {name: value for name, value in inputs.items() if value is not None}

    def seen_by(self, *needs: str) -> "Round":
        """The round with only these fields, and only these entries of its dictionaries."""
        seen: dict[str, PyTree] = {"task": self.task}
        for field, table in ("stages", self.stages), ("clients", self.clients), ("to_keep", self.to_keep):
            if table:
                seen[field] = {name: entry for name, entry in table.items() if name in needs}
        return Round(**seen | {name: getattr(self, name) for name in _FIELDS.intersection(needs)})

    def by_group(self, count: int) -> list["Round"]:
        """The round as each group of attackers sees it. They take turns in the groups, by their numbers."""

        def view(group: int) -> Round:
            states = {name: state[group] if name in BY_GROUP else state for name, state in self.stages.items()}
            if count == 1 or self.cohort is None:
                return self._replace(stages=states, records={})
            attacker = jnp.where(self.cohort.attacker % count == group, self.cohort.attacker // count, -1)
            return self._replace(stages=states, records={}, cohort=self.cohort._replace(attacker=attacker))

        return list(map(view, range(count)))

    def kept(self, name: str, count: int) -> PyTree:
        """What the round's first `count` jobs keep under a stage's name. One without a row there gets zeros."""

        def rows(table: jax.Array) -> jax.Array:
            return jnp.asarray(table).at[self.cohort.owners[:count]].get(mode="fill", fill_value=0)

        return self.to_keep[name] if name in self.to_keep else jax.tree.map(rows, self.clients.get(name))

    def keeping(self, name: str, rows: PyTree) -> "Round":
        return self._replace(to_keep=self.to_keep | {name: rows}) if jax.tree.leaves(rows) else self

    def recording(self, records: Records) -> "Round":
        return self._replace(records=recording.merged(self.records, records))

    def diagnostics(self) -> Records:
        """All that the round's programs have recorded."""
        found: Records = {}
        for packed in self.logged:
            found = recording.merged(found, packed.unpacked())
        return found


_FIELDS = frozenset(Round._fields)


class Setup(NamedTuple):
    """What a cell's stages are made from. The float options in its settings are arrays, which may be traced."""

    settings: Settings
    traced: Collection[str]
    """Their keys."""
    task: Task
    splits: Splits
    first_model: Model

    def by_group(self) -> list["Setup"]:
        """The cell as it would be with each group's attack alone."""

        def alone(attack: AttackChain) -> Setup:
            withheld = self.splits.withheld if attack.data and attack.data.component.withhold else None
            return self._replace(
                settings=self.settings.with_attacks(attack), splits=self.splits._replace(withheld=withheld)
            )

        return list(map(alone, self.settings.attacks))


def static(**settings: PyTree) -> PyTree:
    """A field of a stage that is no leaf. A program compiles for each of its values."""
    return struct.field(pytree_node=False, **settings)


@dataclass_transform(field_specifiers=(static,))
class Stage(struct.PyTreeNode):
    """A pure step of one cell's round. As a pytree, its leaves are float options, so one program serves all values."""

    name: ClassVar[str] = ""
    """The key of its state, and so the name of its arrays in stored checkpoints."""
    reads: ClassVar[frozenset[str]] = frozenset()
    """Fields of `Round`, and the names of other stages whose state it reads."""

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        """The stage for a cell, or None if nothing in that cell needs it."""
        return cls()

    def needs(self) -> Collection[str]:
        """It is given nothing else, so that it compiles once for all cells that differ elsewhere."""
        return self.reads

    @functools.cached_property
    def sees(self) -> tuple[str, ...]:
        """What it needs, and its own state. The host asks in every round."""
        return (self.name, *self.needs())

    def init(self, round: Round) -> PyTree:
        """Its state before the first round. Only the round's `model` has values, and the rest only shapes."""
        return None

    def init_clients(self, round: Round) -> PyTree:
        """Likewise, what the clients keep for it."""
        return None

    def step(self, state: PyTree, round: Round) -> tuple[PyTree, Round]:
        raise NotImplementedError


def zeros(shapes: PyTree) -> PyTree:
    """NumPy's zeros, which take no memory until they are placed on a device."""
    return jax.tree.map(lambda leaf: (jnp if is_key(leaf) else np).zeros(leaf.shape, leaf.dtype), shapes)


def for_each_client(row: PyTree, count: int) -> PyTree:
    """A table of `count` equal rows, which likewise takes no memory yet."""

    def repeated(leaf: jax.Array) -> jax.Array | np.ndarray:
        on_device = isinstance(leaf, jax.core.Tracer) or is_key(leaf)
        return (jnp if on_device else np).broadcast_to(leaf, (count, *leaf.shape))

    return jax.tree.map(repeated, strongly_typed(row))


def strongly_typed(state: PyTree) -> PyTree:
    """A state without weak types, which would change from one round to the next."""
    arrays = jax.tree.map(jnp.asarray, state)
    return jax.tree.map(lambda x: x.astype(x.dtype) if getattr(x, "weak_type", False) else x, arrays)


def first_or_kept(cohort: Cohort, first: PyTree, kept: PyTree) -> PyTree:
    """`first()` in round 1. A user's `init` needs a round's updates, so until then a state only has its shapes."""

    def begin() -> PyTree:  # a count that starts as 0 may have become a float
        return jax.tree.map(lambda new, old: new if new.dtype == old.dtype else new.astype(old.dtype), first(), kept)

    return jax.lax.cond(cohort.round == 1, begin, lambda: kept)
