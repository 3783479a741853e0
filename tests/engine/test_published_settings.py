"""The settings that other groups' experiments need."""

import numpy as np
import pytest

import fljax
from fljax.data.partitions import similarity
from fljax.engine.planning.population import Population
from fljax.study.study import load_study
from tests import tiny

EVERYTHING = {"server": {"root_size": 0, "anchor_size": 0}, "model": {"name": "mlp", "hidden": []}}


def test_the_honest_clients_can_hold_all_the_data_in_order():
    changes = {"partition": {"name": "similarity", "gamma": 0}, "attackers": {"count": 4, "data": "copied"}}
    population = tiny.Run(clients={"holdout": 0}, **changes, **EVERYTHING).population
    shares = [sorted(population.train[client]) for client in np.sort(population.honest)]
    assert shares == [list(range(label, 440, 4)) for label in range(4)]
    assert sorted(sorted(population.train[client]) for client in population.malicious) == shares
    assert not any(map(len, population.held_out))


def test_copies_fit_among_the_evaluation_splits(tmp_path):
    study = tiny.study(clients={"holdout": 0.5}, attackers={"count": 5, "data": "copied"}, **EVERYTHING)
    results = fljax.run(study, tmp_path)
    assert results.by_client(results.cells["cell"][0])["accuracy"].count() == 8


def test_a_warm_start_has_the_same_shares_and_so_has_not_seen_the_evaluation_splits():
    [cell] = load_study(tiny.study(attackers={"data": "copied"}, start_from={"rounds": 1})).cells
    own, before = (Population.draw(one.settings, tiny.dataset()) for one in (cell, cell.prefix))
    assert list(map(list, own.held_out)) == list(map(list, before.held_out))


def test_without_a_holdout_only_its_own_metrics_are_missing(tmp_path):
    [cell] = fljax.run(tiny.study(clients={"holdout": 0}, **EVERYTHING), tmp_path).cells.itertuples()
    assert (cell.status, cell.accuracy > 0.5) == ("done", True)
    assert np.isnan([cell.val_accuracy, cell.worst_client_accuracy]).all()


@pytest.mark.parametrize("steps", [1, 7, 29])
def test_every_client_and_the_root_run_take_the_given_steps(steps):
    run = tiny.Run(clients={"steps": steps}, aggregator="fedpareto", model=EVERYTHING["model"])
    assert len({len(own) for own in run.population.train}) > 4
    plan = run.planner.plan([1])
    assert plan.cohort.steps.tolist() == [[steps] * 6]
    assert (plan.timetables[0].job >= 0).sum() == 6 * steps


@pytest.mark.parametrize(("gamma", "own_class"), [(0, 1), (0.4, 0.64), (1, 0.1)])
def test_similarity_deals_a_share_at_random_and_sorts_the_rest(gamma, own_class):
    labels = np.arange(50_000) % 10
    shares = similarity(labels, num_clients=10, rng=np.random.default_rng(0), gamma=gamma)
    assert sorted(np.concatenate(shares)) == list(range(50_000))
    assert {len(share) for share in shares} == {5000}
    assert [np.mean(labels[own] == n) for n, own in enumerate(shares)] == pytest.approx([own_class] * 10, abs=0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": {"steps": 2, "epochs": 3}}, "Give one of them"),
        ({"clients": {"steps": 2, "algorithm": "client_momentum"}}, "takes one step a round"),
        ({"clients": {"holdout": 0}, "aggregator": "fedpareto"}, "Set clients.holdout above 0"),
        ({"clients": {"holdout": 0}, "tune": {"clients.lr": [0.1, 1]}}, "nothing to choose by"),
        ({"tune": {"clients.holdout": [0.1, 0.2]}}, "clients.holdout"),
        ({"aggregator": {"name": "median", "clients.holdout": 0}}, "clients.holdout"),
        ({"clients": {"total": 300}, "attackers": {"data": "copied"}}, "Add the 75 attackers"),
    ],
)
def test_what_cannot_be_is_refused(changes, message, tmp_path):
    with pytest.raises(fljax.InputError, match=message):
        fljax.run(tiny.study(**changes), tmp_path / "results")
    assert not (tmp_path / "results").exists()


def test_the_plus_is_stamped_on_half_of_one_class_and_tested_on_that_class():
    [cell] = load_study("published_rlr", {"dataset": "fashion_mnist_small", "aggregator": "fedavg"}).cells
    attack, data = cell.settings.attack.data, cell.source.dataset
    images, labels = attack.component(data.x_train / 255, data.y_train)
    changed = labels != data.y_train
    assert (set(data.y_train[changed]), set(np.asarray(labels[changed]))) == ({5}, {7})
    assert changed.sum() / np.sum(data.y_train == 5) == pytest.approx(0.5, abs=0.06)
    assert images[changed, 7, 3:8].min() == images[changed, 5:10, 5].min() == 1
    withheld, tested = attack.component.withheld(data, attack.options)
    assert (len(withheld), set(data.y_test[tested])) == (0, {5})
