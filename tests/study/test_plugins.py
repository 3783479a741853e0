"""A plugin and the user's own modules that it imports."""

import hashlib
import sys

import numpy as np
import pytest

import fljax
from fljax.study.plugins import load_plugin
from fljax.study.study import load_study
from tests import tiny

RULE = """import fljax
{top}
@fljax.aggregator(flat=True)
def {name}(updates):
    {inside}
    return updates[0] * scale
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def plugin(folder, top="", inside="", name="mine"):
    write(folder, {f"{name}.py": RULE.format(top=top, inside=inside, name=name)})
    return folder / f"{name}.py"


def names_and_scales(*paths):
    """Each plugin's cell, and what its rule makes of an update of 1."""
    cells = load_study(tiny.study(plugins=paths, matrix={"aggregator": [path.stem for path in paths]})).cells
    return [(cell.id, cell.settings.defence.rule(np.ones((2, 1))).update.item()) for cell in cells]


WAYS = {
    "from": ("from near import scale", "", "near.py", {}),
    "import": ("import near", "scale = near.scale", "near.py", {}),
    "in a function": ("", "from near import scale", "near.py", {}),
    "relative": ("from .near import scale", "", "near.py", {}),
    "by name": ("import importlib", "scale = importlib.import_module('near').scale", "near.py", {}),
    "indirect": ("from near import scale", "", "far.py", {"near.py": "from far import *"}),
    "package": ("import near", "scale = near.scale", "near/a.py", {"near/__init__.py": "from .a import scale"}),
    "dotted": ("", "import near.b.c; scale = near.b.c.scale", "near/b/c.py", {"near/__init__.py": ""}),
    "folder": (
        "",
        "from near.b import get; scale = get()",
        "near/a.py",
        {"near/b.py": "def get():\n from . import a\n return a.scale"},
    ),
    "sys.path": (
        "import sys; sys.path.insert(0, __file__[:-7] + 'lib'); from near import scale",
        "",
        "lib/near.py",
        {},
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_edited_module_is_run_again_and_changes_the_name(tmp_path, monkeypatch, way):
    monkeypatch.setattr(sys, "path", list(sys.path))
    top, inside, edited, others = WAYS[way]
    path, found = plugin(tmp_path, top, inside), []
    for scale in (2, 3, 2):
        write(tmp_path, {**others, edited: f"scale = {scale}"})
        found += names_and_scales(path)
    assert [scale for _, scale in found] == [2, 3, 2]
    assert found[0][0] == found[2][0] != found[1][0]
    assert load_plugin(path) is load_plugin(path)
    assert "near" not in sys.modules


def test_two_plugins_keep_their_own_neighbours(tmp_path):
    write(tmp_path, {"a/near.py": "scale = 2", "b/near.py": "scale = 3"})
    paths = [plugin(tmp_path / name, inside="from near import scale", name=name) for name in "ab"]
    assert [scale for _, scale in names_and_scales(*paths)] == [2, 3]


def test_a_name_does_not_depend_on_the_folder_or_on_line_endings(tmp_path):
    write(tmp_path, {"a/near.py": "scale = 2\n", "b/near.py": "scale = 2\r\n", "b/unused.py": ""})
    one, other = (names_and_scales(plugin(tmp_path / name, "from near import scale")) for name in "ab")
    assert one == other


def test_libraries_are_not_hashed_and_a_neighbour_hides_none_of_pythons(tmp_path):
    write(tmp_path, {"math.py": "1 / 0", "pandas/data.csv": ""})
    path = plugin(tmp_path, "import math, os.path, pandas, jax.numpy", "import absent")
    assert load_plugin(path).digest == hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_module_that_two_plugins_import_gives_its_components_once(tmp_path):
    plugin(tmp_path, "scale = 2", name="common")
    paths = [plugin(tmp_path, "import common; scale = 3", name=name) for name in "ab"]
    assert len(load_study({"plugins": paths, "matrix": {"aggregator": ["a", "b", "common"]}}).cells) == 3
    with pytest.raises(fljax.InputError, match="unknown aggregator 'common'"):
        load_study({"aggregator": "common"})


def test_an_import_that_the_name_cannot_follow_is_refused(tmp_path):
    write(tmp_path, {"near.py": "scale = 2"})
    with pytest.raises(ImportError, match="Import it at the top"):
        names_and_scales(plugin(tmp_path, inside="scale = __import__('raen'[::-1]).scale"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n1 / 0", r"mine.py, line 2 calls .*near.py, line 2: ZeroDiv"), ("", "cannot import name 'scale' from 'near'")],
)
def test_a_broken_neighbour_is_named(tmp_path, text, message):
    write(tmp_path, {"near.py": text})
    with pytest.raises(fljax.InputError, match=message):
        load_plugin(plugin(tmp_path, "from near import scale"))
