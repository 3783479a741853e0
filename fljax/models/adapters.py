"""NNX and Linen modules behind one functional interface."""

import collections
import inspect
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from fljax.errors import InputError

Tree = dict[str, Any]
Path = tuple[Any, ...]


class Adapter(Protocol):
    """A module as pure functions of (params, buffers)."""

    shapes: tuple[Tree, Tree]

    def init(self, key: jax.Array) -> tuple[Tree, Tree]: ...

    def apply(
        self, params: Tree, buffers: Tree, images: jax.Array, train: bool, mask: jax.Array | None, key: jax.Array | None
    ) -> tuple[Any, Tree]: ...


def adapt(create: Callable[[jax.Array], Any], example: jax.ShapeDtypeStruct) -> Adapter:
    """The adapter for the module that `create` makes from a key. Unless it holds constants, no weights are computed."""
    adapters: list[Adapter] = []

    def inspect_abstractly() -> None:
        module = create(jax.random.key(0))
        if not isinstance(module, nnx.Module | linen.Module):
            raise InputError(f"it must return a Flax NNX or Linen module, not {type(module).__name__}.")
        if isinstance(module, nnx.Module) and not _holds_constants(module):
            adapters.append(NnxAdapter(create, module))

    jax.eval_shape(inspect_abstractly)
    if adapters:
        return adapters[0]
    module = create(jax.random.key(0))
    return LinenAdapter(module, example) if isinstance(module, linen.Module) else NnxAdapter(create, module)


def _holds_constants(module: nnx.Module) -> bool:
    return any(
        _role(node) == "constant" for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable | jax.Array)
    )


def _role(leaf: Any) -> Literal["param", "buffer", "stream", "constant"]:
    if isinstance(leaf, nnx.RngState):
        return "stream"
    if isinstance(leaf, nnx.Variable) and _floating(leaf.get_value()):
        return "param" if isinstance(leaf, nnx.Param) else "buffer"
    return "constant"


def _value(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def _floating(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))


def _shapes(trees: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.float32), trees)


def _mode(train: bool) -> dict[str, bool]:
    """The names under which modules usually ask whether they are training."""
    return {"train": train, "training": train, "is_training": train, "deterministic": not train}


