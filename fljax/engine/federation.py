"""One cell as a pytree with pure methods. A study's runner takes the same stages over many cells at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fljax.data import Dataset
from fljax.engine import teams
from fljax.engine.chain import Chain, chain_of, first_state
from fljax.engine.local.loops import Lanes
from fljax.engine.options import Options, structure, with_options
from fljax.engine.planning.accounting import Ledger
from fljax.engine.planning.plan import Plan, Planner
from fljax.engine.planning.population import Population, Splits
from fljax.engine.planning.streams import Stream, generator
from fljax.engine.poisoning import Backdoor, triggered
from fljax.engine.rehearsal import traceable_options
from fljax.engine.round import Round, Setup, State
from fljax.engine.settings import Settings
from fljax.engine.stacking import only, stacked
from fljax.engine.stages.evaluate import DETAILS
from fljax.engine.task import Task
from fljax.errors import InputError, suggest
from fljax.tree import PyTree


@dataclass(frozen=True)
class _Planned:
    """A dataset for the host to draw from. Equal contents share compiled programs."""

    digest: str
    dataset: Dataset = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Federation:
    """One cell: its clients, attackers and server. Make one with `fljax.federation`.

    It is a pytree whose leaves are the data, the seed and the float options. A program that takes it as an argument
    holds no dataset, and serves every value of those options.

    Attributes:
        options: The float options, by their keys in a study file, such as `attack.scale` and `clients.lr`.
    """

    options: Options
    task: Task
    splits: Splits
    first_model: jax.Array
    seed_words: np.ndarray
    structure: Settings = field(metadata={"static": True})
    lanes: Lanes = field(metadata={"static": True})
    planned: _Planned = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Federation({self.structure.defence.rule.component}, options={self.options})"

    @property
    def setup(self) -> Setup:
        return Setup(with_options(self.structure, self.options), self.options, self.task, self.splits, self.first_model)

    @property
    def chain(self) -> Chain:
        return chain_of(self.setup)

    @property
    def settings(self) -> Settings:
        """The structure with its seed, which is what the host's draws depend on."""
        if isinstance(self.seed_words, jax.core.Tracer) or self.seed_words.shape != (2,):
            raise InputError("plans are drawn on the host. Ask each federation for them before jit, vmap or stacking.")
        high, low = np.asarray(self.seed_words).tolist()
        return self.structure.model_copy(update={"seed": high << 32 | low})

    def with_options(self, options: Mapping[str, ArrayLike]) -> "Federation":
        """The federation with other values for some float options. They may be traced, and are not validated.

        Args:
            options: Values by their keys in `options`, as in `{"attack.scale": 3.0}`.
        """
        for key in options.keys() - self.options.keys():
            raise InputError(f"'{key}' is not among the float options that are data here. {suggest(key, self.options)}")
        return replace(self, options=self.options | {key: jnp.float32(value) for key, value in options.items()})

    def init(self) -> State:
        """The state before the first round."""
        return jax.tree.map(jnp.asarray, self.first_state())

    def first_state(self) -> State:
        """`init`, with its zeros still on the host."""
        return first_state(self.setup)

    def plans(self, first: int, last: int) -> Plan:
        """The plans of some rounds, stacked on a leading axis. The host draws them, as a study does.

        Args:
            first: The first round. Rounds count from 1.
            last: The last round, which is included.
        """
        if not 1 <= first <= last:
            raise InputError(f"plans({first}, {last}) holds no round. Rounds count from 1, and both ends are included.")
        settings = self.settings
        if last > settings.rounds and "rounds" in settings.clients.schedule.needs:
            raise InputError(
                f"the {settings.clients.schedule.component} ends in round {settings.rounds}. Raise rounds."
            )
        planner = planner_of([self], self.lanes)
        return stacked([planner.plan([round]) for round in range(first, last + 1)])

    @jax.jit
    def round(self, state: State, plan: Plan) -> tuple[State, dict[str, jax.Array]]:
        """One round: local training, the attack, aggregation and the server's step.

        Args:
            state: From `init`, or from the round before.
            plan: One round's part of `plans`.

        Returns:
            The next state, and the round's diagnostics. A diverged cell goes on: `model_finite`, `honest_alive` and
            `variances_positive` among them say whether a study would have stopped.
        """
        if plan.places.ndim != 2:
            raise InputError("round takes one round's plan. Scan over `plans`, or index each of their leaves.")
        [round] = teams.one_round(self.lanes, self.task, [self._team(state)], plan)
        return only((teams.state_after(round), round.diagnostics()))

    def _team(self, state: State) -> teams.Team:
        return teams.Team(*stacked([(self.chain, state)]))

    @jax.jit
    def evaluate(self, state: State) -> dict[str, jax.Array]:
        """The global model's metrics, under the names of their columns. What is not measured is absent.

        Args:
            state: From `init` or `round`.
        """
        measured = only(teams.evaluate(self.task, self._team(state)).diagnostics())
        return {name: value for name, value in measured.items() if name not in DETAILS}

    def triggered(self, state: State, count: int = 8) -> tuple[jax.Array, jax.Array]:
        """Some test inputs, and the same under the trigger as it stands; of several groups', the first.

        Args:
            state: From `round`.
            count: How many, spread evenly over those on which ASR is measured.
        """
        groups = self.setup.by_group() or [self.setup]
        pairs = zip(map(Backdoor.of, groups), Round(stages=state.stages).by_group(len(groups)), strict=True)
        backdoor, view = next((pair for pair in pairs if pair[0]), (None, Round()))
        if backdoor is None:
            raise InputError("this cell's attack has no trigger.")
        tested = backdoor.positions(self.task)
        positions = tested[:: max(len(tested) // count, 1)][:count]
        stamped = triggered(self.task, backdoor, backdoor.poisoner.knowing(view).state, positions)
        return self.task.examples(positions, test=True)[0], stamped

    def epsilon(self, rounds: int) -> float:
        """The privacy that is spent, at the δ of the settings and the noise among `options`.

        Args:
            rounds: How many rounds are done.
        """
        if self.structure.privacy.level == "none":
            raise InputError("this cell has no `privacy`, and so no ε.")
        noise = float(np.asarray(self.options["privacy.noise"]))
        return Ledger(self.settings, self.planned.dataset).epsilons([rounds], noise)[0]

    def params(self, state: State) -> dict[str, PyTree]:
        """The global model's trainable weights, as nested dictionaries.

        Args:
            state: From `init` or `round`.
        """
        return self.task.net.whole.unflatten(state.model)["params"]

    def buffers(self, state: State) -> dict[str, PyTree]:
        """The global model's batch-norm statistics, likewise.

        Args:
            state: From `init` or `round`.
        """
        return self.task.net.whole.unflatten(state.model)["buffers"]


def planner_of(cells: Sequence[Federation], lanes: Lanes) -> Planner:
    """For cells of one task that share these lanes."""
    settings, first = [cell.settings for cell in cells], cells[0]
    return Planner(settings, first.planned.dataset, len(lanes.devices), lanes.count, first.task.net.statistics)


def federate(settings: Settings, dataset: Dataset, task: Task, lanes: Lanes) -> Federation:
    """A cell's federation, on a task that holds this dataset."""
    if settings.privacy.epsilon:
        solved = settings.privacy.model_copy(update={"noise": Ledger(settings, dataset).noise(), "epsilon": None})
        settings = settings.model_copy(update={"privacy": solved})
    options, planned = traceable_options(task, settings), _Planned(dataset.digest, dataset)
    population = Population.draw(settings, dataset)
    splits = Splits.of(settings, len(dataset.y_train), population)
    model: PyTree = task.net.init(int(generator(settings.seed, Stream.WEIGHTS).integers(2**31)))
    seed = np.array(divmod(settings.seed, 2**32), np.uint32)
    return Federation(options, task, splits, model, seed, structure(settings, options), lanes, planned)
