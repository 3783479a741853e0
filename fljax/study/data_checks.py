"""Whether a cell's sizes, partition and data attack fit its dataset."""

import contextlib
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks.base import ATTACKS, DataAttack
from fljax.data import Dataset
from fljax.data.base import require_images
from fljax.data.forms import PADDING
from fljax.data.partitions import natural
from fljax.engine.chain import first_state
from fljax.engine.planning.population import Population
from fljax.engine.poisoning import Backdoor, Poisoner, triggered
from fljax.engine.rehearsal import blank_setup, rehearse, traceable_options
from fljax.engine.settings import Settings
from fljax.engine.stages.trigger import learned_states
from fljax.engine.task import Task, flat_network
from fljax.errors import InputError
from fljax.inputs import ANCHORED, Input
from fljax.registry import Configured
from fljax.study.cells import Cell
from fljax.study.datasets import LazyDataset
from fljax.tree import PyTree

FEW_EXAMPLES = 2
FAINT = 0.02
"""A trigger that moves no value of an input by more than this is as good as absent from it. Pixels lie in [0, 1]."""
TRIGGER_SAMPLE = 256
MOST_UNCHANGED = 0.1
"""The share of test examples that a trigger may be absent from."""
_STANDING_OUT = {
    "patch_value": "Set `patch_value` to a shade that stands out from them, as 0 does on white.",
    "columns": "Set `columns` to more of them, or to names that include a column of numbers.",
    "phrase": "Set `phrase` to one that they do not hold.",
}
"""The options that decide what the built-in triggers look like."""
TRIAL_BATCHES = 32


@contextlib.contextmanager
def bad_input_only() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception:  # from a user's rule or attack, which fails its own cells when they run, and stops no others
        return


def abstract_task(cell: Cell) -> Task:
    return Task.abstract(cell.source.info, cell.network, cell.augmentation)


def check_sizes(cell: Cell) -> None:
    server, needs, total = cell.settings.server, cell.settings.defence.needs, cell.source.info.num_train
    if cell.augmentation:
        require_images(cell.source.info, cell.labels["dataset"], "dataset.augment")
    if server.root_size + server.anchor_size >= total:
        raise InputError(
            f"root_size {server.root_size} and anchor_size {server.anchor_size} leave the clients none of "
            f"{cell.labels['dataset']}'s {total:,} training examples. Lower server.root_size and server.anchor_size."
        )
    if Input.ROOT_UPDATE in cell.settings.defence.required and not server.root_size:
        raise InputError(f"{cell.labels['aggregator']} needs a root update. Set server.root_size above 0.")
    if needs & ANCHORED and not server.anchor_size:
        raise InputError(f"{cell.labels['aggregator']} needs an anchor set. Set server.anchor_size above 0.")
    if not cell.settings.clients.holdout and needs & {Input.EVIDENCE, Input.REPORTED_EVIDENCE}:
        raise InputError(
            f"{cell.labels['aggregator']} scores each model on its client's evaluation split. "
            "Set clients.holdout above 0."
        )
    if unfit := [attack.name for attack in cell.entries["aggregator"].fitted_on if not cell.source.fits(attack)]:
        warnings.warn(
            f"{cell.labels['aggregator']} is fitted without {', '.join(unfit)}, which is not for "
            f"{cell.source.info.kind}. Its option fit.attacks can name another backdoor.",
            stacklevel=2,
        )


def labelled(source: LazyDataset, cells: list[Settings]) -> tuple[list[Settings], Dataset]:
    """What draws these cells' clients. For a dataset that is not loaded, labels in classes of equal size stand in."""
    if source.loaded:
        return cells, source.dataset
    labels = np.arange(source.info.num_train) % source.info.num_classes
    whole = [settings.with_attacks() if settings.withholding else settings for settings in cells]
    return whole, cast(Dataset, SimpleNamespace(y_train=labels, groups=labels, client_ids=None))


def check_rounds(cell: Cell) -> None:
    """Call a user's sampler and schedule for every round, so that neither fails once training has begun."""
    [settings], dataset = labelled(cell.source, [cell.settings])
    sampler, schedule = settings.clients.sampler, settings.clients.schedule
    population = None if sampler.component.builtin else Population.draw(settings, dataset)
    for round in range(1, settings.rounds + 1) if population or not schedule.component.builtin else ():
        schedule(round=round, rounds=settings.rounds)
        if population:
            population.sample(settings, round)


def check_partition(cell: Cell) -> None:
    [settings], dataset = labelled(cell.source, [cell.settings])
    sizes, form = Population.draw(settings, dataset).sizes, cell.source.info.blank_form
    if strength := settings.partition.value("feature_shift"):
        form.shifted(np.zeros((1, *cell.source.info.input_shape), form.dtype), strength, np.random.default_rng(0))
    fewest = settings.fewest_examples(flat_network(cell.network).statistics)
    if idle := np.sum(sizes < fewest):
        warnings.warn(
            f"{'' if cell.source.loaded else 'About '}{idle} of {len(sizes)} clients have fewer than {fewest} training "
            f"examples, too few for the batch-norm of {cell.labels['model']}, and so send empty updates. Make the "
            "partition more even, or use a model with group norm.",
            stacklevel=2,
        )
    elif (starved := np.sum(sizes <= FEW_EXAMPLES)) > len(sizes) / 10:
        advice = "Make the partition more even (a higher alpha), or lower clients.total."
        if settings.partition.component is natural:
            advice = "Merge them in the data, or choose another partition."
        warnings.warn(
            f"{'' if cell.source.loaded else 'About '}{starved} of {len(sizes)} clients train on one or two examples "
            f"of {cell.labels['dataset']}, so their updates are mostly noise. {advice}",
            stacklevel=2,
        )


