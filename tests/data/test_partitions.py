import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fljax.data import PARTITIONS
from fljax.errors import InputError

LABELS = np.arange(6000) % 10


def divide(name, num_clients, labels=LABELS, seed=0, **given):
    shares = PARTITIONS.find(name)(labels, num_clients=num_clients, rng=np.random.default_rng(seed), **given)
    assert len(shares) == num_clients and min(map(len, shares)) >= 2
    np.testing.assert_array_equal(np.sort(np.concatenate(shares)), np.arange(len(labels)))
    return shares


def counts(shares, labels=LABELS):
    return np.array([np.bincount(labels[share], minlength=10) for share in shares])


@given(
    st.sampled_from([5e-324, 1e-9, 0.003, 0.1, 1.0, 1e308]), st.integers(1, 50), st.integers(0, 30), st.integers(0, 99)
)
def test_dirichlet_ends_for_any_alpha(alpha, num_clients, spare, seed):
    divide("dirichlet", num_clients, LABELS[: 2 * num_clients + spare], seed, alpha=alpha)


@pytest.mark.parametrize(("name", "options"), [("iid", {}), ("dirichlet", {"alpha": 0.003}), ("pathological", {})])
def test_many_clients_and_repeatable_draws(name, options):
    divide(name, 10_000, np.arange(50_000) % 10, **options)
    first, again, other = (np.concatenate(divide(name, 20, seed=seed, **options)) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


def test_iid_shares_are_equal():
    assert {len(share) for share in divide("iid", 7)} == {857, 858}


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_has_the_distributions_mean_and_variance(alpha):
    shares = np.concatenate([counts(divide("dirichlet", 5, seed=seed, alpha=alpha)).T / 600 for seed in range(60)])
    np.testing.assert_allclose(shares.mean(axis=0), 0.2, atol=0.05)
    np.testing.assert_allclose(shares.var(), 0.2 * 0.8 / (5 * alpha + 1), rtol=0.1)


def test_a_tiny_alpha_gives_each_class_to_one_client():
    table = counts(divide("dirichlet", 20, alpha=1e-9))
    assert (table.max(axis=0) >= 600 - 2 * 19).all() and len(set(table.argmax(axis=0))) > 3


@given(st.integers(10, 40), st.integers(1, 10), st.integers(0, 99))
def test_pathological_clients_hold_exactly_that_many_classes(num_clients, held, seed):
    labels = np.repeat(np.arange(10), np.arange(1, 11) * 50)
    table = counts(divide("pathological", num_clients, labels, seed, classes_per_client=held), labels)
    assert ((table > 0).sum(axis=1) == held).all()


def test_natural_gives_each_client_its_own_examples_alone():
    ids = np.array([7, 3, 3, 7, 9, 9, 9, 9])
    assert [sorted(share) for share in divide("natural", 3, LABELS[:8], client_ids=ids)] == [
        [1, 2],
        [0, 3],
        [4, 5, 6, 7],
    ]
    shares = PARTITIONS.find("natural")(LABELS[:7], num_clients=3, rng=np.random.default_rng(0), client_ids=ids[1:])
    assert [sorted(share) for share in shares] == [[0, 1], [2], [3, 4, 5, 6]]


@pytest.mark.parametrize(
    ("name", "num_clients", "given", "cause"),
    [
        ("iid", 3001, {}, "Lower clients.total to 3,000"),
        ("dirichlet", 5, {"alpha": 0}, "greater than 0"),
        ("pathological", 3, {}, "from 4 to 10"),
        ("pathological", 20, {"classes_per_client": 11}, "from 1 to 10"),
        ("natural", 5, {"client_ids": None}, "has none"),
        ("natural", 5, {"client_ids": LABELS}, "Set it to 10"),
    ],
)
def test_impossible_partitions_are_refused(name, num_clients, given, cause):
    with pytest.raises(InputError, match=cause):
        divide(name, num_clients, **given)
