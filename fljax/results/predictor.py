"""A cell's final model, for prediction."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.arrays import read_arrays
from fljax.data.forms import Pixels
from fljax.data.images.pixels import clean_images
from fljax.errors import Damaged, InputError
from fljax.models import Network, build_network
from fljax.results import store
from fljax.study.entries import Resolver
from fljax.study.plugins import load_plugin

BATCH = 256


class Predictor:
    """A trained model that takes images as a dataset holds them, and normalises them as in training.

    Args:
        network: The architecture.
        state: Its `params` and `buffers`.
        notes: The dataset's `class_names`, `image_shape`, `mean` and `std`.

    Attributes:
        params: The weights, as nested dictionaries.
        buffers: The batch-norm statistics, likewise.
        class_names: The name of each label.
        image_shape: Height, width and channels.
    """

    def __init__(self, network: Network, state: dict[str, Any], notes: dict[str, Any]) -> None:
        self.params, self.buffers = state["params"], state["buffers"]
        self.class_names: list[str] = notes["class_names"]
        self.image_shape = tuple(notes["image_shape"])
        pixels = Pixels(jnp.array(notes["mean"]), jnp.array(notes["std"]))

        def forward(params: Any, buffers: Any, images: jax.Array) -> jax.Array:
            return jax.nn.softmax(
                network.apply(params, buffers, pixels.normalise(pixels.decode(images)), train=False)[0]
            )

        self._forward = jax.jit(forward)

    def probabilities(self, images: Any) -> np.ndarray:
        """Each image's probability of each class.

        Args:
            images: A batch in any form that `fljax.Dataset` takes.
        """
        [images] = clean_images({"images": images})
        if images.shape[1:] != self.image_shape:
            raise InputError(f"the model takes images of shape {self.image_shape}, not {images.shape[1:]}.")
        parts = [images[start : start + BATCH] for start in range(0, len(images), BATCH)]
        return np.concatenate([self._forward(self.params, self.buffers, part) for part in parts])

    def predict(self, images: Any) -> np.ndarray:
        """Each image's label, an index into `class_names`.

        Args:
            images: A batch in any form that `fljax.Dataset` takes.
        """
        return self.probabilities(images).argmax(axis=-1)


def load_predictor(folder: store.CellFolder, settings: dict[str, Any], model: Any) -> Predictor:
    try:
        arrays, notes = read_arrays(folder.path / store.MODEL)
    except Damaged as error:
        raise InputError(f"cell {folder.id}: {error}. `fljax run` redoes the cell.") from None
    plugins = [load_plugin(Path(path)) for path in settings["plugins"] if model is None and Path(path).exists()]
    entry = Resolver(Path.cwd(), plugins).resolve("model", settings["model"] if model is None else model).configured
    network = build_network(
        entry.component,
        entry.options,
        input_shape=tuple(notes["image_shape"]),
        num_classes=len(notes["class_names"]),
        precision=settings["precision"],
    )

    def stored(path: Any, leaf: Any) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name not in arrays or arrays[name].shape != leaf.shape:
            raise InputError(
                f"cell {folder.id} was not trained with this model: it has no {name} of shape {leaf.shape}."
            )
        return jnp.asarray(arrays[name])

    params, buffers = network.shapes
    return Predictor(network, jax.tree.map_with_path(stored, {"params": params, "buffers": buffers}), notes)
