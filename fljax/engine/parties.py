"""A cell's settings as pytrees, whose leaves are its float options, and its state between rounds."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from fljax import attacks
from fljax.aggregators import Evidence
from fljax.engine.adversary import Adversary, Knowledge, Probe
from fljax.engine.evaluation import Evaluator, Splits
from fljax.engine.local.algorithms import Algorithm
from fljax.engine.local.program import ClientOptimizer, Rates
from fljax.engine.planning.plan import blank_cast
from fljax.engine.poisoning import Backdoor, Learned, Poisoner, first_learned
from fljax.engine.server import Received, Server, ServerState
from fljax.engine.settings import Clients, Settings
from fljax.engine.task import Layout, Task
from fljax.inputs import LOSSES, Input
from fljax.registry import Component, Configured
from fljax.tree import PyTree

Options = dict[str, ArrayLike]
"""Float options by their dotted keys in a study file."""
RATES = Rates._fields
SERVER_LR, ATTACKER_LR = "server.lr", "attackers.lr"
Withheld = tuple[np.ndarray, np.ndarray] | None
"""As in `Population`."""


class State(NamedTuple):
    """All that a cell carries from round to round. Every draw is a function of the seed and the round.

    Attributes:
        round: The rounds done.
        model: One vector: the batch-norm statistics, and then the parameters.
        previous_update: The server's last step, if an attack asks for it.
        optimizer: The server optimiser's state.
        algorithm: The client algorithm's.
        rule: A stateful rule's.
        attack: A stateful attack's on updates.
        learned: A stateful data attack's: its `state`, and the model from before the attack.
        honest_length: The median length of the last round's honest updates, if an attack asks for it.
        first_model: What a rule that restarts training goes back to.
    """

    round: jax.Array
    model: jax.Array
    previous_update: jax.Array | None
    optimizer: optax.OptState
    algorithm: PyTree
    rule: PyTree
    attack: PyTree
    learned: Learned | None = None
    honest_length: jax.Array | None = None
    first_model: jax.Array | None = None

    @property
    def server(self) -> ServerState:
        return ServerState(self.model, self.optimizer, self.rule, self.first_model)


def map_components(fn: Callable[[str, Configured[Component]], Configured[Component]], settings: Settings) -> Settings:
    """The settings, with `fn(key, component)` in place of each component that runs on the device."""
    clients, server, defence = settings.clients, settings.server, settings.defence
    chain = ["attack" + ".then" * number for number in range(len(settings.training) + 2)]
    data, *training, update = chain if settings.named_data_attack else ("attack.after", "attack")
    pre = tuple(fn(f"aggregator.pre.{number}", step) for number, step in enumerate(defence.pre))  # type: ignore[arg-type]
    changes = {
        "clients": clients.model_copy(update={"algorithm": fn("clients.algorithm", clients.algorithm)}),
        "server": server.model_copy(update={"optimizer": fn("server.optimizer", server.optimizer)}),
        "defence": replace(defence, rule=fn("aggregator", defence.rule), pre=pre),  # type: ignore[arg-type]
        "data_attack": settings.data_attack and fn(data, settings.data_attack),
        "training": tuple(map(fn, training, settings.training)),
        "update_attack": settings.update_attack and fn(update, settings.update_attack),
    }
    return settings.model_copy(update=changes)


def float_options(settings: Settings) -> tuple[Options, list[str]]:
    """Every option that could be data, and the keys of those that a user's function reads."""
    options = {f"clients.{name}": getattr(settings.clients, name) for name in RATES} | {SERVER_LR: settings.server_lr}
    options |= {ATTACKER_LR: settings.attackers.lr} if settings.attackers.lr else {}
    attack = settings.update_attack
    users = [SERVER_LR] if attack and not attack.component.builtin and Input.SERVER_LR in attack.needs else []

    def collect(key: str, configured: Configured[Component]) -> Configured[Component]:
        own = {f"{key}.{name}": value for name, value in configured.float_options().items()}
        options.update(own)
        users.extend(() if configured.component.builtin else own)
        return configured

    map_components(collect, settings)
    return {key: np.float32(value) if isinstance(value, float) else value for key, value in options.items()}, users


