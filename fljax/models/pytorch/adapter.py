"""A PyTorch module behind the interface of `adapters.py`, and its weights on their way in and out."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from fljax.errors import InputError
from fljax.models.adapters import Flag, Flags, Tree, Weights
from fljax.models.pytorch.graphs import Graph, as_array
from fljax.models.pytorch.layouts import Moved, channels_last, outputs_last

_KERNELS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_COUNTER = "num_batches_tracked"
"""Batch norm counts its batches, but reads the count only under `momentum=None`, which cannot be exported."""


def _tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


class TorchAdapter:
    """Tensors keep their names, and kernels have their outputs last, as in any other model.

    A parameter without `requires_grad` is frozen, and so is a buffer that training does not change.
    """

    has_dropout = False
    remedy = "Unless you mean that, use nn.Dropout and nn.BatchNorm2d, or pass `training=self.training`."

    def __init__(self, create: Callable[[jax.Array], Any], example: jax.ShapeDtypeStruct) -> None:
        self.candidates: list[Flag] = []
        self.flags: Flags = {}
        self._create, self._images = create, example.ndim == 4
        shape = np.take(example.shape, (0, 3, 1, 2)).tolist() if self._images else example.shape
        self._batch = torch.zeros(shape, dtype=torch.long if example.dtype == np.int32 else torch.float32)
        module = self._module(jax.random.key(0))
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            self._graphs = {train: Graph(copy.deepcopy(module).train(train), self._batch) for train in (False, True)}
        tensors, first = _tensors(module), dict[int, str]()
        self._tied = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
        """For each of a tensor's names, the one under which fljax keeps it."""
        self._saved = list(module.state_dict())
        kernels = (layer.weight for layer in module.modules() if isinstance(layer, _KERNELS))
        self._orders = {first[id(kernel)]: outputs_last(kernel.ndim) for kernel in kernels if id(kernel) in first}
        self._whole = {
            name: as_array(tensors[name]) for name in first.values() if not tensors[name].is_floating_point()
        }
        updated = {self._tied[name] for name in self._graphs[True].updated}
        for name in (name for name in updated & self._whole.keys() if not name.endswith(_COUNTER)):
            raise InputError(f"its forward changes {name}, a buffer of whole numbers. Make that a buffer of floats.")
        self._roles = {
            name: "params" if tensors[name].requires_grad else "buffers" if name in updated else "frozen"
            for name in first.values()
            if name not in self._whole
        }
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._weights(module))

    def _module(self, key: jax.Array) -> torch.nn.Module:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(int(jax.random.bits(key)))
            module = self._create(key).to("cpu", torch.float32).eval()
            if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                module(self._batch)
        return module

    def _trees(self, arrays: Mapping[str, np.ndarray]) -> Weights:
        flat: dict[str, dict[str, np.ndarray]] = {role: {} for role in Weights._fields}
        for name, role in self._roles.items():
            flat[role][name] = arrays[name].transpose(self._orders[name]) if name in self._orders else arrays[name]
        return Weights(*(unflatten_dict(own, sep=".") for own in flat.values()))

    def _weights(self, module: torch.nn.Module) -> Weights:
        return self._trees({name: as_array(tensor) for name, tensor in _tensors(module).items()})

    def driving(self, flags: Flags) -> "TorchAdapter":
        return self

    def init(self, key: jax.Array) -> Weights:
        return self._weights(self._module(key))

    def _by_name(self, weights: Weights) -> dict[str, Any]:
        flat: dict[str, Any] = self._whole | {
            name: x for tree in weights for name, x in flatten_dict(tree, sep=".").items()
        }
        moved = flat | {name: Moved(flat[name], order) for name, order in self._orders.items()}
        return {name: moved[kept] for name, kept in self._tied.items()}

    def apply(
        self,
        weights: Weights,
        inputs: jax.Array,
        train: bool,
        mask: jax.Array | None,
        key: jax.Array | None,
        dtype: DTypeLike = jnp.float32,
        observe: bool = False,
    ) -> tuple[jax.Array, Tree]:
        batch = Moved(inputs, channels_last(4)) if self._images else inputs
        key = jax.random.key(0) if key is None and not train else key
        logits, changed = self._graphs[train].run(self._by_name(weights), batch, mask, key, dtype)
        if not (train or observe):
            return logits, weights.buffers
        new = {self._tied[name]: value for name, value in changed.items()}
        buffers = {name: new.get(name, old) for name, old in flatten_dict(weights.buffers, sep=".").items()}
        return logits, unflatten_dict(buffers, sep=".")

    def state_dict(self, weights: Weights) -> dict[str, torch.Tensor]:
        found = self._by_name(jax.tree.map(np.asarray, weights))
        arrays = {
            name: x.array.transpose(np.argsort(x.order)) if isinstance(x, Moved) else x for name, x in found.items()
        }
        return {name: torch.from_numpy(arrays[name].copy()) for name in self._saved}

    def from_state_dict(self, given: Mapping[str, np.ndarray]) -> Weights:
        """The weights after `load_state_dict`. Frozen ones must be the model's own, which all cells share."""
        module = self._module(jax.random.key(0))
        before = self._weights(module).frozen
        # DataParallel puts `module.` before every name, and a safetensors file holds a tied tensor once.
        named = {
            name if name in self._tied else name.removeprefix("module."): torch.tensor(x) for name, x in given.items()
        }
        tied = {self._tied[name]: tensor for name, tensor in named.items() if name in self._tied}
        named |= {name: tied[self._tied[name]] for name in self._saved if self._tied.get(name) in tied}
        try:
            module.load_state_dict(named)
        except RuntimeError as error:
            raise InputError(f"holds another model. {' '.join(str(error).split())[:400]}") from None
        weights = self._weights(module)
        for name, array in flatten_dict(weights.frozen, sep=".").items():
            if not np.array_equal(array, flatten_dict(before, sep=".")[name]):
                raise InputError(f"has other values for {name}, which is frozen. Load it where the model is built.")
        return weights