def _asked_for(module: Any, available: dict[str, Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(type(module).__call__).parameters)[2:]
    return {name: available[name] for name in parameters if name in available}


class NnxAdapter:
    """Params are `nnx.Param`s and buffers the other floating-point variables. Random streams restart from each key."""

    def __init__(self, create: Callable[[jax.Array], Any], module: nnx.Module) -> None:
        self._create = create
        self._graph, state = nnx.split(module)
        leaves: dict[str, dict[Path, Any]] = collections.defaultdict(dict)
        for path, leaf in nnx.to_flat_state(state):
            leaves[_role(leaf)][path] = _value(leaf)
        self._params, self._buffers = (
            {path: tuple(map(str, path)) for path in leaves[role]} for role in ("param", "buffer")
        )
        self._streams = {path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for path, leaf in leaves["stream"].items()}
        self._constants = leaves["constant"]
        self.shapes = _shapes(self._trees(leaves["param"] | leaves["buffer"]))

    @staticmethod
    def _values(module: nnx.Module) -> dict[Path, Any]:
        return {path: _value(leaf) for path, leaf in nnx.to_flat_state(nnx.state(module))}

    def _trees(self, values: dict[Path, Any]) -> tuple[Tree, Tree]:
        params, buffers = (
            unflatten_dict({name: values[path] for path, name in names.items()})
            for names in (self._params, self._buffers)
        )
        return params, buffers

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        return self._trees(self._values(self._create(key)))

    def _restore(self, params: Tree, buffers: Tree, key: jax.Array) -> Any:
        values = dict(self._constants)
        for names, tree in ((self._params, params), (self._buffers, buffers)):
            flat = flatten_dict(tree)
            values |= {path: jnp.asarray(flat[name]) for path, name in names.items()}
        for index, (path, like) in enumerate(self._streams.items()):
            if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
                values[path] = jax.random.split(jax.random.fold_in(key, index + 1), like.shape)
            else:
                values[path] = jnp.zeros(like.shape, like.dtype)
        return nnx.merge(self._graph, nnx.from_flat_state(values))

    def apply(
        self, params: Tree, buffers: Tree, images: jax.Array, train: bool, mask: jax.Array | None, key: jax.Array | None
    ) -> tuple[Any, Tree]:
        if train and key is None and self._streams:
            raise InputError("this model draws random numbers in training. Pass a key.")
        module = self._restore(params, buffers, jax.random.key(0) if key is None else key)
        module.train() if train else module.eval()
        if images.dtype != jnp.float32:
            for _, layer in nnx.iter_graph(module):
                if isinstance(layer, nnx.Module) and getattr(layer, "dtype", "absent") is None:
                    layer.dtype = images.dtype  # type: ignore[attr-defined]
        arguments = _asked_for(module, {**_mode(train), "mask": mask, "key": key, "rngs": None})
        # Newer releases of Flax hide Sequential's `rngs` in **kwargs.
        if key is not None and ("rngs" in arguments or type(module).__call__ is nnx.Sequential.__call__):
            arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        logits = module(images, **arguments)
        return logits, self._trees(self._values(module))[1] if train and self._buffers else buffers


class LinenAdapter:
    """Params are the `params` collection, and buffers the floating-point leaves of the others, by collection."""

    def __init__(self, module: linen.Module, example: jax.ShapeDtypeStruct) -> None:
        self._module, self._example = module, example
        self._variables = jax.jit(self._initial_variables)
        shapes = jax.eval_shape(self._variables, jax.random.key(0))
        self.shapes = _shapes(self._trees(shapes))
        constants = [path for path, leaf in flatten_dict(linen.meta.unbox(shapes)).items() if not _floating(leaf)]
        values = flatten_dict(self._variables(jax.random.key(0))) if constants else {}
        self._constants = {path: values[path] for path in constants}

    def _in_mode(self, train: bool, mask: jax.Array | None, key: jax.Array | None) -> tuple[Any, dict[str, Any]]:
        """The module with its mode fields set, and the arguments that its call asks for."""
        arguments = _asked_for(self._module, {**_mode(train), "mask": mask, "key": key})
        # Flax refuses a setting that is given both as a field and as an argument.
        fields = self._module.__dataclass_fields__.keys() - arguments.keys()
        settings: dict[str, Any] = {name: value for name, value in _mode(train).items() if name in fields}
        return self._module.clone(**settings), arguments

    def _initial_variables(self, key: jax.Array) -> Tree:
        weights, noise = jax.random.split(key)
        module, arguments = self._in_mode(True, jnp.ones(self._example.shape[:1], bool), noise)
        return module.init({"params": weights, "dropout": noise}, jnp.zeros(self._example.shape), **arguments)

    @staticmethod
    def _trees(variables: Tree) -> tuple[Tree, Tree]:
        flat = flatten_dict(linen.meta.unbox(variables))
        trees = unflatten_dict({path: leaf for path, leaf in flat.items() if _floating(leaf)})
        return trees.pop("params", {}), trees

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        return self._trees(self._variables(key))

    def apply(
        self, params: Tree, buffers: Tree, images: jax.Array, train: bool, mask: jax.Array | None, key: jax.Array | None
    ) -> tuple[Any, Tree]:
        params = jax.tree.map(lambda leaf: leaf.astype(images.dtype), params)
        variables = unflatten_dict(flatten_dict({"params": params, **buffers}) | self._constants)
        module, arguments = self._in_mode(train, mask, key)
        # Linen serves any stream that is not named here from `params`.
        rngs = {} if key is None else {"params": jax.random.fold_in(key, 0), "dropout": jax.random.fold_in(key, 1)}
        mutable = [collection for collection in variables if collection != "params"]
        logits, changed = module.apply(variables, images, rngs=rngs, mutable=mutable, **arguments)
        return logits, self._trees(changed)[1] if train else buffers
