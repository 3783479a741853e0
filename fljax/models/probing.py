"""What a user's model does, found before training: which flags set its mode, and whether it returns logits."""

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun, subjaxprs
from jax.interpreters.partial_eval import dce_jaxpr

from fljax.errors import InputError
from fljax.models.adapters import Adapter, Flag, Flags, Weights

_TRAINING = re.compile(r"_?(i[sn]_?)?train(ing)?(_?(mode|phase|flag))?", re.IGNORECASE)
_INFERENCE = re.compile(
    r"_?(i[sn]_?)?(eval(uation|uating|uate)?|inference|test(ing)?|deterministic|use_running_average)(_?mode)?",
    re.IGNORECASE,
)
_ARCHITECTURE = re.compile(r"(use|with|has|add|apply|enable)_.*|dropout")
"""Names of fields that choose whether a model has dropout at all, which looks like a mode where it is always on."""
_DRAWS = 8


class Behaviour(NamedTuple):
    """What a model's traced program depends on. Buffers go by their position among the leaves."""

    updated: frozenset[int]
    """The buffers that follow the inputs."""
    read: frozenset[int]
    """The buffers that the output depends on."""
    random: bool
    program: str

    @property
    def activity(self) -> frozenset[int | str]:
        """All that it does which belongs to training."""
        return self.updated | ({"random"} if self.random else set())


def primitives(jaxpr: Jaxpr) -> Iterator[Primitive]:
    """The operations of a program, with those of its inner programs."""
    yield from (equation.primitive for equation in jaxpr.eqns)
    for inner in subjaxprs(jaxpr):
        yield from primitives(inner)


def _polarity(name: str) -> bool | None:
    """A flag's value in training, if its name tells."""
    return True if _TRAINING.fullmatch(name) else False if _INFERENCE.fullmatch(name) else None


class ModeProbe:
    """Finds the flags that switch a module's batch norm and dropout. It traces the module, and computes nothing.

    Attributes:
        flags: Those found, beside the usual names that every adapter drives.
        notes: What the user should be told.
    """

    def __init__(self, adapter: Adapter, inputs: jax.ShapeDtypeStruct) -> None:
        self._adapter, self._inputs = adapter, inputs
        self._trace = functools.cache(self._traced)
        self.flags: Flags = dict(adapter.flags)
        self.notes: list[str] = []
        left = sorted(adapter.candidates, key=lambda flag: (_polarity(flag.name) is None, not flag.argument))
        for needs_statistics in (True, False):  # what moves the statistics is the surest sign of a mode
            left = [flag for flag in left if not self._adopt(flag, needs_statistics)]
        for flag in left:
            self._settle_by_name(flag)

    def _traced(self, train: bool, values: frozenset[tuple[Flag, bool]]) -> Behaviour:
        adapter = copy.copy(self._adapter)
        adapter.flags = {flag: (value, value) for flag, value in values}
        mask = jnp.ones(self._inputs.shape[0], bool)

        def forward(inputs: jax.Array, key: jax.Array, buffers: dict, params: dict, frozen: dict) -> tuple:
            return adapter.apply(Weights(params, buffers, frozen), inputs, train, mask, key, observe=True)[::-1]

        params, buffers, frozen = adapter.shapes
        jaxpr = jax.make_jaxpr(forward)(self._inputs, jax.random.key(0), buffers, params, frozen).jaxpr
        count, outputs = len(jax.tree.leaves(buffers)), range(len(jaxpr.outvars))
        _, random, *read = dce_jaxpr(jaxpr, [output >= count for output in outputs])[1]
        changed = (i for i in range(count) if jaxpr.outvars[i] is not jaxpr.invars[2 + i])
        updated = frozenset(i for i in changed if dce_jaxpr(jaxpr, [output == i for output in outputs])[1][0])
        return Behaviour(updated, frozenset(i for i in range(count) if read[i]), random, str(list(primitives(jaxpr))))

    def _behaviour(self, train: bool, flag: Flag | None = None, value: bool = False) -> Behaviour:
        """Of the module as it is driven so far, but for one flag."""
        values = {known: pair[train] for known, pair in self.flags.items()} | ({flag: value} if flag else {})
        return self._trace(train, frozenset(item for item in values.items() if item[1] is not item[0].default))

    def _adopt(self, flag: Flag, needs_statistics: bool) -> bool:
        """Drive a flag if it switches the same things whatever the other flags say, and nothing else does so yet."""
        try:
            off, on = (self._behaviour(False, flag, value) for value in (False, True))
            in_training = on.activity > off.activity
            quiet, busy = (off, on) if in_training else (on, off)
            switched = busy.activity - quiet.activity
            statistics = busy.updated - quiet.updated
            # A flag that stops the statistics without using them leaves batch norm out, and is no mode.
            if not quiet.activity < busy.activity or (statistics and not statistics & quiet.read):
                return False
            if not statistics and (needs_statistics or (not flag.argument and _ARCHITECTURE.fullmatch(flag.name))):
                return False
            if switched & self._behaviour(True, flag, not in_training).activity:
                return False
        except Exception:  # guards the user's model, which may refuse True or False for what is no flag
            return False
        if (
            flag in self.flags
            or switched & self._behaviour(False).activity
            or switched - self._behaviour(True).activity
        ):
            self.flags[flag] = (not in_training, in_training)
            if _polarity(flag.name) is None:
                self.notes.append(
                    f"`{flag.name}` switches its batch norm or dropout, so fljax sets it to {in_training} in training "
                    f"and to {not in_training} in evaluation. Name it `train` if it is the mode."
                )
        return True

    def _settle_by_name(self, flag: Flag) -> None:
        """Deal with a flag that switches neither batch norm nor dropout."""
        in_training = _polarity(flag.name)
        if flag in self.flags:
            if in_training is None:
                raise InputError(
                    f"it needs a value for `{flag.name}`, which switches no batch norm or dropout, so fljax cannot "
                    "tell what to pass. Give it a default, or name it `train` if it is the mode."
                )
            self.flags[flag] = (not in_training, in_training)
        elif in_training is not None and flag.default is not None:
            flipped = self._behaviour(False, flag, not flag.default)
            if flipped.program != self._behaviour(False).program:
                self.notes.append(
                    f"`{flag.name}` looks like a mode but switches no batch norm or dropout, so it stays "
                    f"{flag.default} in training and in evaluation. Name it `train` to have it set."
                )

    def unswitched(self, variances: list[bool]) -> Iterator[str]:
        """A note on each of batch norm and dropout that stays in one mode, given which buffers are variances."""
        remedy, evaluation = self._adapter.remedy, self._behaviour(False)
        statistics = {index for index, is_variance in enumerate(variances) if is_variance}
        if statistics & evaluation.updated - evaluation.read:
            yield f"its batch norm uses each batch's statistics in evaluation too, and no flag switches it. {remedy}"
        if statistics & evaluation.read and statistics & evaluation.read - self._behaviour(True).updated:
            yield f"its batch norm never updates its running statistics, and no flag switches it. {remedy}"
        if evaluation.random:
            yield f"its dropout or other noise stays on in evaluation, and no flag switches it. {remedy}"
        elif self._adapter.has_dropout and not self._behaviour(True).random:
            yield f"its dropout stays off in training, and no flag switches it. {remedy}"


