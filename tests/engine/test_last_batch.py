"""A batch of two or three examples must not turn an honest client into an attacker under batch-norm."""

import numpy as np
import pytest
from flax import linen

import fljax
from fljax.engine.planning.timetable import batch_orders
from fljax.errors import InputError
from fljax.study.study import load_study
from tests import tiny


class Normalised(linen.Module):
    """Deep enough that statistics of three examples blow its gradient up."""

    @linen.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        for _ in range(10):
            x = linen.relu(linen.BatchNorm(use_running_average=not train)(linen.Dense(16)(x)))
        return linen.Dense(tiny.dataset().num_classes)(x)


def test_a_full_last_batch_goes_on_into_the_first_and_changes_no_other():
    short, full = (batch_orders(np.arange(10), 4, 2, np.random.default_rng(0), own) for own in (False, True))
    np.testing.assert_array_equal(full[[0, 1, 3, 4]], short[[0, 1, 3, 4]])
    assert full[2].tolist() == [*short[2, :2], *short[0, :2], 4, *short[2, -2:]]
    few = batch_orders(np.arange(3), 4, 1, np.random.default_rng(0), True)
    assert (sorted(few[0, :3]), few[0, 4]) == ([0, 1, 2], 3)


def test_only_models_with_batch_statistics_get_full_batches_and_new_names():
    def name(model, last_batch):
        return load_study(tiny.study(model=model, version=1, clients={"last_batch": last_batch})).cells[0].id

    assert name("mlp", "auto") == name("mlp", "short") != name("mlp", "full")
    assert name(Normalised, "auto") == name(Normalised, "full") != name(Normalised, "short")
    assert load_study("robustfl_bench").cells[0].settings.clients.last_batch == "short"


def test_two_spellings_of_one_cell_are_refused(tmp_path):
    with pytest.raises(InputError, match="Compare `full` and `short`"):
        fljax.run(tiny.study(matrix={"clients.last_batch": ["auto", "short"]}), tmp_path)


@pytest.mark.slow
def test_a_last_batch_of_three_leaves_an_update_its_length():
    size = len(tiny.Run(partition="iid").population.train[0])

    def longest(batch_size, last_batch="auto"):
        clients = {"batch_size": batch_size, "last_batch": last_batch, "lr": 0.001}
        return max(
            tiny.simulate(model=Normalised, partition="iid", clients=clients, rounds=1).history[0]["update_norm"]
        )

    assert longest(size - 3) < 2 * longest(size // 2 + 1)
    assert longest(size - 3, "short") > 5 * longest(size - 3)


def test_a_client_with_too_few_examples_for_batch_norm_sends_nothing(tmp_path):
    study = tiny.study(model=Normalised, partition={"alpha": 0.05}, clients={"per_round": 8}, rounds=1, version=1)
    with pytest.warns(UserWarning, match="fewer than 8 training examples, too few for the batch-norm"):
        results = fljax.run(study, tmp_path)
    sizes = results.data().class_mix(results.cells["cell"][0]).sum(axis=1)[results.clients["client"]]
    assert ((results.clients["update_norm"] == 0) == (sizes < 8)).all()
