import pytest

from tests import tiny


@pytest.fixture
def rounds_trained(monkeypatch):
    """The number of each round that any cell's server takes."""
    seen = []
    tiny.before_aggregating(monkeypatch, seen.extend)
    return seen
