"""Every name that a study can use, with its options."""

from collections.abc import Iterator, Sequence

from fljax.data import DATASETS
from fljax.data.base import NamedDataset
from fljax.registry import Component
from fljax.study.entries import GROUPS, KINDS, NONE, ORACLE
from fljax.study.flat import compact

TITLES = {
    "dataset": "Datasets",
    "model": "Models",
    "aggregator": "Aggregators",
    "pre": "Pre-aggregators",
    "attack": "Attacks",
    "partition": "Partitions",
    "clients.algorithm": "Client algorithms",
    "clients.optimizer": "Client optimisers",
    "clients.schedule": "Learning-rate schedules",
    "clients.sampler": "Samplers",
    "clients.send": "Client transforms",
    "server.optimizer": "Server optimisers",
    "metrics": "Further metrics",
}
_SPECIAL = {
    "dataset": [
        ("tfds:NAME, FILE, FOLDER", "A TensorFlow dataset, or your own images, table, text or LEAF files.", "")
    ],
    "aggregator": [(ORACLE, "FedAvg of the honest clients only: a reference line, not a defence.", "")],
    "attack": [
        (NONE, "No attack, with the same f and the same schedule.", ""),
        (GROUPS, "The attackers, split evenly among the attacks that `of` lists.", "of"),
    ],
}


def _row(component: Component) -> tuple[str, str, str]:
    options = [f"{name}={compact(option.dump(option.default))}" for name, option in component.options.items()]
    return ", ".join([component.name, *component.aliases]), component.summary, ", ".join(options)


def catalogue(provided: Sequence[Component] = ()) -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    """For each key of `TITLES`, rows of name, summary and options. `provided` are plugins' components."""
    for key in TITLES:
        registry, classes = KINDS.get(key, (DATASETS, (NamedDataset,)))
        components = [*registry, *(component for component in provided if isinstance(component, classes))]
        yield key, [*map(_row, sorted(components, key=lambda component: component.name)), *_SPECIAL.get(key, [])]
