"""A user's own code gets the right result, or a refusal that names the cause."""

import jax
import numpy as np
import optax
import pytest

import fljax
from fljax import Aggregate, aggregators, attacks
from fljax.aggregators.base import Aggregator, PreAggregator
from fljax.attacks.base import Attack
from fljax.errors import InputError
from fljax.study.checks import check_study
from fljax.study.study import load_study
from tests import tiny


class Keeper:
    def __init__(self):
        self.value, self.calls, self.rng = 0, 0, np.random.default_rng(0)

    def momentum(self, updates):
        self.value = 0.5 * self.value + updates.mean(0)
        return self.value

    def last_round(self, updates):
        before, self.value = self.value, updates.mean(0)
        return (before + self.value) / 2

    def warm_up(self, updates):
        self.calls += 1
        return updates.mean(0) if self.calls < 50 else updates[0]

    def noisy(self, updates):
        return updates.mean(0) + self.rng.normal(size=updates.shape[1])

    def scratch(self, updates):
        self.value = updates.mean(0)
        return self.value


def checked(**changes):
    check_study(load_study(tiny.study(**changes)), load=True)


@pytest.mark.parametrize("host", [True, False], ids=["host", "traced"])
@pytest.mark.parametrize("method", ["momentum", "last_round", "warm_up", "noisy"])
def test_a_rule_that_remembers_on_an_object_is_refused(method, host):
    with pytest.raises(InputError, match=f"aggregator '{method}' changes an object of yours.*Take `state`"):
        checked(aggregator=Aggregator(getattr(Keeper(), method), flat=True, host=host))


def test_so_is_an_attack_or_a_pre_aggregator():
    keeper = Keeper()
    with pytest.raises(InputError, match="attack 'momentum' changes an object"):
        checked(attack=Attack(keeper.momentum, flat=True, host=True))
    step = PreAggregator(lambda updates: updates - keeper.momentum(updates), flat=True, host=True)
    with pytest.raises(InputError, match="pre-aggregator '<lambda>' changes an object"):
        checked(aggregator={"name": "median", "pre": [step]})


def test_scratch_space_and_a_log_are_no_memory():
    keeper, log = Keeper(), []

    def logged(updates):
        log.append(len(updates))
        return keeper.scratch(updates)

    run = tiny.simulate(aggregator=(rule := Aggregator(logged, flat=True, host=True)), rounds=1)
    checked(aggregator=rule)
    np.testing.assert_allclose(run.state.model, run.federation.first_model + run.sent[0].mean(0), atol=1e-6)


def test_a_stateful_method_inside_another_needs_its_state():
    def forgetful(updates):
        return aggregators.centered_clipping(updates, tau=0.1).update

    def copying(updates, *, malicious):
        return attacks.mimic(updates, malicious=malicious).updates

    def careful(updates, *, state):
        update, _, state = aggregators.centered_clipping(updates, state=state, tau=0.1)
        return Aggregate(update, state=state)

    with pytest.raises(InputError, match="'forgetful' calls aggregator 'centered_clipping' without its state"):
        checked(aggregator=forgetful)
    with pytest.raises(InputError, match="'copying' calls attack 'mimic' without its state"):
        checked(attack=copying)
    checked(attack=lambda updates: jax.tree.map(lambda leaf: -leaf, forgetful(updates)))
    mine = Aggregator(careful, flat=True, init=lambda updates: aggregators.centered_clipping.initial_state(updates))
    runs = [tiny.simulate(aggregator=rule) for rule in (mine, {"name": "centered_clipping", "tau": 0.1})]
    np.testing.assert_allclose(runs[0].state.model, runs[1].state.model, atol=1e-6)


def only_noise(lr):
    return optax.chain(optax.scale(0.0), optax.add_noise(0.01, 0.0, key=0), optax.sgd(lr))


@pytest.mark.parametrize("batch_size", [16, 512], ids=["several steps", "one step"])
def test_an_optimisers_noise_differs_by_client_round_and_seed_but_not_by_lanes(batch_size):
    def sent(**changes):
        clients = {"optimizer": only_noise, "batch_size": batch_size}
        return np.concatenate(tiny.simulate(clients=clients, partition="iid", rounds=2, **changes).sent)

    first = sent()
    rows = np.concatenate([first, sent(seed=2)])
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.3
    np.testing.assert_allclose(sent(lanes=3), first, atol=1e-6)


def test_only_a_random_optimisers_cells_have_new_names():
    hashed = [load_study(tiny.study(clients={"optimizer": own})).cells[0].hashed for own in (only_noise, optax.rmsprop)]
    assert ["noise" in own["clients"] for own in hashed] == [True, False]


@pytest.mark.parametrize("source", ["arrays", "npz"])
def test_images_with_client_ids_have_those_clients(source, tmp_path):
    arrays = tiny.arrays()
    arrays["client_ids"] = np.arange(len(arrays["y_train"])) % 7
    np.savez(tmp_path / "own.npz", **arrays)
    dataset = fljax.Dataset(**arrays) if source == "arrays" else str(tmp_path / "own.npz")
    own, dealt = (load_study({"dataset": dataset} | more).cells[0].settings for more in ({}, {"partition": "iid"}))
    assert (own.partition.component.name, own.clients.total, own.clients.per_round) == ("natural", 7, 7)
    assert dealt.clients.total == 20


def test_the_clients_table_holds_only_the_chosen_candidates(tmp_path):
    results = fljax.run(tiny.study(tune={"clients.lr": [1e-4, 0.05]}), tmp_path)
    assert set(results.clients["cell"]) == set(results.cells.query("chosen")["cell"])
    assert all(results.weights(cell) is not None for cell in results.cells["cell"])