def _under(key: str, options: Collection[str]) -> list[str]:
    return [name for parent, _, name in (option.rpartition(".") for option in sorted(options)) if parent == key]


def structure(settings: Settings, options: Collection[str]) -> Settings:
    """The settings without the seed and the values of these options, so that cells that differ only there are equal."""
    bare = map_components(lambda key, configured: configured.without(_under(key, options)), settings)
    clients = bare.clients.model_copy(update={name: Clients.model_fields[name].default for name in RATES})
    server = bare.server.model_copy(update={"lr": None if SERVER_LR in options else settings.server_lr})
    attackers = bare.attackers.model_copy(update={"lr": None})
    return bare.model_copy(update={"seed": 0, "clients": clients, "attackers": attackers, "server": server})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LocalTraining:
    lr: jax.Array
    momentum: jax.Array
    weight_decay: jax.Array
    attacker_lr: jax.Array
    optimizer: Configured[ClientOptimizer]
    algorithm: Configured[Algorithm]
    layout: Layout = field(metadata={"static": True})
    total: int = field(metadata={"static": True})
    root: bool = field(metadata={"static": True})
    """Whether the server trains beside the clients, on its root set."""
    reports: bool = field(metadata={"static": True})
    """Whether the local models are measured, as `reported_evidence`."""
    fewest: int = field(metadata={"static": True})
    """A client with fewer training examples leaves the model as it is."""


