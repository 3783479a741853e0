"""The attackers' side of a round: what they know, and the programs that turn it into their updates."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fljax import tree
from fljax.aggregators import Aggregate, Evidence
from fljax.attacks import Attacked
from fljax.attacks.base import Attack, DataAttack
from fljax.engine import server
from fljax.engine.optimizers import Optimizer
from fljax.engine.streams import as_key
from fljax.engine.task import FlatNetwork, Layout, Pixels, to_unit
from fljax.registry import Configured

LOSS_EXAMPLES = 256
"""Examples of the attackers' own on which `attacker_loss` is measured."""


class Examples(NamedTuple):
    """uint8 images and their labels. A label of -1 marks filler."""

    images: np.ndarray
    labels: np.ndarray


class Knowledge(NamedTuple):
    """What an attack may be given in a round. Whatever it does not ask for is None."""

    malicious: Any
    client_ids: Any
    round: Any
    key_bits: Any
    model: jax.Array
    pixels: Pixels
    previous_update: jax.Array | None
    state: Any = None
    inputs: server.Inputs | None = None
    """The defence's inputs, with evidence about the honest updates and with a key that is not the server's."""
    anchor: Examples | None = None
    held_out: Examples | None = None
    """Every row's evaluation split, padded to one length."""
    own: Examples | None = None
    optimizer_state: Any = None


@dataclass(frozen=True)
class Adversary:
    """A cell's update attack, over the engine's `(n, d)` matrices."""

    attack: Configured[Attack]
    net: FlatNetwork
    layout: Layout
    f: int
    server_lr: float
    guard: server.Guard | None
    """Only for an attack that probes the defence, so that other attacks compile once for all rules."""
    optimizer: Configured[Optimizer] | None

    def _logits(self, known: Knowledge, model: jax.Array, examples: Examples) -> jax.Array:
        return self.net.logits(model, known.pixels.normalise(to_unit(jnp.asarray(examples.images))))

    def _rescore(self, known: Knowledge, inputs: server.Inputs, rows: jax.Array) -> Evidence:
        """The evidence that the server would gather about these rows. Only the attackers' can have changed."""
        assert inputs.evidence is not None and known.anchor is not None
        anchor = known.anchor

        def score(row: jax.Array, statistics: jax.Array, own: Examples) -> tuple[jax.Array, jax.Array]:
            model = jnp.concatenate([statistics, known.model[len(statistics) :] + row])
            hits = self._logits(known, model, own).argmax(axis=-1) == own.labels
            return jax.nn.softmax(self._logits(known, model, anchor)), hits.sum() / jnp.sum(own.labels >= 0)

        def one(args: Any) -> Any:
            malicious, before, *rest = args
            return jax.lax.cond(malicious, lambda: score(*rest), lambda: before)

        before = inputs.evidence.anchor_probs, inputs.evidence.local_accuracy
        columns = known.malicious, before, jax.lax.stop_gradient(rows), inputs.statistics, known.held_out
        probs, accuracy = jax.lax.map(one, columns)
        return inputs.evidence._replace(anchor_probs=probs, local_accuracy=accuracy)

    def _arguments(self, updates: jax.Array, known: Knowledge) -> tuple[Any, dict[str, Any]]:
        flat = self.attack.component.flat
        view = (lambda vector: vector) if flat else self.layout.unflatten

        def defence(rows: Any) -> Aggregate:
            assert self.guard is not None and known.inputs is not None
            rows, inputs = tree.flatten(rows), known.inputs
            if inputs.evidence is not None:
                inputs = inputs._replace(evidence=self._rescore(known, inputs, rows))
            result = self.guard(rows, inputs)
            return result._replace(update=view(result.update))

        def attacker_loss(update: Any) -> jax.Array:
            assert self.optimizer is not None and known.own is not None
            step = server.optimise(self.optimizer, self.server_lr, tree.ravel(update), known.optimizer_state)[0]
            logits = self._logits(known, known.model + jnp.pad(step, (len(known.model) - len(step), 0)), known.own)
            return optax.softmax_cross_entropy_with_integer_labels(logits, known.own.labels).mean()

        supplied = {
            "key": as_key(known.key_bits),
            "round": known.round,
            "state": known.state,
            "global_params": view(known.model[-self.layout.size :]),
            "previous_update": None if known.previous_update is None else view(known.previous_update),
            "f": self.f,
            "defence": defence,
            "client_ids": known.client_ids,
            "trainable": self.layout.trainable_mask() if flat else self.layout.trainable,
            "server_lr": self.server_lr,
            "attacker_loss": attacker_loss,
        }
        wanted = self.attack.needs
        wanted = wanted | {"key", "global_params", "f"} if self.attack.component.init else wanted
        asked = {name: value for name, value in supplied.items() if name in wanted}
        return view(updates), {**asked, "malicious": known.malicious, **self.attack.options}

    @functools.partial(jax.jit, static_argnums=0)
    def initial_state(self, updates: jax.Array, known: Knowledge) -> Any:
        rows, given = self._arguments(updates, known)
        return server.firm(self.attack.component.initial_state(rows, **given))

    @functools.partial(jax.jit, static_argnums=0)
    def strike(self, updates: jax.Array, known: Knowledge) -> Attacked:
        rows, given = self._arguments(updates, known)
        sent, state = self.attack.component(rows, **given)
        return Attacked(tree.flatten(sent), server.firm(state))


@functools.partial(jax.jit, static_argnums=(0, 1))
def gradient_mask(
    attack: Configured[DataAttack], layout: Layout, model: jax.Array, previous: jax.Array, round: Any, bits: Any
) -> jax.Array:
    """A data attack's factor on each parameter's local steps in this round."""
    context = {"global_params": layout.unflatten(model[-layout.size :]), "round": round, "key": as_key(bits)}
    mask = attack.component.mask(layout.unflatten(previous[-layout.size :]), context=context, **attack.options)
    full = jax.tree.map(lambda factor, leaf: jnp.broadcast_to(factor, leaf.shape), mask, layout.shapes)
    return tree.ravel(full).astype(jnp.float32)
