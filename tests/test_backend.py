"""Setting JAX up on different machines."""

import os
import platform
import subprocess
import sys

import jax
import pytest

from fljax import backend, malloc
from tests import tiny


@pytest.mark.parametrize("accelerator", [None, "jax_plugins", "libtpu", "nvidia-smi"])
def test_malloc_is_left_alone_on_a_machine_with_an_accelerator(monkeypatch, accelerator):
    tuned = []
    monkeypatch.setattr(malloc, "keep_freed_memory", tuned.append)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name == accelerator)
    monkeypatch.setattr(backend, "_has_nvidia_gpu", lambda: accelerator == "nvidia-smi")
    backend.start_jax()
    assert bool(tuned) == (accelerator is None)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_command_line_trains_in_one_heap(tmp_path):
    program = """
import atexit, ctypes, fljax.backend, fljax.cli, fljax.malloc
start = fljax.backend.start_jax
fljax.backend.start_jax = lambda: (fljax.malloc.keep_freed_memory(cores=2), start())  # whatever this machine has
atexit.register(ctypes.CDLL(None).malloc_stats)
fljax.cli.main()
"""
    command = [sys.executable, "-c", program, "run", tiny.study_file(tmp_path), "--out", tmp_path / "out"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    assert subprocess.run(command, env=variables, capture_output=True, check=True).stderr.count(b"Arena ") == 1


@pytest.mark.slow
def test_a_truncated_program_is_compiled_again_without_a_warning(tmp_path):
    def errors():
        program = "import jax, fljax.backend; fljax.backend.start_jax(); jax.jit(lambda x: x * 3)(1.0)"
        variables = os.environ | {"FLJAX_CACHE_DIR": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, check=True).stderr

    errors()
    [entry] = tmp_path.glob("compiled/*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:50])
    assert b"Warning" not in errors()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_programs_are_forgotten_only_when_mappings_run_short(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for most, want in [(10**9, []), (1, [True])]:
        monkeypatch.setattr(backend, "MOST_MAPPINGS", most)
        backend.make_room_for_programs()
        assert cleared == want
