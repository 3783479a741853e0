"""`clients.private` and `ditto`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fljax
from fljax.engine.planning.population import Population
from fljax.engine.stacking import only
from tests import tiny
from tests.beyond.test_gossip import alone


def after(made, rounds):
    state = made.init()
    for number in range(1, rounds + 1):
        state = made.round(state, only(made.plans(number, number)))[0]
    return state


def everyone(**clients):
    return tiny.study(clients={"total": 8, "per_round": 8, **clients})


def test_ditto_without_a_pull_is_training_alone_and_its_global_model_is_fedavgs():
    made = fljax.federation(everyone(algorithm={"name": "ditto", "lam": 0}))
    state, lonely = after(made, 3), after(fljax.federation(everyone(), topology="ring", aggregator=alone), 3)
    np.testing.assert_allclose(state.clients["personal_models"], lonely.clients["own_models"], atol=1e-5)
    np.testing.assert_allclose(state.model, after(fljax.federation(everyone()), 3).model, atol=1e-6)


def test_dittos_pull_is_lambda_times_the_way_to_the_global_model():
    made = fljax.federation(everyone(algorithm="ditto", steps=1, lr=0.1))
    start, plan = after(made, 1), only(made.plans(2, 2))
    free, pulled = (made.with_options({"clients.algorithm.lam": lam}).round(start, plan)[0].clients for lam in (0, 2))
    expected = -0.1 * 2 * (start.clients["personal_models"] - start.model)
    np.testing.assert_allclose(pulled["personal_models"] - free["personal_models"], expected, atol=1e-6)


def test_private_layers_stay_with_their_clients_and_no_rule_or_attack_sees_them():
    @fljax.attack
    def filling(updates):
        fljax.record("seen by the attack", jnp.abs(updates["out"]["kernel"]).max())
        return jax.tree.map(lambda rows: rows + 0.01, updates)

    @fljax.aggregator
    def watching(updates):
        fljax.record(
            "seen by the rule", jnp.abs(updates["out"]["kernel"]).max() + jnp.abs(updates["norm"]["scale"]).max()
        )
        return jax.tree.map(lambda rows: rows.mean(0), updates)

    made = fljax.federation(
        tiny.study(model=tiny.Normed, aggregator=watching, attack=filling), clients={"private": ["head", "norm"]}
    )
    first = made.init()
    state, found = made.round(first, only(made.plans(1, 1)))
    assert found["recorded/seen by the attack"] == found["recorded/seen by the rule"] == 0
    same = jax.tree.map(lambda a, b: bool((a == b).all()), made.params(first), made.params(state))
    assert [name for name, layer in same.items() if all(layer.values())] == ["norm", "out"]
    np.testing.assert_array_equal(*(jax.tree.leaves(made.buffers(own)) for own in (first, state)))
    changed = (state.clients["own_models"] != first.clients["own_models"]).any(axis=1)
    assert sorted(np.flatnonzero(changed)) == sorted(found["clients"]) and first.clients["own_models"].shape[1] == 100


@pytest.mark.parametrize("clients", [{"algorithm": "ditto"}, {"private": "head"}, {}])
def test_personal_accuracy_and_tuning_read_different_examples(clients):
    made, data = (
        fljax.federation(everyone(**clients, lr=0.002), eval={"personal": True}, partition="iid"),
        tiny.dataset(),
    )
    state, population = after(made, 1), Population.draw(made.settings, data)
    [stage] = made.chain[-1]

    def accuracy(client, half):
        table = next(iter(state.clients.values()), None)
        model = (
            state.model
            if table is None
            else stage.own.completed(state.model, table[client])
            if stage.own
            else table[client]
        )
        rows = np.array_split(population.held_out[client], 2)[half]
        return np.mean(made.task.forward(model)(made.task.stored(rows)).argmax(1) == data.y_train[rows])

    reported, tuned_by = (np.mean([accuracy(client, half) for client in population.honest]) for half in (0, 1))
    measured = made.evaluate(state)
    assert (measured["personal_accuracy"], measured["val_accuracy"]) == pytest.approx((reported, tuned_by))
    assert reported != tuned_by and "personal_asr" in measured


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": {"private": "haed"}}, "no layer 'haed'"),
        ({"clients": {"private": ["dense.0", "dense/1", "head"]}}, "every layer"),
        ({"clients": {"private": "head"}, "aggregator": "zeno"}, "zeno runs the global model"),
        ({"clients": {"algorithm": "ditto", "holdout": 0}}, "holdout above 0"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(fljax.InputError, match=message):
        fljax.federation(tiny.study(**changes))
