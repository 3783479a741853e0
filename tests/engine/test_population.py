import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fljax
from fljax.engine.planning.population import Population, share_of_rounds_over
from fljax.engine.planning.timetable import Capacity, batch_orders
from fljax.study.study import load_study
from tests import tiny


def settings(**changes):
    return load_study(tiny.study(**changes)).cells[0].settings


@given(st.integers(0, 2**40), st.sampled_from([0.003, 0.3, 100.0]))
def test_every_example_has_one_use_and_every_client_has_both_splits(seed, alpha):
    drawn = Population.draw(settings(seed=seed, partition={"alpha": alpha}), tiny.dataset())
    assert sorted(np.concatenate([drawn.anchor, drawn.root, *drawn.train, *drawn.held_out])) == list(range(440))
    assert (len(drawn.anchor), len(drawn.root)) == (40, 24)
    for train, held_out in zip(drawn.train, drawn.held_out, strict=True):
        assert min(len(train), len(held_out)) >= 1
        assert abs(len(held_out) - 0.2 * (len(train) + len(held_out))) < 1


def test_the_servers_sets_are_the_same_for_every_seed_and_the_partition_is_not():
    first, second = (Population.draw(settings(seed=seed), tiny.dataset()) for seed in (1, 2))
    assert list(first.anchor) == list(second.anchor)
    assert list(first.train[0]) != list(second.train[0])


def test_the_servers_sets_empty_no_natural_client():
    owners = np.minimum(np.arange(440) // 2, 99)
    data = fljax.Dataset(**tiny.arrays(), client_ids=owners)
    drawn = Population.draw(settings(dataset=data, partition="natural", clients={"total": 100}), data)
    for client, own in enumerate(zip(drawn.train, drawn.held_out, strict=True)):
        assert set(owners[np.concatenate(own)]) == {client}


@pytest.mark.parametrize(("fraction", "total", "want"), [(0.29, 100, 29), (0.57, 100, 57), (0.25, 10, 2), (0.3, 10, 3)])
def test_attackers_are_counted_in_decimal(fraction, total, want):
    own = settings(attackers={"fraction": fraction}, clients={"total": total, "per_round": total})
    assert own.num_malicious == own.f == want


@pytest.mark.parametrize(("sampling", "share"), [("fixed", 0), ("random", 0.5)])
def test_rounds_with_more_than_f_attackers(sampling, share):
    own = settings(clients={"total": 20, "per_round": 10}, attackers={"sampling": sampling})
    drawn = Population.draw(own, tiny.dataset())
    cohorts = np.array([drawn.sample(own, round) for round in range(1, 1001)])
    malicious = np.isin(cohorts, drawn.malicious)
    assert all(len(set(cohort)) == 10 for cohort in cohorts)
    assert share_of_rounds_over(own, 2) == pytest.approx(share)
    assert np.mean(malicious.sum(axis=1) > 2) == pytest.approx(share, abs=0.05)
    assert np.ptp(malicious.mean(axis=0)) < 0.08, "a row's position must not betray an attacker"
    assert sampling == "random" or set(malicious.sum(axis=1)) == {2}


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20), st.integers(1, 6))
def test_packed_jobs_never_overlap_and_end_soon(lengths, lanes):
    slots = [
        (lane, start + k)
        for n, (lane, start) in zip(
            lengths, list(zip(*Capacity.of(lengths, 1, 1, lanes).pack(lengths)[:2], strict=True)), strict=True
        )
        for k in range(n)
    ]
    assert len(set(slots)) == len(slots)
    assert max(step for _, step in slots) < sum(lengths) / lanes + max(lengths)


def test_a_short_batch_repeats_its_own_examples():
    last = batch_orders(np.arange(11), 8, 1, np.random.default_rng(0))[-1]
    assert last[-3] == 3
    assert list(last[:8]) == list(np.resize(last[:3], 8))


@pytest.mark.parametrize(("epochs", "steps"), [(0.01, 1), (0.28, 7), (0.3, 8), (1, 25), (1.5, 38)])
def test_a_part_of_an_epoch_is_the_first_batches_of_whole_ones(epochs, steps):
    part, whole = (batch_orders(np.arange(99), 4, own, np.random.default_rng(0)) for own in (epochs, 2))
    np.testing.assert_array_equal(part, whole[:steps])


def test_a_part_of_an_epoch_is_planned_and_a_whole_one_has_one_name():
    run = tiny.Run(clients={"epochs": 0.5}, aggregator="fedpareto")
    cast = run.planner.plan([1]).cohort
    assert cast.steps[0].tolist() == [*np.ceil(np.ceil(cast.num_samples[0] / 16) / 2), 1]
    assert len({load_study({"clients": {"epochs": epochs}}).cells[0].key for epochs in (2, 2.0, "2")}) == 1
