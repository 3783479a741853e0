"""A data attack's work outside local training: learning its trigger before, and shortening its updates after."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fljax import recording, tree
from fljax.aggregators.weighting import valid_median
from fljax.engine.planning.streams import Stream
from fljax.engine.poisoning import Poisoner, if_present
from fljax.engine.round import HONEST_LENGTH, LEARNED, Round, Setup, Stage, State, first_or_kept, strongly_typed, zeros
from fljax.recording import Records
from fljax.registry import call_by_name
from fljax.tree import PyTree, Supplied, Update


class Learned(NamedTuple):
    """What a data attack with `init` carries from round to round."""

    state: PyTree
    unattacked: jax.Array
    """The global model as it was when attackers first took part."""
    begun: jax.Array


def learned_states(state: State) -> dict[str, PyTree]:
    """What the groups' data attacks have learned, as `state`, `state_2` and so on."""
    groups = enumerate(state.stages.get(LEARNED, ()), 1)
    return {"state" + f"_{group}" * (group > 1): learned.state for group, learned in groups if learned}


def with_learned_states(state: State, found: dict[str, PyTree]) -> State:
    """The inverse of `learned_states`."""
    values = iter(found[name] for name in learned_states(state))
    groups = tuple(learned and learned._replace(state=next(values)) for learned in state.stages[LEARNED])
    return state._replace(stages=state.stages | {LEARNED: groups})


class AdaptTrigger(Stage):
    """The attack adapts only in a round in which an attacker takes part."""

    name = LEARNED
    reads = frozenset({"model", "cohort"})

    poisoner: Poisoner

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        poisoner = Poisoner.of(cell)
        return cls(poisoner._replace(training=())) if poisoner and poisoner.learns else None

    def _view(self, round: Round) -> tuple[tuple[jax.Array, ...], Supplied]:
        """A sample of the attackers' examples, and all else that `init` and `adapt` may ask for."""
        task, cohort = round.task, round.cohort
        buffers, params = task.split(round.model)

        def infer(inputs: jax.Array, params: Update = params) -> jax.Array:
            return task.logits(params, buffers, inputs)

        context = {name: value for name, value in self.poisoner.supplied(task).items() if name != "state"}
        context |= {"model": infer, "losses": task.losses, "global_params": params, "round": cohort.round}
        return task.examples(cohort.attacker_examples), context | {"key": cohort.key(Stream.ADAPT)}

    def _first_state(self, round: Round) -> PyTree:
        [init], (data, context) = self.poisoner.hooks("init"), self._view(round)
        return strongly_typed(init(*data, **context | {"key": jax.random.fold_in(context["key"], 1)}))

    def init(self, round: Round) -> Learned:
        shapes = jax.eval_shape(AdaptTrigger._first_state, self, round)
        return zeros(Learned(shapes, round.model, np.False_))  # type: ignore[arg-type]

    def step(self, learned: Learned, round: Round) -> tuple[Learned, Round]:
        assert self.poisoner.attack is not None
        attack, present = self.poisoner.attack.component, round.cohort.malicious.any()
        options = attack.parse_options(self.poisoner.attack.options)
        state, records = first_or_kept(round.cohort, lambda: self._first_state(round), learned.state), {}

        def adapted() -> tuple[PyTree, Records]:
            data, context = self._view(round)
            with recording.collecting(len(round.cohort.clients)) as records:
                new = call_by_name(attack.adapt, context | options, state, *data)  # type: ignore[arg-type]
            if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, state):
                raise ValueError(f"{attack}: `adapt` must return a state with the shapes that `init` gave it")
            return jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), new, state), records

        if attack.adapt:
            state, records = if_present(present, adapted, state)
        learned = Learned(state, jnp.where(learned.begun, learned.unattacked, round.model), learned.begun | present)
        return learned, round.recording(recording.as_columns(records, by_rule=False))


class ProjectAgain(Stage):
    """An attacker that follows the honest updates' median length knew only the last round's while it trained."""

    name = HONEST_LENGTH
    reads = frozenset({"model", "cohort", "updates", LEARNED})

    poisoner: Poisoner

    @classmethod
    def of(cls, cell: Setup) -> Self | None:
        poisoner = Poisoner.of(cell)
        return cls(poisoner) if poisoner and HONEST_LENGTH in poisoner.needs else None

    def init(self, round: Round) -> np.float32:
        return np.float32(np.inf)

    def step(self, length: jax.Array, round: Round) -> tuple[jax.Array, Round]:
        layout, cohort, updates = round.task.net.params, round.cohort, round.updates
        origin, key = round.task.split(round.model)[1], jax.random.fold_in(cohort.key(Stream.GRADIENT_MASK), 1)
        statistics, trained = jnp.split(updates, [updates.shape[1] - layout.size], axis=1)
        honest = tree.valid_rows(updates) & ~cohort.malicious
        length = jnp.where(honest.any(), valid_median(tree.norms(trained), honest), length)

        def projected(update: jax.Array, client: jax.Array, step: jax.Array) -> jax.Array:
            known = {
                "global_params": origin,
                "key": jax.random.fold_in(key, client),
                "round": cohort.round,
                "step": step,
            }
            params = optax.tree.add(origin, layout.unflatten(update))
            for hook in self.poisoner.knowing(round)._replace(honest_length=length).hooks("project"):
                params = hook(params, params=params, last=jnp.array(True), **known)
            return tree.ravel(optax.tree.sub(params, origin))

        sent = tree.where(cohort.malicious, jax.vmap(projected)(trained, cohort.clients, cohort.steps[:-1]), trained)
        return length, round._replace(updates=jnp.concatenate([statistics, sent], axis=1))
