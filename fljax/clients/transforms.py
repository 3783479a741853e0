"""Client transforms: what a client does to its update before it sends it, such as compression."""

from collections.abc import Callable, Mapping
from typing import Any, overload

import jax

from fljax import tree
from fljax.errors import InputError
from fljax.registry import Component, Function, Registry, call_by_name, same_shapes
from fljax.tree import PyTree, Update


class Transform(Component):
    """A function from one client's update to what that client sends. See `client_transform`."""

    kind = "client transform"
    positional = 1
    supplied = frozenset({"key", "state", "round", "global_params", "num_samples"})

    def __init__(
        self,
        fn: Function,
        *,
        flat: bool = False,
        init: Function | None = None,
        bits: Function | None = None,
        form: Function | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fn, **settings)
        self.flat, self.init, self.bits, self.form = flat, init, bits, form
        if (init is None) == ("state" in self.needs):
            raise InputError(f"{self}: a stateful transform takes `state` and declares `init=`; this has only one.")

    def initial_state(self, update: Update, **options: PyTree) -> PyTree:
        """What a client keeps before its first round."""
        seen = tree.ravel(update) if self.flat else update
        return self.init and call_by_name(self.init, self.parse_options(options), seen)

    def run(self, update: Update, given: Mapping[str, PyTree], conform: bool = False) -> tuple[Update, PyTree]:
        """What is sent, and the next state. With `conform`, the update is only brought into the form of a message."""
        supplied, options = self.split(given)
        if self.init and supplied.get("state") is None:
            supplied["state"] = self.initial_state(update, **options)
        if self.flat and "global_params" in supplied:
            supplied["global_params"] = tree.ravel(supplied["global_params"])
        seen = tree.ravel(update) if self.flat else update
        if conform and self.form:
            formed = call_by_name(self.form, options, seen)
            result = (formed, supplied["state"]) if self.init else formed
        else:
            result = self.fn(seen, **self.asked_for(supplied), **options)
        if self.init and not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(f"{self} has a state, so it must return (update, state)")
        sent, state = result if self.init else (result, None)
        sent = same_shapes(str(self), sent, seen)
        if self.flat:
            sent = tree.unflattener(jax.tree.map(lambda leaf: leaf[None], update))(sent)
        return sent, same_shapes(f"{self}: the state", state, supplied.get("state"))

    def __call__(self, update: Update, **given: PyTree) -> PyTree:  # type: ignore[override]
        sent, state = self.run(tree.as_float(update), given)
        return (sent, state) if self.init else sent


TRANSFORMS: Registry[Transform] = Registry("client transform")


@overload
def client_transform(fn: Function, /, **settings: Any) -> Transform: ...
@overload
def client_transform(**settings: Any) -> Callable[[Function], Transform]: ...
def client_transform(fn: Function | None = None, /, **settings: Any) -> object:
    """Make `fn(update, *, ...)` a client transform, for the list `clients.send`.

    It gets one client's update. It may ask by name for `key`, which differs by seed, round and client, and for
    `round`, `global_params` and the client's `num_samples`. Any other keyword is an option, which needs a default.

    Args:
        fn: Returns an update of the same shapes. With `init`, it takes `state` and returns `(update, state)`.
        **settings: Any of these.

            - `name`, `aliases`, `version`, `revision`, `exempt`: as for `aggregator`.
            - `flat`: True to be given a `(d,)` vector in place of a pytree.
            - `init`: `init(update, *, ...) -> state`, what each client keeps between rounds. It may ask for options.
            - `bits`: `bits(size, *, ...) -> number`, the length of a message for an update of `size` numbers. It may
              ask for options. This makes the transform a compression, whose form attackers must send too.
            - `form`: `form(update, *, ...) -> update`, which makes an attacker's update a valid message. By default
              that is the transform itself. Give it if the transform would change a message that is valid already.
    """
    return TRANSFORMS.decorator(Transform, fn, **settings)
