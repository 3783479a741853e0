"""Rules and attacks called alone, on updates as other frameworks hold them."""

import collections
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fljax import aggregators as rules
from fljax import attacks, tree
from fljax.aggregators.base import Aggregator
from fljax.aggregators.defence import Defence
from fljax.attacks.base import Attack
from fljax.errors import InputError
from fljax.registry import Configured

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VALUES = (1.0, 2.0, 9.0)
CLIENTS = {
    "arrays": [np.full(3, v) for v in VALUES],
    "tuple": tuple(np.full((2, 4), v) for v in VALUES),
    "dictionaries": [collections.OrderedDict(w=np.full((4, 2), v), b=np.full(4, v)) for v in VALUES],
    "layers": [[np.full((4, 2), v), np.full(4, v)] for v in VALUES],
    "layers of one shape": [[np.full((4, 4), v)] * 2 for v in VALUES],
}
LAST = np.array([False, False, True])


@pytest.mark.parametrize("clients", CLIENTS.values(), ids=CLIENTS)
def test_a_list_of_clients_warns_until_it_is_stacked(clients):
    for call in (rules.median, rules.static_clipping, lambda x: attacks.nan(x, malicious=np.ones(tree.count(x), bool))):
        with pytest.warns(UserWarning, match="fljax.tree.stack") as caught:
            call(clients)
        assert [warning.filename for warning in caught] == [__file__]
    update = rules.median(tree.stack(iter(clients))).update
    chex.assert_trees_all_close(update, clients[1])


def test_stacked_layers_of_one_shape_pass_from_step_to_step_in_silence():
    sent = attacks.opt_ipm(tree.stack(CLIENTS["layers of one shape"]), malicious=LAST, defence=rules.median, evals=2)
    outer = Aggregator(lambda updates: rules.median(updates))
    chain = Defence(Configured(outer), (Configured(rules.static_clipping, {"max_norm": 1e9}),))
    chex.assert_trees_all_close(chain(sent.updates).update, [np.ones((4, 4))] * 2)


def test_layers_that_cannot_be_clients_do_not_warn():
    pair = collections.namedtuple("pair", "a b")
    for updates in ([np.ones((3, 2)), np.ones(3)], pair(np.ones(3), np.ones(3)), {"a": [np.ones(3), np.ones(3)]}):
        assert jax.tree.structure(rules.median(updates).update) == jax.tree.structure(updates)


@pytest.mark.parametrize(
    "unstacked", [[[1.0, 2.0], [3.0, 4.0]], [{"w": np.ones((4, 2)), "b": np.ones(2)}] * 3, [([np.ones(2)], 50)] * 3]
)
def test_the_error_for_unstacked_input_names_stack(unstacked):
    with pytest.raises(InputError, match=r"fljax\.tree\.stack"):
        rules.fedavg(unstacked)


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ([], "one update for each client"),
        ({"anna": np.ones(2)}, "values"),
        ([np.ones(2), np.ones(3)], "client 1's update"),
        ([{"a": 1.0}, {"a": 1.0}, {"b": 1.0}], "client 2's update"),
    ],
)
def test_what_cannot_be_stacked_is_refused(clients, message):
    with pytest.raises(InputError, match=message):
        tree.stack(clients)


WEIGHTS = {"w": np.float32([[0, 1], [5, 1], [6, 1], [10, 1], [14, 1], [15, 1]])}
COUNTERS = {
    "steps": np.int32([100, 2**30 + 1, 500, 300, 310, 305]),
    "z": np.array([[0], [1], [0], [0], [0], [1]], bool),
}
ROWS = WEIGHTS | COUNTERS


def first(rows):
    return jax.tree.map(lambda leaf: leaf[0], rows)


@pytest.mark.parametrize("rule", [rules.krum, rules.rlr, rules.fltrust, rules.flame, rules.nnm, rules.arc], ids=repr)
def test_counters_change_nothing_else_and_keep_their_dtype(rule):
    def call(rows):
        return rule(rows, f=1, key=jax.random.key(0), root_update=first(rows), global_params=first(rows))

    result, plain = call(ROWS), call(WEIGHTS)
    chex.assert_trees_all_equal((result[0]["w"], result[1]), (plain[0]["w"], plain[1]))
    chex.assert_trees_all_equal_dtypes(result[0], ROWS)


def test_a_counter_is_the_median_under_the_rules_weights():
    def counters(update):
        return update["steps"].tolist(), update["z"].tolist()

    assert counters(jax.jit(lambda rows: rules.krum(rows, f=1))(ROWS).update) == (2**30 + 1, [True])
    assert counters(rules.median(ROWS).update) == counters(rules.fedavg(ROWS).update) == (305, [False])
    assert counters(rules.median(ROWS, valid=np.arange(6) < 3).update) == (500, [False])
    assert counters(rules.fedavg(ROWS, num_samples=np.zeros(6)).update) == (0, [False])
    assert rules.nnm(ROWS, f=2).updates["steps"].tolist() == [300, 300, 300, 310, 305, 305]
    assert counters(rules.arc(ROWS, f=1).updates) == counters(ROWS)


def test_a_rule_over_pytrees_sees_zeros_for_counters():
    def shortest(updates):
        lengths = sum(jnp.square(leaf).reshape(6, -1).sum(1) for leaf in jax.tree.leaves(updates))
        weights = jax.nn.one_hot(jnp.argmin(lengths), 6)
        return rules.Aggregate(tree.weighted_sum(updates, weights), weights)

    update = Aggregator(shortest)(ROWS | {"steps": np.int32([900, 0, 0, 0, 0, 0])}).update
    assert (update["w"].tolist(), update["steps"].item(), update["steps"].dtype) == ([0, 1], 900, np.int32)


@pytest.mark.parametrize(
    "attack",
    [attacks.min_max, attacks.opt_alie, attacks.nan, Attack(lambda updates: jax.tree.map(jnp.negative, updates))],
    ids=repr,
)
def test_an_attack_leaves_counters_alone(attack):
    sent, plain = (attack(rows, malicious=np.arange(6) == 1, defence=rules.median).updates for rows in (ROWS, WEIGHTS))
    np.testing.assert_array_equal(sent.pop("w"), plain["w"])
    chex.assert_trees_all_equal(sent, COUNTERS)
    chex.assert_trees_all_equal_dtypes(sent, COUNTERS)


def test_the_arithmetic_leaves_counters_out():
    for measure in (
        tree.norms,
        tree.flatten,
        lambda rows: tree.dots(rows, first(rows)),
        lambda x: tree.ravel(first(x)),
    ):
        chex.assert_trees_all_equal(measure(ROWS), measure(WEIGHTS))
    assert tree.valid_rows({"w": np.ones(1), "n": np.array([2**62])}).all()


def test_integers_alone_are_read_as_floats():
    with warnings.catch_warnings(action="error"):
        update = rules.fedavg({"a": np.array([1, 2]), "b": np.array([True, False])}).update
    chex.assert_trees_all_close(update, {"a": 1.5, "b": 0.5})
