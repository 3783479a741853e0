"""A Flower strategy as a rule. It gets the clients' models as Flower's server would hand them over."""

import contextlib
import copy
import logging
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from fljax.aggregators.base import AGGREGATORS, Aggregator, with_state
from fljax.aggregators.objects import carried
from fljax.errors import InputError, optional
from fljax.tree import Update, Updates

Model = list[np.ndarray]
Reports = dict[int, tuple[Model, int]]
"""By client, its model and its number of examples."""


def _layers(strategy: Any) -> Iterator[Any]:
    """A strategy, and those that it wraps, as Flower's wrappers for privacy do."""
    while strategy is not None:
        yield strategy
        strategy = getattr(strategy, "strategy", None)


class _Everyone:
    """Flower's client manager and its grid. fljax has sampled already, so every request gets the whole round."""

    def __init__(self, clients: list[int]) -> None:
        self.proxies = {client: SimpleNamespace(cid=str(client), node_id=client, properties={}) for client in clients}

    def get_node_ids(self) -> list[int]:
        return list(self.proxies)

    def num_available(self) -> int:
        return len(self.proxies)

    def all(self) -> dict[str, Any]:
        return {proxy.cid: proxy for proxy in self.proxies.values()}

    def sample(self, *how_many: object, **which: object) -> list[Any]:
        return list(self.proxies.values())


def _by_fit(strategy: Any, round: int, model: Model, reports: Reports) -> Model | None:
    """`flwr.server.strategy`."""
    from flwr import common

    parameters, clients = common.ndarrays_to_parameters(model), _Everyone(list(reports))
    for layer in _layers(strategy):  # those with a server optimiser step from a copy of their own
        vars(layer).update({"initial_parameters": parameters} if hasattr(layer, "initial_parameters") else {})
        vars(layer).update({"current_weights": list(model)} if hasattr(layer, "current_weights") else {})
    strategy.configure_fit(round, parameters, clients)
    fine = common.Status(common.Code.OK, "")
    results = [
        (clients.proxies[client], common.FitRes(fine, common.ndarrays_to_parameters(own), count, {}))
        for client, (own, count) in reports.items()
    ]
    new = strategy.aggregate_fit(round, results, [])[0]
    return None if new is None else common.parameters_to_ndarrays(new)


def _by_message(strategy: Any, round: int, model: Model, reports: Reports) -> Model | None:
    """`flwr.serverapp.strategy`."""
    from flwr import app

    # Newer releases of Flower make no message unless the process has an identity, which only their own runtime gives.
    if tasks := sys.modules.get("flwr.supercore.task_identity"):
        for name in ("task_id", "run_id", "node_id"):
            setattr(tasks.TaskIdentity, name, getattr(tasks.TaskIdentity, f"_{name}") or 0)
    *_, inner = layers = list(_layers(strategy))
    for layer in layers:  # with these it would wait for more nodes, or step from an old model
        for name, value in {"min_train_nodes": 1, "min_available_nodes": 1, "current_arrays": None}.items():
            vars(layer).update({name: value} if hasattr(layer, name) else {})
    strategy.configure_train(round, app.ArrayRecord(model), app.ConfigRecord(), _Everyone(list(reports)))

    def reply(client: int, own: Model, count: int) -> object:
        metrics = app.MetricRecord({getattr(inner, "weighted_by_key", "num-examples"): count})
        content = app.RecordDict(
            {getattr(inner, "arrayrecord_key", "arrays"): app.ArrayRecord(own), "metrics": metrics}
        )
        return app.Message(content, metadata=app.Metadata(0, "", client, 0, "", "", 0.0, 1.0, app.MessageType.TRAIN))

    new = strategy.aggregate_train(round, [reply(client, *report) for client, report in reports.items()])[0]
    return None if new is None else [new[str(number)].numpy() for number in range(len(model))]


def _api(strategy: object) -> Callable[..., Model | None]:
    if not (hasattr(strategy, "aggregate_fit") or hasattr(strategy, "aggregate_train")):
        raise InputError(f"from_flower needs a Flower strategy, not {type(strategy).__name__}.")
    return _by_message if hasattr(strategy, "aggregate_train") else _by_fit


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    """Flower logs several lines in every round."""
    logger = logging.getLogger("flwr")
    logger.addFilter(only_errors := lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    finally:
        logger.removeFilter(only_errors)


def _aggregate(
    strategy: Any,
    updates: Updates,
    *,
    global_params: Update,
    num_samples: np.ndarray,
    client_ids: np.ndarray,
    valid: np.ndarray,
    round: int = 1,
) -> Update:
    (model, structure), rows = jax.tree.flatten(global_params), jax.tree.leaves(updates)
    reports = {
        int(client_ids[row]): (
            [np.asarray(x + own[row]) for x, own in zip(model, rows, strict=True)],
            int(np.ceil(num_samples[row])),
        )
        for row in np.flatnonzero(valid)
    }
    with _hushed():
        new = (reports and _api(strategy)(strategy, int(round), [x.copy() for x in model], reports)) or model
    return jax.tree.unflatten(structure, [after - before for after, before in zip(new, model, strict=True)])


def from_flower(strategy: Any, **settings: Any) -> Aggregator:
    """A rule that aggregates with a strategy of `flwr.server.strategy` or of `flwr.serverapp.strategy`.

    Each cell has its own copy, whose attributes pass from round to round and into checkpoints. fljax samples, trains
    and evaluates, so the strategy's settings for those have no effect, and nor have its `initial_parameters`.

    Args:
        strategy: A strategy, or a function that returns one. The function may ask for `f`, and may have options.
        **settings: Those of `aggregator`, such as `name` and `version`.
    """
    optional("flwr", "flower")
    make: Callable[..., object] = strategy
    if isinstance(strategy, type):
        raise InputError(f"from_flower needs a strategy and not its class. Pass {strategy.__name__}(...).")
    if not callable(strategy):
        _api(strategy)
        kept = copy.deepcopy(strategy)
        make, settings = (lambda: copy.deepcopy(kept)), {"name": f"flower_{type(strategy).__name__}"} | settings
    rule, init = carried(make, _aggregate, with_state)
    rule.__module__ = sys._getframe(1).f_globals["__name__"]  # a plugin's rules are found by their module
    return AGGREGATORS.decorator(Aggregator, rule, init=init, host=True, **settings)
