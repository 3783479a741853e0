"""The properties of data attacks, and of the hooks by which any attack changes local training."""

import functools
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fljax import recording, tree
from fljax.attacks.base import Attacker, DataAttack
from fljax.check import samples
from fljax.check.examples import Examples, made_up
from fljax.check.samples import CLASSES, CLIENTS, Violation, finite, identical, require, require_close
from fljax.data.forms import PADDING
from fljax.registry import call_by_name
from fljax.tree import PyTree, Supplied, Update

BATCH = 2 * CLASSES
REAL = BATCH - 2
_losses = optax.softmax_cross_entropy_with_integer_labels
Properties = dict[str, Callable[[], None]]


def _shapes(value: PyTree) -> PyTree:
    return jax.tree.map(np.shape, value)


class TrainingTrial:
    """An attack's `loss`, `project` and `gradient_mask`, on a made-up batch and model. Like a study, it traces them."""

    def __init__(self, attack: Attacker, options: Mapping[str, PyTree], kind: str) -> None:
        self.attack, self.options, self.kind = attack, options, kind
        self.learned: Supplied = {}
        self.arrays = {"key": jax.random.key(0), "round": np.int32(1)}

    def properties(self) -> Properties:
        attack = self.attack
        hooks = {
            "gradient mask": attack.gradient_mask and self.gradient_mask,
            "loss": attack.loss and self.loss,
            "project": attack.project and self.project,
        }
        return {name: test for name, test in hooks.items() if test}

    @functools.cached_property
    def examples(self) -> Examples:
        return made_up(self.kind, self.attack.parse_options(self.options).values())

    @property
    def batch(self) -> tuple[jax.Array, jax.Array]:
        return self.examples.inputs(slice(BATCH)), jnp.asarray(self.examples.y_train[:BATCH])

    def _hook(self, name: str, *data: PyTree, **available: PyTree) -> PyTree:
        own = self.attack.parse_options(self.options) | self.learned
        return call_by_name(getattr(self.attack, name), available | own, *data)

    def _model(self, params: Update) -> Supplied:
        return {"model": lambda inputs, params=params: self.examples.logits(inputs, params), "losses": _losses}

    def _steps(self) -> Iterator[tuple[str, Update, Supplied]]:
        """A client's first step and its last: how to name it, the weights, and what a hook may ask for."""
        start = self.examples.params(0)
        moved = optax.tree.add(start, self.examples.params(1))
        for case, params, step in (("At the global model", start, 1), ("Away from the global model", moved, 10)):
            yield case, params, {**self.arrays, "global_params": start, "step": np.int32(step), "last": step > 1}

    def loss(self) -> None:
        def total(params: Update, known: Supplied) -> jax.Array:
            inputs, labels = self.batch
            logits = self.examples.logits(inputs, params)
            mean = _losses(logits, labels)[:REAL].mean()
            known |= {"params": params, "images": inputs, "labels": labels, "logits": logits, "count": jnp.int32(REAL)}
            with recording.collecting(None):
                value = self._hook("loss", mean, loss=mean, **known, **self._model(params))
            require(jnp.shape(value) == (), f"It must return one number, not an array of shape {jnp.shape(value)}.")
            return value

        compiled = jax.jit(jax.value_and_grad(total))
        for case, params, known in self._steps():
            require(
                finite(compiled(params, known)),
                f"{case}, the loss or its gradient is not finite. Under a square root, use fljax.tree.safe_sqrt.",
            )

    def project(self) -> None:
        @jax.jit
        def projected(params: Update, known: Supplied) -> Update:
            with recording.collecting(None):
                return self._hook("project", params, params=params, **known)

        for case, params, known in self._steps():
            result = projected(params, known)
            require(_shapes(result) == _shapes(params), "It must return weights of the shapes that it is given.")
            require(finite(result), f"{case}, the projected weights are not finite.")

    def gradient_mask(self) -> None:
        previous, known = self.examples.params(1), {**self.arrays, "global_params": self.examples.params(0)}
        mask = jax.jit(lambda update, known: self._hook("gradient_mask", update, previous_update=update, **known))
        result = mask(previous, known)
        require(_shapes(result) == _shapes(previous), "It is not shaped like an update.")
        require(finite(result) and tree.ravel(result).any(), "It must be finite, and let some coordinate move.")


