import numpy as np
import pytest

from fljax.engine import round as stages


@pytest.fixture
def rounds_trained(monkeypatch):
    """The number of each round that any cell's server takes."""
    defend, seen = stages.defend, []

    def counted(task, team, state, trained):
        seen.extend(np.asarray(trained.received.cast.round).tolist())
        return defend(task, team, state, trained)

    monkeypatch.setattr(stages, "defend", counted)
    return seen
