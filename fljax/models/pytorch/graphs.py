"""A module's operations in one mode, from `torch.export`, and how JAX runs them."""

import inspect
import pickle
import random
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from jax.typing import DTypeLike
from torch.export.graph_signature import OutputKind

from fljax.errors import InputError, brief
from fljax.models.pytorch.layouts import plain
from fljax.models.pytorch.operations import OPERATIONS
from fljax.tensors import from_tensor

_STORAGE = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "cudnn_enable", "cudnn_enabled"}
"""Arguments that change no value."""
_REWRITE = "Leave it out, or write the model in Flax."


def as_array(tensor: torch.Tensor) -> np.ndarray:
    array = from_tensor(tensor)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _name(node: torch.fx.Node) -> str:
    return getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]


def _refusal(node: torch.fx.Node, what: str) -> InputError:
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    where = f" in `{path}` ({kind.rpartition('.')[2]})" if path else ""
    return InputError(f"fljax cannot run PyTorch's operation {what}{where}. {_REWRITE}")


def _require_traceable(module: torch.nn.Module, inputs: torch.Tensor) -> None:
    """Run it, and refuse what `torch.export` would drop without a word."""
    before, outputs = pickle.dumps((random.getstate(), np.random.get_state())), module(inputs.clone())
    if before != pickle.dumps((random.getstate(), np.random.get_state())):
        raise InputError("its forward draws random numbers outside PyTorch, which would be drawn only once.")
    if not isinstance(outputs, torch.Tensor):
        raise InputError(f"it must return one tensor of logits, but returns a {type(outputs).__name__}.")
    seen, left = set(), [outputs.grad_fn]
    while left:
        if (step := left.pop()) is not None and step not in seen:
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                raise InputError(f"fljax cannot run {type(step).__name__}, a gradient written by hand. {_REWRITE}")
            seen.add(step)
            left += [earlier for earlier, _ in step.next_functions]


def _values(argument: object) -> set[object]:
    return set(argument) if isinstance(argument, list | tuple) else {argument}


def _arguments(node: torch.fx.Node) -> tuple[Any, dict[str, Any]]:
    """The node's first argument, and by name those that its operation takes. Any other must be at its default."""
    name = _name(node)
    if name not in OPERATIONS:
        raise _refusal(node, f"`{name}`")
    first, *declared = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in declared}
    given = defaults | dict(zip(defaults, node.args[1:], strict=False)) | dict(node.kwargs)
    taken = inspect.signature(OPERATIONS[name]).parameters
    for key in given.keys() - taken.keys() - _STORAGE:
        if _values(given[key]) != _values(defaults[key]):
            raise _refusal(node, f"`{name}` with {key}={given[key]}")
    if isinstance(dtype := given.get("dtype"), torch.dtype):
        given["dtype"] = as_array(torch.zeros(0, dtype=dtype)).dtype
    return node.args[0] if node.args else node.kwargs[first.name], {k: v for k, v in given.items() if k in taken}


class Graph:
    """What a module does in training or in evaluation, for batches of any size. Making one runs the module.

    Attributes:
        constants: The tensors that are neither parameters nor buffers, by their names.
        updated: The names of the buffers that it changes.
    """

    def __init__(self, module: torch.nn.Module, inputs: torch.Tensor) -> None:
        _require_traceable(module, inputs)
        try:
            program = torch.export.export(module, (inputs,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        except Exception as error:  # guards the user's module
            raise InputError(
                f"torch.export cannot list its operations ({brief(error)}). Its forward must take batches of any size, "
                "and must not branch on the values of tensors."
            ) from None
        for node in (node for node in program.graph.nodes if node.op == "call_function"):
            if _name(node) == "wrap_with_set_grad_enabled":
                raise InputError("its forward uses torch.no_grad. Use `.detach()`, or set `requires_grad = False`.")
            if _name(node) in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
                raise _refusal(node, f"`{_name(node)}`")  # before PyTorch takes minutes to unroll it
        table = torch.export.default_decompositions()
        for known in [op for op in table.keys() if op.overloadpacket.__name__ in OPERATIONS]:  # noqa: SIM118
            table.pop(known)
        program = program.run_decompositions(table)
        self._nodes = [node for node in program.graph.nodes if not str(node.target).startswith("aten._assert")]
        self._calls = {node: _arguments(node) for node in self._nodes if hasattr(node.target, "_schema")}
        self._inputs = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        self._outputs = program.graph_signature.output_specs
        self.constants = {name: as_array(tensor) for name, tensor in program.constants.items()}
        self.updated = {spec.target for spec in self._outputs if spec.kind == OutputKind.BUFFER_MUTATION}
        for spec in (spec for spec in self._outputs if spec.kind.name == "PARAMETER_MUTATION"):
            raise InputError(f"its forward changes the parameter {spec.target}, which only the optimiser may do.")

    def _cancels_bias(self, node: torch.fx.Node) -> bool:
        """Batch norm takes a convolution's bias out again. Its gradient is 0, which spares a slow sum."""
        users = (user for user in node.users if user in self._calls)
        normalised = ("batch_norm" in _name(user) and self._calls[user][1].get("training") for user in users)
        return _name(node).startswith("conv") and len(node.users) == 1 and any(normalised)

    def run(
        self,
        tensors: Mapping[str, Any],
        inputs: Any,
        real: jax.Array | None,
        key: jax.Array | None,
        precision: DTypeLike,
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The output, and the `updated` buffers. `tensors` has the parameters and buffers by their names."""
        tensors, values = {**self.constants, **tensors}, dict[torch.fx.Node, Any]()
        for number, node in enumerate(self._nodes):
            if node.op == "placeholder":
                values[node] = inputs if (name := self._inputs[node.name]) is None else tensors[name]
            elif node in self._calls:
                operation = OPERATIONS[_name(node)]
                first, given = torch.fx.node.map_arg(self._calls[node], values.__getitem__)
                asked = inspect.signature(operation).parameters
                context = {name: x for name, x in {"real": real, "precision": precision}.items() if name in asked}
                context |= {"key": None if key is None else jax.random.fold_in(key, number)} if "key" in asked else {}
                if self._cancels_bias(node):
                    given = {**given, "bias": jax.lax.stop_gradient(given["bias"])}
                values[node] = operation(first, **given, **context)
            elif node.op == "call_function":  # Python's own, on sizes and tuples
                values[node] = node.target(*torch.fx.node.map_arg(node.args, values.__getitem__))  # type: ignore[operator]
        results = [plain(values[node]) for node in self._nodes[-1].args[0]]  # type: ignore[union-attr]
        by_name = {spec.target: result for spec, result in zip(self._outputs, results, strict=True)}
        return results[-1], {name: by_name[name] for name in self.updated}