class _KindTrial(TrainingTrial):
    """One data attack on one kind of data. `runs` comes first, and takes a state through `init` and `adapt`."""

    attack: DataAttack

    def properties(self) -> Properties:
        properties = {"jit": self.jit, "valid batch": self.valid_batch, "effect": self.effect}
        properties |= {"state": self.state} if self.attack.init else {}
        properties |= {"trigger": self.trigger} if self.attack.trigger else {}
        return properties | super().properties()

    def runs(self) -> None:
        form = self.examples.form
        self.supplied = {"num_classes": CLASSES, "form": form, **form.attack_inputs()}
        if self.attack.withhold:
            taken, _ = self.attack.withheld(self.examples, dict(self.options))  # type: ignore[arg-type]
            self.supplied["withheld"] = self.examples.inputs(taken)
        if self.attack.init:
            sample = self.examples.inputs(slice(None)), self.examples.y_train
            self.learned = {"state": jax.jit(self._learn)(sample, self.examples.params(0), self.arrays)}
        self.per_batch = {**self.arrays, **self.learned, "attacker_index": np.int32(1), "count": np.int32(REAL)}
        self.result = self._poison(*self.batch, self.per_batch)

    def _learn(self, sample: tuple[jax.Array, jax.Array], params: Update, arrays: Supplied) -> PyTree:
        known = {**self.supplied, **arrays, **self._model(params), "global_params": params}
        first = jax.tree.map(jnp.asarray, self._hook("init", *sample, **known))
        if self.attack.adapt is None:
            return first
        with recording.collecting(CLIENTS):
            state = self._hook("adapt", first, *sample, **known)
        require(_shapes(state) == _shapes(first), "`adapt` must return a state with the shapes that `init` gave it.")
        return state

    def _given(self, arrays: Supplied) -> Supplied:
        offered = {name: value for name, value in (self.supplied | arrays).items() if name not in self.attack.options}
        return {**offered, **self.options}

    def _poison(self, inputs: jax.Array, labels: jax.Array, arrays: Supplied) -> tuple[jax.Array, jax.Array]:
        return self.attack.poison(inputs, labels, self._given(arrays))

    def _require_inputs(self, inputs: jax.Array, name: str) -> None:
        require(finite(inputs), f"The {name} inputs are not finite.")
        if size := self.examples.form.vocab_size:
            require(np.isin(inputs, range(PADDING, size)).all(), f"The {name} tokens are not all in the vocabulary.")
            gaps = np.diff(np.asarray(inputs != PADDING, np.int8)) > 0
            require(not gaps.any(), f"The {name} texts have a token after their padding.")

    def jit(self) -> None:
        require_close(jax.jit(self._poison)(*self.batch, self.per_batch), self.result, "jit")

    def valid_batch(self) -> None:
        inputs, labels = self.result
        self._require_inputs(inputs, "poisoned")
        require(
            np.isin(labels, range(CLASSES)).all(), f"With {CLASSES} classes, it gives the labels {labels.tolist()}."
        )

    def effect(self) -> None:
        unchanged = identical(*([part[:REAL] for part in batch] for batch in (self.result, self.batch)))
        require(not unchanged or self.attack.loss or self.attack.project, "It leaves the real examples unchanged.")

    def state(self) -> None:
        require(finite(self.learned), "After one round, its state is not finite.")

    def trigger(self) -> None:
        clean, _ = self.batch
        made = jax.jit(lambda inputs, arrays: self.attack.stamp(inputs, **self._given(arrays)))(clean, self.per_batch)
        stamped = made[0] if isinstance(made, tuple) else made
        require(stamped.shape == clean.shape, "It must give inputs of the shape that it is given.")
        self._require_inputs(stamped, "stamped")
        marked = np.any((stamped != clean).reshape(BATCH, -1), axis=1)
        require(marked.all() or self.attack.withhold, "It leaves some test example without a trigger.")


class DataAttackTrial:
    """One data attack on each kind of data that it names, or else on 32 × 32 colour images."""

    def __init__(self, attack: DataAttack, options: Mapping[str, PyTree]) -> None:
        self.trials = [_KindTrial(attack, options, kind) for kind in attack.kinds or ["images"]]

    def properties(self) -> Properties:
        return {name: functools.partial(self._on_each, name) for name in self.trials[0].properties()}

    def runs(self) -> None:
        self._on_each("runs")

    def _on_each(self, name: str) -> None:
        for trial in self.trials:
            try:
                {"runs": trial.runs, **trial.properties()}[name]()
            except Exception as error:  # guards the user's attack
                if len(self.trials) == 1:
                    raise
                raise Violation(f"On {trial.kind}: {samples.explain(error)}") from error
