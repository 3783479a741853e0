"""Runs the properties of each kind of component, and turns whatever happens into findings."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, Protocol

from fljax.aggregators.base import Rule
from fljax.attacks.base import Attack, DataAttack
from fljax.check.attacks import AttackTrial
from fljax.check.clients import AlgorithmTrial, MetricTrial, PartitionTrial, SamplerTrial, TransformTrial
from fljax.check.poisoning import DataAttackTrial
from fljax.check.rules import RuleTrial
from fljax.check.samples import explain
from fljax.clients.algorithms import Algorithm
from fljax.clients.samplers import Sampler
from fljax.clients.transforms import Transform
from fljax.data.partitions import Partition
from fljax.errors import suggest
from fljax.example_metrics import Metric
from fljax.registry import Component


class Trial(Protocol):
    """One component on made-up inputs. Each method raises if its property does not hold."""

    def runs(self) -> None: ...
    def properties(self) -> dict[str, Callable[[], None]]: ...


TRIALS: dict[type[Component], Callable[..., Trial]] = {
    Rule: RuleTrial,
    Attack: AttackTrial,
    DataAttack: DataAttackTrial,
    Partition: PartitionTrial,
    Sampler: SamplerTrial,
    Transform: TransformTrial,
    Algorithm: AlgorithmTrial,
    Metric: MetricTrial,
}


class Finding(NamedTuple):
    """What became of one property of one component.

    Args:
        component: Its name.
        property: The property's name, as `exempt=` spells it.
        outcome: Whether the property held, failed, or was not tried.
        detail: What went wrong, or the reason for the exemption. Empty for a property that passed.
    """

    component: str
    property: str
    outcome: Literal["passed", "failed", "exempt"]
    detail: str


def check(components: Iterable[Component], options: Mapping[str, Mapping[str, object]] | None = None) -> list[Finding]:
    """Try each component's properties. Models, datasets, schedules and optimisers are passed over.

    The first property, `runs`, is a plain call on an ordinary round; if that fails, no other is tried. An exception in
    a component is a failed finding. A decorator's `exempt={"property": "reason"}` excuses it from a property.

    Args:
        components: The decorated functions.
        options: By component name, option values to use in place of the defaults.

    Examples:
        >>> from fljax.aggregators import bucketing
        >>> [(finding.property, finding.outcome) for finding in check([bucketing]) if finding.outcome != "passed"]
        [('client order', 'exempt')]
    """
    return [
        finding
        for component in components
        for kind, trial in TRIALS.items()
        if isinstance(component, kind)
        for finding in _findings(component, trial(component, (options or {}).get(component.name, {})))
    ]


def _findings(component: Component, trial: Trial) -> Iterator[Finding]:
    first = _attempt(component, "runs", trial.runs)
    yield first
    if first.outcome == "failed":
        return
    properties = trial.properties()
    for name, test in properties.items():
        if name not in component.exempt:
            yield _attempt(component, name, test)
        elif reason := str(component.exempt[name] or "").strip():
            yield Finding(component.name, name, "exempt", reason)
        else:
            yield Finding(component.name, name, "failed", "An exemption needs a reason.")
    for name in component.exempt:
        if name not in properties:
            detail = f"There is no such property to be exempt from. {suggest(name, properties)}"
            yield Finding(component.name, name, "failed", detail)


def _attempt(component: Component, name: str, test: Callable[[], None]) -> Finding:
    try:
        test()
    except Exception as error:  # guards the user's component
        return Finding(component.name, name, "failed", explain(error))
    return Finding(component.name, name, "passed", "")
