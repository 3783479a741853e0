"""NNX and Linen modules behind one functional interface."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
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
    """The adapter for the module that `create` makes from a key. The factory runs abstractly."""
    found: list[Any] = []

    def trace() -> dict[Path, Any]:
        module = create(jax.random.key(0))
        if not isinstance(module, nnx.Module):
            found.append(module)
            return {}
        graph, state = nnx.split(module)
        leaves = dict(nnx.to_flat_state(state))
        found.append((graph, {path: type(leaf) for path, leaf in leaves.items()}))
        return {tuple(map(str, path)): _value(leaf) for path, leaf in leaves.items()}

    shapes = jax.eval_shape(trace)
    if isinstance(found[0], linen.Module):
        return LinenAdapter(create, example)
    if not shapes:
        raise InputError("it must return a Flax NNX or Linen module that has weights.")
    graph, kinds = found[0]
    return NnxAdapter(create, graph, kinds, shapes)


def _value(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def _floating(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _mode(train: bool) -> dict[str, bool]:
    """The names under which modules usually ask whether they are training."""
    return {"train": train, "training": train, "is_training": train, "deterministic": not train}


def _asked_for(module: Any, available: dict[str, Any]) -> dict[str, Any]:
    parameters = list(inspect.signature(type(module).__call__).parameters)[2:]
    return {name: available[name] for name in parameters if name in available}


class NnxAdapter:
    """Params are `nnx.Param`s and buffers the other floating-point variables. Random streams restart from each key."""

    def __init__(
        self, create: Callable[[jax.Array], Any], graph: Any, kinds: dict[Path, type], shapes: dict[Path, Any]
    ) -> None:
        self._create, self._graph = create, graph
        self._params: dict[Path, Path] = {}
        self._buffers: dict[Path, Path] = {}
        self._streams: dict[Path, jax.ShapeDtypeStruct] = {}
        constants = []
        for path, kind in kinds.items():
            name = tuple(map(str, path))
            if issubclass(kind, nnx.RngState):
                self._streams[path] = shapes[name]
            elif issubclass(kind, nnx.Variable) and shapes[name] is not None and _floating(shapes[name]):
                (self._params if issubclass(kind, nnx.Param) else self._buffers)[path] = name
            else:
                constants.append(path)
        self.shapes = self._trees({path: shapes[tuple(map(str, path))] for path in kinds})
        values = self._values(create(jax.random.key(0))) if constants else {}
        self._constants = {path: values[path] for path in constants}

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
        if "rngs" in arguments and key is not None:
            arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        logits = module(images, **arguments)
        return logits, self._trees(self._values(module))[1] if train and self._buffers else buffers


class LinenAdapter:
    """Params are the `params` collection, and buffers the floating-point leaves of the others, by collection."""

    def __init__(self, create: Callable[[jax.Array], Any], example: jax.ShapeDtypeStruct) -> None:
        self._module, self._example = create(jax.random.key(0)), example
        self._variables = jax.jit(self._initial_variables)
        shapes = jax.eval_shape(self._variables, jax.random.key(0))
        self.shapes = self._trees(shapes)
        constants = [path for path, leaf in flatten_dict(linen.meta.unbox(shapes)).items() if not _floating(leaf)]
        values = flatten_dict(self._variables(jax.random.key(0))) if constants else {}
        self._constants = {path: values[path] for path in constants}

    def _in_mode(self, train: bool, mask: jax.Array | None, key: jax.Array | None) -> tuple[Any, dict[str, Any]]:
        """The module with its mode fields set, and the arguments that its call asks for."""
        fields = {name: value for name, value in _mode(train).items() if name in self._module.__dataclass_fields__}
        arguments = _asked_for(self._module, {**_mode(train), "mask": mask, "key": key})
        # Flax refuses a setting that is given both as a field and as an argument.
        module = self._module.clone(**{name: value for name, value in fields.items() if name not in arguments})
        return module, arguments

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
