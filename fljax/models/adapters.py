"""NNX and Linen modules behind one functional interface."""

import collections
import copy
import inspect
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from flax.typing import Key
from jax.typing import DTypeLike

from fljax.errors import InputError
from fljax.tensors import is_module
from fljax.tree import PyTree

Tree = dict[str, PyTree]
Path = tuple[Key, ...]
Module = nnx.Module | linen.Module
Create = Callable[[jax.Array], Module]

FROZEN = "frozen_weights"
"""The Linen collection of frozen weights."""
_PASS_ON = "Unless you mean that, take an argument `train` and pass it on to the layer."


class Frozen(nnx.Variable):
    """A weight of an NNX module that is not trained. All clients share one copy, which no rule or attack sees.

    Args:
        *args: The array. Every cell takes the value that the weight has under seed 0.
        **kwargs: Metadata, as for `nnx.Param`.
    """


class FrozenBody(NamedTuple):
    """A model of which only the head is trained, so that the features of an input need be computed only once.

    Args:
        body: A module from inputs to features. It keeps the weights that it has under seed 0, and is never in training.
        head: A module from features to logits.
    """

    body: Module
    head: Module


class Weights(NamedTuple):
    """A module's floating-point variables."""

    params: Tree
    buffers: Tree
    frozen: Tree


class Flag(NamedTuple):
    """An argument of a module's call, or else an attribute, that may say whether it is training."""

    name: str
    argument: bool
    default: bool | None


Flags = dict[Flag, tuple[bool, bool]]
"""Each flag's value in evaluation and in training."""


class Adapter(Protocol):
    """A module as pure functions of its weights. `apply` gives new buffers in training, or to `observe` them."""

    shapes: Weights
    has_dropout: bool
    remedy: str
    """What to do about batch norm or dropout that stays in one mode."""
    candidates: list[Flag]
    """What could be a mode under an unusual name."""
    flags: Flags
    """Those that are set. At first, the ones that the module cannot be called without."""

    def driving(self, flags: Flags) -> "Adapter": ...

    def init(self, key: jax.Array) -> Weights: ...

    def apply(
        self,
        weights: Weights,
        inputs: jax.Array,
        train: bool,
        mask: jax.Array | None,
        key: jax.Array | None,
        dtype: DTypeLike = jnp.float32,
        observe: bool = False,
    ) -> tuple[jax.Array, Tree]: ...


def adapt(create: Create, example: jax.ShapeDtypeStruct) -> Adapter | None:
    """The adapter for the module that `create` makes from a key, or None if it makes a `FrozenBody`.

    Unless the module holds constants, no weights are computed.
    """
    adapters: list[Adapter | None] = []

    def inspect_abstractly() -> None:
        module: object = create(jax.random.key(0))
        if isinstance(module, FrozenBody):
            adapters.append(None)
        elif not (isinstance(module, Module) or is_module(module)):
            raise InputError(f"it must return a Flax or PyTorch module, not {type(module).__name__}.")
        elif isinstance(module, nnx.Module) and not _holds_constants(module):
            adapters.append(NnxAdapter(create, module))

    jax.eval_shape(inspect_abstractly)
    if adapters:
        return adapters[0]
    module = create(jax.random.key(0))
    if is_module(module):
        from fljax.models.pytorch.adapter import TorchAdapter

        return TorchAdapter(create, example)
    if not isinstance(module, linen.Module):
        return NnxAdapter(create, module)
    try:
        return LinenAdapter(module, example, _required(module))
    except ValueError:  # Linen's layers refuse a mode of None, so such flags need a value too
        names = {flag.name: flag for flag in [*_attributes(module), *_arguments(module)] if flag.default is None}
        unset = [flag for flag in names.values() if flag.argument or "bool" in _annotation(module, flag.name)]
        return LinenAdapter(module, example, dict.fromkeys(unset, (False, False)))


def _holds_constants(module: nnx.Module) -> bool:
    return any(
        _role(node) == "constant" for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable | jax.Array)
    )


def _role(leaf: PyTree) -> Literal["param", "buffer", "frozen", "stream", "constant"]:
    if isinstance(leaf, nnx.RngState):
        return "stream"
    if isinstance(leaf, nnx.Variable) and _floating(leaf.get_value()):
        return "param" if isinstance(leaf, nnx.Param) else "frozen" if isinstance(leaf, Frozen) else "buffer"
    return "constant"


def _value(leaf: PyTree) -> PyTree:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def _floating(leaf: PyTree) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating))


