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
from fljax.attacks.base import DataAttack
from fljax.engine.adversary import Adversary, Knowledge, Probe
from fljax.engine.algorithms import Algorithm
from fljax.engine.evaluation import Evaluator, Splits
from fljax.engine.planning.plan import blank_cast
from fljax.engine.server import Received, Server, ServerState
from fljax.engine.settings import Clients, Settings
from fljax.engine.task import Layout, Task
from fljax.inputs import Input
from fljax.registry import Component, Configured
from fljax.tree import PyTree

Options = dict[str, ArrayLike]
"""Float options by their dotted keys in a study file."""
RATES = ("lr", "momentum", "weight_decay")
SERVER_LR = "server.lr"


class State(NamedTuple):
    """All that a cell carries from round to round. Every draw is a function of the seed and the round.

    Attributes:
        round: The rounds done.
        model: One vector: the batch-norm statistics, and then the parameters.
        previous_update: The server's last step, if an attack asks for it.
        optimizer: The server optimiser's state.
        algorithm: The client algorithm's.
        rule: A stateful rule's.
        attack: A stateful attack's.
    """

    round: jax.Array
    model: jax.Array
    previous_update: jax.Array | None
    optimizer: optax.OptState
    algorithm: PyTree
    rule: PyTree
    attack: PyTree

    @property
    def server(self) -> ServerState:
        return ServerState(self.model, self.optimizer, self.rule)


def map_components(fn: Callable[[str, Configured[Component]], Configured[Component]], settings: Settings) -> Settings:
    """The settings, with `fn(key, component)` in place of each component that runs on the device."""
    clients, server, defence = settings.clients, settings.server, settings.defence
    data, update = ("attack", "attack.then") if settings.named_data_attack else ("attack.after", "attack")
    pre = tuple(fn(f"aggregator.pre.{number}", step) for number, step in enumerate(defence.pre))  # type: ignore[arg-type]
    changes = {
        "clients": clients.model_copy(update={"algorithm": fn("clients.algorithm", clients.algorithm)}),
        "server": server.model_copy(update={"optimizer": fn("server.optimizer", server.optimizer)}),
        "defence": replace(defence, rule=fn("aggregator", defence.rule), pre=pre),  # type: ignore[arg-type]
        "data_attack": settings.data_attack and fn(data, settings.data_attack),
        "update_attack": settings.update_attack and fn(update, settings.update_attack),
    }
    return settings.model_copy(update=changes)


def float_options(settings: Settings) -> tuple[Options, list[str]]:
    """Every option that could be data, and the keys of those that a user's function reads."""
    options = {f"clients.{name}": getattr(settings.clients, name) for name in RATES} | {SERVER_LR: settings.server_lr}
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
    return bare.model_copy(update={"seed": 0, "clients": clients, "server": server})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LocalTraining:
    lr: jax.Array
    momentum: jax.Array
    weight_decay: jax.Array
    algorithm: Configured[Algorithm]
    layout: Layout = field(metadata={"static": True})
    total: int = field(metadata={"static": True})
    root: bool = field(metadata={"static": True})
    """Whether the server trains beside the clients, on its root set."""
    reports: bool = field(metadata={"static": True})
    """Whether the local models are measured, as `reported_evidence`."""


