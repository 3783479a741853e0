"""An edit to a plugin, or to a file that it reads, never gives an old result or model for the new."""

import numpy as np
import pytest
from flax import linen
from safetensors.numpy import save_file

import fljax
from fljax.study.plugins import load_plugin
from tests import tiny
from tests.study.test_plugins import names_and_scales, plugin

HERE = "import pathlib, numpy, safetensors.numpy; here = pathlib.Path(__file__).parent\n"
READERS = {
    "k.txt": ("float((here / 'k.txt').read_text())", lambda path, k: path.write_text(str(k))),
    "k.npy": ("numpy.load(here / 'k.npy')", np.save),
    "k.safetensors": (
        "safetensors.numpy.load_file(here / 'k.safetensors')['k']",
        lambda path, k: save_file({"k": np.array([k])}, path),
    ),
}
MODEL = """
import fljax
from flax import linen

@fljax.model
def net(num_classes):
    return linen.Sequential([lambda x: linen.relu(x.reshape(len(x), -1)), linen.Dense(num_classes)])
"""


@pytest.mark.parametrize("name", READERS)
def test_a_file_read_on_import_counts_in_the_name(name, tmp_path):
    reading, write = READERS[name]
    path, seen = plugin(tmp_path, f"{HERE}scale = {reading}"), []
    for k in (2.0, 3.0, 2.0):
        write(tmp_path / name, k)
        seen += names_and_scales(path)
    assert [scale for _, scale in seen] == [2, 3, 2]
    assert seen[0][0] == seen[2][0] != seen[1][0]


def test_logs_libraries_and_datasets_are_no_inputs(tmp_path):
    np.savez(tmp_path / "d.npz", **tiny.arrays())
    top = f"""{HERE}import jax.numpy, colorsys
scale = jax.numpy.ones(()) + 1
with open(here / 'log', 'a') as log: log.write('.')
(here / 'log').read_text()
@fljax.dataset
def own():
    return fljax.Dataset(**numpy.load(here / 'd.npz'))
"""
    loaded = load_plugin(plugin(tmp_path, top))
    assert len(fljax.data.load_dataset("own", plugins=loaded.components[:1]).y_test) == 80
    assert loaded.reads.files == {}


def test_a_file_read_in_a_function_stops_the_reuse_of_its_cells(tmp_path):
    file, path = tmp_path / "k.txt", plugin(tmp_path, HERE, f"scale = {READERS['k.txt'][0]}")
    study = tiny.study(plugins=[path], aggregator="mine", rounds=1)
    file.write_text("no number")
    assert list(fljax.run(study, tmp_path / "out").cells["status"]) == ["failed"]
    file.write_text("1")
    first = fljax.run(study, tmp_path / "out").cells["loss"][0]
    file.write_text("-1")
    with pytest.raises(fljax.InputError, match=r"k\.txt has changed"):
        fljax.run(study, tmp_path / "out")
    assert fljax.run(study, tmp_path / "other").cells["loss"][0] > first
    file.write_text("1")
    assert fljax.run(study, tmp_path / "out").cells["loss"][0] == first


def test_a_stored_model_is_refused_once_its_plugin_is_edited_or_gone(tmp_path):
    (path := tmp_path / "mine.py").write_text(MODEL)
    results = fljax.run(tiny.study(plugins=[path], model="net", rounds=1), tmp_path / "out")
    [cell], [net], images = results.cells["cell"], load_plugin(path).components, tiny.dataset().x_test
    expected = results.model(cell).probabilities(images)
    for change in (lambda: path.write_text(MODEL.replace("relu", "tanh")), path.unlink):
        change()
        with pytest.raises(fljax.InputError, match=r"mine\.py.*edited or moved"):
            results.model(cell)
    np.testing.assert_array_equal(results.model(cell, net).probabilities(images), expected)


def test_a_stored_model_is_refused_once_a_live_one_is_defined_anew(tmp_path):
    def define(activation):
        @fljax.model
        def redefined(num_classes):
            return linen.Sequential([lambda x: activation(x.reshape(len(x), -1)), linen.Dense(num_classes)])

        return redefined

    with pytest.warns(UserWarning, match="unless given a version"):
        results = fljax.run(tiny.study(model=define(linen.relu), rounds=1), tmp_path)
    [cell] = results.cells["cell"]
    assert results.model(cell).predict(tiny.dataset().x_test).shape == (80,)
    define(linen.tanh)
    with pytest.raises(fljax.InputError, match="now called 'redefined'"):
        results.model(cell)