class Parties(NamedTuple):
    """Everyone in a cell's round."""

    training: LocalTraining
    poisoner: Poisoner | None
    adversary: Adversary | None
    server: Server
    evaluator: Evaluator

    @classmethod
    def of(
        cls, settings: Settings, options: Options, task: Task, splits: Splits, withheld: Withheld = None
    ) -> "Parties":
        def traced(key: str, configured: Configured[Component]) -> Configured[Component]:
            return configured.with_traced({name: options[f"{key}.{name}"] for name in _under(key, options)})

        settings = map_components(traced, settings)
        clients, defence = settings.clients, settings.defence
        layout, lr = task.net.shared(settings.server.buffers), options.get(SERVER_LR, np.float32(settings.server_lr))
        rates: list[PyTree] = [options[f"clients.{name}"] for name in RATES]
        rates += [options.get(ATTACKER_LR, rates[0]), clients.optimizer]
        asks = settings.trains_root, Input.REPORTED_EVIDENCE in defence.needs
        adversary, fewest = None, settings.fewest_examples(task.net.statistics)
        if attack := settings.update_attack:
            f = settings.assumed_f if Input.F in attack.needs or attack.component.init else 0
            rounds = settings.rounds if Input.ROUNDS in attack.needs else None
            adversary = Adversary(attack, lr, None if SERVER_LR in options else settings.server_lr, layout, f, rounds)
        rare, tested = withheld or [np.zeros(1, np.int32) if settings.withholding else None] * 2
        trains = (*settings.training, *([attack] if attack and attack.component.trains else []))
        poisoner = Poisoner(settings.data_attack, trains, rare) if settings.data_attack or trains else None
        anchor = splits.anchor if Input.INSPECTOR in defence.needs else None
        rounds = settings.rounds if Input.ROUNDS in defence.needs else None
        sizes = layout, settings.f, clients.total
        return cls(
            LocalTraining(*rates, clients.algorithm, layout, clients.total, *asks, fewest),  # type: ignore[call-arg, arg-type]
            poisoner,
            adversary,
            Server(defence, settings.server.optimizer, lr, *sizes, settings.honest_only, anchor, rounds),
            Evaluator(splits, _backdoor(settings, task, rare, tested), settings.flip, settings.eval.ece_bins),
        )

    def knowledge(self, state: State, received: Received) -> Knowledge:
        """What the update attack asks for."""
        needs = self.adversary.attack.needs if self.adversary else set()
        probe = Probe(self.server, state.server, received, self.evaluator.splits) if Input.DEFENCE in needs else None
        optimizer = (self.server.optimizer, state.optimizer) if LOSSES & needs else None
        poisoner = self.poisoner if Input.BACKDOOR_LOSS in needs else None
        poisoner = poisoner and poisoner._replace(training=(), state=state.learned and state.learned.state)
        return Knowledge(
            received.cast,
            received.updates,
            state.model,
            state.previous_update,
            state.attack,
            probe,
            optimizer,
            poisoner,
        )

    def blank_round(self, task: Task, n: int) -> Received:
        """The shapes of what the server receives from n clients."""
        needs, size, anchor = self.server.defence.needs, self.server.layout.size, len(self.evaluator.splits.anchor)

        def shaped(*shape: int, dtype: type = np.float32) -> PyTree:
            return jax.ShapeDtypeStruct(shape, dtype)

        evidence = Evidence(shaped(n, anchor, task.num_classes), shaped(anchor, dtype=np.int32), shaped(n))
        root = shaped(size) if self.training.root else None
        optional = {"root_update": root, "evidence": evidence, "reported_evidence": evidence}
        sampled = bool(self.adversary and LOSSES & self.adversary.attack.needs)
        cast = blank_cast(n, sampled or bool(self.poisoner and self.poisoner.learns))
        asked: dict[str, PyTree] = {name: value for name, value in optional.items() if name in needs}
        return Received(cast, shaped(n, size), shaped(n, task.net.whole.size - size), **asked, client_lr=shaped())

    def first_state(self, task: Task, n: int, model: jax.Array) -> State:
        """The state before the first round. Its zeros are NumPy's, which take no memory until they are placed."""
        server, adversary, received = self.server, self.adversary, self.blank_round(task, n)
        zeros: PyTree = np.zeros(server.layout.size, np.float32)
        masked = self.poisoner and self.poisoner.has("gradient_mask")
        remembered = masked or (adversary and Input.PREVIOUS_UPDATE in adversary.attack.needs)
        algorithm = self.training.algorithm().init(self.training.total, task.net.params.size)
        done: PyTree = np.int32(0)
        state = State(done, model, zeros if remembered else None, server.optimizer().init(zeros), algorithm, None, None)
        if server.defence.rule.component.restarts:
            state = state._replace(first_model=model)
        if self.poisoner and self.poisoner.follows_honest_length:
            state = state._replace(honest_length=np.float32(np.inf))  # type: ignore[arg-type]
        if server.defence.rule.component.init:
            state = state._replace(rule=_zeros(jax.eval_shape(Server.first_state, server, task, model, received)))
        if self.poisoner and self.poisoner.learns:
            state = state._replace(
                learned=_zeros(jax.eval_shape(first_learned, task, self.poisoner, received.cast, model))
            )
        if adversary and adversary.attack.component.init:

            def first(task: Task, adversary: Adversary, known: Knowledge) -> PyTree:
                return adversary.first_state(*adversary.arguments(task, known))

            state = state._replace(
                attack=_zeros(jax.eval_shape(first, task, adversary, self.knowledge(state, received)))
            )
        return state


def _backdoor(settings: Settings, task: Task, rare: np.ndarray | None, tested: np.ndarray | None) -> Backdoor | None:
    """The attack's backdoor. A clean cell is measured under the trigger of `badnets`, where that fits the data.

    Under a frozen body it is not, since every evaluation would send the test set through that body.
    """
    if settings.backdoor:
        poisoner = Poisoner(settings.data_attack, withheld=rare)
        return Backdoor(poisoner, tested, poisoner.learns and settings.warm)
    baseline = Configured(attacks.badnets)
    if not settings.clean or task.features or not attacks.badnets.fits(task.form.kind):
        return None
    traced = baseline.with_traced(jax.tree.map(np.float32, baseline.float_options()))
    return Backdoor(Poisoner(traced)) if min(task.x_train.shape[1:3]) >= baseline.value("trigger_size") else None


def is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: (jnp if is_key(leaf) else np).zeros(leaf.shape, leaf.dtype), shapes)
