"""A cell's final model, for prediction."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.arrays import read_arrays
from fljax.data.forms import Form
from fljax.data.loading import stored_info
from fljax.engine.objectives import objective
from fljax.engine.task import chunk_size
from fljax.errors import Damaged, InputError
from fljax.models import Network
from fljax.models.adapters import Weights
from fljax.results import plugin_files, store
from fljax.study.datasets import network_for
from fljax.study.entries import Entry, Resolver
from fljax.study.plugins import load_plugin
from fljax.tree import PyTree


class Predictor:
    """A trained model that takes examples as its dataset's file holds them, and encodes them as in training.

    Args:
        network: The architecture.
        state: Its `params` and `buffers`.
        notes: What the dataset's `notes()` gave.

    Attributes:
        params: The trained weights, as nested dictionaries.
        buffers: The batch-norm statistics, likewise.
        class_names: The name of each label, or each token of a next-token model.
        input_shape: The shape of an encoded example.
    """

    def __init__(self, network: Network, state: dict[str, Any], notes: dict[str, Any]) -> None:
        self.params, self.buffers = state["params"], state["buffers"]
        self.class_names: list[str] = notes["class_names"]
        info = stored_info(notes)
        self._form = info.blank_form
        self.input_shape, self._target = info.input_shape, getattr(self._form, "target", None)
        goal = objective(info.num_classes, info.next_token)
        self._frozen = jax.device_put(network.frozen())
        self._chunk = goal.chunk(chunk_size(jax.default_backend()), info.input_shape)

        def forward(params: PyTree, buffers: PyTree, frozen: PyTree, form: Form, stored: jax.Array) -> jax.Array:
            inputs = form.decode(stored)
            embedded = network.embed(frozen, form.normalise(inputs))
            logits = network.apply(params, buffers, embedded, train=False, frozen=frozen)[0]
            return logits if info.regression else jax.nn.softmax(goal.answers(logits, inputs))

        self._forward, self._network = jax.jit(forward), network

    def probabilities(self, images: Any) -> np.ndarray:
        """Each example's probability of each class, or each text's of the token that comes next.

        Args:
            images: A batch of any kind: images in any form that `fljax.Dataset` takes, a table's rows as a DataFrame or
                as dictionaries, or strings.
        """
        if self._target:
            raise InputError("this model predicts an amount, and has no probabilities. Call `predict`.")
        return self._outputs(images)

    def _outputs(self, images: Any) -> np.ndarray:
        stored = self._form.encode(images)
        parts = [stored[start : start + self._chunk] for start in range(0, len(stored), self._chunk)]
        outputs = [self._forward(self.params, self.buffers, self._frozen, self._form, part) for part in parts]
        return np.concatenate([np.zeros((0, len(self.class_names)), np.float32), *outputs])

    def predict(self, images: Any) -> np.ndarray:
        """Each example's label, an index into `class_names`; in regression, its amount.

        Args:
            images: A batch of any kind, as for `probabilities`.
        """
        if self._target:
            return self._target.mean + self._target.deviation * self._outputs(images)[:, 0].astype(float)
        return self.probabilities(images).argmax(axis=-1)

    def inputs(self, images: Any) -> np.ndarray:
        """Examples as the model itself takes them: normalised, and with channels first for a PyTorch module.

        Args:
            images: A batch of any kind, as for `probabilities`.
        """
        inputs = np.array(self._form.normalise(self._form.decode(jnp.asarray(self._form.encode(images)))))
        return np.moveaxis(inputs, -1, 1).copy() if self._network.pytorch and inputs.ndim == 4 else inputs

    def state_dict(self) -> dict[str, Any]:
        """The weights of a PyTorch model, for its `load_state_dict`."""
        if not self._network.pytorch:
            raise InputError(
                "this is no PyTorch model, so it has no state dict. Its weights are `params` and `buffers`."
            )
        return self._network.pytorch.state_dict(Weights(self.params, self.buffers, self._frozen.get("head", {})))


def _stored_model(folder: store.CellFolder, config: store.Document) -> Entry:
    """The model that the cell names, if its code is still what was trained."""
    settings, hashed = config["settings"], config["hashed"]["model"]
    trained = config.get(store.MODEL_CODE) or hashed.get("source") or hashed.get("fingerprint")
    advice = "Restore it, or pass the model that was trained, as in `results.model(cell, MyModel)`."
    plugins = []
    if "source" in hashed:
        present = (load_plugin(Path(path)) for path in settings["plugins"] if Path(path).exists())
        plugins = [plugin for plugin in present if plugin.digest == trained]
        if not plugins:
            raise InputError(
                f"cell {folder.id} was trained with '{hashed['name']}' of {' or '.join(settings['plugins'])}. "
                f"That plugin, or a file that it imports or reads, has since been edited or moved. {advice}"
            )
        plugin_files.require_unchanged(folder.path.parents[1], plugins)
    entry = Resolver(Path.cwd(), plugins).resolve("model", settings["model"])
    if entry.code != trained or (not trained and hashed.keys() & {"unversioned", "opaque"}):
        raise InputError(
            f"cell {folder.id} was not trained with the model that is now called '{entry.name}', as far as fljax can "
            f"tell from its code. {advice}"
        )
    return entry


def load_predictor(folder: store.CellFolder, config: store.Document, model: Any) -> Predictor:
    try:
        arrays, notes = read_arrays(folder.path / store.MODEL)
    except Damaged as error:
        raise InputError(f"cell {folder.id}: {error}. `fljax run` redoes the cell.") from None
    settings = config["settings"]
    if settings["clients"].get("private"):
        raise InputError(f"cell {folder.id} has no whole model, since each client keeps layers of its own.")
    entry = _stored_model(folder, config) if model is None else Resolver(Path.cwd()).resolve("model", model)
    network = network_for(stored_info(notes), entry, settings["precision"])
    trained_from = config["hashed"]["model"].get("weights")
    if trained_from != network.weights_digest:
        raise InputError(f"cell {folder.id} was not trained with this model: the pretrained weights differ.")

    def stored(path: Any, leaf: Any) -> jax.Array:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name not in arrays or arrays[name].shape != leaf.shape:
            raise InputError(
                f"cell {folder.id} was not trained with this model: it has no {name} of shape {leaf.shape}."
            )
        return jnp.asarray(arrays[name])

    params, buffers = network.shapes
    return Predictor(network, jax.tree.map_with_path(stored, {"params": params, "buffers": buffers}), notes)
