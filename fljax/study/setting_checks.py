"""Refusing what cannot go with a topology, with personal models or with regression."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators.requires import TooManyAttackers
from fljax.clients.samplers import uniform
from fljax.engine.planning.graphs import graph_of, honest_connected, neighbourhoods
from fljax.engine.planning.population import identities
from fljax.engine.stages.own_models import private_places
from fljax.engine.task import flat_network
from fljax.errors import InputError
from fljax.inputs import ANCHORED, Input
from fljax.study.cells import Cell
from fljax.study.data_checks import bad_input_only


def _first(faults: dict[str, object]) -> str | None:
    return next((fault for fault, found in faults.items() if found), None)


def _reads_models(cell: Cell) -> bool:
    defence = cell.settings.defence
    return bool(defence.needs & ANCHORED or defence.rule.component.prepare)


def _needs_a_server(cell: Cell) -> str | None:
    settings, clients, rule = cell.settings, cell.settings.clients, cell.settings.defence.rule.component
    per_neighbour = [
        chain.update.component for chain in settings.attacks if chain.update and settings.by_neighbour(chain)
    ]
    return _first(
        {
            f"the rule {cell.labels['aggregator']}": _reads_models(cell)
            or Input.ROOT_UPDATE in settings.defence.required
            or rule.restarts,
            "a clients.per_round below clients.total": clients.per_round < clients.total,
            "clients.sampler": clients.sampler.component is not uniform,
            "clients.dropout": clients.dropout,
            "clients.delay": clients.delay.max,
            "clients.send": clients.send,
            "clients.private": clients.private,
            f"the {clients.algorithm.component}": clients.algorithm.component.serve or settings.ditto,
            "privacy at the level `client`": settings.privacy.level == "client",
            "server.optimizer or server.lr": settings.server.optimizer.component.name != "sgd"
            or settings.server_lr != 1,
            "an attack that takes both `mixing_weights` and a state": any(own.init for own in per_neighbour),
        }
    )


def check_topology(cell: Cell) -> None:
    settings = cell.settings
    if not settings.topology:
        return
    if fault := _needs_a_server(cell):
        raise InputError(f"{fault} needs a server, and under a topology there is none. Remove one of the two.")
    malicious = identities(settings)[0]
    attackers, graph = () if settings.clean else tuple(malicious.tolist()), graph_of(settings, malicious)
    if not honest_connected(graph, ()):
        raise InputError(f"the graph of {settings.clients.total} nodes falls into separate parts. Add edges.")
    if not honest_connected(graph, attackers):
        raise InputError(
            f"under seed {settings.seed} the {len(attackers)} attackers cut the honest nodes into separate parts, "
            "which no rule could join. Lower attackers.count, or choose a graph with more edges."
        )
    layout, outnumbered = flat_network(cell.network).shared(settings.server.buffers), 0
    for members, _ in neighbourhoods(settings, malicious):
        size = members.shape[1]
        f = settings.defence.rule.options.get("f", settings.f_among(size))
        rows = jax.ShapeDtypeStruct((size, 8), jnp.float32) if settings.defence.flat else layout.stacked(size)
        try:
            with bad_input_only():
                settings.defence.check(rows, settings.f_among(size), size, settings.rounds)
        except TooManyAttackers as error:
            raise InputError(
                f"{error} Here n is node {members[0, 0]} and its neighbours. Add edges, or set server.f."
            ) from None
        theirs = np.isin(members, attackers)
        outnumbered += np.sum(~theirs[:, 0] & (theirs.sum(axis=1) > f))
    if outnumbered and Input.F in settings.defence.needs:
        warnings.warn(
            f"Under seed {settings.seed}, {outnumbered} honest nodes have more attackers beside them than f.",
            stacklevel=2,
        )


def check_personal(cell: Cell) -> None:
    settings, clients = cell.settings, cell.settings.clients
    if settings.personal and not clients.holdout:
        raise InputError(
            "personal accuracy is measured on each client's evaluation split. Set clients.holdout above 0."
        )
    if not clients.private:
        return
    private_places(flat_network(cell.network), clients.private, cell.source.info.num_classes)
    faults = {
        f"the rule {cell.labels['aggregator']} runs the global model": _reads_models(cell),
        f"the attack {cell.labels['attack']} runs the global model": settings.samples_attackers,
        "ditto pulls towards the global model": settings.ditto,
        "clients.send would count the bytes of a whole model": clients.send,
    }
    if fault := _first(faults):
        raise InputError(f"private: {fault}, and that lacks the private layers. Remove one of the two.")


def check_regression(cell: Cell) -> None:
    settings = cell.settings
    faults = {
        f"the attack {cell.labels['attack']}": any(chain.data for chain in settings.attacks),
        f"the rule {cell.labels['aggregator']}": _reads_models(cell),
        "`metrics` or `tune.by`": settings.metrics,
        "personal accuracy": settings.personal,
    }
    if cell.source.info.regression and (fault := _first(faults)):
        raise InputError(f"{fault} needs classes, and {cell.labels['dataset']} is for regression. Choose another.")
