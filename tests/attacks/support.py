"""Inputs and calling conventions that the tests of the attacks share."""

import jax
import numpy as np
import pytest

from fljax import aggregators, tree
from fljax.aggregators.defence import Defence
from fljax.registry import Configured

FURTHER = [pytest.mark.slow, pytest.mark.further_form]


def nested(x):
    """The last axis split over a nested pytree, one leaf of which is a matrix."""
    return {"a": x[..., :4].reshape(*x.shape[:-1], 2, 2), "b": [x[..., 4:5], {"c": x[..., 5:]}]}


class Form:
    """One way to call an attack: plain or under jit, on an array or on a nested pytree."""

    def __init__(self, jit, pytree):
        self.wrap = jax.jit if jit else lambda fn: fn
        self.view = nested if pytree else lambda x: x

    def send(self, attack, updates, malicious, **given):
        """What the clients send, as an (n, d) array."""
        rows = self.view(updates)
        sent = self.wrap(lambda rows, mask: attack(rows, malicious=mask, **given).updates)(rows, malicious)
        assert jax.tree.map(np.shape, sent) == jax.tree.map(np.shape, rows)
        return np.asarray(tree.flatten(sent))


JIT = Form(jit=True, pytree=False)
every_form = pytest.mark.parametrize(
    "form",
    [
        pytest.param(JIT, id="jit-array"),
        pytest.param(Form(jit=True, pytree=True), id="jit-pytree", marks=FURTHER),
        pytest.param(Form(jit=False, pytree=False), id="plain-array", marks=FURTHER),
        pytest.param(Form(jit=False, pytree=True), id="plain-pytree", marks=FURTHER),
    ],
)


def with_attackers(honest, count):
    """The honest rows, then `count` rows of junk that must not reach any statistic; and the mask of those."""
    updates = np.concatenate([honest, np.full((count, honest.shape[1]), 99, np.float32)])
    return updates, np.arange(len(updates)) >= len(honest)


def random_round(seed=0, n=10, d=40, attackers=(1, 6)):
    """Rows around a common mean, as far from it as it is long; and the mask of the attackers."""
    rng = np.random.default_rng(seed)
    updates = (rng.normal(size=d) + rng.normal(size=(n, d))).astype(np.float32)
    return updates, np.isin(np.arange(n), attackers)


def defence(rule, pre=(), **supplied):
    """A defence as the engine gives it to an attack, from entries like those of a study file."""

    def configured(entry):
        options = {"name": entry} if isinstance(entry, str) else dict(entry)
        return Configured(getattr(aggregators, options.pop("name")), options)

    chain = Defence(configured(rule), tuple(map(configured, pre)))
    return lambda rows: chain(rows, **supplied)
