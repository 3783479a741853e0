"""Everything that decides one cell's result. The study file's keys and their documentation are these fields."""

import itertools
import math
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, model_validator
from scipy.special import bdtrc, pdtrc

from fljax.aggregators import fedavg
from fljax.aggregators.defence import Defence
from fljax.attacks.base import DataAttack
from fljax.clients.algorithms import ditto
from fljax.clients.samplers import uniform
from fljax.inputs import ANCHORED, LOSSES, Input
from fljax.registry import Configured, call_by_name

Choice = InstanceOf[Configured[Any]]
"""A component: in a study file, a name or `{name: ..., options}`."""
Epochs = Annotated[int | float, Field(gt=0), AfterValidator(lambda epochs: epochs if epochs % 1 else int(epochs))]
"""A whole number is an int however it is written, so that it gives a cell one name."""
FEWEST_IN_A_BATCH = 8
"""Under batch-norm, gradients of 8 examples are a few times as long as those of 32, and of 3 a thousand times."""
OVERFLOW = 1e-15
"""The chance that a Poisson sample is larger than the room that is kept for it. The cell would then fail."""


def share_of(share: float, count: int) -> int:
    """Rounded down, in exact decimal arithmetic."""
    return math.floor(Fraction(repr(share)) * count)


def _names(given: object) -> object:
    return (
        ()
        if given in (None, "none")
        else (given,)
        if isinstance(given, str)
        else tuple(given)
        if isinstance(given, list)
        else given
    )


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Delay(Section):
    name: Literal["uniform", "constant"] = "uniform"
    """`uniform` draws each client's delay anew in each round, from 0 to `max`. `constant` is always `max`."""
    max: int = Field(default=0, ge=0, le=1000)
    """The most rounds by which a client's start model is old."""
    discount: bool = True
    """Whether the server divides an update that is τ rounds old by √(1 + τ), as FedBuff does."""

    @model_validator(mode="before")
    @classmethod
    def _written_short(cls, given: object) -> object:
        if (isinstance(given, str) and given != "none") or (isinstance(given, dict) and given and "max" not in given):
            raise ValueError("needs `max`, as in {name: uniform, max: 4}")
        return {"max": given} if isinstance(given, int) else {} if given in (None, "none") else given


class Topology(Section):
    name: Literal["none", "ring", "torus", "complete", "dumbbell", "random", "edges"] = "none"
    """The graph on which the clients [gossip](guides/gossip.md). With `none` there is a server."""
    degree: Annotated[int, Field(ge=2)] | None = None
    """Each node's neighbours in a `random` graph; by default 4."""
    edges: tuple[tuple[int, int], ...] = ()
    """Pairs of clients' numbers. In Python, `topology` may be a NetworkX graph."""

    @model_validator(mode="before")
    @classmethod
    def _written_short(cls, given: Any) -> object:
        given = {"edges": list(given.edges())} if callable(getattr(given, "edges", None)) else given
        if not isinstance(given, dict):
            return {"name": given or "none"} if isinstance(given, str | None) else given
        if not isinstance(edges := given.get("edges"), list | tuple):
            return given
        pairs = tuple(tuple(edge) if isinstance(edge, list) else edge for edge in edges)
        return {"name": "edges", **given, "edges": pairs}

    @model_validator(mode="after")
    def _fitting(self) -> Self:
        if (self.degree and self.name != "random") or bool(self.edges) != (self.name == "edges"):
            raise ValueError("`degree` goes with the name `random`, and `edges` with the name `edges`")
        return self

    def __bool__(self) -> bool:
        return self.name != "none"


