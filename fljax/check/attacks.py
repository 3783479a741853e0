"""The properties of update attacks."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators import trimmed_mean
from fljax.attacks.base import Attack, Attacked
from fljax.check import samples
from fljax.check.poisoning import TrainingTrial
from fljax.check.samples import ATTACKERS, CLIENTS, finite, identical, require, require_close, unnest


class AttackTrial:
    """One update attack on a made-up round, against the trimmed mean. `runs` comes first."""

    def __init__(self, attack: Attack, options: Mapping[str, tree.PyTree]) -> None:
        self.attack = attack
        self.options = options
        self.malicious = samples.marked(CLIENTS, ATTACKERS)
        self.updates = samples.nest(samples.honest_rows(CLIENTS, 0))
        self.call: Callable[..., Attacked] = self._call

    def properties(self) -> dict[str, Callable[[], None]]:
        return {
            "jit": self.jit,
            "honest rows": self.honest_rows,
            "no attacker": self.no_attacker,
            "no honest client": self.no_honest_client,
            "effect": self.effect,
            **TrainingTrial(self.attack, self.options, "images").properties(),
        }

    def _call(self, updates: tree.Updates, malicious: jax.Array, arrays: tree.Supplied) -> Attacked:
        target = tree.ravel(arrays["root_update"])
        available = {
            **arrays,
            "f": ATTACKERS,
            "defence": lambda rows: trimmed_mean(rows, f=ATTACKERS),
            "attacker_loss": lambda update: jnp.sum(jnp.square(tree.ravel(update) - target)),
        }
        wanted = self.attack.needs | ({"key", "global_params", "f"} if self.attack.init else set())
        given = {name: available[name] for name in wanted & available.keys()}
        return self.attack.run(updates, {**given, "malicious": malicious, **self.options})[0]

    def _with_attackers(self, malicious: np.ndarray, call: Callable[..., Attacked] | None = None) -> Attacked:
        arrays = {**samples.per_round(0), "client_ids": samples.per_client(CLIENTS, 0)["client_ids"]}
        return (call or self.call)(self.updates, malicious, arrays)

    def runs(self) -> None:
        self.result = self._with_attackers(self.malicious)

    def jit(self) -> None:
        jitted = jax.jit(self._call)
        require_close(self._with_attackers(self.malicious, jitted), self.result, "jit")
        self.call = jitted  # only now, so that the other properties can be tried on an attack that fails this one

    def honest_rows(self) -> None:
        untouched = identical(unnest(self.result.updates)[~self.malicious], unnest(self.updates)[~self.malicious])
        require(untouched, "It changes the row of an honest client.")

    def no_attacker(self) -> None:
        result = self._with_attackers(np.zeros(CLIENTS, bool))
        require(identical(result.updates, self.updates), "It changes a round that has no attacker.")
        require(finite(result.state) or not finite(self.result.state), "With no attacker, its state is not finite.")

    def no_honest_client(self) -> None:
        result = self._with_attackers(np.ones(CLIENTS, bool))
        require(finite(result) or not finite(self.result), "With no honest client, its result is not finite.")

    def effect(self) -> None:
        changes = self.attack.trains or not identical(self.result.updates, self.updates)
        require(changes, "The attackers send their updates unchanged.")
