"""The real library, on builders that make their own examples and so download nothing."""

import numpy as np
import pytest

from fljax.data import load_dataset
from fljax.errors import InputError
from tests.data.support import noise, noted

pytestmark = pytest.mark.slow

X = noise(12, 8, 6, 3)


@pytest.fixture(scope="module")
def tfds():
    tfds = pytest.importorskip("tensorflow_datasets")

    class FljaxToy(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("plain", "hidden", "text"))

        def _info(self):
            picture = tfds.features.Text() if self.builder_config.name == "text" else tfds.features.Image()
            features = {"picture": picture, "kind": tfds.features.ClassLabel(names=["z", "y", "x"])}
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("picture", "kind"),
                disable_shuffling=True,
            )

        def _split_generators(self, dl_manager):
            train, rest = self._generate_examples(range(9)), self._generate_examples(range(9, 12))
            if self.builder_config.name == "plain":
                return {"train": train, "test": rest}
            return {"train": train, "validation": rest, "test": [(0, {"picture": X[0], "kind": -1})]}

        def _generate_examples(self, numbers):
            return [(n, {"picture": X[n], "kind": n % 3}) for n in numbers]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield tfds


def assert_toy(data):
    np.testing.assert_array_equal(np.concatenate([data.x_train, data.x_test]), X)
    assert [*data.y_train, *data.y_test] == [0, 1, 2] * 4 and data.class_names == ("z", "y", "x")


def test_a_dataset_is_prepared_and_then_loads_offline(tfds, tmp_path, monkeypatch, capsys):
    with pytest.raises(InputError, match="FLJAX_OFFLINE"):
        load_dataset("tfds:fljax_toy", root=tmp_path)
    with monkeypatch.context() as patch:
        patch.delenv("FLJAX_OFFLINE")
        assert_toy(load_dataset("tfds:fljax_toy", root=tmp_path))
    assert not capsys.readouterr().out
    data, notes = noted(load_dataset, "tfds:fljax_toy/plain:1.0.0", root=tmp_path, image_size=4)
    assert data.input_shape == (4, 4, 3) and "resized" in notes


def test_array_records_with_hidden_test_labels(tfds, tmp_path):
    builder = tfds.builder("fljax_toy/hidden", data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    data, notes = noted(load_dataset, "tfds:fljax_toy/hidden", root=tmp_path)
    assert_toy(data)
    assert "'validation' serves as one" in notes


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("fljax_toi", "Did you mean 'fljax_toy'"),
        ("fljax_toy/text", "no image classification"),
        ("fljax_toy/no", "plain"),
    ],
)
def test_unusable_names_are_explained(name, cause, tfds, tmp_path):
    with pytest.raises(InputError, match=cause):
        load_dataset(f"tfds:{name}", root=tmp_path)