class Clients(Section):
    total: int = Field(default=20, ge=1)
    """Clients in all."""
    per_round: int = Field(default=10, ge=1)
    """Clients in each round."""
    epochs: Epochs = 1
    """Passes over a client's training data in each round. A part of one is that share of its batches, rounded up."""
    steps: Annotated[int, Field(ge=1)] | None = None
    """Local steps in each round, the same for every client, in place of `epochs`."""
    holdout: float = Field(default=0.2, ge=0, lt=1)
    """The share of its examples that a client keeps for evaluation, and does not train on."""
    batch_size: int = Field(default=64, ge=1)
    """Examples in a local step."""
    last_batch: Literal["auto", "full", "short"] = "auto"
    """`full` fills an epoch's last batch from its first; `short` does not. `auto` is `full` under batch-norm."""
    lr: float = Field(default=0.05, gt=0)
    """The local learning rate."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """Heavy-ball momentum, reset every round."""
    weight_decay: float = Field(default=5e-4, ge=0)
    """Added to the gradient, times the weights."""
    optimizer: Choice
    """The local optimiser: `sgd`, `adam`, `adamw`, or in Python an optax factory. Its state is reset every round."""
    algorithm: Choice
    """The client algorithm."""
    schedule: Choice
    """A factor on `lr` for each round. In Python it may be an optax schedule, which counts the rounds from 0."""
    sampler: Choice
    """How each round's clients are chosen."""
    send: tuple[Choice, ...] = ()
    """A list of transforms, such as compression, that each client applies to its update before it sends it."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The share of a round's honest clients, rounded down, that never answers."""
    stragglers: float = Field(default=0.0, ge=0, le=1)
    """The share of the honest clients who answer, rounded down, that does only a random part of its steps."""
    delay: Delay = Delay()
    private: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    """A list of [layers that never leave the client](guides/personal.md), such as `head` or `norm`."""

    @model_validator(mode="after")
    def _enough(self) -> Self:
        if self.per_round > self.total:
            raise ValueError(f"per_round is {self.per_round}, but total is {self.total}. Lower clients.per_round")
        algorithm, optimizer = self.algorithm.component, self.optimizer.component
        if self.steps and self.epochs != 1:
            raise ValueError("steps and epochs each say how long a client trains. Give one of them")
        if (self.steps or 1) > 1 and algorithm.one_batch:
            raise ValueError(f"steps is {self.steps}, but {algorithm.name} takes one step a round. Change either")
        if algorithm.needs_sgd and not (optimizer.builtin and optimizer.name == "sgd"):
            raise ValueError(f"{algorithm.name} is defined for the optimizer sgd, not {optimizer.name}. Change either")
        return self


class Attackers(Section):
    fraction: float = Field(default=0.25, ge=0, lt=1)
    """floor(fraction · total) clients are malicious, in exact decimal arithmetic."""
    count: Annotated[int, Field(ge=0)] | None = None
    """The number of malicious clients. If given, count / total takes the place of `fraction`."""
    sampling: Literal["fixed", "random"] = "fixed"
    """`fixed` draws floor(fraction · per_round) attackers in each round; `random` leaves all to the sampler."""
    data: Literal["own", "copied"] = "own"
    """With `copied`, the honest clients are dealt all the data, and each attacker holds a copy of one's share."""
    start: int = Field(default=1, ge=1)
    """The first round in which they attack. Rounds count from 1."""
    stop: Annotated[int, Field(ge=1)] | None = None
    """The last round in which they attack; by default they never stop."""
    every: int = Field(default=1, ge=1)
    """They attack in round `start` and in every kth after it, and are honest in between."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Their local learning rate while they attack; by default the clients'. `clients.schedule` applies to it."""
    epochs: Epochs | None = None
    """Their local epochs while they attack; by default the clients'."""

    @model_validator(mode="after")
    def _window(self) -> Self:
        if self.stop is not None and self.stop < self.start:
            raise ValueError(f"stop is {self.stop}, which is before start, {self.start}. Raise attackers.stop")
        return self

    def active(self, round: int) -> bool:
        return self.start <= round <= (self.stop or round) and (round - self.start) % self.every == 0


class Server(Section):
    f: Annotated[int, Field(ge=0)] | None = None
    """The number of attackers that rules assume; by default floor(fraction · per_round)."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """The server's rate; by default 1, or 0.01 under an adaptive optimiser such as fedadam."""
    optimizer: Choice
    """The server optimiser. In Python it may be an optax factory or optimiser."""
    root_size: int = Field(default=256, ge=0)
    """Training examples that the server keeps to compute a root update."""
    root_batch_size: Annotated[int, Field(ge=1)] | None = None
    """The root update's batch size; by default the clients'."""
    root_epochs: Epochs | None = None
    """The root update's epochs. By default it takes the clients' mean number of steps; for FedPARETO, their epochs."""
    anchor_size: int = Field(default=512, ge=0)
    """Training examples that the server keeps to score clients' models and to fit learned rules."""
    buffers: Literal["separate", "joint"] = "separate"
    """`separate` keeps batch-norm statistics from attacks, rules and the optimiser; `joint` treats them as weights."""


class Eval(Section):
    every: int = Field(default=5, ge=1)
    """Rounds between evaluations. The last round is always evaluated."""
    ece_bins: int = Field(default=15, ge=1, le=10_000)
    """Bins of the expected calibration error."""
    lifespan_threshold: float = Field(default=0.5, gt=0, le=1)
    """The ASR below which a backdoor has ended. Changing it retrains nothing."""
    personal: bool = False
    """Measure [`personal_accuracy`](guides/personal.md), as cells with `clients.private` or `ditto` always do."""


