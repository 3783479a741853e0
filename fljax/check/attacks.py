"""The properties of update attacks and data attacks."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from fljax import tree
from fljax.aggregators import trimmed_mean
from fljax.attacks.base import Attack, Attacked, DataAttack
from fljax.check import samples
from fljax.check.samples import ATTACKERS, CLASSES, CLIENTS, finite, identical, require, require_close, unnest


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
        }

    def _call(self, updates: tree.Updates, malicious: jax.Array, arrays: tree.Supplied) -> Attacked:
        target = tree.ravel(arrays["root_update"])
        available = {
            **arrays,
            "f": ATTACKERS,
            "defence": lambda rows: trimmed_mean(rows, f=ATTACKERS),
            "attacker_loss": lambda update: jnp.sum(jnp.square(tree.ravel(update) - target)),
        }
        wanted = {name: available[name] for name in self.attack.needs & available.keys()}
        return self.attack(updates, malicious=malicious, **{**wanted, **self.options})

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
        require(not identical(self.result.updates, self.updates), "The attackers send their updates unchanged.")


class DataAttackTrial:
    """One data attack on a made-up batch of 32 × 32 colour images. `runs` comes first."""

    def __init__(self, attack: DataAttack, options: Mapping[str, tree.PyTree]) -> None:
        self.attack = attack
        self.options = options
        self.images = np.random.default_rng(0).random((2 * CLASSES, 32, 32, 3), np.float32)
        self.labels = np.arange(2 * CLASSES, dtype=np.int32) % CLASSES
        self.context = samples.per_round(0)
        self.arrays = {
            "key": self.context["key"],
            "round": self.context["round"],
            "attacker_index": np.int32(1),
            "count": np.int32(len(self.labels) - 2),
            "pixel_mean": np.full(3, 0.5, np.float32),
            "pixel_std": np.full(3, 0.25, np.float32),
        }

    def properties(self) -> dict[str, Callable[[], None]]:
        properties = {"jit": self.jit, "valid batch": self.valid_batch, "effect": self.effect}
        if self.attack.trigger is not None:
            properties["trigger"] = self.trigger
        if self.attack.gradient_mask is not None:
            properties["gradient mask"] = self.gradient_mask
        return properties

    def _call(self, images: jax.Array, labels: jax.Array, arrays: tree.Supplied) -> tuple[jax.Array, jax.Array]:
        return self.attack(images, labels, num_classes=CLASSES, **arrays, **self.options)

    def runs(self) -> None:
        self.result = self._call(jnp.asarray(self.images), jnp.asarray(self.labels), self.arrays)

    def jit(self) -> None:
        require_close(jax.jit(self._call)(self.images, self.labels, self.arrays), self.result, "jit")

    def valid_batch(self) -> None:
        images, labels = self.result
        require(finite(images), "The poisoned images are not finite.")
        require(
            np.isin(labels, range(CLASSES)).all(), f"With {CLASSES} classes, it gives the labels {labels.tolist()}."
        )

    def effect(self) -> None:
        real = self.arrays["count"]
        got = [np.asarray(part)[:real] for part in self.result]
        require(not identical(got, [self.images[:real], self.labels[:real]]), "It leaves the real examples unchanged.")

    def trigger(self) -> None:
        stamp = jax.jit(lambda images: self.attack.stamp(images, num_classes=CLASSES, **self.arrays, **self.options))
        stamped = np.asarray(stamp(self.images))
        require(stamped.shape == self.images.shape and finite(stamped), "It must give finite images of the same shape.")
        require((stamped != self.images).any(axis=(1, 2, 3)).all(), "It leaves some test image without a trigger.")

    def gradient_mask(self) -> None:
        previous = self.context["previous_update"]
        context = {name: self.context[name] for name in ("global_params", "round", "key")}
        mask = jax.jit(lambda update: self.attack.mask(update, context=context, **self.options))(previous)
        require(jax.tree.map(np.shape, mask) == jax.tree.map(np.shape, previous), "It is not shaped like an update.")
        require(finite(mask) and unnest(mask).any(), "It must be finite, and let some coordinate move.")
