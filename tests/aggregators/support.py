"""Inputs that the tests of the rules share."""

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators import AGGREGATORS, PRE_AGGREGATORS, Evidence, Inspector

RULES = [rule for rule in AGGREGATORS if not rule.name.startswith("attention")]
STEPS = list(PRE_AGGREGATORS)


def name(component):
    return component.name


def column(*values):
    return np.array(values, np.float32)[:, None]


def rows(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)).astype(np.float32)


def nest(flat):
    """The last axis as a nested pytree whose leaves come in the same order."""
    lead = flat.shape[:-1]
    return {"a": {"w": flat[..., :6].reshape(*lead, 2, 3)}, "b": [flat[..., 6], flat[..., 7:]]}


def unnest(nested):
    weight, scalar, rest = map(np.asarray, jax.tree.leaves(nested))
    return np.concatenate([weight.reshape(*scalar.shape, 6), scalar[..., None], rest], axis=-1)


def recorded(rule, updates, **given):
    """The result and the records of a jitted call, with arrays traced and all else static."""
    traced = {key: value for key, value in given.items() if isinstance(value, np.ndarray | jax.Array | tuple)}
    return jax.device_get(jax.jit(lambda updates, traced: rule.run(updates, given | traced))(updates, traced))


def two_layers(params, inputs):
    """A classifier of 4 inputs and 3 classes, which reads the first 31 entries of a vector."""
    return jnp.tanh(inputs @ params[:16].reshape(4, 4)) @ params[16:28].reshape(4, 3) + params[28:31]


def inspecting(rule, d):
    """What the rule asks for that is no array."""
    inspector = Inspector.of(two_layers, rows(1, d, seed=2)[0], rows(12, 4, seed=3), np.arange(12) % 3)
    return {"inspector": inspector} if "inspector" in rule.needs else {}


def supplied(rule, n, d):
    """The arrays that the rule asks for and that have no default."""
    rng = np.random.default_rng(1)
    evidence = Evidence(
        rng.dirichlet(np.ones(3), (n, 8)).astype(np.float32), np.arange(8) % 3, rng.random(n, np.float32)
    )
    ones = np.ones(d, np.float32)
    available = dict(
        key=jax.random.key(0), global_params=ones, root_update=ones, evidence=evidence, reported_evidence=evidence
    )
    available["client_lr"] = np.float32(0.05)
    return {key: value for key, value in available.items() if key in rule.needs}
