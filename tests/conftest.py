import os
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from fljax import backend, cli
from fljax.errors import InputError

# Compiling is most of the suite's time, and many tests compile the same small programs.
CACHE = Path(os.environ.setdefault("FLJAX_CACHE_DIR", str(Path(tempfile.gettempdir()) / "fljax-test-cache")))
jax.config.update("jax_compilation_cache_dir", str(CACHE / "compiled"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 2)
os.environ["FLJAX_OFFLINE"] = "1"

# Unoptimised, XLA compiles in less than half the time. `make test-optimised` runs the tests that depend on its work.
if not os.environ.get("TEST_OPTIMISED"):
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for the commands that tests start
    older = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))  # an unknown flag aborts
    os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1{older}"

settings.register_profile("quick", max_examples=15, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run one test in N, and those marked optimised")


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of a test's name. An archive's hold the time, so two workers could collect different names."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_modifyitems(config, items):
    """A call form is plumbing that all of a method's cases share, so the further forms take one case of each method."""
    seen = set()

    def repeats(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        if not item.get_closest_marker("further_form") or "case" not in params:
            return False
        key = item.nodeid.partition("[")[0], *(str(value) for name, value in params.items() if name != "case")
        return key in seen or seen.add(key)

    def sampled(item):
        return (
            item.get_closest_marker("optimised") or zlib.crc32(item.nodeid.encode()) % config.getoption("sample") == 0
        )

    items[:] = [item for item in items if not repeats(item) and sampled(item)]
    items.sort(key=lambda item: not item.get_closest_marker("longest"))


@pytest.fixture(autouse=True)
def room_for_programs():
    """One process takes hundreds of tests. Only a slow one can have compiled much."""
    began = time.monotonic()
    yield
    if time.monotonic() - began > 0.5:
        backend.make_room_for_programs()


@pytest.fixture
def fljax_cli(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit status and both streams."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["fljax", *map(str, arguments)])
        with warnings.catch_warnings(action="default"), pytest.raises(SystemExit) as stop:
            cli.main()
        return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def published(monkeypatch):
    """Brings a model from the hub into its cache, and skips the test where that cannot be done."""
    from fljax.models import MODELS, preprocessing  # after JAX is configured above

    def fetched(name):
        monkeypatch.delenv("FLJAX_OFFLINE", raising=False)
        try:
            preprocessing(MODELS.find("pretrained"), {"source": name})
        except InputError as error:
            if "is no folder here" not in str(error):
                raise
            pytest.skip(str(error))
        return name

    return fetched
