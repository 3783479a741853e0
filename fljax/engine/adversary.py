"""The attackers' side of a round: what they know, and the updates that they make of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fljax import tree
from fljax.aggregators import Aggregate, Evidence
from fljax.aggregators.weighting import normalise
from fljax.attacks import Attacked
from fljax.attacks.base import Attack
from fljax.engine import evaluation
from fljax.engine.evaluation import Splits
from fljax.engine.optimizers import Optimizer
from fljax.engine.planning.plan import Cast
from fljax.engine.planning.streams import Stream, as_key
from fljax.engine.poisoning import Poisoner, if_present, poisoned_loss
from fljax.engine.server import Received, Server, ServerState, first_or_kept, optimise, strongly_typed
from fljax.engine.task import Layout, Task
from fljax.inputs import Input
from fljax.recording import REJECTED, Records
from fljax.registry import Configured
from fljax.tree import PyTree, Supplied, Update, Updates


class Probe(NamedTuple):
    """The real defence, as an attack that asks for `defence` may try it."""

    server: Server
    state: ServerState
    received: Received
    splits: Splits

    def defence(self, task: Task) -> Callable[[jax.Array], Aggregate]:
        """The aggregate for any rows, under a key that is not the server's."""
        server, model, honest = self.server, self.state.model, self.received
        if Input.EVIDENCE in server.defence.needs:
            models = honest.models(model)
            honest = honest._replace(evidence=evaluation.evidence(task, self.splits, models, honest.cast.clients))
        rule_state = server.rule_state(task, self.state, honest, Stream.PROBE)

        def aggregate(rows: jax.Array) -> Aggregate:
            received = honest._replace(updates=rows)
            if honest.evidence is not None:
                received = received._replace(evidence=self._rescore(task, received, honest.evidence))
            result, records = server.aggregate(task, model, rule_state, received, Stream.PROBE)
            if result.weights is None and REJECTED in records:
                return result._replace(weights=normalise(~records[REJECTED]))
            return result

        return aggregate

    def _rescore(self, task: Task, received: Received, honest: Evidence) -> Evidence:
        """The evidence that the server would gather about these rows. That of an unchanged row is known already."""

        def one(row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            changed, model, client, *before = row
            return jax.lax.cond(
                changed, lambda: evaluation.score(task, self.splits, model, client), lambda: tuple(before)
            )

        models, cast = jax.lax.stop_gradient(received.models(self.state.model)), received.cast
        changed = cast.malicious | jnp.any(received.updates != self.received.updates, axis=1)
        rows = changed, models, cast.clients, honest.anchor_probs, honest.local_accuracy
        probs, accuracy = jax.lax.map(one, rows)
        return honest._replace(anchor_probs=probs, local_accuracy=accuracy)


class Knowledge(NamedTuple):
    """What an attack may be given. Whatever it does not ask for is None, so that it compiles once for all rules."""

    cast: Cast
    updates: jax.Array
    model: jax.Array
    previous_update: jax.Array | None
    state: PyTree
    probe: Probe | None
    optimizer: tuple[Configured[Optimizer], optax.OptState] | None
    poisoner: Poisoner | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adversary:
    """A cell's update attack, over the engine's `(n, d)` matrices."""

    attack: Configured[Attack]
    server_lr: ArrayLike
    fixed_server_lr: float | None = field(metadata={"static": True})
    """The same, for an attack that needs it as a Python number."""
    layout: Layout = field(metadata={"static": True})
    f: int = field(metadata={"static": True})
    rounds: int | None = field(default=None, metadata={"static": True})

    def arguments(self, task: Task, known: Knowledge) -> tuple[Updates, Supplied]:
        cast, flat = known.cast, self.attack.component.flat
        view, probe = self.layout.view(flat), known.probe and known.probe.defence(task)

        def defence(rows: Updates) -> Aggregate:
            assert probe is not None
            result = probe(tree.flatten(rows))
            return result._replace(update=view(result.update))

        def after(update: Update) -> jax.Array:
            """The global model, once the server has applied this aggregate."""
            assert known.optimizer is not None
            step = optimise(known.optimizer[0], self.server_lr, tree.ravel(update), known.optimizer[1])[0]
            return known.model + jnp.pad(step, (len(known.model) - len(step), 0))

        on_poisoned = known.poisoner and known.poisoner.attack and poisoned_loss(task, known.poisoner, cast)
        supplied = {
            "key": as_key(cast.key_bits(Stream.ATTACK)),
            "round": cast.round,
            "rounds": self.rounds,
            "global_params": view(known.model[-self.layout.size :]),
            "previous_update": None if known.previous_update is None else view(known.previous_update),
            "f": self.f,
            "defence": defence,
            "client_ids": cast.clients,
            "trainable": self.layout.trainable_mask() if flat else self.layout.trainable,
            "server_lr": self.fixed_server_lr or self.server_lr,
            "shapes": self.layout.shapes,
            "attacker_loss": lambda update: task.mean_loss(after(update), cast.attacker_examples),
            "backdoor_loss": (lambda update: on_poisoned(after(update))) if on_poisoned else None,
        }
        wanted = self.attack.needs | (
            {Input.KEY, Input.GLOBAL_PARAMS, Input.F} if self.attack.component.init else set()
        )
        asked = {name: value for name, value in supplied.items() if name in wanted}
        return view(known.updates), {**asked, "malicious": cast.malicious, **self.attack.options}

    def first_state(self, rows: Updates, given: Supplied) -> PyTree:
        return strongly_typed(self.attack.component.initial_state(rows, **given))


@jax.jit
def attack_updates(task: Task, adversary: Adversary, known: Knowledge) -> tuple[Attacked, Records]:
    """The updates that are sent. An attack without state is not run in a round without attackers."""
    attack = adversary.attack.component

    def attacked() -> tuple[Attacked, Records]:
        rows, given = adversary.arguments(task, known)
        if attack.init:
            given["state"] = first_or_kept(known.cast, lambda: adversary.first_state(rows, given), known.state)
        (sent, state), records = attack.run(rows, given)
        return Attacked(tree.flatten(sent), strongly_typed(state) if attack.init else None), records

    return attacked() if attack.init else if_present(known.cast.malicious.any(), attacked, Attacked(known.updates))
