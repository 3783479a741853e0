"""Ways to divide a training set among clients."""

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

from fljax.data.labels import MIN_EXAMPLES
from fljax.errors import InputError
from fljax.options import Count, Fraction, Positive
from fljax.registry import Component, Registry


class Partition(Component):
    """`fn(labels, *, ...)` gives each example's client. A call returns each client's positions into `labels`.

    While a client has fewer than two examples, it takes a random one from the client that then has the most. Nothing is
    drawn again, so this ends after at most two moves a client, however uneven the division. Clients that the data
    names keep what they have.
    """

    kind = "partition"
    positional = 1
    supplied = frozenset({"num_clients", "rng", "client_ids"})

    def __call__(self, *data: np.ndarray, **given: Any) -> list[np.ndarray]:
        labels, num_clients = np.asarray(data[0]), given["num_clients"]
        own = "client_ids" in self.needs
        if len(labels) < MIN_EXAMPLES * num_clients and not own:
            raise InputError(
                f"{len(labels):,} training examples are too few for {num_clients:,} clients, each of which needs "
                f"{MIN_EXAMPLES}. Lower clients.total to {len(labels) // MIN_EXAMPLES:,} or less, "
                "or lower server.root_size and server.anchor_size."
            )
        owners = super().__call__(labels, **given)
        order = given["rng"].permutation(len(labels))
        order = order[np.argsort(owners[order], kind="stable")]
        shares = np.split(order, np.cumsum(np.bincount(owners, minlength=num_clients))[:-1])
        return shares if own else _top_up(shares)


def _top_up(shares: list[np.ndarray]) -> list[np.ndarray]:
    largest = [(-len(share), client) for client, share in enumerate(shares)]
    heapq.heapify(largest)
    for client in range(len(shares)):
        while len(shares[client]) < MIN_EXAMPLES:
            donor = largest[0][1]
            shares[client], shares[donor] = np.append(shares[client], shares[donor][-1]), shares[donor][:-1]
            heapq.heapreplace(largest, (-len(shares[donor]), donor))
    return shares


PARTITIONS: Registry[Partition] = Registry("partition")


def partition(fn: Callable[..., np.ndarray]) -> Partition:
    return PARTITIONS.add(Partition(fn))


@partition
def iid(labels: np.ndarray, *, num_clients: int, rng: np.random.Generator) -> np.ndarray:
    """Equal shares, drawn at random."""
    return rng.permutation(len(labels)) % num_clients


@partition
def dirichlet(labels: np.ndarray, *, num_clients: int, rng: np.random.Generator, alpha: Positive = 1.0) -> np.ndarray:
    """Each class is divided in proportions drawn from Dirichlet(alpha); a smaller alpha is less even.

    Args:
        alpha: The concentration, the same for every client.
    """
    # Beyond these bounds the draws no longer change to within one example, but the sampler's arithmetic overflows.
    concentration = np.full(num_clients, np.clip(alpha, 1e-30, 1e30))
    owners = np.empty(len(labels), int)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        ends = np.rint(np.cumsum(rng.dirichlet(concentration)) * len(members))
        owners[members] = np.searchsorted(ends[:-1], np.arange(len(members)), side="right")
    return owners


@partition
def pathological(
    labels: np.ndarray, *, num_clients: int, rng: np.random.Generator, classes_per_client: Count = 2
) -> np.ndarray:
    """Each client holds a few classes only, and each class is divided equally among its holders.

    Args:
        classes_per_client: How many classes each client holds.
    """
    classes, sizes = np.unique(labels, return_counts=True)
    fewest = -(-len(classes) // num_clients)
    if not fewest <= classes_per_client <= len(classes):
        raise InputError(
            f"partition 'pathological': with {num_clients} clients and {len(classes)} classes, classes_per_client must "
            f"be from {fewest} to {len(classes)}, so that every class has a holder, not {classes_per_client}."
        )
    places = np.ones(len(classes), int)
    for _ in range(num_clients * classes_per_client - len(classes)):
        places[np.argmax(np.where(places < num_clients, sizes / places, 0))] += 1
    holds = np.zeros((num_clients, len(classes)), bool)
    for client in rng.permutation(num_clients):
        # Taking the classes with the most places left never leaves a later client the same class twice.
        chosen = np.argsort(places + rng.random(len(classes)))[-classes_per_client:]
        holds[client, chosen] = True
        places[chosen] -= 1
    owners = np.empty(len(labels), int)
    for label, size, held in zip(classes, sizes, holds.T, strict=True):
        owners[labels == label] = rng.permutation(np.resize(rng.permutation(np.flatnonzero(held)), size))
    return owners


@partition
def similarity(labels: np.ndarray, *, num_clients: int, rng: np.random.Generator, gamma: Fraction = 0.1) -> np.ndarray:
    """A share of the data is dealt at random, and the rest is sorted by class and cut into equal parts.

    This is the division of Karimireddy et al. (ICML 2020), which ByzFL calls gamma similarity.

    Args:
        gamma: The share that is dealt at random. At 0 the data is sorted, and at 1 this is `iid`.
    """
    dealt, rest = np.split(rng.permutation(len(labels)), [round(gamma * len(labels))])
    owners = np.empty(len(labels), int)
    owners[dealt] = np.arange(len(dealt)) % num_clients
    owners[rest[np.argsort(labels[rest], kind="stable")]] = np.arange(len(rest)) * num_clients // max(len(rest), 1)
    return owners


@partition
def natural(labels: np.ndarray, *, num_clients: int, client_ids: np.ndarray | None = None) -> np.ndarray:
    """The clients that the dataset's own `client_ids` name."""
    if client_ids is None:
        raise InputError(
            "partition 'natural' needs client ids, and this dataset has none. Name a table's column as dataset.client, "
            "add a 'client_ids' array to the .npz, pass client_ids= to fljax.Dataset, or choose another partition."
        )
    _, owners, sizes = np.unique(client_ids, return_inverse=True, return_counts=True)
    if len(sizes) != num_clients:
        raise InputError(
            f"partition 'natural': the examples left after the root and anchor sets belong to {len(sizes):,} clients, "
            f"but clients.total is {num_clients:,}. Set it to {len(sizes)}."
        )
    return owners
