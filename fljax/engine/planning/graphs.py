"""The graph of a `topology`, and its neighbourhoods as arrays."""

import functools
import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fljax.engine.planning.streams import Stream, generator
from fljax.engine.settings import Protocol, Topology
from fljax.errors import InputError

if TYPE_CHECKING:
    from networkx import Graph

MOST_EDGES = 1_000_000
DRAWS = 100
"""How often a random graph is drawn, until its honest nodes are connected."""


class Neighbourhoods(NamedTuple):
    """Those of one size, which go through one compiled rule."""

    members: np.ndarray
    """(k, size): a node, and then its neighbours."""
    weights: np.ndarray
    """(k, size): their Metropolis–Hastings weights. Averaging with these keeps the mean of all nodes."""


def _torus(nodes: int) -> "Graph":
    import networkx as nx

    rows = max(side for side in range(1, math.isqrt(nodes) + 1) if nodes % side == 0)
    if rows < 3:
        raise InputError(f"a torus needs a grid of at least 3 by 3, and {nodes} nodes make none. Change clients.total.")
    return nx.convert_node_labels_to_integers(nx.grid_2d_graph(rows, nodes // rows, periodic=True), ordering="sorted")


@functools.lru_cache(maxsize=16)
def _graph(topology: Topology, nodes: int, seed: int, attackers: tuple[int, ...]) -> "Graph":
    import networkx as nx

    name, degree = topology.name, topology.degree or 4
    edges = {"complete": nodes**2 // 2, "dumbbell": nodes**2 // 4, "random": nodes * degree // 2}.get(name, nodes)
    if edges > MOST_EDGES:
        raise InputError(f"the graph would have {edges:,} edges, and the limit is {MOST_EDGES:,}. Lower clients.total.")
    if nodes < 2 or (name == "dumbbell" and (nodes % 2 or nodes < 4)):
        raise InputError(f"{nodes} nodes make no {name} graph. Raise clients.total, for a dumbbell to an even number.")
    if name == "random":
        if degree >= nodes or nodes * degree % 2:
            raise InputError(f"{nodes} nodes cannot each have {degree} neighbours. Change topology.degree.")
        rng = generator(seed, Stream.GRAPH)
        for _ in range(DRAWS):
            if honest_connected(graph := nx.random_regular_graph(degree, nodes, int(rng.integers(2**31))), attackers):
                break
        return graph
    if name == "edges":
        if outside := [node for edge in topology.edges for node in edge if not 0 <= node < nodes]:
            raise InputError(f"edges names the node {outside[0]}, and the nodes run from 0 to {nodes - 1}.")
        return nx.compose(nx.empty_graph(nodes), nx.Graph([(a, b) for a, b in topology.edges if a != b]))
    makers = {"ring": nx.cycle_graph, "complete": nx.complete_graph, "torus": _torus}
    return nx.barbell_graph(nodes // 2, 0) if name == "dumbbell" else makers[name](nodes)


def graph_of(protocol: Protocol, attackers: np.ndarray) -> "Graph":
    """Node i is client i."""
    return _graph(protocol.topology, protocol.clients.total, protocol.seed, tuple(attackers.tolist()))


def honest_connected(graph: "Graph", attackers: tuple[int, ...]) -> bool:
    import networkx as nx

    return nx.is_connected(graph.subgraph(set(graph) - set(attackers)))


def neighbourhoods(protocol: Protocol, attackers: np.ndarray) -> tuple[Neighbourhoods, ...]:
    """From the smallest size up. The sizes do not depend on the seed. With a server there are none."""
    if not protocol.topology:
        return ()
    graph, by_degree = graph_of(protocol, attackers), defaultdict(list)
    for node in sorted(graph):
        others = sorted(graph[node])
        weights = [1 / (1 + max(len(others), graph.degree[other])) for other in others]
        by_degree[len(others)].append(([node, *others], [1 - sum(weights), *weights]))
    pairs = (zip(*by_degree[degree], strict=True) for degree in sorted(by_degree))
    return tuple(Neighbourhoods(np.array(own, np.int32), np.array(shares, np.float32)) for own, shares in pairs)