class Privacy(Section):
    level: Literal["none", "client", "local", "example"] = "none"
    """What [differential privacy](privacy.md) protects, and who adds the noise."""
    clip: float = Field(default=1.0, gt=0)
    """The greatest length of an update, or at the level `example` of one example's gradient."""
    noise: Annotated[float, Field(ge=0)] | None = None
    """The noise's deviation, as a multiple of `clip`."""
    epsilon: Annotated[float, Field(gt=0)] | None = None
    """In place of `noise`: the ε that the whole run may spend. The least noise that meets it is used."""
    delta: float = Field(default=1e-5, ge=1e-10, lt=1)
    """The δ at which ε is counted."""

    @model_validator(mode="before")
    @classmethod
    def _off(cls, given: object) -> object:
        """On an axis, the level `none` may stand beside the other levels' settings."""
        off = given in (None, "none") or (isinstance(given, dict) and given.get("level", "") in (None, "none"))
        return {} if off else given

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.level == "none" and self.model_fields_set:
            raise ValueError("needs a level: client, local or example")
        if self.level != "none" and (self.noise is None) == (self.epsilon is None):
            raise ValueError("takes either noise or epsilon. Give one of them")
        return self


class Protocol(Section):
    """The settings that are plain values, and the components inside them."""

    rounds: int = Field(default=30, ge=1)
    """Rounds of training."""
    seed: int = Field(default=1, ge=0, lt=2**63)
    """Every random stream is folded from it."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The model's arithmetic. Weights, updates and aggregation stay in float32."""
    partition: Choice
    """How the training set is dealt to the clients."""
    clients: Clients
    attackers: Attackers = Attackers()
    server: Server
    privacy: Privacy = Privacy()
    topology: Topology = Topology()
    eval: Eval = Eval()
    metrics: tuple[Choice, ...] = ()
    """A list of further metrics. Each adds a column of its name, and `val_NAME` for the validation data."""

    @model_validator(mode="after")
    def _attackers_fit(self) -> Self:
        if (self.attackers.count or 0) >= self.clients.total:
            raise ValueError(f"attackers.count must be below clients.total, which is {self.clients.total}")
        drawn = self.attackers.sampling == "fixed" or self.clients.sampler.component is not uniform
        if self.privacy.level == "client" and drawn:
            raise ValueError(
                "privacy at the level `client` takes each client independently, with the chance per_round / total. "
                "Remove attackers.sampling and clients.sampler"
            )
        if self.attackers.sampling == "fixed" and self.clients.sampler.component is not uniform:
            raise ValueError(
                f"attackers.sampling is fixed, but {self.clients.sampler.component} chooses the attackers too. "
                "Remove attackers.sampling"
            )
        return self

    def fills_batches(self, statistics: bool) -> bool:
        """Whether last batches are filled, for a model with or without batch statistics."""
        return self.clients.last_batch == "full" or (self.clients.last_batch == "auto" and statistics)

    def fewest_examples(self, statistics: bool) -> int:
        """What a client needs in order to train. One that has less cannot fill a batch well enough for batch-norm."""
        return min(FEWEST_IN_A_BATCH, self.clients.batch_size) if statistics and self.fills_batches(True) else 0

    @property
    def _share(self) -> Fraction:
        count = self.attackers.count
        return Fraction(repr(self.attackers.fraction)) if count is None else Fraction(count, self.clients.total)

    @property
    def num_malicious(self) -> int:
        return math.floor(self._share * self.clients.total)

    @property
    def num_shares(self) -> int:
        """Into how many parts the clients' data is divided."""
        return self.clients.total - self.num_malicious * (self.attackers.data == "copied")

    @property
    def malicious_per_round(self) -> int:
        """Under fixed sampling."""
        return math.floor(self._share * self.clients.per_round)

    @property
    def samples_freely(self) -> bool:
        """Whether the way of sampling leaves no room for a fixed number of attackers."""
        return self.privacy.level == "client" or self.clients.sampler.component is not uniform

    @property
    def dropped(self) -> int:
        """The same in every round, so that a rule always has the same number of rows."""
        return share_of(self.clients.dropout, self.clients.per_round - self.malicious_per_round)

    @property
    def cohort_size(self) -> int:
        """The rows of a round. A Poisson sample fills only some."""
        total, size = self.clients.total, self.clients.per_round
        if self.privacy.level == "client":
            return next((n for n in range(size, total) if bdtrc(n, total, size / total) < OVERFLOW), total)
        return size - self.dropped

    @property
    def batch_rows(self) -> int:
        """The rows of a client's batch, likewise."""
        size = self.clients.batch_size
        if self.privacy.level == "example":
            return next(n for n in itertools.count(size + -size % 8, 8) if pdtrc(n, size) < OVERFLOW)
        return size

    @property
    def starts_apart(self) -> bool:
        """Whether a round's clients start from different models."""
        return bool(self.clients.delay.max or self.clients.private or self.topology or self.ditto)

    @property
    def ditto(self) -> bool:
        return self.clients.algorithm.component is ditto

    @property
    def personal(self) -> bool:
        """Whether each client's accuracy on its own data is reported."""
        return self.eval.personal or self.ditto or bool(self.clients.private)

    def f_among(self, size: int) -> int:
        """The attackers that a node's rule assumes: their share of its neighbourhood, rounded up."""
        return -(-self.num_malicious * size // self.clients.total) if self.server.f is None else self.server.f

    @property
    def f(self) -> int:
        return self.malicious_per_round if self.server.f is None else self.server.f

    @property
    def root_batch_size(self) -> int:
        return self.server.root_batch_size or self.clients.batch_size

    @property
    def server_lr(self) -> float:
        return self.server.optimizer.component.default_lr if self.server.lr is None else self.server.lr


class AttackChain(NamedTuple):
    """One group of attackers' attack, in the order in which its parts act."""

    data: Configured[Any] | None = None
    training: tuple[Configured[Any], ...] = ()
    """Data attacks under the first one's `then`, of which only the way of training is taken."""
    update: Configured[Any] | None = None
    names_data: bool = False
    """Whether its entry names the data attack, and any update attack stands under that one's `then`."""

    @property
    def parts(self) -> list[Configured[Any]]:
        return list(filter(None, (self.data, *self.training, self.update)))

    @property
    def backdoor(self) -> bool:
        return self.data is not None and self.data.component.trigger is not None

    @property
    def flip(self) -> tuple[int, int] | None:
        """The class that the attackers relabel and the class that they want it read as, if they have such an aim."""
        if (attack := self.data) is None or attack.component.flips is None:
            return None
        return call_by_name(attack.component.flips, {name: attack.value(name) for name in attack.component.options})


class Settings(Protocol):
    """The protocol, with the defence and the attack that meet under it."""

    defence: InstanceOf[Defence]
    honest_only: bool = False
    """Hide the attackers' rows from the defence: a reference that no real server could reach."""
    attacks: tuple[InstanceOf[AttackChain], ...] = ()
    """One for each group of attackers."""
    starts_trained: bool = False
    """Whether `start_from` gives the first model."""

    @property
    def clean(self) -> bool:
        return not self.attacks

    @property
    def attack(self) -> AttackChain:
        """Of a cell with at most one group."""
        [attack] = self.attacks or [AttackChain()]
        return attack

    def with_attacks(self, *attacks: AttackChain) -> Self:
        return self.model_copy(update={"attacks": attacks})

    def by_neighbour(self, attack: AttackChain) -> bool:
        """Whether this attack makes the rows of each node anew, in place of one update for all."""
        return bool(self.topology and attack.update and Input.MIXING_WEIGHTS in attack.update.needs)

    def under(self, defence: Defence | None = None) -> Self:
        """The same cell under another defence; by default under FedAvg."""
        return self.model_copy(update={"defence": defence or Defence(Configured(fedavg))})

    @property
    def trains_root(self) -> bool:
        """Whether the server trains on its root set. A rule whose `root_update` has a default can do without."""
        return Input.ROOT_UPDATE in self.defence.needs and self.server.root_size > 0 and not self.topology

    @property
    def uses_server_data(self) -> bool:
        """Whether the rule reads the root or the anchor set, or is fitted on the latter."""
        return self.trains_root or bool(self.defence.needs & ANCHORED or self.defence.rule.component.prepare)

    @property
    def root_epochs(self) -> float | None:
        """None if the root run takes as many steps as a client, which makes its update about as long."""
        by_epochs = self.defence.rule.component.root_by_epochs and not self.clients.steps
        return self.server.root_epochs or (self.clients.epochs if by_epochs or not self.trains_root else None)

    @property
    def attack_needs(self) -> set[str]:
        return {name for attack in self.attacks if attack.update for name in attack.update.needs}

    @property
    def samples_attackers(self) -> bool:
        """Whether an attack is given some of the attackers' examples in each round."""
        return bool(
            LOSSES & self.attack_needs or any(attack.data and attack.data.component.init for attack in self.attacks)
        )

    @property
    def warm(self) -> bool:
        """Whether the first attack meets a trained model."""
        return self.attackers.start > 1 or self.starts_trained

    @property
    def withholding(self) -> Configured[DataAttack] | None:
        """The data attack, if it keeps examples from the clients."""
        attack = next((chain.data for chain in self.attacks if chain.data and chain.data.component.withhold), None)
        return attack and attack.without(attack.float_options())

    @property
    def backdoor(self) -> bool:
        return any(attack.backdoor for attack in self.attacks)

    @property
    def assumed_f(self) -> int:
        """The f that the aggregator works with."""
        return self.defence.rule.options.get("f", self.f)