def _at_random(traced: ClosedJaxpr, num_buffers: int) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """A program of (inputs, weights, buffers) as a function of the inputs, for one draw of weights after another."""
    random, forward = np.random.default_rng(0), jax.jit(jaxpr_as_fun(traced))
    shapes = [value.shape for value in traced.in_avals[1:]]
    params, buffers = shapes[: len(shapes) - num_buffers], shapes[len(shapes) - num_buffers :]
    while True:
        state = [np.asarray(random.normal(0, math.prod(shape[:-1]) ** -0.5, shape), np.float32) for shape in params]
        state += [np.ones(shape, np.float32) for shape in buffers]
        yield lambda inputs, state=state: np.asarray(forward(inputs, *state)[0])  # type: ignore[misc]


def require_logits(traced: ClosedJaxpr, num_buffers: int) -> None:
    """Refuse a program of (inputs, weights, buffers) that gives values in [0, 1] whatever its weights are.

    Only a program that holds an exponential or a sigmoid is run.
    """
    if not {"exp", "exp2", "logistic"} & {primitive.name for primitive in primitives(traced.jaxpr)}:
        return
    random, like, sums = np.random.default_rng(1), traced.in_avals[0], []
    for forward in itertools.islice(_at_random(traced, num_buffers), _DRAWS):
        inputs = random.integers(2, size=like.shape) if like.dtype == np.int32 else random.standard_normal(like.shape)
        outputs = forward(inputs.astype(like.dtype))
        if not ((outputs >= 0) & (outputs <= 1.001)).all():
            return
        sums.append(outputs.sum(axis=-1))
    layer = "softmax" if np.allclose(sums, 1, atol=0.02) else "sigmoid"
    raise InputError(
        f"it returns probabilities, as a final {layer} does, but the loss applies a softmax itself. Remove the "
        f"{layer}, and return logits."
    )


def foresight(traced: ClosedJaxpr, num_buffers: int) -> Iterator[str]:
    """A note if a program of (tokens, weights, buffers) lets the later half of a text change the earlier's logits."""
    forward, tokens = next(_at_random(traced, num_buffers)), np.zeros(traced.in_avals[0].shape, np.int32)
    half = tokens.shape[1] // 2
    before, after = (forward(texts)[:, :half] for texts in (tokens, tokens + (np.arange(tokens.shape[1]) >= half)))
    if not np.allclose(before, after, atol=1e-5, equal_nan=True):
        yield (
            "its logits depend on later tokens, so it can read the token that it should predict, and its accuracy "
            "will mean nothing. Give its attention a causal mask, and run any recurrence forwards only."
        )
