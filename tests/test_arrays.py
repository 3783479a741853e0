"""Arrays in a file: the bytes of format 1, and no second copy in memory."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fljax.arrays import read_arrays, write_arrays

STORED = sorted((Path(__file__).parent / "stored").glob("format_1/results/cells/*/*.safetensors"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_stored_file_is_written_again_to_the_byte_and_as_readable_as_any_other(path, tmp_path):
    write_arrays(tmp_path / "copy", *read_arrays(path))
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()
    (tmp_path / "other").touch()
    assert (tmp_path / "copy").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_write_that_is_cut_short_names_the_file_and_keeps_the_old_one(tmp_path):
    resource = pytest.importorskip("resource")
    write_arrays(tmp_path / "a", {"x": np.arange(3)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            write_arrays(tmp_path / "a", {"x": np.arange(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.filename == str(tmp_path / "a")
    assert os.listdir(tmp_path) == ["a"]
    assert read_arrays(tmp_path / "a")[0]["x"].tolist() == [0, 1, 2]


PEAK = """
import pathlib, re, sys, numpy
from fljax.arrays import read_arrays, write_arrays
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
before, path = peak(), pathlib.Path(sys.argv[1])
write_arrays(path, {"x": numpy.ones(25_000_000, "float32")})
read_arrays(path)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_writing_and_reading_hold_one_copy(tmp_path):
    assert 90e6 < int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "large"])) < 130e6
