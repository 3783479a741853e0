"""Work that a rule needs done once for each task before training, such as fitting: see `aggregator`'s `prepare=`."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import jax

from fljax.tree import PyTree, Updates

T = TypeVar("T")
Option = Callable[[str], PyTree]
"""Gives the value of one of the rule's options."""


class Outline(NamedTuple):
    """What is known of a task before its data is loaded."""

    dataset: str
    model: str
    tensors: list[tuple[int, ...]]
    clients: int
    """In a round."""
    anchor_size: int


class KnownAttack(Protocol):
    """An attack that a rule is prepared against, as the study has resolved it."""

    @property
    def name(self) -> str: ...
    @property
    def label(self) -> str | None: ...
    @property
    def described(self) -> dict[str, PyTree]: ...
    @property
    def identity(self) -> dict[str, PyTree]: ...
    @property
    def probes(self) -> bool: ...


class Simulator(Protocol):
    """A task as its server has it before training: the anchor set, and no client's data."""

    outline: Outline
    identity: dict[str, PyTree]
    """All that a simulation depends on but its own arguments, as plain data."""
    folder: Path | None
    """Where to keep work in progress, if anywhere."""

    def progress(self, name: str, total: int) -> AbstractContextManager[Callable[[int], None]]: ...

    def simulate(
        self,
        observe: Callable[[Updates, PyTree, jax.Array], T],
        attack: KnownAttack | None,
        attackers: int,
        *,
        seed: int,
        rounds: int,
        honest_only: bool,
        varied: bool = False,
        product: "Product | None" = None,
    ) -> list[T]:
        """FedAvg among pretend clients: `observe(updates, trainable, malicious)` of each round, under `jit`.

        The anchor set is split among a round's clients. If `varied`, it is repeated until each holds as much as a real
        one, but no more than the anchor set; rounds draw from twice as many clients, so `attackers` is a mean; and the
        seed also draws the attack's strength and a Dirichlet's alpha, from a third to three times their own.
        Given a `product`, the rule that is being prepared aggregates with it, in place of FedAvg.
        """


class Product(Protocol):
    def save(self, path: Path) -> None: ...


class Preparation(abc.ABC):
    """Makes the value of one of a rule's options. A study stores it, and makes it only where none is given."""

    option: str
    """That option. Its files are kept in the result folder, under its name with an `s`."""
    variant: str | None = None
    """Tells apart the files of rules that have the same options."""

    @abc.abstractmethod
    def make(self, simulator: Simulator, attacks: Sequence[KnownAttack], option: Option) -> Product: ...

    @abc.abstractmethod
    def load(self, path: Path) -> Product:
        """What `save` wrote. Raises `InputError` for a missing or damaged file."""

    def attacks(self, option: Option) -> Sequence[str | dict[str, PyTree]]:
        """The attacks that `make` is given, as a study file would name them. They count in the cell's name."""
        return ()

    def seen(self, attacks: Sequence[KnownAttack], option: Option) -> list[dict[str, PyTree]]:
        """The attacks that the rule has been shown, for the report to mark."""
        return [attack.described for attack in attacks]

    def check(self, outline: Outline, rows: int, option: Option) -> None:  # noqa: B027
        """Refuse a task that the rule cannot be prepared for. `rows` reach the rule after its pre-aggregators."""
