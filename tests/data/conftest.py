import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the user's data or cache, and none downloads unless it brings a server."""
    monkeypatch.setenv("FLJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FLJAX_OFFLINE", "1")
    monkeypatch.delenv("FLJAX_DATA_DIR", raising=False)
    monkeypatch.delenv("FLJAX_MIRROR", raising=False)


@pytest.fixture
def real_data():
    if not os.environ.get("FLJAX_TEST_DATA"):
        pytest.skip("FLJAX_TEST_DATA is not set")
    return Path(os.environ["FLJAX_TEST_DATA"])


@pytest.fixture
def debian():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    return folder