def _shapes(trees: Weights) -> Weights:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.float32), trees)


def _mode(train: bool) -> dict[str, bool]:
    """The names under which modules usually ask whether they are training."""
    return {"train": train, "training": train, "is_training": train, "deterministic": not train}


def _parameters(module: Module) -> dict[str, inspect.Parameter]:
    """Those of its call, after the inputs."""
    parameters = list(inspect.signature(type(module).__call__).parameters.values())[2:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _asked_for(module: Module, available: Tree) -> Tree:
    return {name: available[name] for name in _parameters(module) if name in available}


def _arguments(module: Module) -> list[Flag]:
    return [
        Flag(name, True, p.default if isinstance(p.default, bool) else None)
        for name, p in _parameters(module).items()
        if name not in (*_mode(True), "mask", "key", "rngs")
        and (isinstance(p.default, bool | None) or p.default is p.empty)
    ]


def _required(module: Module) -> Flags:
    parameters = _parameters(module)
    return {
        flag: (False, False) for flag in _arguments(module) if parameters[flag.name].default is inspect.Parameter.empty
    }


def _annotation(module: linen.Module, field: str) -> str:
    return str(module.__dataclass_fields__[field].type)


def _attributes(module: Module) -> list[Flag]:
    """The booleans of a user's own module, but for those that are set anyway."""
    if type(module).__module__.startswith(("flax.", "fljax.")):
        return []
    if isinstance(module, nnx.Module):
        values = {name: value for name, value in vars(module).items() if value is not None and "pytree" not in name}
        usual = {"deterministic", "use_running_average"}
    else:
        values = {name: getattr(module, name) for name in module.__dataclass_fields__}
        usual = {*_mode(True), "parent", "name"}
    return [Flag(name, False, v) for name, v in values.items() if isinstance(v, bool | None) and name not in usual]


def _settings(flags: Flags, train: bool, *, arguments: bool) -> dict[str, bool]:
    return {flag.name: values[train] for flag, values in flags.items() if flag.argument == arguments}


def _layers(module: nnx.Module) -> list[nnx.Module]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]


class NnxAdapter:
    """Buffers are the floating-point variables other than `nnx.Param` and `Frozen`. Streams restart from each key."""

    remedy = _PASS_ON

    def __init__(self, create: Create, module: nnx.Module) -> None:
        self._create = create
        self._graph, state = nnx.split(module)
        leaves: dict[str, dict[Path, PyTree]] = collections.defaultdict(dict)
        for path, leaf in nnx.to_flat_state(state):
            leaves[_role(leaf)][path] = _value(leaf)
        self._names = [{path: tuple(map(str, path)) for path in leaves[role]} for role in ("param", "buffer", "frozen")]
        self._streams = {path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for path, leaf in leaves["stream"].items()}
        self._constants = leaves["constant"]
        self.shapes = _shapes(self._trees(leaves["param"] | leaves["buffer"] | leaves["frozen"]))
        layers = _layers(module)
        self.has_dropout = any(isinstance(layer, nnx.Dropout) and layer.rate != 0 for layer in layers)
        self.candidates = [*_arguments(module), *{f.name: f for layer in layers for f in _attributes(layer)}.values()]
        self.flags = _required(module)

    def driving(self, flags: Flags) -> Adapter:
        adapter = copy.copy(self)
        adapter.flags = flags
        return adapter

    @staticmethod
    def _values(module: Module) -> dict[Path, PyTree]:
        return {path: _value(leaf) for path, leaf in nnx.to_flat_state(nnx.state(module))}

    def _trees(self, values: dict[Path, PyTree]) -> Weights:
        return Weights(*(unflatten_dict({name: values[path] for path, name in names.items()}) for names in self._names))

    def init(self, key: jax.Array) -> Weights:
        return self._trees(self._values(self._create(key)))

    def _restore(self, weights: Weights, key: jax.Array) -> nnx.Module:
        values = dict(self._constants)
        for names, tree in zip(self._names, weights, strict=True):
            flat = flatten_dict(tree)
            values |= {path: jnp.asarray(flat[name]) for path, name in names.items()}
        for index, (path, like) in enumerate(self._streams.items()):
            if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
                values[path] = jax.random.split(jax.random.fold_in(key, index + 1), like.shape)
            else:
                values[path] = jnp.zeros(like.shape, like.dtype)
        return nnx.merge(self._graph, nnx.from_flat_state(values))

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
        if train and key is None and self._streams:
            raise InputError("this model draws random numbers in training. Pass a key.")
        module = self._restore(weights, jax.random.key(0) if key is None else key)
        module.train() if train else module.eval()
        for name, value in _settings(self.flags, train, arguments=False).items():
            for layer in _layers(module):
                if isinstance(vars(layer).get(name), bool):
                    setattr(layer, name, value)
        if dtype != jnp.float32:
            for layer in _layers(module):
                if getattr(layer, "dtype", "absent") is None:
                    layer.dtype = dtype  # type: ignore[attr-defined]
        arguments = _asked_for(module, {**_mode(train), "mask": mask, "key": key, "rngs": None})
        # Newer releases of Flax hide Sequential's `rngs` in **kwargs.
        if key is not None and ("rngs" in arguments or type(module).__call__ is nnx.Sequential.__call__):
            arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        logits = module(inputs, **arguments, **_settings(self.flags, train, arguments=True))  # type: ignore[operator]
        changed = (train or observe) and self.shapes.buffers
        return logits, self._trees(self._values(module)).buffers if changed else weights.buffers