class Parties(NamedTuple):
    """Everyone in a cell's round."""

    training: LocalTraining
    data_attack: Configured[DataAttack] | None
    adversary: Adversary | None
    server: Server
    evaluator: Evaluator

    @classmethod
    def of(cls, settings: Settings, options: Options, task: Task, splits: Splits) -> "Parties":
        def traced(key: str, configured: Configured[Component]) -> Configured[Component]:
            return configured.with_traced({name: options[f"{key}.{name}"] for name in _under(key, options)})

        settings = map_components(traced, settings)
        clients, defence, poison = settings.clients, settings.defence, settings.data_attack
        layout, lr = task.net.shared(settings.server.buffers), options.get(SERVER_LR, np.float32(settings.server_lr))
        rates: list[PyTree] = [options[f"clients.{name}"] for name in RATES]
        asks = Input.ROOT_UPDATE in defence.needs, Input.REPORTED_EVIDENCE in defence.needs
        adversary = None
        if attack := settings.update_attack:
            f = settings.assumed_f if Input.F in attack.needs or attack.component.init else 0
            adversary = Adversary(attack, lr, None if SERVER_LR in options else settings.server_lr, layout, f)
        trigger = poison if settings.backdoor else None
        if settings.clean and min(task.x_train.shape[1:3]) >= attacks.badnets.options["trigger_size"].default:
            baseline = Configured(attacks.badnets)
            trigger = baseline.with_traced(jax.tree.map(np.float32, baseline.float_options()))
        return cls(
            LocalTraining(*rates, clients.algorithm, layout, clients.total, *asks),  # type: ignore[call-arg, arg-type]
            poison,
            adversary,
            Server(defence, settings.server.optimizer, lr, layout, settings.f, clients.total, settings.honest_only),
            Evaluator(splits, trigger, settings.flip, settings.eval.ece_bins),
        )

    def knowledge(self, state: State, received: Received) -> Knowledge:
        """What the update attack asks for."""
        needs = self.adversary.attack.needs if self.adversary else set()
        probe = Probe(self.server, state.server, received, self.evaluator.splits) if Input.DEFENCE in needs else None
        optimizer = (self.server.optimizer, state.optimizer) if Input.ATTACKER_LOSS in needs else None
        return Knowledge(
            received.cast, received.updates, state.model, state.previous_update, state.attack, probe, optimizer
        )

    def blank_round(self, task: Task, n: int) -> Received:
        """The shapes of what the server receives from n clients."""
        needs, size, anchor = self.server.defence.needs, self.server.layout.size, len(self.evaluator.splits.anchor)

        def shaped(*shape: int, dtype: type = np.float32) -> PyTree:
            return jax.ShapeDtypeStruct(shape, dtype)

        evidence = Evidence(shaped(n, anchor, task.num_classes), shaped(anchor, dtype=np.int32), shaped(n))
        optional = {"root_update": shaped(size), "evidence": evidence, "reported_evidence": evidence}
        cast = blank_cast(n, self.adversary is not None and Input.ATTACKER_LOSS in self.adversary.attack.needs)
        asked: dict[str, PyTree] = {name: value for name, value in optional.items() if name in needs}
        return Received(cast, shaped(n, size), shaped(n, task.net.whole.size - size), **asked)

    def first_state(self, task: Task, n: int, model: jax.Array) -> State:
        """The state before the first round. Its zeros are NumPy's, which take no memory until they are placed."""
        server, adversary, received = self.server, self.adversary, self.blank_round(task, n)
        zeros: PyTree = np.zeros(server.layout.size, np.float32)
        masked = self.data_attack and self.data_attack.component.gradient_mask
        remembered = masked or (adversary and Input.PREVIOUS_UPDATE in adversary.attack.needs)
        algorithm = self.training.algorithm().init(self.training.total, task.net.params.size)
        done: PyTree = np.int32(0)
        state = State(done, model, zeros if remembered else None, server.optimizer().init(zeros), algorithm, None, None)
        if server.defence.rule.component.init:
            state = state._replace(rule=_zeros(jax.eval_shape(Server.first_state, server, model, received)))
        if adversary and adversary.attack.component.init:

            def first(task: Task, adversary: Adversary, known: Knowledge) -> PyTree:
                return adversary.first_state(*adversary.arguments(task, known))

            state = state._replace(
                attack=_zeros(jax.eval_shape(first, task, adversary, self.knowledge(state, received)))
            )
        return state


def is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: (jnp if is_key(leaf) else np).zeros(leaf.shape, leaf.dtype), shapes)
