"""Attackers in groups. A stage of an attack is written for one group, and `by_group` repeats it for each."""

from collections.abc import Collection
from typing import ClassVar, Self

from fljax import tree
from fljax.engine.round import Round, Setup, Stage
from fljax.tree import PyTree


class ByGroup(Stage):
    """Its state has an entry for each group. All groups see the same updates, and none knows another's attack."""

    kind: ClassVar[type[Stage]]

    parts: tuple[Stage | None, ...]

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        parts = tuple(map(cls.kind.of, cell.by_group()))
        return cls(parts) if any(parts) else None

    def needs(self) -> Collection[str]:
        return {name for part in self.parts if part for name in part.needs()}

    def init(self, round: Round) -> PyTree:
        views = round.by_group(len(self.parts))
        return tuple(part and part.init(view) for part, view in zip(self.parts, views, strict=True))

    def step(self, states: PyTree, round: Round) -> tuple[PyTree, Round]:
        states, several = list(states), len(self.parts) > 1
        for group, (part, view) in enumerate(zip(self.parts, round.by_group(len(self.parts)), strict=True)):
            if part:
                states[group], after = part.step(states[group], view)
                if after.updates is not view.updates:
                    mine = tree.where(view.cohort.malicious, after.updates, round.updates) if several else after.updates
                    round = round._replace(updates=mine)
                round = round.recording({name + f"_{group + 1}" * several: x for name, x in after.records.items()})
        return tuple(states), round


def by_group(kind: type[Stage]) -> type[Stage]:
    return type(kind.__name__, (ByGroup,), {"kind": kind, "name": kind.name})