def check_data_attack(cell: Cell) -> None:
    settings, attack, info = cell.settings, cell.settings.attack.data, cell.source.info
    if attack is None:
        return
    if not attack.component.fits(info.kind):
        fitting = sorted(other.name for other in ATTACKS if isinstance(other, DataAttack) and other.fits(info.kind))
        name, follows = cell.entries["attack"].name, attack.component.trains or not settings.attack.names_data
        hint = f" {name} can follow one of the first, as in {{name: {fitting[-1]}, then: {name}}}." * follows
        raise InputError(
            f"{attack.component} is for {' and '.join(attack.component.kinds)}, but {cell.labels['dataset']} holds "
            f"{info.kind}. Choose from: {', '.join(fitting)}, or any attack on updates.{hint}"
        )
    if attack.component.withhold and cell.source.loaded:
        with bad_input_only():
            attack.component.withheld(cell.source.dataset, attack.options)
    for option in ("target_label", "source_label"):
        value = attack.value(option)
        used = option in attack.options or (option == "target_label" and cell.settings.backdoor)
        if used and isinstance(value, int) and not 0 <= value < info.num_classes:
            raise InputError(
                f"{attack.component}: {option} is {value}, but the labels of {cell.labels['dataset']} run from 0 to "
                f"{info.num_classes - 1}."
            )
    task = abstract_task(cell)
    with bad_input_only():
        alone = settings.under().with_attacks(settings.attack._replace(update=None)).model_copy(update={"metrics": ()})
        options = traceable_options(task, alone)
        rehearse(task, alone, options, lambda component: component is attack.component)
        if cell.source.loaded and not attack.component.builtin:
            _check_labels(cell, attack, learned_states(first_state(blank_setup(task, alone, options))).get("state"))


def _sample(cell: Cell, x: np.ndarray, y: np.ndarray) -> Task:
    """A task with these examples for training and for testing."""
    data = cell.source.dataset
    arrays: list[PyTree] = [x, y, x, y, data.form]
    return Task(*arrays, flat_network(cell.network), data.num_classes)  # type: ignore[arg-type, call-arg]


def _check_labels(cell: Cell, attack: Configured[DataAttack], first: PyTree) -> None:
    """Try a user's data attack on real batches, from first round to last. The loss would pass over what is no class."""
    settings, data, info = cell.settings, cell.source.dataset, cell.source.info
    size = settings.clients.batch_size
    one_of_each = np.zeros(0, int) if info.next_token else np.unique(data.y_train, return_index=True)[1]
    drawn = np.random.default_rng(0).integers(info.num_train, size=TRIAL_BATCHES * size)
    positions = np.concatenate([one_of_each, drawn[len(one_of_each) % size :]])
    task = _sample(cell, data.x_train[positions], data.y_train[positions])
    batches = np.arange(len(positions), dtype=np.int32).reshape(-1, size)
    poisoner = Poisoner(attack, withheld=batches[-1] if attack.component.withhold else None)

    @jax.jit
    def poisoned(task: Task, state: PyTree, batch: jax.Array, number: jax.Array, round: jax.Array) -> jax.Array:
        context = {"key": jax.random.key(number), "round": round, "count": jnp.int32(size)}
        context["attacker_index"] = number % settings.num_malicious
        return poisoner._replace(state=state).poison(task, *task.examples(batch), **context)[1]

    rounds = np.linspace(settings.attackers.start, settings.rounds, len(batches)).astype(np.int32)
    trials = enumerate(zip(batches, rounds, strict=True))
    labels = np.unique([poisoned(task, first, batch, n, round) for n, (batch, round) in trials])
    if wrong := labels[(labels < (PADDING if info.next_token else 0)) | (labels >= info.num_classes)].tolist():
        raise InputError(
            f"{attack.component} gives the label {wrong[-1]}, but the labels of {cell.labels['dataset']} run from 0 to "
            f"{info.num_classes - 1}. Take the parameter `num_classes`, and stay below it."
        )


def check_trigger(cell: Cell) -> None:
    """A trigger that changes nothing would read as a backdoor that the defence has stopped."""
    attack = cell.settings.attack.data
    if not (attack and cell.settings.backdoor and cell.source.loaded):
        return
    if attack.component.init or attack.component.withhold:  # its trigger is not made yet, or lies in the data
        return
    data = cell.source.dataset
    every = -(-len(data.x_test) // TRIGGER_SAMPLE)
    sample = _sample(cell, data.x_test[::every], data.y_test[::every])
    change, positions = np.ones(1), np.arange(len(sample.x_test), dtype=np.int32)
    with bad_input_only():
        stamped = np.asarray(triggered(sample, Backdoor(Poisoner(attack)), None, positions))
        change = np.abs(stamped - np.asarray(data.form.decode(sample.x_test))).reshape(len(positions), -1).max(axis=1)
    if (unchanged := np.mean(change <= FAINT)) >= MOST_UNCHANGED:
        look = next((option for option in _STANDING_OUT if option in attack.component.options), "")
        problem = (
            f"{cell.labels['attack']}'s trigger leaves {unchanged:.0%} of {cell.labels['dataset']}'s test examples as "
            "good as unchanged, so a low ASR would not mean that the backdoor was stopped. "
            f"{_STANDING_OUT.get(look, 'Make it stand out from them.')}"
        )
        by_default = look and look not in attack.options
        if attack.component.builtin and (by_default or change.max() < 0.5 / 255):
            raise InputError(problem)
        warnings.warn(problem, stacklevel=2)