class LinenAdapter:
    """Params are the `params` collection, and buffers the floating-point leaves of the others but `FROZEN`."""

    remedy = _PASS_ON

    def __init__(self, module: linen.Module, example: jax.ShapeDtypeStruct, flags: Flags) -> None:
        self._module, self._example, self.flags = module, example, flags
        self.candidates = [*_arguments(module), *_attributes(module)]
        self.has_dropout = False
        self._variables = jax.jit(self._initial_variables)
        with linen.intercept_methods(self._notice_dropout):
            shapes = jax.eval_shape(self._variables, jax.random.key(0))
        self.shapes = _shapes(self._trees(shapes))
        constants = [path for path, leaf in flatten_dict(linen.meta.unbox(shapes)).items() if not _floating(leaf)]
        values = flatten_dict(self._variables(jax.random.key(0))) if constants else {}
        self._constants = {path: values[path] for path in constants}

    def _notice_dropout(
        self, method: Callable[..., PyTree], args: tuple, kwargs: dict, context: linen.module.InterceptorContext
    ) -> PyTree:
        self.has_dropout |= isinstance(context.module, linen.Dropout) and context.module.rate != 0
        return method(*args, **kwargs)

    def driving(self, flags: Flags) -> Adapter:
        return LinenAdapter(self._module, self._example, flags)

    def _in_mode(self, train: bool, mask: jax.Array | None, key: jax.Array | None) -> tuple[linen.Module, Tree]:
        """The module with its mode fields set, and the arguments that its call asks for."""
        arguments = _asked_for(self._module, {**_mode(train), "mask": mask, "key": key})
        # Flax refuses a setting that is given both as a field and as an argument.
        fields = self._module.__dataclass_fields__.keys() - arguments.keys()
        settings: Tree = {name: value for name, value in _mode(train).items() if name in fields}
        settings |= _settings(self.flags, train, arguments=False)
        return self._module.clone(**settings), arguments | _settings(self.flags, train, arguments=True)

    def _initial_variables(self, key: jax.Array) -> Tree:
        weights, noise = jax.random.split(key)
        module, arguments = self._in_mode(True, jnp.ones(self._example.shape[:1], bool), noise)
        return dict(module.init({"params": weights, "dropout": noise}, jnp.zeros_like(self._example), **arguments))

    @staticmethod
    def _trees(variables: Tree) -> Weights:
        flat = flatten_dict(linen.meta.unbox(variables))
        trees = unflatten_dict({path: leaf for path, leaf in flat.items() if _floating(leaf)})
        return Weights(params=trees.pop("params", {}), frozen=trees.pop(FROZEN, {}), buffers=trees)

    def init(self, key: jax.Array) -> Weights:
        return self._trees(self._variables(key))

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
        fixed = jax.tree.map(lambda leaf: leaf.astype(dtype), {"params": weights.params, FROZEN: weights.frozen})
        variables = unflatten_dict(flatten_dict(fixed | weights.buffers) | self._constants)
        module, arguments = self._in_mode(train, mask, key)
        # Linen serves any stream that is not named here from `params`.
        rngs = {} if key is None else {"params": jax.random.fold_in(key, 0), "dropout": jax.random.fold_in(key, 1)}
        mutable = [collection for collection in variables if collection not in fixed]
        logits, changed = module.apply(variables, inputs, rngs=rngs, mutable=mutable, **arguments)
        return logits, self._trees(dict(changed)).buffers if train or observe else weights.buffers
