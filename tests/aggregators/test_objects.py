"""Host rules that are classes."""

import os
import pickle

import numpy as np
import pytest

import fljax
from tests import tiny


@fljax.aggregator(host=True, flat=True, version=1)
class Remembering:
    """Server momentum, beside a history that grows by client and by round."""

    def __init__(self, beta=0.5):
        self.damp, self.velocity, self.last, self.history = lambda x: beta * x, 0, {}, []

    def __call__(self, updates, *, client_ids, num_samples):
        self.last |= dict(zip(client_ids.tolist(), updates, strict=True))
        self.history.append(np.average(updates, 0, num_samples))
        self.velocity = self.damp(self.velocity) + self.history[-1]
        fljax.record("calls", len(self.history))
        return self.velocity


@pytest.mark.slow
def test_each_cell_has_its_own_object_which_an_attackers_probes_leave_alone(tmp_path):
    study = tiny.study(
        rounds=12, matrix={"seed": [1, 2], "attack": ["none", {"name": "opt_ipm", "evals": 2, "delta": 0.5}]}
    )
    mine = fljax.run(study, tmp_path, aggregator={"name": Remembering, "beta": 0.3})
    assert mine.errors() == {} and (mine.clients["calls"] == mine.clients["round"]).all()
    clean = mine.cells.query("attack == 'none'")["loss"]
    same = fljax.run(
        study, tmp_path, attack="none", server={"optimizer": {"name": "fedavgm", "momentum": 0.3}, "lr": 1}
    )
    np.testing.assert_allclose(clean, same.cells["loss"].dropna(), rtol=1e-3)


def test_a_state_cannot_name_code_to_run():
    content = pickle.dumps(os.getcwd)
    state = np.frombuffer((len(content).to_bytes(8) + content).ljust(2**17, b"\0"), np.uint8)
    with pytest.raises(fljax.InputError, match="holds getcwd"):
        Remembering(np.ones((2, 3), np.float32), state=state)


def test_an_object_that_outgrows_its_state_says_so():
    @fljax.aggregator(host=True, flat=True)
    class Late:
        def __call__(self, updates, round):
            self.table = np.zeros(10**6 * (round > 50))
            return updates[0]

    with pytest.raises(fljax.InputError, match="has grown past"):
        Late(np.ones((2, 3), np.float32), round=51)


def test_a_class_must_run_on_the_host():
    with pytest.raises(fljax.InputError, match="needs host=True"):
        fljax.aggregator(type("Mine", (), {}))
