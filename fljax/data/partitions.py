"""Ways to divide a training set among clients."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from fljax.data.labels import MIN_EXAMPLES
from fljax.errors import InputError
from fljax.files import fingerprint
from fljax.options import Count, Fraction, Positive
from fljax.registry import Drawn, Function, Registry

NOBODY = -1
"""The owner of an example that a list of indices leaves out."""


class Partition(Drawn):
    """`fn(labels, *, ...)` gives each example's client. A call returns each client's positions into `labels`.

    While a client has fewer than two examples, it takes a random one from the client that then has the most. Nothing is
    drawn again, so this ends after at most two moves a client, however uneven the division. Clients that the data
    or a list names keep what they have.
    """

    kind = "partition"
    positional = 1
    supplied = frozenset({"num_clients", "rng", "client_ids", "feature_shift"})

    @property
    def fixed(self) -> bool:
        """Whether the clients are given, and not drawn."""
        return "client_ids" in self.needs

    def __call__(self, *data: np.ndarray, **given: Any) -> list[np.ndarray]:
        labels, num_clients = np.asarray(data[0]), given["num_clients"]
        if len(labels) < MIN_EXAMPLES * num_clients and not self.fixed:
            raise InputError(
                f"{len(labels):,} training examples are too few for {num_clients:,} clients, each of which needs "
                f"{MIN_EXAMPLES}. Lower clients.total to {len(labels) // MIN_EXAMPLES:,} or less, "
                "or lower server.root_size and server.anchor_size."
            )
        owners = self.draw(labels, **given)
        if not self.builtin and (problem := self.not_clients(owners, len(labels), num_clients)):
            raise InputError(f"{self} must give a client for each of the {len(labels):,} labels, but gives {problem}.")
        order = given["rng"].permutation(len(labels))
        order = order[np.argsort(owners[order], kind="stable")]
        _, *shares = np.split(
            order, np.cumsum(np.bincount(owners.astype(int) - NOBODY, minlength=num_clients + 1))[:-1]
        )
        return shares if self.fixed else _top_up(shares)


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


@overload
def partition(fn: Function, /, **settings: Any) -> Partition: ...
@overload
def partition(**settings: Any) -> Callable[[Function], Partition]: ...
def partition(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(labels, *, ...)` a partition, for the key `partition`. It runs in Python, with NumPy.

    `labels` are those of the training examples that the server does not keep. It may ask by name for `num_clients`,
    for `rng`, a NumPy generator for this seed, and for the dataset's own `client_ids`. Any other keyword is an option,
    which needs a default. A client that gets fewer than two examples is given some of the largest client's.

    Args:
        fn: Returns each example's client, as a number from 0.
        **settings: `name`, `aliases`, `version`, `revision` and `exempt`, as for `aggregator`.
    """
    return PARTITIONS.decorator(Partition, fn, **settings)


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


class Indices:
    """Each client's positions in the training set, as a study lists them under `partition`."""

    def __init__(self, shares: Sequence[Sequence[int]]) -> None:
        self.shares = [np.asarray(share) for share in shares]
        for client, share in enumerate(self.shares):
            if share.ndim != 1 or not len(share) or share.dtype.kind not in "iu":
                raise InputError(f"partition: client {client} needs a list of whole numbers, with at least one.")
        positions, counts = np.unique(np.concatenate(self.shares), return_counts=True)
        if counts.max() > 1:
            raise InputError(f"partition: example {positions[counts.argmax()]} is listed twice. Give it to one client.")
        self.digest = fingerprint([np.sort(share).tolist() for share in self.shares], 64)

    @staticmethod
    def are_in(value: object) -> bool:
        """Whether a study's value is such a list, and not a list of partitions to compare."""
        rows = value if isinstance(value, list) else []
        return bool(rows) and all(isinstance(row, list) and not any(isinstance(x, list) for x in row) for row in rows)

    def client_ids(self, size: int) -> np.ndarray:
        """The owner of each of so many training examples."""
        owners = np.full(size, NOBODY)
        for client, share in enumerate(self.shares):
            if outside := share[(share < 0) | (share >= size)].tolist():
                raise InputError(f"client {client} lists example {outside[0]}, but they run from 0 to {size - 1:,}.")
            owners[share] = client
        return owners


@partition
def listed(labels: np.ndarray, *, num_clients: int, client_ids: np.ndarray, indices: Any = None) -> np.ndarray:
    """What a list of index arrays under `partition` becomes: each client's positions in the training set."""
    if not isinstance(indices, Indices):
        raise InputError("write the clients' indices as the value of `partition` itself, as in [[0, 2], [1, 3]].")
    if len(indices.shares) != num_clients:
        raise InputError(
            f"it lists {len(indices.shares):,} clients, but clients.total is {num_clients:,}. Change either."
        )
    if emptied := sorted(set(range(num_clients)) - set(client_ids.tolist())):
        raise InputError(
            f"the server takes all examples of client {emptied[0]}. Lower server.root_size and server.anchor_size."
        )
    return client_ids
