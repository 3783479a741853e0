"""Access to the reference vectors."""

import json
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parent / "vectors"


def arrays(value):
    """Lists of numbers as NumPy arrays (float32 or int32), at any depth of dicts and lists of dicts."""
    if isinstance(value, dict):
        return {key: arrays(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [arrays(item) for item in value]
    array = np.asarray(value)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


class Case:
    def __init__(self, case, tolerance):
        self.params = case["params"]
        self.inputs = arrays(case["inputs"])
        self.expected = arrays(case["expected"])
        self.tolerance = tolerance

    def check(self, got, want):
        np.testing.assert_allclose(got, want, **self.tolerance)


def cases(name):
    """A file's cases, for `pytest.mark.parametrize`."""
    file = json.loads((FOLDER / f"{name}.json").read_text())
    return [pytest.param(Case(case, file["tolerance"]), id=f"{name}-{i}") for i, case in enumerate(file["cases"])]
